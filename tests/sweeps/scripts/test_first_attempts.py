"""What people try first is answered with a space, and that space works."""

import re
import shutil
import sys
import textwrap

import pytest

from sweeps.__main__ import main
from tests.scripted import BOWL
from tests.support import ROOT, configure
from trainables import SettingError


def offered(space, folder, *words):
    with pytest.raises(SettingError, match="Save this beside it") as refusal:
        configure(space)
    (folder / "sweep.yaml").write_text(textwrap.dedent(str(refusal.value).split("\n\n")[1]))
    return configure(folder / "sweep.yaml", *words)


@pytest.mark.slow
def test_a_script_given_as_the_space(tmp_path):
    config = offered(shutil.copy(ROOT / "docs/examples/script/train.py", tmp_path), tmp_path)
    assert config.baseline == {"args.lr": 0.01} and config.recipe({}).flat()["args.batch_size"] == 64
    assert [(one.metric, one.mode) for one in config.settings.objective] == [("val_acc", "max")]


def test_a_draft_has_only_what_a_short_run_has_shown(tmp_path):
    (tmp_path / "train.py").write_text("""import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--" + "momentum", type=float, default=0.09)
parser.parse_args()
unused = {"val_loss": 1}
while True:
    print("loss=1.0 dev_loss=1.1 dev_f1=0.5")
""")
    config = offered(tmp_path / "train.py", tmp_path)
    assert config.baseline == {"args.momentum": 0.09}
    assert [(one.metric, one.mode) for one in config.settings.objective] == [("dev_f1", "max")]


def test_a_task_given_as_the_space(tmp_path):
    assert offered(shutil.copy(ROOT / "tests/toy.py", tmp_path), tmp_path).program.task_class.__name__ == "Toy"


def test_a_function_given_as_the_task(tmp_path):
    shutil.copy(BOWL, tmp_path)
    (tmp_path / "first.yaml").write_text("task: {_target_: bowl.main}")
    config = offered(tmp_path / "first.yaml", tmp_path, "args.lr=0.1", "args.diary=d")
    assert config.settings.function == "bowl.main" and config.recipe({}).program["args"]["epochs"] == 9


def test_a_lightning_module_given_as_the_task(tmp_path):
    pytest.importorskip("lightning")
    shutil.copy(ROOT / "docs/examples/lightning/digits.py", tmp_path)
    (tmp_path / "first.yaml").write_text("task: {_target_: digits.Digits}")
    config = offered(tmp_path / "first.yaml", tmp_path, "args.epochs=1")
    assert config.settings.function == "digits.fit" and config.baseline == {"args.lr": 0.003}


def test_a_sweep_file_of_weights_and_biases(tmp_path):
    (tmp_path / "bowl.py").write_text("")
    (tmp_path / "wandb.yaml").write_text("""
program: bowl.py
method: random
run_cap: 7
metric: {name: val_acc, goal: maximize}
command: ["${env}", python, "${program}", --fast, "${args}"]
parameters:
  lr: {distribution: log_uniform_values, min: 1e-4, max: 0.1}
  decay: {distribution: log_uniform, min: -2.302585, max: 0}
  dropout: {distribution: uniform, min: 0, max: 1}
  width: {distribution: q_uniform, min: 8, max: 64, q: 8}
  batch: {distribution: q_log_uniform_values, min: 30, max: 60, q: 8}
  depth: {distribution: q_uniform, min: 5, max: 13, q: 4}
  how: {values: [print, log]}
  epochs: {value: 5}
""")
    config = offered(tmp_path / "wandb.yaml", tmp_path)
    assert config.program.composed.search == {
        "args.lr": {"low": 1e-4, "high": 0.1, "log": True},
        "args.decay": {"low": 0.1, "high": 1.0, "log": True},
        "args.dropout": {"low": 0.0, "high": 1.0},
        "args.width": {"low": 8, "high": 64, "step": 8},
        "args.batch": [32, 40, 48, 56, 64],
        "args.depth": {"low": 4, "high": 12, "step": 4},
        "args.how": ["print", "log"],
    }
    program = config.recipe({}).program
    assert (program["script"], program["args_style"]) == (["bowl.py", "--fast"], "equals")
    settings = config.settings
    assert (settings.trials, settings.sampler, settings.args["epochs"], settings.objective[0].mode) == (
        7,
        "random",
        5,
        "max",
    )


def test_a_file_for_hydras_optuna_sweeper(tmp_path):
    (tmp_path / "train.py").write_text("")
    (tmp_path / "optuna.yaml").write_text("""
defaults: [{override /hydra/sweeper: optuna}]
optimized_metric: val/acc
hydra:
  sweeper:
    direction: maximize
    n_trials: 12
    sampler: {_target_: optuna.samplers.RandomSampler}
    params:
      model.lr: tag(log, interval(0.0001, 0.1))
      model.width: range(32, 100, 32)
      model.depth: int(interval(1, 4))
      data: choice(mnist, "cifar 10")
      trainer.max_epochs: 3
""")
    config = offered(tmp_path / "optuna.yaml", tmp_path, f"script={tmp_path / 'train.py'}")
    assert config.program.composed.search == {
        "args.model.lr": {"low": 1e-4, "high": 0.1, "log": True},
        "args.model.width": {"low": 32, "high": 96, "step": 32},
        "args.model.depth": {"low": 1, "high": 4},
        "args.data": ["mnist", "cifar 10"],
    }
    assert config.recipe({}).flat()["args.trainer.max_epochs"] == 3
    settings = config.settings
    assert (settings.trials, settings.sampler, settings.objective[0].mode) == (12, "random", "max")


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [(["--help"], 0, "usage: sweeps"), (["rnu"], 2, "Did you mean 'run'"), (["run", "space=none"], 2, "space=none is")],
)
def test_the_console_command(monkeypatch, capsys, words, status, text):
    monkeypatch.setattr(sys, "argv", ["sweeps", *words])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit) as ending:
        sys.exit(main())
    assert ending.value.code == status
    assert re.search(text, "".join(capsys.readouterr()))
