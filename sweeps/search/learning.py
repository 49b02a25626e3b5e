"""Has any trial begun to learn? Until one has, the differences between trials are noise, and a poor guide."""

import statistics
from collections.abc import Sequence

from sweeps.search.curves import BROKEN, ROUNDING, cost_at
from sweeps.search.summary import TrialSummary

GAIN = 0.015
"""A trial has begun to learn once it beats the typical early score by this share of the room for improvement."""
EARLY = 0.25
"""Progress below this is early. The first rung past it lies at about a third of the run."""
LOOK = 0.15
"""A trial that learns by this progress learns early enough for halving to find it unaided."""
FEWEST, MOST = 4, 100
"""The first trials of a sweep decide whether it starts flat: at least and at most this many."""
LEARNERS = 0.1
"""The share of the trials past the first rung that must learn early. One quick learner among many proves little."""


def room_to_improve(cost: float) -> float:
    """What a gain is measured against: a score's size, or its distance from a ceiling that it is near.

    A maximised score, whose cost is negative, is taken for a share if it is at most 1, and else for a percentage if
    it is at most 100. So an accuracy that goes from 0.990 to 0.995 has gained half of its room.
    """
    ceiling = next((ceiling for ceiling in (1, 100) if 0 < -cost <= ceiling), None)
    return abs(cost) if ceiling is None else min(-cost, ceiling + cost)


def learning_threshold(early_costs: Sequence[float]) -> float:
    """The cost at or below which a trial has begun to learn. If the typical score is perfect, it is that score."""
    typical = statistics.median(early_costs)
    return typical - GAIN * room_to_improve(typical)


def starts_flat(trials: Sequence[TrialSummary], first_rung: float) -> bool:
    """Whether the trials so far all stay near the first rung's median while it is early."""
    sound = [trial for trial in trials[:MOST] if trial.curve and trial.state not in BROKEN]
    first = [cost for trial in sound if (cost := cost_at(trial.curve, first_rung)) is not None]
    if first_rung >= EARLY or len(first) < FEWEST:
        return False
    threshold = learning_threshold(first)
    if min(first) <= threshold:
        return False
    further = [trial.curve for trial in sound if trial.curve[-1][0] > first_rung + ROUNDING]
    reached = [cost_at(curve, min(curve[-1][0], max(first_rung, LOOK))) for curve in further]
    learners = sum(cost is not None and cost <= threshold for cost in reached)
    return learners < max(1, LEARNERS * len(further))


def nothing_learnt(trials: Sequence[TrialSummary]) -> bool:
    """Whether no trial ever got far from the typical first score. That takes curves of a few validations."""
    curves = [trial.curve for trial in trials if trial.curve and trial.state not in BROKEN]
    if max(map(len, curves), default=0) < 3:
        return False
    return min(curve[-1][1] for curve in curves) > learning_threshold([curve[0][1] for curve in curves])
