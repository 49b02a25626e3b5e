"""`fit(folder=)` gives back a stored run only to the call that would have trained it."""

import importlib
import sys

import pytest

from trainables import SettingError, fit

SOURCE = """
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from trainables import Rows, Task

OFFSET = 0.0
calls = 0

class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x) + OFFSET

def error(predictions, targets):
    global calls
    calls += 1
    return (predictions - targets).square().mean()

@dataclass(frozen=True)
class Line(Task):
    start: str
    log: Path

    def data(self):
        slope = float(Path(__file__).with_name("slope.txt").read_text())
        return Rows([(x, slope * x) for x in torch.linspace(-1, 1, 40)[:, None]])

    def model(self, state):
        model = Net(1, 1)
        nn.init.constant_(model.weight, float(Path(self.start).read_text()))
        return model

    def loss(self, model, batch):
        with open(self.log, "a") as file:
            file.write(".")
        return error(model(batch[0]), batch[1])
"""


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Imports the user's module afresh, and fits its task into the same folder."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in {"line.py": SOURCE, "slope.txt": "2", "start.pth": "0", "log.txt": ""}.items():
        (tmp_path / name).write_text(text)

    def run():
        monkeypatch.delitem(sys.modules, "line", raising=False)
        module = importlib.import_module("line")
        task = module.Line(str(tmp_path / "start.pth"), tmp_path / "log.txt")
        fit(task, {"epochs": 1}, folder=tmp_path / "run")
        return fit(task, {"epochs": 1}, folder=tmp_path / "run")

    return run


@pytest.mark.parametrize(
    "name, old, new, named",
    [
        ("slope.txt", "2", "-2", "rows .* for train have changed"),
        ("start.pth", "0", "1", r"task.start \(.*start.pth\) has changed"),
        ("line.py", "square()", "abs()", "error has changed"),
        ("line.py", "OFFSET = 0.0", "OFFSET = 1.0", "Net.forward has changed"),
    ],
)
def test_changed_rows_files_or_code_are_refused_until_the_change_is_accepted(call, tmp_path, name, old, new, named):
    first = call()
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    with pytest.raises(SettingError, match=f"{named}.*Choose another folder, or delete .*fingerprints.json"):
        call()
    (tmp_path / "run/fingerprints.json").unlink()
    assert call().history == first.history


def test_comments_other_code_and_the_runs_own_log_are_no_change(call, tmp_path):
    first = call()
    (tmp_path / "line.py").write_text(f"# A comment.\n\ndef unused(): ...\n{SOURCE}")
    assert call().history == first.history
