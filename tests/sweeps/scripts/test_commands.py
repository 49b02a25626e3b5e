"""Programs as people write them. Each trial's curve is that of its recorded command, run alone in a copy."""

import json
import re
import shutil
import subprocess
import sys
import venv

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import sweeps
from sweeps.config import keys
from sweeps.programs.own_loop.config_file import FILE, read_values, trial_text
from tests.support import configure, curve, read_json, sweep_inline
from trainables import SettingError

YAML_TRAINER = {
    "configs/base.yaml": """
optim: &optim {name: sgd, lr: 1e-1, momentum: 0.0}
finetune: {<<: *optim, epochs: 1}
data: {path: ../data/rows.txt}
seed: 7
epochs: 4
""",
    "../data/rows.txt": "1 2\n2 4.1\n3 5.8\n",
    "train.py": """
import random, sys, yaml
cfg = yaml.safe_load(open(sys.argv[sys.argv.index("--config") + 1]))
rows = [tuple(map(float, line.split())) for line in open(cfg["data"]["path"])]
random.seed(cfg["seed"])
w, v = random.random(), 0.0
for epoch in range(cfg["epochs"]):
    v = cfg["optim"]["momentum"] * v + sum((w * x - y) * x for x, y in rows) / len(rows)
    w -= float(cfg["optim"]["lr"]) * v
    print(f"Epoch {epoch}: val_loss={sum((w * x - y) ** 2 for x, y in rows):.6f}")
open("weights.txt", "w").write(f"{w} {cfg['finetune']['lr']}")
""",
}
SHELL_WRAPPER = {
    "scripts/run.sh": """#!/bin/bash
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir logs
python fit.py --batch "${BATCH:-8}" "$@" 2>&1 | tee logs/out.txt
""",
    "fit.py": """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int)
parser.add_argument("--lr", type=float)
args = parser.parse_args()
for epoch in range(1, 4):
    print(f"epoch {epoch} val_loss {(args.lr - args.batch / 100) ** 2 + 1 / epoch:.6f}")
""",
}
PACKAGE = {
    "pkg/__init__.py": "",
    "pkg/model.py": "def loss(width, step):\n    return abs(width - 48) / 100 + 1 / step\n",
    "pkg/train.py": """
import ast, json, pathlib, sys
from .model import loss
options = {"width": 16, "bias": True}
for word in sys.argv[1:]:
    name, value = word[2:].split("=")
    options[name] = ast.literal_eval(value)
for step in range(1, 4):
    print(json.dumps({"val_loss": loss(options["width"], step) + options["bias"]}))
(pathlib.Path(__file__).resolve().parent / "last.json").write_text(json.dumps(options))
""",
}
AWK = {
    "descend.awk": """#!/usr/bin/awk -f
BEGIN {
    x = 1
    for (i = 1; i <= 4; i++) { x -= ENVIRON["RATE"] * 2 * x; printf "iter %d val_loss=%.6f\\n", i, x * x }
    print x > "x.txt"
}
""",
}
STYLES = {
    "yaml": (
        YAML_TRAINER,
        {
            "script": "train.py",
            "config": "configs/base.yaml",
            "config.epochs": 3,
            "args": {"config": "${trial_config}"},
        },
        {"config.optim.lr": [0.1, 0.02], "config.optim.momentum": [0.0, 0.5]},
        "weights.txt",
    ),
    "shell": (
        SHELL_WRAPPER,
        {"command": ["bash", "scripts/run.sh"], "env": {"BATCH": 8}, "args": {"lr": 0.3}},
        {"env.BATCH": [8, 64], "args.lr": [0.3, 0.1]},
        "logs/out.txt",
    ),
    "package": (
        PACKAGE,
        {"command": ["python", "-m", "pkg.train"], "args_style": "equals", "args": {"width": 16, "bias": True}},
        {"args.width": [16, 48], "args.bias": [True, False]},
        "pkg/last.json",
    ),
    "awk": (
        AWK,
        {"command": ["awk", "-f", "descend.awk"], "env": {"RATE": 0.1}},
        {"env.RATE": [0.1, 0.2, 0.3, 0.4]},
        "x.txt",
    ),
}


def write_project(home, files, space):
    for name, text in files.items():
        (home / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (home / "code" / name).write_text(text)
    usual = {"objective": "val_loss", "stopping": "none", "finalists": 0, "trials": 4}
    (home / "code" / "sweep.yaml").write_text(yaml.safe_dump(usual | space))
    return home / "code" / "sweep.yaml"


def styled(home, style):
    files, space, search, _ = STYLES[style]
    return write_project(home, files, space | {"search": search})


@pytest.mark.parametrize("style", STYLES)
def test_each_curve_is_that_of_the_recorded_command_run_alone(tmp_path, style):
    home = tmp_path / "project"
    space = styled(home, style)
    before = sorted(home.rglob("*"))
    folder = sweep_inline(space, results=tmp_path / "results")
    assert sorted(home.rglob("*")) == before

    winner, saved = sweeps.load(folder).summary["best"]["trial"], STYLES[style][3]
    page = (folder / "report.html").read_text()
    curves = []
    for number in range(4):
        command = read_json(folder / "trials" / f"{number:04d}" / "trial.json")["command"]
        assert command.rpartition(" ")[2] in page
        copy = shutil.copytree(home, tmp_path / f"alone-{number}")
        alone = subprocess.run(
            command.replace(str(home), str(copy)), shell=True, check=True, capture_output=True, text=True
        )
        curves.append([float(one) for one in re.findall(r"val_loss\W+([\d.]+)", alone.stdout)])
        assert curve(folder, number, "val_loss") == curves[-1]
        if number == winner:
            assert (folder / "best" / "files" / saved).read_text() == (copy / "code" / saved).read_text()
    assert len({tuple(one) for one in curves}) == 4
    assert curves[winner][-1] == min(one[-1] for one in curves)

    config = configure(space)
    values = read_json(folder / "trials" / f"{winner:04d}" / "trial.json")["values"]
    again = configure(folder / "best" / "space.yaml")
    assert again.recipe({}).flat() == config.recipe(values).flat()
    assert configure(folder / "config.yaml").baseline == config.baseline


@pytest.mark.parametrize(
    ("style", "edited"),
    [("yaml", "configs/base.yaml"), ("shell", "scripts/run.sh"), ("shell", "fit.py"), ("package", "pkg/model.py")],
)
def test_an_edit_of_what_a_command_runs_is_noticed(tmp_path, style, edited):
    space = styled(tmp_path, style)
    before = configure(space).code_marks
    with open(tmp_path / "code" / edited, "a") as file:
        file.write("\nmore: 1\n")
    assert configure(space).code_marks != before


def test_the_configuration_gives_the_baseline_and_takes_the_seeds(tmp_path):
    config = configure(styled(tmp_path, "yaml"))
    assert config.baseline == {"config.optim.lr": 0.1, "config.optim.momentum": 0.0}
    assert config.settings.seed == 7
    assert config.recipe(config.baseline).program["seed_arg"] == "config.seed"


def test_a_program_that_opens_its_configuration_by_a_fixed_path_gets_the_trials_values(tmp_path):
    files = {
        "params.json": '{"x": 1}',
        "train.py": "import json\nprint('val_loss:', json.load(open('params.json'))['x'])",
    }
    space = {"script": "train.py", "config": "params.json", "search": {"config.x": [1, 0]}, "trials": 2}
    folder = sweep_inline(write_project(tmp_path, files, space))
    assert [curve(folder, number, "val_loss") for number in range(2)] == [[1], [0]]
    assert (tmp_path / "code" / "params.json").read_text() == '{"x": 1}'


def test_a_script_runs_under_a_python_that_has_neither_this_project_nor_ray(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    source = """import importlib.util, subprocess, sys
found = [name for name in ("ray", "torch", "sweeps", "trainables") if importlib.util.find_spec(name)]
child = subprocess.check_output(["python", "-c", "import sys; print(sys.prefix)"], text=True)
assert not found and child.strip() == sys.prefix, (found, child)
print("val_loss=0.5")
"""
    space = write_project(tmp_path, {"train.py": source}, {"script": "train.py", "python": "../bare/bin/python"})
    folder = sweep_inline(space)
    assert f"&& {tmp_path}/bare/bin/python train.py" in read_json(folder / "trials/0000/trial.json")["command"]
    assert sys.prefix != str(tmp_path / "bare")


@pytest.mark.parametrize(
    ("style", "word", "message"),
    [
        ("shell", "command='bash scripts/run.sh'", r"no shell reads it: command=\[bash,scripts/run.sh\]"),
        ("shell", "command=fit.py", "Name what runs it"),
        ("shell", "script=fit.py", "not both"),
        ("shell", "env.DEPTH=choice(1,2)", "env.DEPTH is searched, but has no value"),
        ("shell", "config.lr=1", "need a file to start from"),
        ("yaml", "config.optim.rl=1", "config.optim.rl is not in .*base.yaml.*optim.lr"),
        ("yaml", "config=train.py", "must be a .yaml"),
        ("yaml", "config=absent.yaml", "cannot be read"),
        ("yaml", "python=/absent/python", "python=/absent/python is no program"),
    ],
)
def test_what_cannot_be_started_is_refused_by_name(tmp_path, monkeypatch, style, word, message):
    space = styled(tmp_path, style)
    monkeypatch.chdir(space.parent)
    with pytest.raises(SettingError, match=message):
        configure(space, word)


@pytest.mark.parametrize("word", ["env.A=1", "shared=[data]", "python=python", "objective.score=last"])
def test_a_task_refuses_the_settings_of_a_command(word):
    with pytest.raises(SettingError, match=word.partition("=")[0]):
        configure("pfn", word)


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.sampled_from(["a b", "no", "1", ""])
)
NAMES = st.sampled_from(["a", "b", "lr", "x_1"])
TREES = st.dictionaries(
    NAMES, st.recursive(SCALARS, lambda inner: st.dictionaries(NAMES, inner, min_size=1)), min_size=1
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(TREES, SCALARS | st.lists(st.integers()), st.sampled_from([".yaml", ".json"]), st.data())
def test_a_trials_copy_differs_from_the_file_in_the_given_value_alone(tmp_path_factory, tree, value, suffix, data):
    file = tmp_path_factory.getbasetemp() / f"base{suffix}"
    dump, load = (json.dumps, json.loads) if suffix == ".json" else (yaml.safe_dump, yaml.safe_load)
    file.write_text(dump(tree))
    flat = keys.flatten(tree)
    assert flat.items() <= read_values(file).items()
    key = data.draw(st.sampled_from(sorted(flat)))
    section = {FILE: str(file)}
    keys.put(section, key, value)
    assert keys.flatten(load(trial_text(section))) == flat | {key: value}


def test_a_trials_copy_keeps_tags_and_changes_merged_keys_and_items_of_lists(tmp_path):
    file = tmp_path / "base.yaml"
    file.write_text("a: &a {lr: 1}\nb: {<<: *a}\nsize: !!python/tuple [3, 4]\nlayers: [{width: 8}, {width: 9}]\n")
    assert read_values(file)["layers.1.width"] == 9
    text = trial_text({FILE: str(file), "b": {"lr": 2}, "layers": {"1": {"width": 5}}})
    assert yaml.full_load(text) == {
        "a": {"lr": 1},
        "b": {"lr": 2},
        "size": (3, 4),
        "layers": [{"width": 8}, {"width": 5}],
    }
