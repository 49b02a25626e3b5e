"""Every built-in task, on two DDP workers and through a pruning level."""

import pytest

import sweeps
from tests.support import read_json

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("warm_slots")]

SHORT = {
    "trials": 1,
    "workers": 2,
    "train.steps": 3,
    "train.val_steps": 3,
    "train.warmup_epochs": None,
    "train.warmup_steps": None,
    "train.warmup_start": None,
    "train.score_before": False,
}
SMALL = {
    "forecast": {"task.context": 64, "task.horizon": 16, "task.val_windows": 64, "task.blocks": 1},
    "vit": {"task.blocks": 1},
}


@pytest.mark.parametrize("space", ["forecast", "vit", "operator", "reconstruct", "variants", "pfn"])
def test_a_built_in_space_runs_on_two_workers_and_is_pruned(space, tmp_path):
    pruning = {"pruning": "oneshot", "pruning.sparsity": 0.5}
    result = sweeps.sweep(space, SHORT, SMALL.get(space, {}), pruning, {"tracking.uri": "none"}, results=tmp_path)
    dense, pruned = result.pruning.itertuples()
    assert dense.score == pytest.approx(result.summary["best"]["score"], rel=1e-5)
    assert pruned.nonzeros < 0.7 * dense.nonzeros
    for part in ("best", "pruned"):
        checks = read_json(f"{result.folder}/{part}/export.json")["checks"]
        assert checks and {check["outcome"] for check in checks.values()} <= {"same", "left_out"}, checks
    assert not [note for note in result.summary["notes"] if "failed" in note]
