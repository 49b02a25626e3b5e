import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from search_spaces import Space, SpaceError
from sweeps.search.curves import TrialSummary
from sweeps.search.samplers import sampler as sampling
from sweeps.search.samplers.sampler import SAMPLERS, Sampler

UNIT = {"low": 0.0, "high": 1.0}
PLANE = {"x": UNIT, "y": UNIT}
MIXED = {
    "lr": {"low": 1e-4, "high": 1.0, "log": True},
    "end": {"low": "lr", "high": 2.0},
    "width": {"low": 4, "high": 64},
    "heads": [2, 3, 4],
    "optimizer": ["adam", "sgd"],
    "momentum": {"low": 0.5, "high": 0.9, "when": {"optimizer": "sgd"}},
    "sizes": [[1, 2], None, {"a": 1}],
}


def make(search, name="tpe", seed=0, constraints=(), feasible=lambda values: True):
    return Sampler(Space(search, constraints, lambda key: None, lambda key, values: values[key]), name, seed, feasible)


def complete(number, values, *costs):
    return TrialSummary(number, values, "complete", 1.0, [(1.0, costs[0])], costs)


def bowl(number, values):
    return complete(number, values, math.hypot(values["x"] - 0.8, values["y"] - 0.2))


def search(sampler, count, outcome, trials=()):
    trials = list(trials)
    for number in range(sum(trial.number >= 0 for trial in trials), count):
        if (values := sampler.suggest(number, trials)) is None:
            break
        trials.append(outcome(number, values))
    return trials


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.sampled_from(["tpe", "random", "qmc"]), st.integers(-5, 2**70))
def test_suggestions_are_new_plain_feasible_and_within_bounds(name, seed):
    sampler = make(MIXED, name, seed, ["width % heads == 0"], lambda values: values["lr"] < 0.5)
    points = [trial.values for trial in search(sampler, 25, lambda n, values: complete(n, values, -values["lr"]))]
    assert len({json.dumps(values) for values in points}) == 25
    for values in points:
        assert json.loads(json.dumps(values)) == values and type(values["width"]) is int
        assert 1e-4 <= values["lr"] < 0.5 and values["lr"] <= values["end"] <= 2 and 4 <= values["width"] <= 64
        assert values["width"] % values["heads"] == 0
        assert ("momentum" in values) == (values["optimizer"] == "sgd")


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_finite_space_is_used_up_exactly(name):
    space = {"a": [1, 2, 3], "b": {"choices": [[0], [1], None], "when": {"a": [2, 3]}}, "c": {"low": 1.0, "high": 1.0}}
    sampler = make(space, name, feasible=lambda values: values != {"a": 3, "b": None, "c": 1})
    baseline = complete(0, {"a": 2, "b": (1,), "c": 1}, 0.0)
    trials = search(sampler, 20, lambda n, values: complete(n, values, values["a"]), [baseline])
    found = sorted(str([trial.values["a"], trial.values.get("b", "-")]) for trial in trials[1:])
    assert found == ["[1, '-']", "[2, None]", "[2, [0]]", "[3, [0]]", "[3, [1]]"]


def test_an_empty_search_has_one_point():
    assert [trial.values for trial in search(make({}), 3, lambda n, values: complete(n, values, 0.0))] == [{}]


def test_grid_refuses_a_continuous_range():
    with pytest.raises(SpaceError, match="values of x"):
        make(PLANE, "grid")


@pytest.mark.parametrize("space", [PLANE, {"x": [0, 1]}])
def test_a_space_without_a_feasible_point_is_an_error(space):
    with pytest.raises(SpaceError, match="x > 2"):
        make(space, constraints=["x > 2"]).suggest(0, [])
    with pytest.raises(SpaceError, match="checks on the settings"):
        make(space, feasible=lambda values: False).suggest(0, [])


@pytest.mark.parametrize("name", ["tpe", "random", "qmc"])
def test_a_suggestion_depends_only_on_seed_number_and_trials(name):
    trials = search(make(PLANE, name), 15, bowl)
    assert all(make(PLANE, name).suggest(n, trials[:n]) == trials[n].values for n in (0, 3, 14))
    assert make(PLANE, name, seed=1).suggest(14, trials[:14]) != trials[14].values


def test_qmc_fills_every_stratum():
    trials = search(make(PLANE, "qmc"), 16, bowl)
    assert sorted(int(trial.values["x"] * 16) for trial in trials) == list(range(16))


def distances(trials):
    return [bowl(0, trial.values).costs[0] for trial in trials]


def test_tpe_learns_from_partial_curves_alone():
    def paused(number, values):
        return TrialSummary(number, values, "paused", 0.1, [(0.1, bowl(number, values).costs[0])])

    # Half of the trials explore. Of uniform draws, 13% lie within 0.2 of the optimum.
    late = np.array([distances(search(make(PLANE, seed=seed), 50, paused)[25:]) for seed in range(3)])
    assert np.mean(late < 0.2) > 0.4 and np.mean(late > 0.5) > 0.15


def test_gp_closes_in_on_the_optimum():
    assert min(distances(search(make(PLANE, "gp"), 14, bowl))) < 0.1


def test_a_region_that_fails_is_avoided():
    def outcome(number, values):
        return TrialSummary(number, values, "failed") if values["x"] > 0.4 else complete(number, values, values["y"])

    late = [trial for seed in range(4) for trial in search(make(PLANE, seed=seed), 40, outcome)[15:]]
    assert np.mean([trial.state == "failed" for trial in late]) < 0.2  # 0.6 at random


def test_a_sweep_in_which_everything_fails_goes_on_exploring():
    trials = search(make(PLANE), 24, lambda n, values: TrialSummary(n, values, "failed"))
    assert {(trial.values["x"] > 0.5, trial.values["y"] > 0.5) for trial in trials[8:]} == {
        (x, y) for x in (False, True) for y in (False, True)
    }


def test_running_trials_push_suggestions_elsewhere():
    ends = [complete(n, {"x": x}, -abs(x - 0.5)) for n, x in enumerate(np.linspace(0.02, 0.98, 20).tolist())]
    for side in (0.0, 1.0):
        busy = [TrialSummary(20 + n, {"x": abs(side - 0.01 * n)}) for n in range(10)]
        drawn = [make({"x": UNIT}, seed=seed).suggest(30, ends + busy)["x"] for seed in range(10)]
        assert np.mean([abs(x - side) > 0.5 for x in drawn]) >= 0.8


def test_the_search_starts_near_the_users_values():
    own = TrialSummary(0, {"x": 0.9, "y": 0.1}, protected=True)
    drawn = [make(PLANE, seed=seed).suggest(1, [own]) for seed in range(30)]
    assert np.mean([math.hypot(values["x"] - 0.9, values["y"] - 0.1) for values in drawn]) < 0.25


def test_another_sweep_informs_and_may_be_repeated():
    points = np.random.default_rng(0).random((40, 2)).tolist()
    earlier = [bowl(-1 - n, {"x": x, "y": y}) for n, (x, y) in enumerate(points)]
    assert np.mean(distances(TrialSummary(0, make(PLANE, seed=seed).suggest(0, earlier)) for seed in range(10))) < 0.25
    assert make({"x": [1]}).suggest(0, [complete(-1, {"x": 1}, 0.0)]) == {"x": 1}


def test_trials_from_other_ranges_do_no_harm():
    odd = [
        {"lr": 0},
        {"lr": None, "end": 1},
        {"lr": 50.0, "end": 3},
        {"optimizer": "lion"},
        {"heads": 9, "gone": 1},
        {},
    ]
    trials = [complete(n, values, -1.0) for n, values in enumerate(odd)]
    trials[1].protected = True
    added = search(make(MIXED), 25, lambda n, values: complete(n, values, values["lr"]), trials)[6:]
    assert len(added) == 19 and all(1e-4 <= trial.values["lr"] <= 1 for trial in added)


def test_several_objectives_spread_along_the_front():
    def outcome(number, values):
        return complete(number, values, values["x"] + values["y"], 1 - values["x"] + values["y"])

    late = [trial.values for seed in range(3) for trial in search(make(PLANE, seed=seed), 50, outcome)[20:]]
    assert np.mean([values["y"] for values in late]) < 0.25
    assert np.mean([values["x"] < 0.35 for values in late]) > 0.15 < np.mean([values["x"] > 0.65 for values in late])


def test_tpe_learns_which_choice_is_best():
    space = {"x": UNIT, "kind": ["a", "b", "c"]}
    trials = search(make(space), 40, lambda n, values: complete(n, values, values["x"] + (values["kind"] != "b")))
    assert np.mean([trial.values["kind"] == "b" for trial in trials[20:]]) > 0.6


def test_a_proposer_in_the_table_is_a_sampler_whose_repeats_are_passed_over(monkeypatch):
    class Diagonal:
        def __init__(self, space, seed):
            pass

        def propose(self, number, trials, chance):
            return [[0.25, 0.25], [0.5, 0.5]]

    monkeypatch.setitem(SAMPLERS, "diagonal", Diagonal)
    first, second, third = (trial.values for trial in search(make(PLANE, "diagonal"), 3, bowl))
    assert (first, second) == ({"x": 0.25, "y": 0.25}, {"x": 0.5, "y": 0.5}) and third not in (first, second)


def test_failures_are_traced_to_their_key_among_many_while_curves_are_partial():
    def outcome(number, values):
        return TrialSummary(
            number, values, *(["failed"] if values["a"] > 0.5 else ["paused", 0.1, [(0.1, -values["a"])]])
        )

    space = dict.fromkeys("abcdef", UNIT)
    late = [trial for seed in range(6) for trial in search(make(space, seed=seed), 40, outcome)[15:]]
    assert np.mean([trial.state == "failed" for trial in late]) < 0.25  # 0.5 at random, and costs pull towards it


def test_a_long_sweep_still_follows_its_early_leaders_and_repeats_no_point():
    space = Space({"x": {"low": 0, "high": 999, "step": 1}}, [], lambda key: int, lambda key, values: values[key])
    points = [*range(100, 300, 10), *range(400, 1000)]
    trials = [
        TrialSummary(n, {"x": x}, "complete", 1.0, [(1.0, abs(x - 200))], (abs(x - 200),)) for n, x in enumerate(points)
    ]
    sampler = Sampler(space, "tpe", 0, lambda values: True)
    suggested = [sampler.suggest(number, trials)["x"] for number in range(len(trials), len(trials) + 40)]
    assert not set(suggested) & set(points)
    assert sum(abs(x - 200) < 100 for x in suggested) >= 25


def blind(number, values):
    return TrialSummary(number, values, "failed")


@pytest.mark.parametrize("size", [10, 250])
def test_a_large_grid_varies_every_key_evenly(size):
    space = {key: {"low": 1, "high": size, "log": key == "c"} for key in "abcde"}
    sampler = Sampler(Space(space, [], lambda key: "int", dict.get), "grid", 0, bool)
    points = np.array([list(trial.values.values()) for trial in search(sampler, 120, blind)])
    assert np.abs((points > size / 2).mean(axis=0) - 0.5).max() < 0.14  # three standard errors


def test_each_point_of_a_large_grid_is_as_likely_whatever_its_conditions():
    space = {"kind": ["a", "b"], "x": {"low": 1, "high": 10_000}, "y": {"low": 1, "high": 4, "when": {"kind": "b"}}}
    kinds = [trial.values["kind"] for trial in search(make(space, "grid"), 150, blind)]
    assert kinds.count("b") / 150 == pytest.approx(0.8, abs=0.1)  # three standard errors


def test_a_large_grid_is_extended_without_repeats_until_it_is_used_up(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SHUFFLED", 10)
    monkeypatch.setattr(sampling, "BATCHES", 1)
    space = {"x": {"low": 1, "high": 8}, "y": {"low": 1, "high": 8}}
    stored = [blind(n, {"x": 1, "y": n + 1}) for n in range(8)]
    points = [tuple(trial.values.values()) for trial in search(make(space, "grid"), 99, blind, stored)]
    assert len(points) == len(set(points)) == 64
