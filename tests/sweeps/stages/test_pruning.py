"""Pruning experiments as parts of a sweep."""

import math
from collections import Counter

import pytest
import safetensors.torch
import torch

import sweeps
from tests import toy
from tests.support import InlinePool, read_csv, read_json, sweep_inline, write_space
from tests.sweeps.stages.test_search import loss_of
from trainables import SettingError, load_sparse


@pytest.fixture
def space(tmp_path):
    return write_space(tmp_path, trials=2, search={"train.lr": [0.003, 0.03]}, train={"epochs": 4})


def test_the_sparsest_level_within_the_tolerance_is_chosen_and_exported_three_ways(space):
    folder = sweep_inline(
        space, "pruning=imp", "pruning.rate=0.5", "pruning.sparsity=0.98", "pruning.tolerance=0.1", "train.epochs=12"
    )
    rows, summary = read_csv(folder / "pruning.csv"), read_json(folder / "summary.json")
    chosen = summary["pruning"]
    assert list(rows[0])[:10] == [
        "trial",
        "schedule",
        "control",
        "seed",
        "level",
        "sparsity",
        "score",
        "nonzeros",
        "bytes",
        "latency_ms",
    ]
    assert float(rows[0]["score"]) == summary["best"]["score"]
    assert [int(row["nonzeros"]) - 18 for row in rows] == [160, 80, 40, 20, 10, 5, 3]
    within = [int(row["level"]) for row in rows if float(row["score"]) <= 1.1 * summary["best"]["score"]]
    assert chosen["sparser"]["sparsity"] == float(rows[max(within)]["sparsity"]) and max(within) < 6
    levels = [read_json(file)["result"]["reading"] for file in sorted(folder.glob("pruning/levels/*/level.json"))]
    errors = [math.dist(one["effects"], levels[0]["effects"]) for one in levels]
    # 2.625 is Student's t with 19 degrees of freedom, at 5% shared among six levels.
    sure = [number for number in within if levels[number]["score"] + 2.625 * errors[number] <= 1.1 * levels[0]["score"]]
    assert 0 < chosen["level"] == max(sure)
    assert (chosen["score"], chosen["test_score"]) == tuple(
        loss_of(folder / "pruned/model.safetensors", 16, part) for part in ("val", "test")
    )
    weights = safetensors.torch.load_file(folder / "pruned/model.safetensors")
    torch.testing.assert_close(load_sparse(folder / "pruned/model.sparse.safetensors"), weights, rtol=0, atol=0)
    x = torch.randn(5, 8)
    torch.testing.assert_close(
        torch.export.load(folder / "pruned/model.pt2").module()(x), sweeps.load(folder).pruned_model(x)
    )
    assert {row["layer"]: int(row["nonzeros"]) for row in read_csv(folder / "pruned/layers.csv")} == {
        name: int(w.count_nonzero()) for name, w in weights.items() if w.ndim > 1
    }
    assert (folder / "pruning.png").read_bytes().startswith(b"\x89PNG")


def test_schedules_seeds_and_controls_share_levels_also_with_a_later_experiment(space):
    sweep_inline(space)
    words = [
        "pruning=imp",
        "pruning.rate=0.25",
        "pruning.sparsity=0.5",
        "pruning.seeds=2",
        "pruning.controls=[random,reinit]",
    ]
    folder = sweep_inline(space, *words, "pruning.schedule=[iterative,linear]", pool=(pool := InlinePool(slots=3)))
    keys = [job.level.key for job in pool.jobs if job.kind == "level"]
    assert len(keys) == len(set(keys)) == 2 * (1 + 3 * 4)  # per seed: dense, and for each control 25%, 44%, 50% and 50%
    assert "train" not in {job.kind for job in pool.jobs}
    assert Counter(row["control"] for row in read_csv(folder / "pruning.csv")) == dict.fromkeys(
        ("none", "random", "reinit"), 14
    )
    sweep_inline(space, *words, "pruning.schedule=linear", pool=(pool := InlinePool()))
    assert "level" not in {job.kind for job in pool.jobs}
    assert len(list(folder.glob("pruning/imp-*/pruned/model.safetensors"))) == 2
    assert {row["schedule"] for row in read_csv(folder / "pruning.csv")} == {"linear"}


def test_a_schedule_can_end_at_its_first_level_outside_the_tolerance(space, capsys):
    words = [
        "pruning=imp",
        "pruning.rate=0.9",
        "pruning.sparsity=0.985",
        "pruning.after=finetune",
        "pruning.tolerance_abs=0",
    ]
    folder = sweep_inline(space, *words, "pruning.stop_early=true")
    assert [row["level"] for row in read_csv(folder / "pruning.csv")] == ["0", "1"]
    assert "No level is within the tolerance" in capsys.readouterr().out


def test_a_model_that_lost_channels_comes_as_a_program_instead_of_plain_weights(space):
    folder = sweep_inline(space, "pruning=channels", "pruning.tolerance=100")
    assert not (folder / "pruned/model.safetensors").exists()
    assert torch.export.load(folder / "pruned/model.pt2").state_dict["hidden.weight"].shape == (4, 8)
    assert sweeps.load(folder).pruned_model.head.in_features == 4


def test_a_users_checkpoint_is_pruned_without_a_search(space):
    torch.save(toy.Net(16).state_dict(), space.with_name("mine.pt"))
    folder = sweep_inline(
        space,
        "pruning=gradual",
        f"pruning.checkpoint={space.with_name('mine.pt')}",
        "train.held_out_unseen=true",
        pool=(pool := InlinePool()),
    )
    assert [job.kind for job in pool.jobs] == ["check", "level", "level", "export_pruned"]
    assert read_json(folder / "summary.json")["pruning"]["sparsity"] == 0.9


def test_pruning_settings_are_searched_against_non_zeros_and_share_the_dense_run(tmp_path):
    search = {"pruning.sparsity": {"low": 0.2, "high": 0.95}, "pruning.criterion": ["global", "lamp"]}
    space = write_space(
        tmp_path,
        search=search,
        pruning="oneshot",
        objective=[{"metric": "val/loss"}, {"metric": "nonzeros"}],
        train={"lr": 0.03},
    )
    folder = sweep_inline(space, "keep.best=1", pool=(pool := InlinePool(slots=2)))
    assert Counter(job.level.number for job in pool.jobs if job.kind == "level") == {0: 1, 1: 6}
    rows, summary = read_csv(folder / "trials.csv"), read_json(folder / "summary.json")
    assert all(float(row["nonzeros"]) == 178 - round(160 * float(row["pruning.sparsity"])) for row in rows)
    front = [rows[number] for number in summary["pareto"]]
    assert len(list(folder.glob("pruning/levels/*/best-*"))) == 1 + len(front)
    assert len(front) > 1
    assert [float(row["nonzeros"]) for row in front] == sorted((float(row["nonzeros"]) for row in front), reverse=True)
    assert summary["best"]["score"] == loss_of(folder / "best/model.safetensors", 16)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("pruning.exclude=tail", "selects nothing"),
        ("pruning.structure=groups", "prune_groups"),
        ("pruning.sparsity=0.999", "floors add up"),
    ],
)
def test_pruning_that_cannot_work_is_refused_before_the_search(space, word, message):
    with pytest.raises(SettingError, match=message):
        sweep_inline(space, "pruning=imp", word, pool=(pool := InlinePool()))
    assert [job.kind for job in pool.jobs] == ["check"]
