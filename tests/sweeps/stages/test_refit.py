"""`refit=true`: the winner, trained on the validation rows too."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import InlinePool, configure, read_json, sweep_inline, write_space
from tests.toy import Net
from trainables import SettingError


def same_weights(first, second):
    first, second = (load_file(folder / "model.safetensors") for folder in (first, second))
    return all(torch.equal(first[name], second[name]) for name in first)


def test_a_refit_sees_all_rows_for_the_winners_epochs_and_follows_the_winner(tmp_path):
    space, seen = write_space(tmp_path, trials=1, train={"epochs": 3}), []
    folder = sweep_inline(space)
    assert not (folder / "refit").exists()
    best = (folder / "best/model.safetensors").read_bytes()

    pool = InlinePool(on_event=lambda job, event: seen.extend(event.content if event.kind == "reports" else ()))
    assert sweep_inline(space, "refit=true", pool=pool) == folder
    epochs = read_json(folder / "trials/0000/trial.json")["runs"][0]["result"]["best_epoch"]
    assert seen[-1]["examples"] == 160 * epochs  # of 200 rows, 40 are for the test
    assert (folder / "best/model.safetensors").read_bytes() == best
    assert not same_weights(folder / "best", folder / "refit")
    Net(16).load_state_dict(load_file(folder / "refit/model.safetensors"))
    exported, summary = read_json(folder / "refit/export.json"), read_json(folder / "summary.json")
    assert summary["refit"] == {"trial": 0, "epochs": epochs, "test_score": exported["test"]["test/loss"]}
    assert exported["checks"]["model.safetensors"]["outcome"] == "same"

    sweep_inline(space, "refit=true", pool=(pool := InlinePool()))
    assert [job.kind for job in pool.jobs] == ["check"]
    sweep_inline(space, "also={train.lr:0.03}")
    assert read_json(folder / "summary.json")["best"]["trial"] == 1
    assert not (folder / "refit").exists() and "refit" not in read_json(folder / "summary.json")


def test_with_folds_the_refit_is_the_model_of_best(tmp_path):
    folder = sweep_inline(write_space(tmp_path, trials=1, train={"epochs": 1}), "folds.count=2", "refit=true")
    assert same_weights(folder / "best", folder / "refit") and not (folder / "refit/fold-0").exists()


def test_a_refit_that_would_change_nothing_is_refused_before_any_trial(tmp_path):
    space, pool = write_space(tmp_path), InlinePool()
    with pytest.raises(SettingError, match="refit=true would have no effect"):
        sweep_inline(space, "refit=true", "folds.val_fraction=0", "objective=train/loss", pool=pool)
    assert [job.kind for job in pool.jobs] == ["check"]
    with pytest.raises(SettingError, match="refit"):
        configure(space, "refit=true", "pruning.sparsity=choice(0.5,0.8)")
