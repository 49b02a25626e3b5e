import itertools
import math
import shlex

import pytest

from sweeps.identity import sweep_name
from sweeps.reporting.advice import advise
from sweeps.reporting.importance import importances
from sweeps.reporting.snapshot import Snapshot
from tests.simulated import flat, simulated_records, simulated_trials
from tests.support import configure, read_csv, sweep_inline, write_space

LR = {"low": 1e-4, "high": 0.1, "log": True}


def bowl(values):
    return (math.log10(values["train.lr"]) + 2.5) ** 2


class Case:
    def __init__(self, folder, search, *words, **changes):
        self.space = write_space(folder, search=search, **changes)
        self.words = f"results={folder / 'results'}", *words
        self.config = configure(self.space, *self.words)

    def snapshot(self, score_of, count=40, seed=0, curve=flat):
        trials = simulated_trials(self.config, score_of, count, seed, curve)
        return Snapshot(*simulated_records(self.config, trials), trials)

    def advice(self, kind, *arguments, **options):
        return [one for one in advise(self.snapshot(*arguments, **options)) if one.kind == kind]

    def follow(self, advice):
        """The settings after pasting the overrides into a shell."""
        return configure(self.space, *self.words, *shlex.split(advice.overrides))


@pytest.mark.parametrize(
    ("key", "written", "sign", "expected"),
    [
        ("train.lr", LR, -1, (1e-4, 1.0, True)),
        ("train.lr", LR, 1, (1e-5, 0.1, True)),
        ("task.width", [8, 16, 32], -1, [8, 16, 32, 64]),
        ("task.width", [8, 16, 32], 1, [4, 8, 16, 32]),
        ("task.width", {"low": 8, "high": 32, "step": 8}, -1, (8, 48, False)),
        ("task.heads", {"low": 2, "high": 9}, 1, (1, 9, False)),
        ("task.dropout", {"low": 0.0, "high": 0.8}, -1, (0.0, 0.9, False)),
        ("task.dropout", {"low": 0.1, "high": 0.5}, 1, (0.0, 0.5, False)),
        ("train.beta1", {"low": 0.5, "high": 0.96}, -1, (0.5, 0.98, False)),
    ],
)
def test_a_winner_at_the_edge_gets_a_wider_legal_range_in_the_same_sweep(tmp_path, key, written, sign, expected):
    case = Case(tmp_path, {key: written}, task={"dropout": 0.3, "heads": 4})
    (advice,) = case.advice("edge", lambda values, _: sign * values[key])
    after = case.follow(advice)
    assert (after.space.choices(key) or after.space.bounds(key)) == expected
    assert all(map(after.feasible, after.space.examples()))
    assert (sweep_name(after), after.settings.trials) == (sweep_name(case.config), 60)


@pytest.mark.parametrize(
    ("key", "written", "sign", "constraints"),
    [
        ("task.dropout", {"low": 0.0, "high": 0.5}, 1, []),
        ("task.heads", {"low": 1, "high": 4}, 1, []),
        ("train.warmup_start", {"low": 0.0, "high": 1.0}, -1, []),
        ("task.width", [8, 16, 32], -1, ["task.width <= 32"]),
    ],
)
def test_an_edge_with_nothing_legal_beyond_it_is_not_mentioned(tmp_path, key, written, sign, constraints):
    case = Case(tmp_path, {key: written}, train={"warmup_steps": 2}, constraints=constraints)
    assert not case.advice("edge", lambda values, _: sign * values[key])


def test_a_wider_range_keeps_its_condition_and_raises_the_budget(tmp_path):
    momentum = {"low": 0.5, "high": 0.9, "when": {"train.optimizer": "sgd"}}
    search = {"train.optimizer": ["adamw", "sgd"], "train.momentum": momentum}
    case = Case(tmp_path, search, "budget.epochs=100", objective="val/accuracy")
    (advice,) = case.advice("edge", lambda values, _: values.get("train.momentum", 0.7))
    after = case.follow(advice)
    assert after.space.bounds("train.momentum") == (0.5, 0.95, False) and after.settings.budget.epochs == 150
    assert "train.momentum" not in after.space.active({"train.optimizer": "adamw", "train.momentum": 0.6})


def test_a_setting_without_effect_is_held_at_the_winners_value(tmp_path):
    labels = ["it's; $HOME", "<b>, =1+1"]
    case = Case(tmp_path, {"train.lr": LR, "task.label": labels, "task.width": [8, 16, 32]}, task={"label": labels[0]})
    snapshot = case.snapshot(lambda values, _: bowl(values) + 8 / values["task.width"], 80)
    assert list(importances(snapshot).shares) == ["train.lr", "task.width", "task.label"]
    (advice,) = [one for one in advise(snapshot) if one.kind == "idle"]
    after = case.follow(advice)
    assert after.space.choices("task.label") == [snapshot.winner.values["task.label"]]
    assert sweep_name(after) == sweep_name(case.config)


def test_a_key_that_the_task_never_reads_is_named_and_its_range_is_not_widened(tmp_path):
    case = Case(tmp_path, {"train.lr": LR})
    snapshot = case.snapshot(lambda values, _: -values["train.lr"])
    assert [one.kind for one in advise(snapshot)] == ["edge"]
    snapshot.summary["no_effect"] = ["train.lr"]
    (advice,) = advise(snapshot)
    assert "train.lr has no effect" in advice.text and len(case.follow(advice).space.choices("train.lr")) == 1


def test_a_setting_that_matters_only_with_another_is_not_called_idle(tmp_path):
    case = Case(tmp_path, {"train.lr": LR, "task.dropout": {"low": 0.0, "high": 0.5}, "task.heads": [1, 2]})

    def score(values, _):
        return bowl(values) + (values["task.dropout"] > 0.25) * (1.5 - values["task.heads"])

    assert not any(case.advice("idle", score, 60, seed) for seed in range(3))


@pytest.mark.parametrize(
    ("words", "expected"), [((), (18, None)), (("train.epochs=null", "train.steps=50", "name=mine"), (None, 100))]
)
def test_a_winner_that_still_improves_gets_longer_runs_in_a_new_sweep(tmp_path, words, expected):
    case = Case(tmp_path, {"train.lr": LR}, *words)
    (advice,) = case.advice(
        "unfinished", lambda v, _: bowl(v), 3, curve=lambda y: [y + n / 9 for n in range(8, -1, -1)]
    )
    after = case.follow(advice)
    assert (after.settings.train.epochs, after.settings.train.steps) == expected
    assert sweep_name(after) != sweep_name(case.config)


@pytest.mark.parametrize(
    "above",
    [[1, 0.5, 0.2, 0.05, 0.01, 0.002, 0.001, 0], [0.1, 0.3, 0.05, 0.25, 0.08, 0.3, 0.1, 0], [1, 0.5, 0]],
    ids=["settled", "jittery", "short"],
)
def test_a_curve_that_has_settled_or_only_jitters_is_left_alone(tmp_path, above):
    case = Case(tmp_path, {"train.lr": LR})
    assert not case.advice("unfinished", lambda v, _: 1 + bowl(v), 3, curve=lambda y: [y + gap for gap in above])


def test_a_range_that_diverges_is_cut_below_the_first_failure(tmp_path):
    case = Case(tmp_path, {"train.lr": LR, "task.width": [8, 16, 32]})
    (advice,) = case.advice("failing", lambda values, _: None if values["train.lr"] > 0.02 else bowl(values))
    low, high, log = case.follow(advice).space.bounds("train.lr")
    assert (low, log) == (1e-4, True) and 0.01 < high <= 0.02


def test_a_choice_that_fails_is_dropped_with_the_ranges_that_wait_for_it(tmp_path):
    momentum = {"low": 0.5, "high": 0.9, "when": {"train.optimizer": "sgd"}}
    case = Case(tmp_path, {"train.optimizer": ["adamw", "adam", "sgd"], "train.momentum": momentum})
    (advice,) = case.advice("failing", lambda v, chance: None if v["train.optimizer"] == "sgd" else chance.random())
    after = case.follow(advice)
    assert after.space.keys == ("train.optimizer",) and after.space.choices("train.optimizer") == ["adamw", "adam"]


def test_pure_noise_and_few_trials_give_next_to_no_advice(tmp_path):
    case = Case(tmp_path, {"train.lr": LR, "task.dropout": {"low": 0.0, "high": 0.5}, "task.width": [8, 16, 32]})

    def noise(_, chance):
        return None if chance.random() < 0.2 else chance.random()

    assert sum(bool(advise(case.snapshot(noise, 30, seed))) for seed in range(40)) <= 2
    assert not advise(case.snapshot(lambda values, _: -values["train.lr"], 6))


def test_the_printed_advice_carries_a_real_sweep_on_and_away_from_its_failures(tmp_path, capsys):
    search = {"train.lr": LR, "task.width": {"low": 4, "high": 40}}
    space = write_space(tmp_path, search=search, task={"fault": "nan", "fault_width": 28}, train={"epochs": 2})
    folder = sweep_inline(space, "trials=16", "sampler=qmc")
    lines = capsys.readouterr().out.splitlines()
    assert f"Report: {folder / 'report.html'}" in lines
    overrides = next(after for line, after in itertools.pairwise(lines) if "failed or diverged" in line)
    assert sweep_inline(space, "sampler=qmc", *shlex.split(overrides)) == folder
    later = read_csv(folder / "trials.csv")[16:]
    assert len(later) == 10 and all(int(row["task.width"]) < 28 and row["state"] != "diverged" for row in later)
    assert "failed or diverged" not in capsys.readouterr().out
