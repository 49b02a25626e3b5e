"""`sweeps.load` builds a model from the code that trained it."""

import importlib
import pickle
import shutil
import sys

import pytest

import sweeps
from tests.support import sweep_inline, write_space
from tests.trainables.export.quick import short_timings, without_pt2  # noqa: F401

TASK = """
from dataclasses import dataclass
from toy import Toy
import layers

@dataclass(frozen=True)
class Scaled(Toy):
    def model(self, state):
        return layers.Scaled(self.width)
"""
LAYERS = """
from toy import Net

class Scaled(Net):
    factor = {}
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("scaled", "layers"):
        sys.modules.pop(name, None)


def swept(home, factor, *words):
    space = write_space(home, task={"_target_": "scaled.Scaled"}, trials=1, train={"epochs": 1})
    (home / "scaled.py").write_text(TASK)
    (home / "layers.py").write_text(LAYERS.format(factor))
    return sweeps.load(sweep_inline(space, *words, results=home.parent / f"results-{factor}"))


def test_unchanged_code_gives_the_users_own_class(tmp_path):
    model = swept(tmp_path / "a", 1).model
    assert type(model) is importlib.import_module("layers").Scaled
    assert pickle.loads(pickle.dumps(model)).factor == 1


@pytest.mark.usefixtures("without_pt2")
def test_an_edit_or_a_deletion_changes_no_model_and_the_user_still_imports_the_edit(tmp_path):
    result = swept(tmp_path / "a", 1, "pruning=oneshot")
    (tmp_path / "a/layers.py").write_text(LAYERS.format(22))
    del sys.modules["layers"]
    assert (result.model.factor, result.pruned_model.factor) == (1, 1)
    assert importlib.import_module("layers").Scaled.factor == 22
    assert sweeps.load(result.folder, code=tmp_path / "a").model.factor == 22
    (tmp_path / "a/layers.py").write_text(LAYERS.format(1))  # the file is as it was, but not the imported module
    assert result.model.factor == 1
    shutil.rmtree(tmp_path / "a")
    assert result.model.factor == 1


def test_sweeps_whose_modules_share_their_names_each_get_their_own(tmp_path):
    results = [swept(tmp_path / "a", 1), swept(tmp_path / "b", 22), swept(tmp_path / "b", 333)]
    assert importlib.import_module("layers").Scaled.factor == 333, "each sweep has read the helper anew"
    assert [result.model.factor for result in results * 2] == [1, 22, 333] * 2
