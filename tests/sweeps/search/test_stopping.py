import random
import time
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeps.config.stopping import StoppingSettings
from sweeps.search.stopping.rule import StoppingRule
from sweeps.search.summary import TrialSummary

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
    entries: list = field(default_factory=list)
    ticks: int = 0

    def quality(self, number):
        return random.Random(f"{self.seed} {number}").random()

    def race(self, trials, earliest=0.0, **stopping):
        marks = [epoch / self.epochs for epoch in range(1, self.epochs)]
        plan = {"trial_limit": trials, "must_complete": self.must_complete, "slots": self.slots}
        return StoppingRule(StoppingSettings(**stopping), marks=marks, earliest=earliest, **plan)

    def run(self, trials=None, budget=None, watch=None, **stopping):
        race, pauses = self.race(trials, **stopping), {}
        while True:
            now = budget(self) if callable(budget) else budget
            while len(pauses) < self.slots:
                if (choice := race.next(self.entries, now, len(self.entries) < self.points)) is None:
                    break
                entry = self._start(choice)
                pauses[entry.number] = race.pauses(entry, self.entries, now)
            if watch:
                watch(race)
            if not pauses:
                return self
            self.ticks += 1
            for entry in [self.entries[number] for number in pauses]:
                self._train(entry)
                asks = entry.state == "running" and entry.curve and entry.progress in pauses[entry.number]
                if asks and not race.goes_on(entry, self.entries, now):
                    entry.state = "paused"
                if entry.state != "running":
                    del pauses[entry.number]

    def _start(self, choice):
        if choice == "new":
            number = len(self.entries)
            protected = self.baseline and number == 0
            self.entries.append(TrialSummary(number, {}, length=self.lengths.get(number, 1.0), protected=protected))
            return self.entries[-1]
        assert self.entries[choice].state in ("paused", "stopped")
        self.entries[choice].state = "running"
        return self.entries[choice]

    def _train(self, entry):
        epoch = round(entry.progress * self.epochs) + 1
        entry.progress = epoch / self.epochs
        if epoch == self.breaks_at.get(entry.number):
            entry.state = "diverged"
            return
        if epoch >= self.warm_ups.get(entry.number, 0):
            entry.curve.append((entry.progress, self.quality(entry.number) + 1 / epoch))
        if entry.progress >= entry.length - 1e-9:
            entry.state, entry.costs = "complete", (entry.curve[-1][1],)

    @property
    def spent(self):
        return sum(entry.progress for entry in self.entries)

    @property
    def complete(self):
        return [entry.number for entry in self.entries if entry.state == "complete" and not entry.protected]

    @property
    def ranking(self):
        return sorted((entry.number for entry in self.entries if not entry.protected), key=self.quality)


def test_halving_matches_a_hand_worked_bracket():
    # 27 trials for 1 epoch, 9 on to epoch 3, 3 on to epoch 9 and 1 on to epoch 27: 27 + 18 + 18 + 18 epochs.
    sweep = Sweep(must_complete=1).run(trials=27, budget=3, grace_epochs=1)
    assert [len(sweep.entries[number].curve) for number in sweep.ranking] == [27, 9, 9] + [3] * 6 + [1] * 18


@pytest.mark.parametrize("trials", [16, 24, 30])
@pytest.mark.parametrize("epochs", [12, 20, 60])
def test_without_a_budget_a_quarter_to_a_third_is_trained_on_busy_slots(trials, epochs):
    sweep = Sweep(epochs, slots=2, baseline=True).run(trials)
    assert len(sweep.entries) == trials and 0.25 <= sweep.spent / trials <= 1 / 3
    assert sweep.entries[0].state == "complete" and set(sweep.ranking[:2]) <= set(sweep.complete)
    assert min(len(entry.curve) for entry in sweep.entries) >= 2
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
    assert len(sweep.entries) <= most and (budget or len(sweep.entries) == most)
    assert sweep.spent <= (budget or most) + 1e-6
    assert len(sweep.complete) >= min(must_complete, most - baseline, int(budget or 99) - baseline)
    assert all(entry.state == "complete" for entry in sweep.entries if entry.protected)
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
    assert min(entry.progress for entry in sweep.entries) >= 0.3
    assert sweep.race(20, rule=rule).pauses(TrialSummary(0, {}, protected=True), [], None) == []


def test_a_slow_starter_is_compared_where_it_has_a_result():
    best = Sweep().run(20).ranking[0]
    assert best in Sweep(warm_ups={best: 7}).run(20).complete


def verdicts(rule, costs):
    race = StoppingRule(
        StoppingSettings(rule=rule, grace_epochs=0), marks=[0.5], earliest=0, trial_limit=9, must_complete=1, slots=1
    )
    entries = [TrialSummary(n, {}, "stopped", 0.5, [(0.5, cost)]) for n, cost in enumerate(costs)]
    return [race.goes_on(entry, entries[: n + 1], None) for n, entry in enumerate(entries)]


def test_asha_and_median_match_hand_worked_verdicts():
    assert verdicts("asha", [5, 6, 4, 4.5, 7, 4.2, 4]) == [True, False, True, False, False, True, True]
    assert verdicts("median", [5, 6, 7, 6.5, 6.2, 6.3]) == [True, True, True, False, True, False]


def test_extending_promotes_stopped_trials():
    sweep = Sweep().run(20, budget=4)
    before = sweep.complete
    for entry in sweep.entries:
        entry.state = "stopped" if entry.state == "paused" else entry.state
    assert sweep.race(20).next(sweep.entries, 4, True) is None
    assert set(sweep.run(20, budget=9).complete) > set(before) and 8 < sweep.spent <= 9 + 1e-6
    assert len(sweep.run(20, rule="none").complete) == 20


@pytest.mark.parametrize("seed", range(12))
def test_a_late_newcomer_completes_if_it_is_the_best(seed):
    sweep = Sweep(seed=seed).run(4).run(6).run(7)
    assert len(sweep.entries) == 7 and sweep.ranking[0] in sweep.complete


def test_an_interrupted_trial_is_resumed():
    entries = [TrialSummary(0, {}, "paused", 0.4, [(0.4, 1.0)], protected=True), TrialSummary(1, {}, "paused", 0.0)]
    for rule in RULES:
        assert Sweep().race(2, rule=rule).next(entries, None, True) == 0
        assert Sweep().race(2, rule=rule).next(entries[1:], None, True) == 1


def test_a_shrinking_estimate_of_the_budget_still_ends_with_a_winner():
    sweep = Sweep(slots=2).run(budget=lambda sweep: max(10 - sweep.spent * 2, 5))
    assert sweep.spent <= 5 + 1e-6 and sweep.ranking[0] in sweep.complete


@pytest.mark.parametrize(
    ("rule", "trials", "budget"), [("halving", 450, None), ("halving", None, 30), ("asha", 60, None)]
)
def test_hopeless_trials_never_resume_and_the_rest_are_few(rule, trials, budget):
    sweep, given_up, held = Sweep(slots=4), {}, []

    def watch(race):
        if sweep.ticks % 10 == 0:
            hopeless = race.hopeless(sweep.entries, budget)
            given_up.update({n: sweep.entries[n].progress for n in hopeless if n not in given_up})
            held.append(sum(entry.state == "paused" for entry in sweep.entries) - len(hopeless))

    sweep.run(trials, budget, watch, rule=rule)
    assert len(given_up) > len(sweep.entries) / 3 and max(held) <= 100
    assert all(sweep.entries[number].progress == progress for number, progress in given_up.items())


def test_hopeless_trials_come_worst_first():
    sweep = Sweep().run(30)
    hopeless = sweep.race(30).hopeless(sweep.entries, None)
    assert len(hopeless) > 10
    assert hopeless == sorted(hopeless, key=lambda number: (sweep.entries[number].progress, -sweep.quality(number)))


@pytest.mark.parametrize("rule", RULES)
def test_a_decision_stays_quick_among_thousands(rule):
    chance, entries = random.Random(0), []
    for number in range(2000):
        cost, epochs = chance.random(), chance.choice([1] * 6 + [3, 3, 9])
        entries.append(TrialSummary(number, {}, "paused", epochs / 27, [((e + 1) / 27, cost) for e in range(epochs)]))
    race, start = Sweep().race(None, rule=rule), time.thread_time()
    for _ in range(10):
        race.next(entries, 400, True)
    assert (time.thread_time() - start) / 10 < 0.03  # several times the usual cost, for slow machines


def test_settings_that_a_rule_ignores_are_reported():
    assert set(StoppingSettings(rule="none", factor=2, grace_epochs=3).idle()) == {"factor", "grace_epochs"}
    assert set(StoppingSettings(rule="median", factor=2, grace_epochs=3).idle()) == {"factor"}
    assert not StoppingSettings(factor=2, grace_epochs=3).idle()
