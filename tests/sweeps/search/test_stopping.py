import math
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeps.config.settings import StoppingSettings
from sweeps.search.curves import TrialSummary, starts_flat
from sweeps.search.stopping import stopping_rule
from sweeps.search.stopping.pareto import pareto_places

RULES = ["halving", "asha", "median", "none"]


@dataclass
class Sweep:
    """Trials on slots that train one epoch per tick. A trial's cost is its quality plus a term that falls."""

    epochs: int = 27
    slots: int = 1
    must_complete: int = 2
    baseline: bool = False
    points: int = 10**6
    seed: int = 0
    breaks_at: dict = field(default_factory=dict)
    warm_ups: dict = field(default_factory=dict)
    lengths: dict = field(default_factory=dict)
    summaries: list = field(default_factory=list)
    ticks: int = 0

    def quality(self, number):
        return random.Random(f"{self.seed} {number}").random()

    def cost(self, number, epoch):
        return self.quality(number) + 1 / epoch

    def other_costs(self, number):
        return ()

    def stopping_rule(self, trials, earliest=0.0, **stopping):
        marks = [epoch / self.epochs for epoch in range(1, self.epochs)]
        plan = {"trial_limit": trials, "must_complete": self.must_complete, "slots": self.slots}
        plan["objectives"] = 1 + len(self.other_costs(0))
        return stopping_rule(StoppingSettings(**stopping), marks=marks, earliest=earliest, **plan)

    def run(self, trials=None, budget=None, watch=None, **stopping):
        decider, pauses = self.stopping_rule(trials, **stopping), {}
        while True:
            now = budget(self) if callable(budget) else budget
            while len(pauses) < self.slots:
                if (choice := decider.choose(self.summaries, now, len(self.summaries) < self.points)) is None:
                    break
                trial = self._start(choice)
                pauses[trial.number] = decider.pauses(trial, self.summaries, now)
            if watch:
                watch(decider)
            if not pauses:
                return self
            self.ticks += 1
            for trial in [self.summaries[number] for number in pauses]:
                self._train(trial)
                asks = trial.state == "running" and trial.curve and trial.progress in pauses[trial.number]
                if asks and decider.decide(trial, self.summaries, now) == "PAUSE":
                    trial.state = "paused"
                if trial.state != "running":
                    del pauses[trial.number]

    def _start(self, choice):
        if choice == "new":
            number = len(self.summaries)
            protected = self.baseline and number == 0
            self.summaries.append(TrialSummary(number, {}, length=self.lengths.get(number, 1.0), protected=protected))
            return self.summaries[-1]
        assert self.summaries[choice].state in ("paused", "stopped")
        self.summaries[choice].state = "running"
        return self.summaries[choice]

    def _train(self, trial):
        epoch = round(trial.progress * self.epochs) + 1
        trial.progress = epoch / self.epochs
        if epoch == self.breaks_at.get(trial.number):
            trial.state = "diverged"
            return
        if epoch >= self.warm_ups.get(trial.number, 0):
            trial.curve.append((trial.progress, self.cost(trial.number, epoch)))
            trial.other_costs.append((trial.progress, self.other_costs(trial.number)))
        if trial.progress >= trial.length - 1e-9:
            trial.state, trial.costs = "complete", (trial.curve[-1][1],)

    @property
    def spent(self):
        return sum(trial.progress for trial in self.summaries)

    @property
    def complete(self):
        return [trial.number for trial in self.summaries if trial.state == "complete" and not trial.protected]

    @property
    def ranking(self):
        return sorted((trial.number for trial in self.summaries if not trial.protected), key=self.quality)


def test_halving_matches_a_hand_worked_bracket():
    # 27 trials for 1 epoch, 9 on to epoch 3, 3 on to epoch 9 and 1 on to epoch 27: 27 + 18 + 18 + 18 epochs.
    sweep = Sweep(must_complete=1).run(trials=27, budget=3, grace_epochs=1)
    assert [len(sweep.summaries[number].curve) for number in sweep.ranking] == [27, 9, 9] + [3] * 6 + [1] * 18


@pytest.mark.parametrize("trials", [16, 24, 30])
@pytest.mark.parametrize("epochs", [12, 20, 60])
def test_without_a_budget_a_quarter_to_a_third_is_trained_on_busy_slots(trials, epochs):
    sweep = Sweep(epochs, slots=2, baseline=True).run(trials)
    assert len(sweep.summaries) == trials and 0.25 <= sweep.spent / trials <= 1 / 3
    assert sweep.summaries[0].state == "complete" and set(sweep.ranking[:2]) <= set(sweep.complete)
    assert min(len(trial.curve) for trial in sweep.summaries) >= 2
    # Only the last training may run alone.
    assert sweep.ticks <= (sweep.spent + 1) * epochs / 2


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    rule=st.sampled_from(RULES),
    epochs=st.integers(1, 30),
    slots=st.integers(1, 6),
    must_complete=st.integers(1, 3),
    baseline=st.booleans(),
    limits=st.tuples(st.none() | st.integers(1, 30), st.none() | st.floats(0.5, 8)).filter(any),
    points=st.sampled_from([3, 10**6]),
    seed=st.integers(0, 99),
)
def test_limits_hold_and_enough_trials_complete(rule, epochs, slots, must_complete, baseline, limits, points, seed):
    trials, budget = limits
    sweep = Sweep(epochs, slots, must_complete, baseline, points, seed).run(trials, budget, rule=rule)
    most = min(trials or points, points)
    assert len(sweep.summaries) <= most and (budget or len(sweep.summaries) == most)
    assert sweep.spent <= (budget or most) + 1e-6
    assert len(sweep.complete) >= min(must_complete, most - baseline, int(budget or 99) - baseline)
    assert all(trial.state == "complete" for trial in sweep.summaries if trial.protected)
    if sweep.complete:
        assert sweep.ranking[0] in sweep.complete


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    rule=st.sampled_from(RULES),
    slots=st.integers(1, 4),
    budget=st.none() | st.floats(1, 8),
    breaks_at=st.dictionaries(st.integers(0, 11), st.integers(1, 20)),
    warm_ups=st.dictionaries(st.integers(0, 11), st.integers(1, 12), max_size=3),
    lengths=st.dictionaries(st.integers(0, 11), st.sampled_from([0.6, 2.0]), max_size=3),
)
def test_odd_trials_neither_break_the_budget_nor_leave_too_few(rule, slots, budget, breaks_at, warm_ups, lengths):
    # Nobody knows a trial's warm-up or length before it is drawn, so those can overrun a budget.
    odd = {} if budget else {"warm_ups": warm_ups, "lengths": lengths}
    sweep = Sweep(20, slots, breaks_at=breaks_at, **odd).run(12, budget, rule=rule)
    assert sweep.spent <= (budget or 24) + 1e-6
    assert budget or len(sweep.complete) >= min(2, 12 - len(breaks_at))


@pytest.mark.parametrize("rule", RULES)
def test_leaders_that_diverge_late_are_replaced(rule):
    ranking = Sweep().run(12).ranking
    sweep = Sweep(breaks_at=dict.fromkeys(ranking[:5], 26)).run(12, rule=rule)
    assert len(sweep.complete) >= 2 and ranking[5] in sweep.complete


@pytest.mark.parametrize("rule", RULES)
def test_no_trial_is_judged_before_the_earliest_mark_and_the_baseline_never(rule):
    sweep = Sweep(baseline=True, seed=3).run(20, earliest=0.3, rule=rule)
    assert min(trial.progress for trial in sweep.summaries) >= 0.3
    assert sweep.stopping_rule(20, rule=rule).pauses(TrialSummary(0, {}, protected=True), [], None) == []


def test_a_slow_starter_is_compared_where_it_has_a_result():
    best = Sweep().run(20).ranking[0]
    assert best in Sweep(warm_ups={best: 7}).run(20).complete


def verdicts(rule, costs):
    decider = stopping_rule(
        StoppingSettings(rule=rule, grace_epochs=0), marks=[0.5], earliest=0, trial_limit=9, must_complete=1, slots=1
    )
    summaries = [TrialSummary(n, {}, "stopped", 0.5, [(0.5, cost)]) for n, cost in enumerate(costs)]
    return [decider.goes_on(trial, summaries[: n + 1], None) for n, trial in enumerate(summaries)]


def test_asha_and_median_match_hand_worked_verdicts():
    assert verdicts("asha", [5, 6, 4, 4.5, 7, 4.2, 4]) == [True, False, True, False, False, True, True]
    assert verdicts("median", [5, 6, 7, 6.5, 6.2, 6.3]) == [True, True, True, False, True, False]


def test_extending_promotes_stopped_trials():
    sweep = Sweep().run(20, budget=4)
    before = sweep.complete
    for trial in sweep.summaries:
        trial.state = "stopped" if trial.state == "paused" else trial.state
    assert sweep.stopping_rule(20).choose(sweep.summaries, 4, True) is None
    assert set(sweep.run(20, budget=9).complete) > set(before) and 8 < sweep.spent <= 9 + 1e-6
    assert len(sweep.run(20, rule="none").complete) == 20


@pytest.mark.parametrize("seed", range(12))
def test_a_late_newcomer_completes_if_it_is_the_best(seed):
    sweep = Sweep(seed=seed).run(4).run(6).run(7)
    assert len(sweep.summaries) == 7 and sweep.ranking[0] in sweep.complete


def test_an_interrupted_trial_is_resumed():
    summaries = [TrialSummary(0, {}, "paused", 0.4, [(0.4, 1.0)], protected=True), TrialSummary(1, {}, "paused", 0.0)]
    for rule in RULES:
        assert Sweep().stopping_rule(2, rule=rule).choose(summaries, None, True) == 0
        assert Sweep().stopping_rule(2, rule=rule).choose(summaries[1:], None, True) == 1


def test_a_shrinking_estimate_of_the_budget_still_ends_with_a_winner():
    sweep = Sweep(slots=2).run(budget=lambda sweep: max(10 - sweep.spent * 2, 5))
    assert sweep.spent <= 5 + 1e-6 and sweep.ranking[0] in sweep.complete


@pytest.mark.parametrize(
    ("rule", "trials", "budget"), [("halving", 450, None), ("halving", None, 30), ("asha", 60, None)]
)
def test_hopeless_trials_never_resume_and_the_rest_are_few(rule, trials, budget):
    sweep, given_up, held = Sweep(slots=4), {}, []

    def watch(decider):
        if sweep.ticks % 10 == 0:
            hopeless = decider.hopeless(sweep.summaries, budget)
            given_up.update({n: sweep.summaries[n].progress for n in hopeless if n not in given_up})
            held.append(sum(trial.state == "paused" for trial in sweep.summaries) - len(hopeless))

    sweep.run(trials, budget, watch, rule=rule)
    assert len(given_up) > len(sweep.summaries) / 3 and max(held) <= 100
    assert all(sweep.summaries[number].progress == progress for number, progress in given_up.items())


def test_hopeless_trials_come_worst_first():
    sweep = Sweep().run(30)
    hopeless = sweep.stopping_rule(30).hopeless(sweep.summaries, None)
    assert len(hopeless) > 10
    assert hopeless == sorted(hopeless, key=lambda number: (sweep.summaries[number].progress, -sweep.quality(number)))


def test_settings_that_a_rule_ignores_are_reported():
    assert set(StoppingSettings(rule="none", factor=2, grace_epochs=3).idle()) == {"factor", "grace_epochs"}
    assert set(StoppingSettings(rule="median", factor=2, grace_epochs=3).idle()) == {"factor"}
    assert not StoppingSettings(factor=2, grace_epochs=3).idle()


class Late(Sweep):
    """All trials stay near `level` until epoch 7, in an order that says nothing. Then the best third gain a lot."""

    level, gain = 0.693, 0.3

    def cost(self, number, epoch):
        learnt = self.gain * (1 - self.quality(number)) if epoch >= 7 and self.quality(number) < 1 / 3 else 0
        return self.level - learnt - self.gain * 0.01 * random.Random(f"early {self.seed} {number}").random()


@pytest.mark.parametrize("limits", [{"trials": 20}, {"budget": 12}])
def test_trials_that_learn_late_are_waited_for(limits):
    sweeps = [Late(seed=seed, baseline=True).run(**limits) for seed in range(24)]
    # Judged on their early ranks, a third of them at most would get as far as epoch 7.
    assert np.mean([sweep.ranking[0] in sweep.complete for sweep in sweeps]) >= 0.6
    assert all(sweep.spent <= limits.get("budget", 10) + 1e-6 for sweep in sweeps)


@pytest.mark.parametrize(("level", "gain"), [(-0.5, 0.4), (-50, 40), (-0.99, 0.008)])
def test_a_late_accuracy_is_waited_for_like_a_late_loss(level, gain):
    accuracy = Late()
    accuracy.level, accuracy.gain = level, gain
    assert accuracy.run(budget=12).complete == Late().run(budget=12).complete


def test_small_gains_near_a_ceiling_count_as_learning():
    def trials(scores):
        return [TrialSummary(n, {}, "paused", 0.1, [(0.1, -score)]) for n, score in enumerate(scores)]

    assert starts_flat(trials([0.500, 0.501, 0.502, 0.503]), 0.1)
    for scores in ([0.990, 0.991, 0.992, 0.993], [99.0, 99.1, 99.2, 99.3], [1.0] * 4):
        assert not starts_flat(trials(scores), 0.1)


def test_more_trials_are_started_where_early_ranks_hold():
    class Shuffled(Sweep):
        def cost(self, number, epoch):
            return random.Random(f"{self.seed} {number} {epoch}").random() / epoch**3

    assert len(Sweep().run(budget=10).summaries) > 1.2 * len(Shuffled().run(budget=10).summaries)


def beats(first, second):
    return first != second and all(one <= other for one, other in zip(first, second, strict=True))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.integers(2, 3).flatmap(lambda size: st.lists(st.tuples(*[st.integers(0, 5)] * size), min_size=1, unique=True))
)
def test_pareto_places_peel_off_one_front_after_another(points):
    places = dict(zip(points, pareto_places(np.array(points, float)), strict=True))
    assert len(set(places.values())) == len(points)
    left = set(points)
    for layer in range(len(points)):
        front = {point for point in left if not any(beats(other, point) for other in left)}
        assert front == {point for point in points if int(places[point]) == layer}
        left -= front


def test_a_front_is_ordered_from_its_ends_inwards_and_holds_unknown_costs_but_no_repeats():
    line = np.array([[1, 3], [4, 0], [2, 2], [0, 4], [3, 1]], float)
    assert np.argsort(pareto_places(line))[:3].tolist() == [3, 1, 2]
    assert (pareto_places(np.array([[1, 1], [1, 1], [9, math.nan], [2, 2]])) // 1).tolist() == [0, 1, 0, 2]


class Sized(Sweep):
    """A second objective, which is mostly the better the worse the first is."""

    noise = 2.0

    def other_costs(self, number):
        return (self.noise * random.Random(f"size {self.seed} {number}").random() - self.quality(number),)

    @property
    def front(self):
        points = {number: (self.quality(number), *self.other_costs(number)) for number in self.ranking}
        return {number for number, point in points.items() if not any(beats(one, point) for one in points.values())}


@pytest.mark.parametrize("rule", ["halving", "asha", "median"])
@pytest.mark.parametrize("slots", [1, 4])
def test_with_two_objectives_the_whole_front_completes_and_others_are_stopped(rule, slots):
    for seed in range(3):
        sweep = Sized(slots=slots, seed=seed, baseline=True).run(40, rule=rule)
        assert len(sweep.front) > 2 and sweep.front <= set(sweep.complete)
        assert sweep.spent <= 40 * (0.5 if rule == "halving" else 0.75) + 1e-6


def test_only_a_budget_stops_trials_that_are_all_on_the_front():
    class Tied(Sized):
        noise = 0.0

    assert len(Tied().run(12).complete) == 12
    sweep = Tied().run(12, budget=5)
    assert sweep.spent <= 5 + 1e-6 and {sweep.ranking[0], sweep.ranking[-1]} <= set(sweep.complete)


def test_a_trial_that_joins_the_front_late_completes():
    class Late(Sized):
        """Trial 5 is behind the leaders for 40% of its run, and then the best of all."""

        def cost(self, number, epoch):
            if number == 5:
                return (0.3 if epoch <= 8 else -1) + 1 / epoch
            return number / 30 + 1 / epoch

        def other_costs(self, number):
            return (0.4 if number == 5 else number / 30,)

    sweep = Late(epochs=20, must_complete=1).run(30)
    assert 5 in sweep.complete and sweep.spent <= 15 + 1e-6
