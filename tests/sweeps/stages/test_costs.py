"""Parameters, bytes and latency as objectives and in constraints. The toy model has 11 * width + 2 parameters."""

import pytest

from sweeps.identity import sweep_name
from sweeps.scheduling import trials
from tests.support import InlinePool, configure, read_csv, read_json, sweep_inline, write_space
from trainables import SettingError

WIDTHS = {"task.width": {"low": 4, "high": 200}, "train.lr": {"low": 1e-3, "high": 0.1, "log": True}}
SHORT = {"train": {"epochs": 1}, "stopping": "none"}


def trained_widths(pool):
    return [job.setup.program["width"] for job in pool.jobs if job.kind == "train"]


def test_costs_are_objectives_without_pruning_and_the_front_is_printed_with_its_values(tmp_path, capsys):
    objective = ["val/loss", "parameters", "bytes", "latency_ms"]
    folder = sweep_inline(write_space(tmp_path, objective=objective, search={"task.width": [2, 16, 100]}))
    rows, summary, shown = read_csv(folder / "trials.csv"), read_json(folder / "summary.json"), capsys.readouterr().out
    assert [float(row["parameters"]) for row in rows] == [11 * int(row["task.width"]) + 2 for row in rows]
    assert all(float(row["latency_ms"]) > 0 for row in rows)
    assert float(rows[summary["best"]["trial"]]["bytes"]) == (folder / "best/model.safetensors").stat().st_size
    assert len(summary["pareto"]) > 1
    for row in (rows[number] for number in summary["pareto"]):
        loss, parameters = float(row["score"]), float(row["parameters"])
        assert f"trial {row['trial']}: val/loss {loss:.5g}, parameters {parameters:,.0f}, bytes" in shown


@pytest.mark.parametrize("sampler", ["tpe", {"_target_": "optuna.samplers.RandomSampler"}])
def test_a_point_that_costs_too_much_is_neither_trained_nor_counted(tmp_path, sampler):
    space = write_space(tmp_path, search=WIDTHS, constraints=["parameters < 500"], sampler=sampler, **SHORT)
    folder = sweep_inline(space, pool=(pool := InlinePool(slots=2)))
    assert [row["state"] for row in read_csv(folder / "trials.csv")] == ["complete"] * 6
    assert max(trained_widths(pool)) <= 45 < max(job.setup.program["width"] for job in pool.jobs if job.kind == "costs")
    sweep_inline(space, pool=(pool := InlinePool()))
    assert [job.kind for job in pool.jobs] == ["check"]


def test_a_grid_holds_exactly_the_points_that_fit_and_measures_each_model_once(tmp_path):
    search, constraint = {"task.width": [16, 45, 46], "train.lr": [0.003, 0.03]}, "parameters <= 497 or train.lr > 0.01"
    sweep_inline(write_space(tmp_path, search=search, constraints=[constraint], **SHORT), pool=(pool := InlinePool()))
    assert sorted(trained_widths(pool)) == [16, 16, 45, 45, 46]
    assert sum(job.kind == "costs" for job in pool.jobs) == 3


def test_an_earlier_winner_that_breaks_a_new_limit_on_bytes_no_longer_wins(tmp_path):
    space = write_space(tmp_path, search={"task.width": [16, 200]})
    folder = sweep_inline(space, "stopping=none")
    assert read_json(folder / "summary.json")["best"]["searched"] == {"task.width": 200}
    size = (folder / "best/model.safetensors").stat().st_size
    for limit, width in ((f"bytes <= {size}", 200), (f"bytes < {size}", 16)):
        sweep_inline(space, "stopping=none", f"constraints=['{limit}']")
        assert read_json(folder / "summary.json")["best"]["searched"] == {"task.width": width}


def test_a_search_that_finds_no_other_point_that_fits_ends_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "MOST_MISSES", 5)
    space = write_space(tmp_path, search={"task.width": {"low": 100, "high": 900}}, constraints=["parameters < 500"])
    summary = read_json(sweep_inline(space) / "summary.json")
    assert summary["counts"] == {"complete": 1}
    assert "No more trials are started: 5 points in a row cost too much." in summary["notes"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["constraints=['parameters < 100']"], "trial 0, break the constraint 'parameters < 100', with parameters 178"),
        (["constraints=['latency_ms < 0']"], "trial 0, break the constraint 'latency_ms < 0', with latency_ms"),
        (["constraints=['bytes < 1e9']", "pruning.sparsity=interval(0.1,0.9)"], "constraint on bytes needs a search"),
        (["deploy.batch_size=8"], "deploy.batch_size would have no effect"),
    ],
)
def test_a_limit_that_cannot_be_kept_is_refused_before_any_training(tmp_path, words, message):
    pool = InlinePool()
    with pytest.raises(SettingError, match=message):
        sweep_inline(write_space(tmp_path), *words, pool=pool)
    assert not trained_widths(pool)


def test_latencies_of_different_batch_sizes_are_never_mixed_in_one_sweep(tmp_path):
    space = write_space(tmp_path, objective=["val/loss", "latency_ms"])
    assert sweep_name(configure(space)) != sweep_name(configure(space, "deploy.batch_size=8"))
