"""Spaces given as mappings, with code from cells: first with a pretended `__main__`, and then in a real kernel."""

import functools
import linecache
import random
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import sweeps
from sweeps import api
from tests.support import ROOT, InlinePool, read_json
from trainables import SettingError

FUNCTION = """
import torch, trainables

PEAK, NAMES = torch.tensor([0.3]), {"a", "b", "c"}

class Counter(torch.nn.Module):
    calls = 0

counter = Counter()

def closeness(lr):
    return 1 - abs(lr - PEAK.item())

@torch.no_grad()
def train(lr, epochs=2):
    counter.calls += 1
    torch.save(counter, trainables.trial_folder() / "model.pt")
    with open("calls.log", "a") as file:
        print(lr, file=file)
    for epoch in range(epochs):
        trainables.log(acc=closeness(lr), calls=counter.calls, names=len(NAMES))

space = {"function": train, "args": {"lr": 0.1}, "search": {"args.lr": [0.1, 0.3, 0.9]}, "objective": "acc"}
space["shared"] = ["calls.log"]
"""
TASK = """
from __future__ import annotations
from dataclasses import dataclass
from typing import Literal
import torch, trainables

torch.manual_seed(0)
X = torch.randn(60, 3)
Act = Literal["relu", "tanh"]

class Net(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.hidden, self.head = torch.nn.Linear(3, width), torch.nn.Linear(width, 1)

    def forward(self, x):
        return self.head(self.hidden(x).relu())

@dataclass(frozen=True)
class Line(trainables.Task):
    y: torch.Tensor
    width: int = 4
    rows: int = 60
    act: Act = "relu"

    def data(self):
        return trainables.Rows(torch.utils.data.TensorDataset(X[: self.rows], self.y[: self.rows]))

    def model(self, state):
        return Net(self.width)

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

space = {"task": Line(X.sum(1, keepdim=True), 6, 50), "train": {"epochs": 1}, "search": {"task.width": (6, 8)}}
"""
QUICK = {"finalists": 0, "tracking.uri": "none", "stopping": "none"}


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """Runs cells in a new `__main__`, as after a restart, and returns it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    run_sweep, cells = api.run_sweep, []
    monkeypatch.setattr(api, "run_sweep", lambda config: run_sweep(config, InlinePool().open))

    def restart(source):
        main, name = types.ModuleType("__main__"), f"<cell {len(cells)} of {tmp_path.name}>"
        cells.append(source)
        monkeypatch.setitem(sys.modules, "__main__", main)
        monkeypatch.setitem(linecache.cache, name, (0, None, source.splitlines(keepends=True), name))
        exec(compile(source, name, "exec"), vars(main))
        return main

    return restart


def test_a_function_of_a_cell_resumes_after_a_restart_and_each_run_gets_fresh_globals(kernel):
    result = sweeps.sweep((main := kernel(FUNCTION)).space, QUICK, trials=2)
    assert Path(result.folder).name.startswith("train-") and main.counter.calls == 0
    moved = kernel("# a comment, and other line numbers\n\n" + FUNCTION)
    assert sweeps.sweep(moved.space, QUICK, trials=3).folder == result.folder
    assert sorted(Path("calls.log").read_text().split()) == ["0.1", "0.3", "0.9"]
    assert result.summary["best"]["searched"] == {"args.lr": 0.3}
    assert result.summary["best"]["metrics"]["calls"] == 1
    assert type(torch.load(f"{result.folder}/best/files/model.pt", weights_only=False)) is moved.Counter


@pytest.mark.parametrize(
    "old, new, named",
    [("range(epochs)", "range(epochs + 1)", "train"), ("1 - abs", "2 - abs", "closeness"), ("[0.3]", "[0.4]", "PEAK"),
     ("calls = 0", "calls = 1", "counter"), ("epochs=2", "epochs=3", "train"), ('"c"', '"d"', "NAMES")],
)  # fmt: skip
def test_an_edit_of_anything_that_the_function_uses_is_noticed(kernel, old, new, named):
    folder = sweeps.sweep(kernel(FUNCTION).space, QUICK, trials=1).folder
    edited = kernel(FUNCTION.replace(old, new)).space
    with pytest.raises(SettingError, match=rf"different problem:\n  (__main__.)?{named} has changed\n"):
        sweeps.sweep(edited, QUICK, trials=1)
    assert sweeps.sweep(edited, QUICK, trials=1, accept_changes=True).folder == folder


def test_the_pickle_of_another_python_is_refused_and_not_run(kernel, monkeypatch):
    folder = sweeps.sweep(kernel(FUNCTION).space, QUICK, trials=1).folder
    monkeypatch.setattr("platform.python_version", lambda: "3.99.0")
    with pytest.raises((SettingError, sweeps.SweepError), match="was saved under Python 3"):
        sweeps.sweep(f"{folder}/config.yaml", trials=2)


def test_values_that_pickle_badly_resume_and_follow_the_trials_seed(kernel):
    source = """
import functools, pydantic, torch
from numpy.random import rand
from random import random

class Options(pydantic.BaseModel):
    scale: int = 2

class Data:
    @functools.cached_property
    def column(self):
        return COLUMN

COLUMN, options = torch.ones(3, 3)[:1, 1], Options()
space = {"function": lambda: {"acc": Data().column.item() * options.scale, "a": random(), "b": rand()}}
"""

    def metrics(seed):
        result = sweeps.sweep(kernel(source).space, QUICK, objective="acc", seed=seed)
        return [result.summary["best"]["metrics"][name] for name in ("acc", "a", "b")]

    assert metrics(0) == metrics(0)
    assert metrics(1) == [2, random.Random(1).random(), np.random.RandomState(1).rand()]


def test_a_module_that_a_cell_imports_is_fingerprinted_wherever_it_lies(kernel, tmp_path):
    for folder, module in ((tmp_path, "near_peaks"), (tmp_path / "src", "far_peaks")):
        folder.mkdir(exist_ok=True)
        sys.path.append(str(folder))
        (folder / f"{module}.py").write_text("class Peak:\n    at = 1\n")
        main = kernel(f"from {module} import Peak\nspace = {{'function': lambda: Peak.at, 'objective': 'acc'}}")
        for _ in range(2):  # by the second time, the sweep has imported the module again
            assert sweeps.sweep(main.space, QUICK, name=module).summary["best"]["score"] == 1
        (folder / f"{module}.py").write_text("class Peak:\n    at = 22\n")
        with pytest.raises(SettingError, match=f"{module} has changed"):
            sweeps.sweep(main.space, QUICK, name=module)
        sys.modules.pop(module, None)  # a real slot is a new process
        assert sweeps.sweep(main.space, QUICK, name=f"{module}-2").summary["best"]["score"] == 22


def test_a_tasks_instance_gives_the_baseline_and_its_model_outlives_the_notebook(kernel, tmp_path):
    main = kernel(TASK)
    result = sweeps.sweep(main.space, QUICK)
    assert list(result.trials["task.width"]) == [6, 8]
    assert len(np.load(f"{result.folder}/splits.npz")["train_0"]) == 40
    assert type(result.model) is main.Net and main.Line.data.__globals__ is vars(main)
    expected = result.model(torch.ones(1, 3)).item()
    again = sweeps.sweep(f"{result.folder}/best/space.yaml", {"tracking.uri": "none"})
    assert again.summary["best"]["score"] == result.summary["best"]["score"]

    with pytest.raises(SettingError, match="task.y has changed"):
        sweeps.sweep(kernel(TASK.replace("X.sum", "X.mean")).space, QUICK)
    kernel(TASK.replace("relu()", "tanh()"))
    shutil.rmtree(tmp_path / "sweep_cells")
    assert result.model(torch.ones(1, 3)).item() == expected
    assert "error" not in read_json(f"{result.folder}/best/export.json")["interface"]


def test_a_model_is_not_built_from_an_edited_module_that_was_not_saved_with_it(kernel, tmp_path):
    (tmp_path / "src").mkdir()
    sys.path.append(str(tmp_path / "src"))
    (tmp_path / "src/far_scale.py").write_text("FACTOR = 1\n")
    source = TASK.replace("import torch,", "import far_scale, torch,").replace(
        ".relu())", ".relu()) * far_scale.FACTOR"
    )
    result = sweeps.sweep(kernel(source).space, QUICK, trials=1)
    (tmp_path / "src/far_scale.py").write_text("FACTOR = 1  # a comment changes nothing\n")
    assert result.model.hidden.out_features == 6
    (tmp_path / "src/far_scale.py").write_text("FACTOR = 22\n")
    with pytest.raises(SettingError, match="far_scale.py has changed since this model was trained"):
        _ = result.model
    assert sweeps.load(result.folder, code=tmp_path).model.hidden.out_features == 6
    del sys.modules["far_scale"]


def test_a_task_that_is_no_dataclass_keeps_what_its_init_was_given(kernel):
    plain = TASK.replace("@dataclass(frozen=True)\n", "").replace(
        'y: torch.Tensor\n    width: int = 4\n    rows: int = 60\n    act: Act = "relu"',
        "def __init__(self, y, width, rows):\n        self.y, self.width, self.rows = y, width, rows",
    )
    assert sweeps.sweep(kernel(plain).space | {"search": {}}, QUICK).model.hidden.out_features == 6


def test_code_that_has_a_file_is_named_and_not_copied(kernel, tmp_path):
    shutil.copy(ROOT / "tests" / "toy.py", tmp_path / "own_toy.py")
    sys.path.insert(0, str(tmp_path))
    task = kernel("from own_toy import Toy\ntask = Toy(rows=80)").task
    search = {"train.lr": np.logspace(-3, -2, 2)}
    result = sweeps.sweep({"task": task, "train": {"epochs": 1, "lr": 0.001}, "search": search}, QUICK)
    assert result.summary["best"]["settings"].items() >= {"task._target_": "own_toy.Toy", "task.rows": 80}.items()
    assert list(result.trials["train.lr"]) == [0.001, 0.01] and not (tmp_path / "sweep_cells").exists()


def test_a_result_shows_its_verdict_and_its_best_trials_first_and_text_stays_text(kernel):
    main = kernel("def pick(word, scale):\n    return scale * len(word)")
    space = {"args": {"word": "a"}, "search": {"args.word": ["a", "<i>b</i>"]}, "objective": "acc"}
    result = sweeps.sweep(space | {"function": functools.partial(main.pick, scale=10)}, QUICK)
    page = result._repr_html_()
    assert "Winner: trial 1, acc 80, against 10 for the baseline." in page and "<i>" not in page
    assert page.index("<td>&lt;i&gt;b") < page.index("<td>a</td>")
    assert str(result).startswith("Winner: trial 1") and "complete" in str(result)


def test_a_crash_shows_the_cells_own_line(kernel):
    main = kernel("SECRET = 'hunter2'\ndef train():\n    return 1 / 0  # here\n")
    with pytest.raises(sweeps.SweepError, match="return 1 / 0  # here"):
        sweeps.sweep({"function": main.train, "objective": "acc"}, QUICK)
    assert b"hunter2" not in next(Path("sweep_cells").glob("*.pickle")).read_bytes()


@pytest.mark.parametrize(
    "source, message",
    [
        ("import threading\nlock = threading.Lock()\nspace = {'function': lambda: lock}", "lock cannot be sent"),
        ("space = {'function': lambda x: x, 'args': {'x': torch.ones(2)}}", "args.x holds a Tensor.*partial"),
        ("space = {'function': lambda x: x, 'search': {'args.x': [torch.nn.ReLU]}}", "search.args.x.*their names"),
        ("space = {'function': lambda config: 1, 'args': {'lr': 1}}", "takes no lr"),
        ("space = {'task': torch.nn.ReLU()}", "task is a ReLU.*give `function`"),
        ("space = lambda: 1", "A space is a name, a path or a mapping"),
    ],
)
def test_what_cannot_be_swept_is_refused_by_name(kernel, source, message):
    with pytest.raises(SettingError, match=message):
        sweeps.sweep(kernel(f"import torch\n{source}").space, QUICK)


@pytest.mark.slow
def test_a_real_kernel_sweeps_on_ray_shows_the_result_and_a_new_one_resumes(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1, "GPU": 0}')
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))

    def outputs(*cells):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        nbclient.NotebookClient(notebook, timeout=280, resources={"metadata": {"path": tmp_path}}).execute()
        return [cell.outputs[-1].data for cell in notebook.cells if cell.outputs and "data" in cell.outputs[-1]]

    call = f"import sweeps\nsweeps.sweep(space, {QUICK})"
    shown = outputs(FUNCTION, call)[0]
    assert "Winner: trial" in shown["text/html"] and "<table" in shown["text/html"] and "Winner" in shown["text/plain"]
    # The second kernel needs no Ray to show that it finds the same sweep.
    inline = "from sweeps import api, driver\nfrom tests.support import InlinePool\n"
    inline += "api.run_sweep = lambda config: driver.run_sweep(config, InlinePool().open)"
    refused = f"try:\n    sweeps.sweep(space, {QUICK})\nexcept ValueError as error:\n    said = str(error)\nsaid"
    again, error = outputs(inline, FUNCTION, call, "def closeness(lr):\n    return lr", refused)
    assert again == shown and "closeness has changed" in error["text/plain"]
    assert len((tmp_path / "calls.log").read_text().split()) == 3
