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
SPLIT = {"blocks": 1, "devices": 2, "heads": 2, "width": 16, "repeats": 1}
SMALL_TASKS = {
    "forecast": SPLIT | {"context": 64, "horizon": 16, "val_windows": 16, "curve_windows": 4, "rows": 2000},
    "vit": SPLIT,
    "operator": {"fourier_width": 8, "width": 16, "modes": 3},
    "reconstruct": {"width": 16, "depth": 1},
    "variants": {},  # in a smaller one, the embeddings, which are not pruned, would outweigh the rest
    "pfn": {"history": 24, "horizon": 8, "val_examples": 16, "conv_layers": 1},
}


@pytest.mark.parametrize("space", SMALL_TASKS)
def test_a_built_in_space_runs_on_two_workers_and_is_pruned(space, tmp_path):
    small = {f"task.{name}": value for name, value in SMALL_TASKS[space].items()}
    pruning = {"pruning": "oneshot", "pruning.sparsity": 0.5}
    result = sweeps.sweep(space, SHORT, small, pruning, {"tracking.uri": "none"}, results=tmp_path)
    dense, pruned = result.pruning.itertuples()
    assert dense.score == pytest.approx(result.summary["best"]["score"], rel=1e-5)
    assert pruned.nonzeros < 0.7 * dense.nonzeros
    for part in ("best", "pruned"):
        checks = read_json(f"{result.folder}/{part}/export.json")["checks"]
        assert {check["outcome"] for check in checks.values()} == {"same"}, checks
    assert "model.pt2" in checks
    assert not [note for note in result.summary["notes"] if "failed" in note]
