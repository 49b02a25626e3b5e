import numpy as np

from sweeps.search.curves import TrialSummary, by_promise, cost_at, standings


def test_a_cost_is_read_at_the_mark_itself():
    curve = [(0.25, 4.0), (0.75, 2.0)]
    assert [cost_at(curve, mark) for mark in (0.125, 0.24, 0.25, 0.5, 0.75, 0.8)] == [None, 4.0, 4.0, 3.0, 2.0, None]


def test_later_evidence_overrules_earlier_but_training_longer_earns_nothing():
    trials = [
        TrialSummary(0, {}, "complete", 1.0, [(0.1, 1.0), (1.0, 0.5)], (0.5,)),
        TrialSummary(1, {}, "paused", 0.1, [(0.1, 2.0)]),
        TrialSummary(2, {}, "complete", 1.0, [(0.1, 3.0), (1.0, 0.1)], (0.1,)),
        TrialSummary(3, {}, "stopped", 0.1, [(0.1, 4.0)]),
        TrialSummary(4, {}, "diverged", 0.2, [(0.1, 0.0)]),
        TrialSummary(5, {}, "running"),
    ]
    np.testing.assert_array_equal(standings(trials), [0.625, 0.375, 0.125, 0.875, 1.0, np.nan])


def test_a_slow_starter_is_placed_by_its_first_comparison():
    trials = [TrialSummary(n, {}, "paused", 0.5, [(0.1, cost), (0.5, cost)]) for n, cost in enumerate((1.0, 3.0))]
    trials += [TrialSummary(2, {}, "paused", 0.1, [(0.1, 9.0)]), TrialSummary(3, {}, "paused", 0.5, [(0.5, 2.0)])]
    assert standings(trials).argsort().tolist() == [0, 3, 1, 2]


def test_a_trial_that_is_still_gaining_comes_second_to_the_leader():
    curves = [[(0.3, before), (0.5, now)] for before, now in ((1.0, 1.0), (1.1, 1.1), (2.0, 1.2), (1.4, 1.3))]
    assert by_promise(curves, [1.0, 1.1, 1.2, 1.3], 0.5).argsort().tolist() == [0, 2, 1, 3]
