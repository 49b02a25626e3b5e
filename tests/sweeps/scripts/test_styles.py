"""Unedited scripts in the styles that people write, against the real libraries. Each notes its true curve in a file."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import curve, read_json, sweep_inline
from trainables import SettingError

pytestmark = pytest.mark.slow
STYLES = Path(__file__).with_name("styles")


@pytest.fixture
def code(tmp_path, monkeypatch):
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (quiet | {"MLFLOW_ALLOW_FILE_STORE": "true", "HF_HUB_OFFLINE": "1"}).items():
        monkeypatch.setenv(name, value)
    return Path(shutil.copytree(STYLES, tmp_path / "code"))


def sweep(code, script, metric, *words, mode="min", **space):
    """Two trials: the script's own defaults, and the one point of the search."""
    space = {"script": script, "objective": {"metric": metric, "mode": mode}, "trials": 2, "finalists": 0} | space
    (code / "sweep.yaml").write_text(yaml.safe_dump(space))
    return sweep_inline(code / "sweep.yaml", "stopping=none", *words, results=code.parent / "results")


def truth(folder):
    return list(map(float, (folder / "truth.txt").read_text().split()))


def files(folder, number):
    return folder / "trials" / f"{number:04d}" / "fold-0" / "files"


def trial(folder, number):
    return read_json(folder / "trials" / f"{number:04d}" / "trial.json")


def assert_heard_as_when_run_alone(folder, code, metric, alone=(0, 1)):
    """Where a start takes many seconds, only some trials are run `alone`."""
    curves = [curve(folder, number, metric) for number in (0, 1)]
    assert curves[0] != curves[1] and len(curves[0]) > 1
    assert curves == [truth(files(folder, number)) for number in (0, 1)]
    for number in alone:
        subprocess.run(["bash", "-c", trial(folder, number)["command"]], check=True, capture_output=True)
        assert truth(code) == curves[number]
        (code / "truth.txt").unlink()


def test_a_meter_is_refused_with_a_pattern_that_then_gives_the_true_score(code):
    space = {"mode": "max", "search": {"args.lr": [0.2]}}
    with pytest.raises(SettingError, match="single batches") as refusal:
        sweep(code, "meter.py", "Acc@1", **space)
    objective = {"metric": "Acc@1", "mode": "max", "pattern": re.search(r"such as '(.*)'\.", str(refusal.value))[1]}
    folder = sweep(code, "meter.py", "Acc@1", objective=objective, **space)
    assert trial(folder, 0)["values"] == {"args.lr": 0.05}
    assert_heard_as_when_run_alone(folder, code, "Acc@1")


def test_an_agent_with_tyro_and_tensorboard(code):
    pytest.importorskip("tyro")
    search = {"args.learning_rate": [0.01], "args.anneal_lr": [False]}
    folder = sweep(code, "agent.py", "charts/episodic_return", mode="max", search=search)
    assert trial(folder, 0)["values"] == {"args.learning_rate": 2.5e-4, "args.anneal_lr": True}
    steps = curve(folder, 1, "step")
    assert curve(folder, 1, "charts/episodic_return") == [0.01 * step for step in steps]
    assert curve(folder, 1, "charts/episodic_length") == [2 * step for step in steps]
    assert curve(folder, 1, "losses/value_loss") == [1 / step for step in steps]
    assert list(files(folder, 1).glob("runs/*/events.out.tfevents.*"))
    assert_heard_as_when_run_alone(folder, code, "charts/episodic_return", alone=[1])


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_a_script_that_takes_its_values_from_wandb_config(code, monkeypatch, mode):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", mode)
    monkeypatch.setenv("HUB_TOKEN", "hf_0123456789abcdefghij")
    space = {"args": {"token": "${oc.env:HUB_TOKEN}"}, "search": {"args.lr": [1e-5], "args.model.depth": [3]}}
    folder = sweep(code, "from_wandb.py", "val_loss", **space)
    assert "token" not in (files(folder, 1).parent / "wandb.yaml").read_text()
    assert trial(folder, 0)["values"] == {"args.lr": 0.5, "args.model.depth": 2}
    assert curve(folder, 1, "val_loss") == [1e-5 + 24 / count for count in (1, 2, 3)]
    assert curve(folder, 1, "train_loss") == [1 / count for count in (1, 2, 3)]
    assert bool(list(files(folder, 1).glob("wandb/offline-run-*/*.wandb"))) == (mode == "offline")
    assert_heard_as_when_run_alone(folder, code, "val_loss", alone=[1] if mode == "disabled" else [])


def test_a_configurator_that_executes_its_arguments(code):
    space = {"args": {"learning_rate": 6e-4, "bias": False}, "search": {"args.learning_rate": [0.01]}}
    folder = sweep(code, "configurator.py", "val loss", args_style="equals", **space)
    assert curve(folder, 1, "val loss") == [4, 3.9, 3.8, 3.7]
    assert_heard_as_when_run_alone(folder, code, "val loss")


def test_a_command_of_typer_that_logs_to_mlflow_and_prints_percentages(code):
    pytest.importorskip("typer")
    folder = sweep(code, "tracked.py", "val_acc", mode="max", search={"args.lr": [0.25], "args.augment": [False]})
    assert trial(folder, 0)["values"] == {"args.lr": 0.1, "args.augment": True}
    assert curve(folder, 1, "val_acc") == [0.25, 0.5, 0.75] and curve(folder, 1, "val_loss") == [0.75, 0.5, 0.25]
    assert list(files(folder, 1).glob("mlruns/*/*/metrics/val_acc"))
    assert_heard_as_when_run_alone(folder, code, "val_acc", alone=[1])


def test_a_trainer_script_whose_summary_is_of_the_test_set(code):
    pytest.importorskip("accelerate")
    args = {"output_dir": "out", "eval_strategy": "epoch", "save_strategy": "no", "use_cpu": True}
    search = {"args.learning_rate": [0.05], "args.use_bias": [False]}
    folder = sweep(code, "finetune.py", "eval_loss", args=args, search=search)
    assert trial(folder, 0)["values"] == {"args.learning_rate": 5e-5, "args.use_bias": True}
    assert curve(folder, 1, "epoch") == [1, 2, 3] and "--use_bias False" in trial(folder, 1)["command"]
    assert_heard_as_when_run_alone(folder, code, "eval_loss", alone=[1])


def test_a_template_with_lightning_and_a_group_of_hydra(code):
    pytest.importorskip("lightning")
    search = {"args.optimizer.lr": [0.2], "args.optimizer": ["adam"]}
    folder = sweep(code / "template", "train.py", "val/loss", args_style="hydra", search=search)
    assert trial(folder, 0)["values"] == {"args.optimizer": "sgd", "args.optimizer.lr": 0.05}
    used = yaml.safe_load(next(files(folder, 1).glob("outputs/*/*/.hydra/config.yaml")).read_text())
    assert used["optimizer"] == {"_target_": "torch.optim.Adam", "lr": 0.2}
    assert_heard_as_when_run_alone(folder, code / "template", "val/loss", alone=[1])
