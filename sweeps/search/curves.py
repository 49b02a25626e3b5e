"""What the trials' learning curves say: how trials rank at equal progress, and whether any has begun to learn.

Until one has, the differences between trials are noise, and a poor guide for samplers and stopping rules.
"""

import statistics
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sweeps.results.trial import State


@dataclass
class TrialSummary:
    """A trial as the samplers and the stopping rules see it.

    Costs are scores with their sign set so that lower is better. Progress is in the baseline's full trainings.

    `curve` holds (progress, best cost so far) for each validation past the warm-up, in order. `costs` holds every
    objective of a complete trial. `length` is what this trial costs in full, which is 1 unless its epochs are searched.
    A `protected` trial, the baseline, is never stopped. With several objectives, `other_costs` holds (progress, costs
    on all but the first) beside the curve. A cost that is not yet known is NaN.
    """

    number: int
    values: dict[str, Any]
    state: State = "running"
    progress: float = 0.0
    curve: list[tuple[float, float]] = field(default_factory=list)
    costs: tuple[float, ...] | None = None
    length: float = 1.0
    protected: bool = False
    other_costs: list[tuple[float, tuple[float, ...]]] = field(default_factory=list)


ROUNDING = 1e-9
OVERSHOOT = 1.25
"""A first validation up to this many times a mark's progress counts as at the mark, since batches end elsewhere."""
LOOK_BACK = 0.6
"""A trial's latest gain is measured from this share of its progress."""
MAX_LEVELS = 6
"""Trials are ranked at no more than this many points of progress: those at which most of them stopped."""
BROKEN = ("diverged", "failed")
HALTED = ("paused", "stopped")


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


def other_costs_at(trial: TrialSummary, mark: float) -> tuple[float, ...] | None:
    """A trial's costs on all objectives but the first, at its first validation from `mark` on."""
    index = bisect_left(trial.other_costs, mark - ROUNDING, key=lambda point: point[0])
    return trial.other_costs[index][1] if index < len(trial.other_costs) else None


def by_promise(curves: Sequence[Sequence[tuple[float, float]]], costs: Sequence[float], mark: float) -> np.ndarray:
    """Each trial's place at a mark. Places alternate between two orders: by cost, and by promise.

    A trial's promise is the cost that it would reach if its latest gain were to repeat. By cost alone, trials that
    have levelled off would keep out those that are about to pass them.
    """
    now = np.array(costs)
    earlier = [cost_at(curve, LOOK_BACK * mark) for curve in curves]
    before = np.array([cost if old is None else old for cost, old in zip(costs, earlier, strict=True)])
    ahead = 2 * now - before
    places_now = np.searchsorted(np.sort(now), now)
    places_ahead = np.searchsorted(np.sort(ahead), ahead)
    return np.minimum(places_now, places_ahead + 0.5)


def standings(trials: Sequence[TrialSummary]) -> np.ndarray:
    """Each trial's rank from 0 (best) to 1: 1 if it broke, and NaN if nothing is known yet.

    All are ranked at the first rung. Those that reached the next rung then swap their ranks among themselves, and so
    on. So later results overrule earlier ones, and no trial gains merely by having trained longer.
    """
    ranks = np.full(len(trials), np.nan)
    sound = [(index, trial) for index, trial in enumerate(trials) if trial.state not in BROKEN]
    ends = Counter(trial.curve[-1][0] for _, trial in sound if trial.curve and trial.state in HALTED)
    reached = sound
    for level, mark in enumerate(sorted(mark for mark, _ in ends.most_common(MAX_LEVELS))):
        reached = [(index, trial) for index, trial in reached if trial.curve and trial.curve[-1][0] >= mark - ROUNDING]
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
        places = [-1, *known, len(members)]
        values = [held[0] / 2, *held, (held[-1] + 1) / 2]
        ranks[members] = np.interp(np.arange(len(members)), places, values)


GAIN = 0.015
"""A trial has begun to learn once it beats the typical early score by this share of the room for improvement."""
EARLY = 0.25
"""Progress below this is early. The first rung past it lies at about a third of the run."""
LOOK = 0.15
"""A trial that learns by this progress learns early enough for halving to find it unaided."""
FEWEST_TRIALS = 4
MOST_TRIALS = 100
"""The first trials of a sweep decide whether it starts flat: at least and at most this many."""
LEARNERS = 0.1
"""The share of the trials past the first rung that must learn early. One quick learner among many proves little."""


def room_to_improve(cost: float) -> float:
    """Return what a gain is measured against: a score's size, or its distance from a ceiling that it is near.

    A maximised score, whose cost is negative, is taken for a share if it is at most 1, and else for a percentage if it
    is at most 100. So an accuracy that goes from 0.990 to 0.995 has gained half of its room.
    """
    ceiling = next((ceiling for ceiling in (1, 100) if 0 < -cost <= ceiling), None)
    return abs(cost) if ceiling is None else min(-cost, ceiling + cost)


def learning_threshold(early_costs: Sequence[float]) -> float:
    """The cost at or below which a trial has begun to learn. If the typical score is perfect, it is that score."""
    typical = statistics.median(early_costs)
    return typical - GAIN * room_to_improve(typical)


def starts_flat(trials: Sequence[TrialSummary], first_rung: float) -> bool:
    """Whether the trials so far all stay near the first rung's median while it is early."""
    sound = [trial for trial in trials[:MOST_TRIALS] if trial.curve and trial.state not in BROKEN]
    first = [cost for trial in sound if (cost := cost_at(trial.curve, first_rung)) is not None]
    if first_rung >= EARLY or len(first) < FEWEST_TRIALS:
        return False
    threshold = learning_threshold(first)
    if min(first) <= threshold:
        return False
    further = [trial.curve for trial in sound if trial.curve[-1][0] > first_rung + ROUNDING]
    reached = [cost_at(curve, min(curve[-1][0], max(first_rung, LOOK))) for curve in further]
    learners = sum(cost is not None and cost <= threshold for cost in reached)
    return learners < max(1, LEARNERS * len(further))


def is_flat_at(trials: Sequence[TrialSummary], mark: float) -> bool:
    """Whether every trial is still near the typical first score at this mark, and learning may yet come.

    It may if the mark is early, or if some trial has learnt later.
    """
    curves = [trial.curve for trial in trials[:MOST_TRIALS] if trial.curve and trial.state not in BROKEN]
    reached = [cost for curve in curves if (cost := cost_at(curve, mark)) is not None]
    if not reached:
        return False
    firsts = [curve[0][1] for curve in curves]
    threshold = learning_threshold(firsts)
    # Against the median of a few, a trial that is far worse would go unnoticed.
    if min(reached) <= threshold or min(reached) <= learning_threshold([max(reached)]):
        return False
    return mark < EARLY or any(curve[-1][1] <= threshold for curve in curves)


def nothing_learnt(trials: Sequence[TrialSummary]) -> bool:
    """Whether no trial ever got far from the typical first score. That takes curves of a few validations."""
    curves = [trial.curve for trial in trials if trial.curve and trial.state not in BROKEN]
    if max(map(len, curves), default=0) < 3:
        return False
    return min(curve[-1][1] for curve in curves) > learning_threshold([curve[0][1] for curve in curves])
