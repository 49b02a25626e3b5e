import json

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from search_spaces import Space, SpaceError
from sweeps.search.curves import TrialSummary
from sweeps.search.samplers.sampler import Sampler
from tests.support import InlinePool, read_csv, sweep_inline, write_space
from tests.sweeps.search.test_sampler import MIXED, PLANE, bowl, complete, distances, make, search
from trainables import SettingError


def stock(name, **arguments):
    return {"_target_": f"optuna.samplers.{name}Sampler", **arguments}


LEARNERS = [stock("TPE"), stock("CmaEs"), stock("NSGAII", population_size=6), stock("NSGAIII", population_size=6)]
BLIND = [stock("Random"), stock("Random", seed=4), stock("QMC", scramble=True)]
PINNED = stock("PartialFixed", fixed_params={"x": 0.25}, base_sampler=stock("Random"))
FINITE = {"a": [1, 2, 3], "b": {"low": 0.1, "high": 0.4, "step": 0.1}}


def named(written):
    return written["_target_"].split(".")[-1]


@pytest.mark.parametrize("written", LEARNERS + BLIND, ids=named)
def test_suggestions_are_new_and_honour_conditions_bounds_and_constraints(written):
    sampler = make(MIXED, written, 1, ["width % heads == 0"], lambda values: values["lr"] < 0.5)
    points = [trial.values for trial in search(sampler, 20, lambda n, values: complete(n, values, -values["lr"]))]
    assert len({json.dumps(values) for values in points}) == 20
    for values in points:
        assert type(values["width"]) is int and values["width"] % values["heads"] == 0
        assert 1e-4 <= values["lr"] < 0.5 and values["lr"] <= values["end"] <= 2 and values["sizes"] in MIXED["sizes"]
        assert ("momentum" in values) == (values["optimizer"] == "sgd")


@pytest.mark.parametrize("written", [*LEARNERS, *BLIND, PINNED], ids=named)
def test_a_resumed_search_goes_on_as_an_unbroken_one(written):
    def sampler():
        return make(PLANE, written, constraints=["x + y < 1.3"])

    whole = search(sampler(), 24, bowl, [TrialSummary(0, {"x": 0.5, "y": 0.5}, "failed", protected=True)])
    assert search(sampler(), 24, bowl, whole[:15]) == whole


@pytest.mark.parametrize("written", LEARNERS, ids=named)
def test_a_sampler_learns_also_from_the_trials_of_another(written):
    late = [search(make(PLANE, written, seed), 50, bowl, search(make(PLANE, "qmc"), 20, bowl))[35:] for seed in (0, 1)]
    # 0.54 at random, with a standard error of 0.05. A genetic sampler redraws half of the keys here.
    assert np.mean([distances(trials) for trials in late]) < 0.42


def test_a_model_that_keeps_offering_a_forbidden_point_does_not_hang():
    sampler = make({"x": [0, 1, 2, 3, 4, 5]}, stock("GP", n_startup_trials=2), constraints=["x > 0"])
    trials = search(sampler, 9, lambda n, values: complete(n, values, values["x"]))
    assert sorted(trial.values["x"] for trial in trials) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "written", [stock("Grid", search_space={"a": [1, 2, 3], "b": [0.1, 0.2, 0.3, 0.4]}), stock("BruteForce")], ids=named
)
def test_a_grid_is_covered_once_across_a_resume(written):
    def outcome(number, values):
        return TrialSummary(number, values, "paused" if number % 2 else "running")

    baseline = TrialSummary(0, {"a": 2, "b": 0.3}, protected=True)
    first = search(make(FINITE, written, constraints=["a > 1 or b > 0.1"]), 5, outcome, [baseline])
    trials = search(make(FINITE, written, constraints=["a > 1 or b > 0.1"]), 30, outcome, first)
    everything = [(a, b) for a in (1, 2, 3) for b in (0.1, 0.2, 0.3, 0.4)]
    assert sorted((trial.values["a"], trial.values["b"]) for trial in trials) == everything[1:]


def test_a_grid_over_part_of_a_range_ends_when_it_is_used_up():
    trials = search(make(PLANE, stock("Grid", search_space={"x": [0.1, 0.2], "y": [0.5]})), 9, bowl)
    assert sorted(trial.values["x"] for trial in trials) == [0.1, 0.2]


class Watching(optuna.samplers.RandomSampler):
    def before_trial(self, study, trial):
        Watching.study = study


def test_a_sampler_sees_real_names_distributions_scores_and_states():
    ranges = {"train.lr": {"low": 1e-3, "high": 1.0, "log": True}, "depth": {"low": 1, "high": 9}, "act": ["a", "b"]}
    space = Space(ranges, [], lambda key: None, lambda key, values: values[key])
    sampler = Sampler(space, {"_target_": f"{__name__}.Watching"}, 0, bool, signs=[-1])
    states = iter(["complete", "paused", "diverged", "running"])
    trials = search(sampler, 4, lambda n, values: TrialSummary(n, values, next(states), 0.5, [(0.5, -0.6)], (-0.9,)))
    sampler.suggest(4, trials)
    seen = Watching.study.trials[:4]
    assert [one.params for one in seen] == [trial.values for trial in trials]
    assert [(one.state.name, one.value) for one in seen] == [
        ("COMPLETE", 0.9), ("PRUNED", 0.6), ("FAIL", None), ("RUNNING", None)
    ]  # fmt: skip
    assert Watching.study.direction.name == "MAXIMIZE" and seen[1].intermediate_values == {5000: 0.6}
    assert seen[0].distributions == {
        "train.lr": FloatDistribution(1e-3, 1.0, log=True),
        "depth": IntDistribution(1, 9),
        "act": CategoricalDistribution(["a", "b"]),
    }
    trials[1].state, trials[1].costs = "complete", (-0.95,)
    sampler.suggest(4, trials)
    assert (Watching.study.best_trial.number, Watching.study.best_value) == (1, 0.95)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (stock("Tpe"), "TpeSampler cannot be built"),
        (stock("TPE", startup=3), "startup"),
        ({"_target_": "optuna.pruners.MedianPruner"}, "not an Optuna sampler"),
        (stock("BruteForce"), "BruteForceSampler failed.*step"),
        (stock("Grid", search_space={"x": [0.5]}), "y, is not found"),
        (stock("Grid", search_space={"x": [0.5], "y": [0, 7]}), "y=7"),
        (PINNED | {"fixed_params": {"xx": 0.5}}, "xx, which is not searched"),
    ],
)
def test_a_sampler_that_cannot_work_is_refused_when_it_is_made(written, message):
    with pytest.raises(SpaceError, match=message):
        make(PLANE, written)


def test_a_sampler_for_one_objective_is_refused_for_two():
    with pytest.raises(SpaceError, match="CmaEsSampler failed.*multi-objective"):
        Sampler(Space(PLANE, [], lambda key: None, dict.get), stock("CmaEs"), 0, bool, signs=[1, 1])


def test_a_sweep_takes_a_users_class_and_overrides_and_refuses_a_bad_one_before_training(tmp_path):
    space = write_space(tmp_path, train={"epochs": 1}, sampler={"_target_": "highest.Highest"}, trials=2)
    (tmp_path / "highest.py").write_text(
        "import optuna\n"
        "class Highest(optuna.samplers.RandomSampler):\n"
        "    def sample_independent(self, study, trial, name, found):\n"
        "        return found.high if name == 'train.lr' else found.choices[-1]\n"
    )
    pool = InlinePool()
    with pytest.raises((SpaceError, SettingError), match="sampler"):
        sweep_inline(space, "sampler={seed:1}", "sampler._target_=nowhere.Sampler", pool=pool)
    assert not pool.jobs
    sweep_inline(space)
    pinned = "{_target_:optuna.samplers.PartialFixedSampler,base_sampler:{_target_:optuna.samplers.RandomSampler}}"
    folder = sweep_inline(space, f"sampler={pinned}", "sampler.fixed_params.train.lr=0.02", "trials=3")
    assert sorted(float(row["train.lr"]) for row in read_csv(folder / "trials.csv")) == [0.003, 0.02, 0.1]
