"""Whole sweeps, on the real stages and training, in this process."""

import json
from collections import Counter

import optuna
import pytest
import safetensors.torch
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage

import sweeps
from sweeps import SweepError
from sweeps.results.trial import Run, Trial
from sweeps.scheduling.progress import ProgressScale
from sweeps.search.curves import TrialSummary
from tests import toy
from tests.support import InlinePool, curve, read_csv, read_json, sweep_inline, write_space
from trainables import SettingError
from trainables.data.parts import load_data
from trainables.data.settings import FoldSettings
from trainables.settings import Objective


def states(folder):
    return Counter(row["state"] for row in read_csv(folder / "trials.csv"))


def loss_of(file, width, part="val", fold=0, **folds):
    """Loaded as a user would, without this project's help."""
    model = toy.Net(width)
    model.load_state_dict(safetensors.torch.load_file(file), strict=True)
    data = load_data(toy.Toy(), FoldSettings(**folds)).fold(fold).sets[part]
    x, y = data.dataset[data.indices]
    return pytest.approx(torch.nn.functional.cross_entropy(model.eval()(x), y).item(), rel=1e-5)


def test_a_nan_trial_ends_at_once_and_never_wins(tmp_path):
    folder = sweep_inline(write_space(tmp_path, task={"width": 32, "fault": "nan", "fault_width": 32}))
    rows = read_csv(folder / "trials.csv")
    assert (rows[0]["state"], rows[0]["epochs"], rows[0]["score"]) == ("diverged", "1", "")
    assert read_json(folder / "summary.json")["best"]["settings"]["task.width"] < 32


def test_the_saved_winner_of_a_run_that_peaks_early_reproduces_its_scores(tmp_path):
    folder = sweep_inline(write_space(tmp_path, task={"fault": "worsen", "fault_step": 13}), "stopping=none")
    best = read_json(folder / "summary.json")["best"]
    losses, width = curve(folder, best["trial"]), best["settings"]["task.width"]
    assert best["score"] == min(losses[:3]) < losses[-1]
    assert best["score"] == loss_of(folder / "best/model.safetensors", width)
    assert best["test_score"] == loss_of(folder / "best/model.safetensors", width, "test")


def test_a_sweep_in_which_all_diverge_has_no_winner(tmp_path):
    with pytest.raises(SweepError, match=r"No trial completed \(6 diverged\)"):
        sweep_inline(write_space(tmp_path, task={"fault": "nan"}))


@pytest.mark.parametrize("rule", ["halving", "asha", "median"])
def test_stopped_trials_are_pruned_in_optuna_with_their_curves_and_counts_agree(tmp_path, rule):
    folder = sweep_inline(write_space(tmp_path), "trials=14", f"stopping={rule}", pool=InlinePool(slots=2))
    rows = read_csv(folder / "trials.csv")
    study = optuna.load_study(
        study_name=None, storage=JournalStorage(JournalFileBackend(str(folder / "optuna.journal")))
    )
    assert states(folder) == read_json(folder / "summary.json")["counts"]
    assert states(folder)["stopped"] >= 4 and states(folder)["complete"] >= 2 and rows[0]["state"] == "complete"
    for row, trial in zip(rows, study.trials, strict=True):
        assert trial.state.name == {"stopped": "PRUNED", "complete": "COMPLETE"}[row["state"]]
        assert len(trial.intermediate_values) == int(row["epochs"])
        assert min(trial.intermediate_values.values()) == float(row["score"])


def test_trials_are_judged_at_equal_examples_whatever_their_batch_size_and_interval(tmp_path):
    space = write_space(
        tmp_path,
        train={"val_steps": 5, "batch_size": 8},
        search={"train.batch_size": [4, 8, 20], "train.lr": {"low": 1e-4, "high": 0.1}},
    )
    asked = []
    pool = InlinePool(on_event=lambda job, event: asked.append((job.pauses, event)))
    folder = sweep_inline(space, "trials=10", pool=pool)
    marks = {mark for pauses, _ in asked for mark in pauses}
    stopped = [row for row in read_csv(folder / "trials.csv") if row["state"] == "stopped"]
    assert len({row["train.batch_size"] for row in stopped}) > 1
    assert all(
        any(0 <= round(float(row["epochs"]) * 120) - mark < int(row["train.batch_size"]) for mark in marks)
        for row in stopped
    )


def test_inactive_values_appear_nowhere_and_impossible_combinations_cost_no_training(tmp_path):
    search = {
        "train.optimizer": ["adamw", "sgd"],
        "train.momentum": {"low": 0.5, "high": 0.9, "when": {"train.optimizer": "sgd"}},
    }
    space = write_space(
        tmp_path,
        search=search | {"task.width": [8, 12, 16], "task.heads": [1, 3, 8]},
        constraints=["task.width % task.heads == 0"],
    )
    folder = sweep_inline(space, "trials=14", "train.epochs=1", pool=(pool := InlinePool()))
    trained = [job for job in pool.jobs if job.kind == "train"]
    assert all(job.setup.program["width"] % job.setup.program["heads"] == 0 for job in trained)
    assert all(("momentum" in job.setup.train) == (job.setup.train["optimizer"] == "sgd") for job in trained)
    rows = read_csv(folder / "trials.csv")
    assert {(row["train.optimizer"], bool(row["train.momentum"])) for row in rows} == {("adamw", False), ("sgd", True)}


def test_the_sampler_learns_to_avoid_running_out_of_memory(tmp_path):
    space = write_space(
        tmp_path,
        task={"fault": "memory", "fault_width": 40},
        search={"task.width": {"low": 4, "high": 100}, "train.lr": {"low": 0.001, "high": 0.03}},
    )
    rows = read_csv(sweep_inline(space, "trials=30", "train.epochs=2", "stopping=none") / "trials.csv")
    failed = [row["state"] == "failed" for row in rows]
    assert all(row["reason"].startswith("out of memory") for row in rows if row["state"] == "failed")
    assert sum(failed[:8]) >= 2
    assert sum(failed[15:]) <= 4  # chance alone would fail 9 or 10 of these 15


@pytest.mark.parametrize(("step", "trials"), [(1, 0), (3, 3)])
def test_a_bug_that_fails_every_trial_ends_the_sweep_early_with_the_users_traceback(tmp_path, step, trials):
    with pytest.raises(
        SweepError, match=r'(?s)^Traceback[^\n]*\n  File "[^"]*toy.py", line \d+, in after_update.*the user\'s own bug'
    ):
        sweep_inline(write_space(tmp_path, task={"fault": "bug", "fault_step": step}), "trials=50", "name=s")
    assert len(read_csv(tmp_path / "results/s/trials.csv")) == trials


def test_after_mending_that_bug_the_same_command_runs(tmp_path):
    space = write_space(tmp_path, task={"fault": "bug"})
    with pytest.raises(SweepError):
        sweep_inline(space)
    source = (tmp_path / "toy.py").read_text()
    (tmp_path / "toy.py").write_text(source.replace('raise IndexError("the user\'s own bug")', "pass"))
    assert set(states(sweep_inline(space))) == {"complete", "stopped"}


@pytest.mark.parametrize("sampler", ["tpe", "grid", "random"])
def test_a_space_of_six_points_is_trained_six_times(tmp_path, capsys, sampler):
    space = write_space(
        tmp_path, search={"task.width": [8, 16, 32], "train.lr": [0.003, 0.01]}, task={"trace": str(tmp_path / "trace")}
    )
    rows = read_csv(sweep_inline(space, "trials=20", f"sampler={sampler}") / "trials.csv")
    assert len({(row["task.width"], row["train.lr"]) for row in rows}) == len(rows) == 6
    assert Counter(line.split()[0] for line in (tmp_path / "trace").read_text().splitlines()) == {
        "data": 1,
        "train": 6 + 1,
    }  # and the first batch
    assert "space is used up" in capsys.readouterr().out


def test_a_misspelt_metric_is_refused_before_any_trial(tmp_path):
    with pytest.raises(SettingError, match="Did you mean 'val/accuracy'"):
        sweep_inline(write_space(tmp_path), "objective=val/acuracy", "objective.mode=max", "name=s")
    assert read_csv(tmp_path / "results/s/trials.csv") == []


def test_a_budget_of_epochs_is_used_but_not_exceeded(tmp_path):
    rows = read_csv(sweep_inline(write_space(tmp_path, trials=None), "budget.epochs=60") / "trials.csv")
    assert 45 <= sum(float(row["epochs"]) for row in rows) <= 60
    assert len(rows) > 60 / 9


def test_a_budget_of_time_ends_the_sweep_with_a_winner_and_is_not_granted_twice(tmp_path):
    space = write_space(tmp_path, trials=None, task={"step_seconds": 0.005})
    rows = read_csv((folder := sweep_inline(space, f"budget.hours={5 / 3600}")) / "trials.csv")
    assert len(rows) > 3
    assert sum(float(row["seconds"]) for row in rows) < 5.5
    again = read_csv(sweep_inline(space, f"budget.hours={2 / 3600}") / "trials.csv")
    assert [row["epochs"] for row in again] == [row["epochs"] for row in rows]
    assert read_json(folder / "summary.json")["best"]["state"] == "complete"


def test_folds_work_with_search_and_stopping(tmp_path):
    folder = sweep_inline(
        write_space(tmp_path), "folds.count=3", "trials=9", "train.schedule=plateau", pool=(pool := InlinePool(slots=2))
    )
    best = read_json(folder / "summary.json")["best"]
    width, runs = best["settings"]["task.width"], read_json(folder / f"trials/{best['trial']:04d}/trial.json")["runs"]
    scores = [run["result"]["score"] for run in runs]
    assert scores == [
        loss_of(folder / f"best/fold-{fold}/model.safetensors", width, fold=fold, count=3) for fold in range(3)
    ]
    assert (best["score"], best["score_std"]) == pytest.approx(
        (sum(scores) / 3, torch.tensor(scores).std().item()), rel=1e-4
    )
    assert best["test_score"] == loss_of(folder / "best/model.safetensors", width, "test", count=3)
    rows = read_csv(folder / "trials.csv")
    assert {row["epochs"] for row in rows if row["state"] == "complete"} == {"27"}
    assert states(folder)["stopped"] >= 4 and rows[best["trial"]]["state"] == "complete"
    tested, out_of_fold = (read_csv(folder / "best" / name) for name in ("test_predictions.csv", "out_of_fold.csv"))
    assert sorted(int(row["row"]) for row in tested + out_of_fold) == list(range(200))
    assert [job.fold for job in pool.jobs if job.label == "trial 0"] == [0, 1, 2]
    models = [sweeps.load(folder).model.__class__(width) for _ in range(3)]
    for fold, model in enumerate(models):
        model.load_state_dict(safetensors.torch.load_file(folder / f"best/fold-{fold}/model.safetensors"))
    x = load_data(toy.Toy(), FoldSettings()).source.dataset[int(tested[0]["row"])][0]
    assert float(tested[0]["prediction_1"]) == pytest.approx(sum(model(x)[1].item() for model in models) / 3, abs=1e-5)


def test_the_winner_is_the_finalist_with_the_best_mean_on_fresh_seeds(tmp_path):
    folder = sweep_inline(
        write_space(tmp_path), "finalists=2", "finalist_seeds=3", "objective=val/accuracy", pool=(pool := InlinePool())
    )
    summary = read_json(folder / "summary.json")
    finalists = summary["confirmation"]["finalists"]
    assert 0 in {one["trial"] for one in finalists}
    assert summary["best"]["confirmed_score"] == pytest.approx(max(sum(one["scores"]) / 3 for one in finalists))
    assert Counter(job.seed for job in pool.jobs if "seed" in job.label) == dict.fromkeys((1, 2, 3), len(finalists))
    assert [job.kind for job in pool.jobs].count("export") == 1


def test_several_objectives_give_a_pareto_front(tmp_path):
    space = write_space(tmp_path, objective=[{"metric": "val/loss"}, {"metric": "parameters"}])
    folder = sweep_inline(space, "trials=9", "train.epochs=2")
    points = {
        int(row["trial"]): (float(row["score"]), float(row["parameters"])) for row in read_csv(folder / "trials.csv")
    }
    front = [
        n for n, (a, b) in points.items() if not any((c, d) != (a, b) and c <= a and d <= b for c, d in points.values())
    ]
    assert read_json(folder / "summary.json")["pareto"] == sorted(front, key=points.get)


FRONT_SEARCH = {"train.lr": {"low": 1e-4, "high": 0.03, "log": True}, "task.width": [2, 32]}


@pytest.mark.parametrize("second", ["parameters", "bytes"])
def test_with_two_objectives_trials_are_stopped_and_the_front_is_that_of_full_training(tmp_path, second):
    space = write_space(tmp_path, objective=["val/loss", second], search=FRONT_SEARCH, sampler="random", finalists=0)
    folder = sweep_inline(space, "trials=10", "train.epochs=6")
    front = read_json(folder / "summary.json")["pareto_points"]
    rows = read_csv(folder / "trials.csv")
    assert sum(float(row["epochs"]) for row in rows) <= 42 and len(front) == 2

    # A sweep that was stored before such trials could be stopped goes on by training all of them fully.
    (folder / "sweep.json").write_text(json.dumps(read_json(folder / "sweep.json") | {"stops_for_front": False}))
    sweep_inline(space, "trials=10", "train.epochs=6")
    assert {row["state"] for row in read_csv(folder / "trials.csv")} == {"complete"}
    assert read_json(folder / "summary.json")["pareto_points"] == front


def test_other_objectives_are_those_of_the_best_checkpoint_so_far_and_time_is_that_of_a_whole_run():
    def report(epoch, score, loss, recall):
        metrics = {"val/loss": loss, "val/recall": recall}
        return {"examples": epoch, "seconds": 3.0 * epoch, "score": score, "metrics": metrics, "warm": True}

    history = [report(1, 0.9, 0.9, 0.1) | {"costs": {"bytes": 70}}, report(2, 0.5, 0.5, 0.4), report(3, 0.5, 0.6, 0.8)]
    objectives = tuple(Objective(metric=name) for name in ("val/loss", "val/recall", "bytes", "seconds"))
    summary = TrialSummary(1, {})
    ProgressScale(folds=1, total_examples=4).update(summary, Trial(1, {}, runs=[Run(history)]), objectives)
    assert summary.other_costs == [(0.25, (-0.1, 70, 12)), (0.5, (-0.4, 70, 12)), (0.75, (-0.4, 70, 12))]


def test_a_sweep_starts_from_anothers_winner(tmp_path):
    space = write_space(tmp_path, search={"train.lr": {"low": 1e-3, "high": 0.1, "log": True}})
    first = sweep_inline(space, "trials=2")
    second = sweep_inline(space, f"train.init_from={first}", "train.score_before=true", "trials=1")
    assert curve(second, 0)[0] == read_json(first / "summary.json")["best"]["score"]


def test_a_warm_start_makes_the_first_suggestions_better(tmp_path):
    space = write_space(
        tmp_path, search={"train.lr": {"low": 1e-7, "high": 0.1, "log": True}}, stopping="none", train={"epochs": 3}
    )
    earlier = sweep_inline(space, "trials=12", "seed=1")
    cold, warm = (
        sum(float(row["score"]) for row in read_csv(sweep_inline(space, *words) / "trials.csv"))
        for words in (["name=cold"], ["name=warm", f"warm_start={earlier}"])
    )
    assert warm < cold - 0.2
