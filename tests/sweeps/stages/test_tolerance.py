"""A pruned level and a deployed file are within their tolerance by an interval."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy import stats

from sweeps.results.verdict import pruning_verdict
from tests.support import read_json, sweep_inline, write_space
from tests.trainables.export.quick import short_timings  # noqa: F401

PRUNING = "pruning=imp", "pruning.after=none", "pruning.sparsity=0.6", "pruning.rate=0.2"


def small_sweep(folder):
    return write_space(folder, task={"rows": 100, "width": 32}, train={"epochs": 3, "lr": 0.02}, search={}, trials=1)


def row_losses(folder, name):
    """On the 20 validation rows, without the product."""
    from toy import Net, Toy

    from trainables.data.parts import load_data
    from trainables.data.settings import FoldSettings

    x, y = load_data(Toy(rows=100), FoldSettings()).source.dataset[np.load(folder / "splits.npz")["val_0"]]
    model = Net(32)
    model.load_state_dict(load_file(folder / name / "model.safetensors"))
    return torch.nn.functional.cross_entropy(model(x), y, reduction="none").detach().numpy()


def test_a_level_that_is_within_the_tolerance_only_by_its_score_is_named_and_not_chosen(tmp_path):
    space = small_sweep(tmp_path)
    folder = sweep_inline(space, *PRUNING, "pruning.tolerance_abs=0.03")
    summary = read_json(folder / "summary.json")
    chosen = summary["pruning"]
    assert chosen["within_tolerance"] and chosen["score"] - chosen["dense_score"] < chosen["worst_loss"] <= 0.03
    assert chosen["sparser"]["sparsity"] > chosen["sparsity"] and chosen["sparser"]["worst_loss"] > 0.03

    # The product pairs the 20 rows into 10 parts, so its estimate of their spread is another, good to about a quarter.
    losses = row_losses(folder, "pruned") - row_losses(folder, "best")
    reach = stats.t.isf(0.05 / 5, 9) * stats.sem(losses)
    assert chosen["worst_loss"] - losses.mean() == pytest.approx(reach, rel=0.5)

    advised = next(line for line in pruning_verdict(summary) if "accept that risk" in line).split()[-1]
    accepted = read_json(sweep_inline(space, *PRUNING, advised) / "summary.json")["pruning"]
    assert accepted["within_tolerance"] and accepted["sparsity"] >= chosen["sparser"]["sparsity"]

    (folder / "sweep.json").write_text(json.dumps(read_json(folder / "sweep.json") | {"judges_rows": False}))
    old = read_json(sweep_inline(space, *PRUNING, "pruning.tolerance_abs=0.03") / "summary.json")["pruning"]
    assert old["sparsity"] == chosen["sparser"]["sparsity"] and "worst_loss" not in old


def test_a_file_that_is_within_the_tolerance_only_by_its_score_is_not_deployed(tmp_path):
    space = small_sweep(tmp_path)
    words = "deploy=smallest", "deploy.precisions=fp32", "pruning=channels", "pruning.after=none"
    words += "pruning.schedule=oneshot", "pruning.sparsity=0.75"
    folder = sweep_inline(space, *words, "deploy.tolerance_abs=1")
    wide = read_json(folder / "summary.json")["deploy"]
    loss = wide["chosen"]["score"] - wide["best_score"]
    assert wide["chosen"]["sparsity"] > 0 and 0 < loss < wide["worst_loss"] and not wide["unsure"]
    # The file computes what the level does, so both have the same bound.
    assert wide["worst_loss"] == pytest.approx(read_json(folder / "summary.json")["pruning"]["worst_loss"], rel=1e-3)

    between = f"deploy.tolerance_abs={(loss + wide['worst_loss']) / 2}"
    tight = read_json(sweep_inline(space, *words, between) / "summary.json")["deploy"]
    assert (tight["chosen"]["sparsity"], tight["unsure"]) == (0, 1)
