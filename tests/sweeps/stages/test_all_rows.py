"""With folds, what is pruned and deployed has trained on the rows that `best/` has."""

import numpy as np
import pytest
import torch
import yaml

import sweeps
from tests.support import InlinePool, read_json, sweep_inline, write_space
from tests.trainables.export.quick import one_onnx_registry, short_timings  # noqa: F401

REGIMES = '''
from dataclasses import dataclass
import torch
from torch import nn
from torch.utils.data import TensorDataset
from trainables import Rows, Task

def rows():
    """Each stretch of 60 rows has a regime of its own, with its own target. The test rows have all four."""
    regime = torch.cat([torch.arange(240) // 60, torch.arange(60) % 4])
    x = torch.eye(4)[regime] + 0.01 * torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    return x, torch.tensor([1.0, -1.0, 2.0, -2.0])[regime]

@dataclass(frozen=True)
class Regimes(Task):
    def data(self):
        return Rows(TensorDataset(*rows()), times=range(300), test=0.2)
    def model(self, state):
        return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0))
    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])
'''
GOOD = 0.05
"""A model that has never seen one of the regimes errs by about 1 on the test rows."""


@pytest.fixture
def space(tmp_path):
    (tmp_path / "regimes.py").write_text(REGIMES)
    # One validation, at the end, so that no fold keeps an early checkpoint for a regime that it cannot know.
    content = {
        "task": {"_target_": "regimes.Regimes"},
        "train": {"epochs": 12, "lr": 0.03, "batch_size": 32, "val_steps": 10_000},
        "folds": {"count": 2},
        "trials": 1,
    }
    (tmp_path / "regimes.yaml").write_text(yaml.safe_dump(content))
    return tmp_path / "regimes.yaml"


def error_on_test(predict):
    names = {}
    exec(REGIMES.partition("@dataclass")[0], names)
    x, y = (tensor[240:] for tensor in names["rows"]())
    with torch.no_grad():
        return float(np.mean((np.asarray(predict(x)) - y.numpy()) ** 2))


@pytest.mark.parametrize("after", ["finetune", "rewind_weights", "none"])
def test_the_pruned_model_knows_the_rows_that_its_fold_held_out(space, after, capsys):
    words = [
        "pruning=imp",
        "pruning.sparsity=0.1",
        "pruning.rate=0.06",
        "pruning.tolerance=9",
        f"pruning.after={after}",
    ]
    folder = sweep_inline(space, *words)
    summary = read_json(folder / "summary.json")
    pruned = summary["pruning"]
    assert pruned["level"] == 2 and pruned["dense_score"] > 10 * GOOD
    assert pruned["test_score"] == pytest.approx(error_on_test(sweeps.load(folder).pruned_model), rel=1e-4)
    assert pruned["test_score"] < GOOD
    assert pruned["dense_test_score"] == summary["best"]["test_score"]
    assert "on all rows, as best/ was" in capsys.readouterr().out
    sweep_inline(space, *words, pool=(pool := InlinePool()))
    assert [job.kind for job in pool.jobs] == ["check"]


def test_levels_on_all_rows_can_rewind_to_a_step_after_the_dense_runs_best(tmp_path):
    task = {"fault": "worsen", "fault_step": 4}
    space = write_space(tmp_path, task=task, train={"epochs": 4}, folds={"count": 2}, trials=1)
    folder = sweep_inline(space, "pruning=oneshot", "pruning.after=rewind_weights", "pruning.rewind_step=10")
    dense = [read_json(file) for file in folder.glob("pruning/levels/00-*/result.json")]
    assert sorted(run["best_epoch"] for run in dense) == [1, 2]  # 3 updates on the fold, and 10 on all rows
    assert read_json(folder / "summary.json")["pruning"]["on_all_rows"]


@pytest.mark.parametrize("words", [["pruning=none"], ["pruning=channels", "pruning.schedule=oneshot"]])
def test_so_does_the_deployed_file(space, words):
    import onnxruntime

    folder = sweep_inline(space, "deploy=smallest", "deploy.tolerance=9", *words)
    deployed = read_json(folder / "summary.json")["deploy"]
    session = onnxruntime.InferenceSession(str(folder / "deploy/model.onnx"))
    error = error_on_test(lambda x: session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])
    assert error == pytest.approx(deployed["chosen"]["test_score"], rel=1e-3) and error < GOOD
    assert deployed["chosen"]["bytes"] == (folder / "deploy/model.onnx").stat().st_size
    assert deployed["dense"]["score"] > 10 * GOOD > 10 * deployed["dense"]["test_score"]
