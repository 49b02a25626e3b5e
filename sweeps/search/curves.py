"""Comparing trials that have trained for different times, at equal progress only."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sweeps.search.summary import TrialSummary

ROUNDING = 1e-9
OVERSHOOT = 1.25
"""A first validation up to this many times a mark's progress counts as at the mark, since batches end elsewhere."""
LOOK_BACK = 0.6
"""A trial's latest gain is measured from this share of its progress."""
MAX_LEVELS = 6
"""Trials are ranked at no more than this many points of progress: those at which most of them stopped."""
BROKEN = ("diverged", "failed")


def cost_at(curve: Sequence[tuple[float, float]], mark: float) -> float | None:
    """The best cost by `mark`, or None if the trial has not come so far or was still warming up."""
    index = bisect_left(curve, (mark - ROUNDING,))
    if index == len(curve):
        return None
    progress, cost = curve[index]
    if progress <= mark + ROUNDING:
        return cost
    if index == 0:
        return cost if progress <= mark * OVERSHOOT else None
    before, earlier = curve[index - 1]
    return earlier + (cost - earlier) * (mark - before) / (progress - before)


def by_promise(curves: Sequence[Sequence[tuple[float, float]]], costs: Sequence[float], mark: float) -> np.ndarray:
    """Each trial's place at a mark. Places alternate between two orders: by cost, and by promise.

    A trial's promise is the cost that it would reach if its latest gain were to repeat. By cost alone, trials that
    have levelled off would keep out those that are about to pass them.
    """
    now = np.array(costs)
    earlier = [cost_at(curve, LOOK_BACK * mark) for curve in curves]
    ahead = 2 * now - np.array(
        [cost if before is None else before for cost, before in zip(costs, earlier, strict=True)]
    )
    return np.minimum(np.searchsorted(np.sort(now), now), np.searchsorted(np.sort(ahead), ahead) + 0.5)


def standings(trials: Sequence[TrialSummary]) -> np.ndarray:
    """Each trial's rank from 0 (best) to 1: 1 if it broke, and NaN if nothing is known yet.

    All are ranked at the first rung. Those that reached the next rung then swap their ranks among themselves, and so
    on. So later results overrule earlier ones, and no trial gains merely by having trained longer.
    """
    ranks = np.full(len(trials), np.nan)
    sound = [(index, trial) for index, trial in enumerate(trials) if trial.state not in BROKEN]
    ends = Counter(trial.curve[-1][0] for _, trial in sound if trial.curve and trial.state in ("paused", "stopped"))
    reached = sound
    for level, mark in enumerate(sorted(mark for mark, _ in ends.most_common(MAX_LEVELS))):
        reached = [pair for pair in reached if pair[1].curve and pair[1].curve[-1][0] >= mark - ROUNDING]
        costs = {index: cost for index, trial in reached if (cost := cost_at(trial.curve, mark)) is not None}
        if level:
            scores = by_promise([trials[index].curve for index in costs], list(costs.values()), mark)
            costs = dict(zip(costs, scores.tolist(), strict=True))
        _rerank(ranks, costs)
    _rerank(ranks, {index: trial.costs[0] for index, trial in sound if trial.costs})
    ranks[[trial.state in BROKEN for trial in trials]] = 1.0
    return ranks


def _rerank(ranks: np.ndarray, costs: dict[int, float]) -> None:
    """Deal out the ranks that these trials hold again, in the order of their costs."""
    if not costs:
        return
    members = np.fromiter(costs, int)
    members = members[np.lexsort((ranks[members], np.fromiter(costs.values(), float)))]
    known = np.flatnonzero(~np.isnan(ranks[members]))
    if len(known) == len(members):
        ranks[members] = np.sort(ranks[members])
    elif len(known) < 2:
        ranks[members] = (np.arange(len(members)) + 0.5) / len(members)
    else:  # a trial without a rank, such as one with a long warm-up, gets one between those of its neighbours
        held = np.sort(ranks[members[known]])
        places, values = [-1, *known, len(members)], [held[0] / 2, *held, (held[-1] + 1) / 2]
        ranks[members] = np.interp(np.arange(len(members)), places, values)
