"""`trainables.prune`, and the `load.py` that a sweep writes beside a pruned model."""

import ast
import sys

import pytest
import torch
from torch.nn import functional as F

import trainables
from tests.trainables.export.quick import short_timings  # noqa: F401
from tests.trainables.small import Net, Small, rows
from trainables import SettingError
from trainables.pruning.loader import loader_source

TRAIN = {"epochs": 3, "lr": 0.03, "batch_size": 16}


def test_the_sparsest_level_within_the_tolerance_is_returned_with_its_score():
    pruned = trainables.prune(Small(), {"preset": "channels", "tolerance": 100}, TRAIN)
    assert [(one.level, one.sparsity) for one in pruned.levels] == [(0, 0.0), (1, 0.25), (2, 0.5), (3, 0.75)]
    x, y = rows(21, seed=1)
    assert pruned.within_tolerance and pruned.model.head.in_features == 3
    assert F.cross_entropy(pruned.model(x), y).item() == pytest.approx(pruned.levels[-1].score) == pruned.score


def test_a_checkpoint_is_cut_as_it_is_and_a_chain_stops_outside_the_tolerance():
    dense = trainables.fit(Small(), TRAIN | {"epochs": 20})
    settings = {"schedule": "linear", "rate": 0.45, "sparsity": 0.95, "after": "none", "stop_early": True}
    pruned = trainables.prune(Small(), settings | {"tolerance": 0}, checkpoint=dense.model)
    assert pruned.levels[0].score == pytest.approx(dense.score) and len(pruned.levels) < 4
    assert pruned.levels[-1].score > dense.score and not pruned.within_tolerance
    kept = pruned.model.head.weight != 0
    assert torch.equal(pruned.model.head.weight[kept], dense.model.head.weight[kept]) and not kept.all()


def test_a_folder_resumes_shares_levels_and_refuses_another_task(tmp_path):
    first = trainables.prune(Small(), "oneshot", TRAIN, folder=tmp_path)
    written = {file: file.stat().st_mtime_ns for file in tmp_path.glob("0*/best-*")}
    other = trainables.prune(Small(), {"preset": "oneshot", "sparsity": 0.5}, TRAIN, folder=tmp_path)
    assert other.levels[0].score == first.levels[0].score and len(list(tmp_path.glob("0*"))) == 3
    assert {file: file.stat().st_mtime_ns for file in written} == written
    with pytest.raises(SettingError, match="other settings"):
        trainables.prune(Small(size=30), "oneshot", TRAIN, folder=tmp_path)


@pytest.mark.parametrize(
    ("task", "arguments", "message"),
    [
        (Small(), {"pruning": "chanels"}, "Did you mean 'channels'"),
        (Small(), {"pruning": {"preset": "oneshot", "rate": 0.5}}, "pruning.rate would have no effect"),
        (Small(kind="split"), {"checkpoint": Net()}, "may have seen the rows"),
    ],
)
def test_bad_arguments_are_refused(task, arguments, message):
    with pytest.raises(SettingError, match=message):
        trainables.prune(task, **arguments)


def test_the_loader_imports_nothing_of_this_project():
    nodes = list(ast.walk(ast.parse(loader_source("model.sparse.safetensors"))))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    assert modules - set(sys.stdlib_module_names) == {"torch", "safetensors"}
