"""Scores with their noise, and intervals for the difference of two. This module does not import torch.

A score depends on the rows that it was taken on, and on the seed that trained the model. The noise of the rows comes
from a jackknife, which works for any metric: the rows are cut into parts, and each part is left out in turn. Two models
that were scored on the same parts are compared part by part, so that what the rows do to both cancels.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from statistics import fmean
from typing import TypedDict

from trainables.settings import Objective

PARTS = 20
"""Rows are cut into at most this many parts."""
TOLERANCE_ALPHA = 0.05
"""How often a model may be called within a tolerance that it is truly outside."""


class Reading(TypedDict):
    """A score on some rows, which `rows` names.

    `effects` says how far each part of the rows moves the score. The sum of their squares is its variance over rows.
    `step` is what one row can change, if the score moves in steps as an accuracy does. Seeds take turns on `turns` sets
    of rows.
    """

    score: float
    rows: str
    effects: list[float]
    step: float
    turns: int


def bare(score: float) -> Reading:
    """The reading of a score whose rows we do not hold."""
    return Reading(score=score, rows="", effects=[], step=0.0, turns=1)


def jackknife(score: float, left_out: Sequence[float], rows: str, row_count: int) -> Reading:
    """Make a reading from the scores without each part. A part without which there is no score has no effect."""
    known = [value for value in left_out if math.isfinite(value)]
    if len(known) < 2:
        return bare(score) | {"rows": rows}
    centre = fmean(known)
    scale = math.sqrt((len(known) - 1) / len(known))
    effects = [float(f"{scale * (centre - value):.6g}") if math.isfinite(value) else 0.0 for value in left_out]
    step = 0.0
    if len(set(known)) < len(known):
        step = min(max(1.0, abs(score)) / row_count, (max(known) - min(known)) or math.inf)
    return Reading(score=score, rows=rows, effects=effects, step=step, turns=1)


def over_folds(folds: Sequence[Reading]) -> Reading:
    """The reading of the mean over folds. If a fold is a single part, such as one group, the folds are the parts."""
    count = len(folds)
    if count == 1:
        return folds[0]
    score = fmean(fold["score"] for fold in folds)
    rows = "".join(fold["rows"] for fold in folds)
    effects = [effect / count for fold in folds for effect in fold["effects"]]
    if rows and not all(fold["effects"] for fold in folds):
        effects = [(fold["score"] - score) / math.sqrt(count * (count - 1)) for fold in folds]
    return Reading(score=score, rows=rows, effects=effects, step=max(fold["step"] for fold in folds) / count, turns=1)


def as_cost(reading: Reading, objective: Objective) -> Reading:
    """The reading with its sign set so that lower is better."""
    return reading | {
        "score": objective.cost(reading["score"]),
        "effects": list(map(objective.cost, reading["effects"])),
    }


@lru_cache
def critical_t(alpha: float, freedom: int) -> float:
    """Return the value that Student's t exceeds with chance `alpha`."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - alpha))


@dataclass(frozen=True)
class Gap:
    """A mean over `seeds`, usually of one model's score less another's, with its two kinds of noise.

    `deviation` is that between seeds, beyond what their rows explain. `row_error` is the standard error from the rows,
    which has `row_freedom` degrees of freedom. It stops shrinking once the seeds have been through their `turns`.
    `hidden_deviation` is the deviation between seeds that their different rows explain, in which their own can hide.
    """

    mean: float
    seeds: int
    deviation: float
    row_error: float = 0.0
    row_freedom: int = 1
    turns: int = 1
    hidden_deviation: float = 0.0

    @property
    def error(self) -> float:
        return math.hypot(self.deviation / math.sqrt(self.seeds), self.row_error)

    def reach(self, alpha: float, seeds: int | None = None, row_alpha: float | None = None) -> float:
        """How far above the truth the mean lies with chance `alpha`, now or with that many `seeds`.

        Rows that have picked the model from many need a smaller `row_alpha`. Each kind of noise has its own quantile,
        as in Banerjee's test, since few seeds say far less about theirs than the parts do.
        """
        count = seeds or self.seeds
        # A few seeds can agree by chance. In simulation, this floor keeps the error rate at any mix of the noises.
        deviation = max(self.deviation, self.hidden_deviation / (count - 1))
        of_seeds = critical_t(alpha, count - 1) * deviation / math.sqrt(count)
        shrinking = math.sqrt(_overlap(count, self.turns) / _overlap(self.seeds, self.turns))
        of_rows = critical_t(row_alpha or alpha, self.row_freedom) * self.row_error * shrinking
        return math.hypot(of_seeds, of_rows)


def _overlap(seeds: int, turns: int) -> float:
    """The chance that two draws among these seeds have the same rows."""
    each, extra = divmod(seeds, turns)
    return (extra * (each + 1) ** 2 + (turns - extra) * each**2) / seeds**2


def gap(ours: Sequence[Reading], theirs: Sequence[Reading], among: Iterable[Sequence[Reading]] = ()) -> Gap:
    """Measure our scores less theirs, over the seeds that both ran. Pairing cancels whatever a seed does to both.

    Pooling the noise of all trials, as Tukey's test does, would be sharper, but claims up to four times too often when
    one trial is much the noisiest. The trials that they are `among` only help to see the steps of bare scores.
    """
    differences = [difference_of(one, other) for one, other in zip(ours, theirs, strict=False)]
    if any(one["effects"] for one in differences):
        return mean_of(differences)
    # A score that moves in steps, like an accuracy, often repeats a gap exactly, which hides the noise of its steps.
    rounding = 1e-6 * max(abs(one["score"]) for one in ours)  # of float32
    gaps = sorted(one["score"] for one in differences)
    if not any(later - earlier <= rounding for earlier, later in pairwise(gaps)):
        return mean_of(differences)
    scores = [[one["score"] for one in each] for each in (ours, theirs, *among)]
    return mean_of(differences, _smallest_step(scores, rounding) ** 2 / 6)


def difference_of(ours: Reading, theirs: Reading) -> Reading:
    """The reading of our score less theirs. On other rows nothing cancels, and the noise of both counts."""
    if ours["rows"] == theirs["rows"] and len(ours["effects"]) == len(theirs["effects"]):
        effects = [one - other for one, other in zip(ours["effects"], theirs["effects"], strict=True)]
    else:
        effects = ours["effects"] + theirs["effects"]
    return Reading(
        score=ours["score"] - theirs["score"],
        rows=ours["rows"] + theirs["rows"],
        effects=effects,
        step=max(ours["step"], theirs["step"]),
        turns=min(ours["turns"], theirs["turns"]),
    )


def _smallest_step(scores: Sequence[Sequence[float]], rounding: float) -> float:
    """The smallest difference between two scores that is more than `rounding`.

    If three seeds have changed no trial's score, the program ignores its seed, and only that rounding is left.
    """
    if max(map(len, scores)) >= 3 and all(max(each) - min(each) <= rounding for each in scores):
        return rounding
    steps = (later - earlier for earlier, later in pairwise(sorted(chain(*scores))))
    return min((step for step in steps if step > rounding), default=rounding)


def mean_of(readings: Sequence[Reading], unseen_variance: float = 0.0) -> Gap:
    """Average a reading for each seed, and split their noise into that of the rows and that of the seeds."""
    seeds = len(readings)
    by_rows = defaultdict(list)
    for reading in readings:
        by_rows[reading["rows"]].append(reading)
    variances, freedom = _row_variances(list(by_rows.values()))
    weights = [(len(same) / seeds) ** 2 for same in by_rows.values()]
    row_variance = sum(weight * variance for weight, variance in zip(weights, variances, strict=True))
    # Models that agree on nearly all of a few rows may still differ on one row in as many.
    row_variance += (max(reading["step"] for reading in readings) / len(by_rows)) ** 2

    seed_variance = _variance([reading["score"] for reading in readings]) + unseen_variance
    explained = fmean(variances) * (1 - sum(weights)) * seeds / max(1, seeds - 1)
    hidden = explained if all(reading["effects"] for reading in readings) else 0.0
    deviation = math.sqrt(max(0.0, seed_variance - explained))
    mean = fmean(reading["score"] for reading in readings)
    return Gap(mean, seeds, deviation, math.sqrt(row_variance), freedom, readings[0]["turns"], math.sqrt(hidden))


def _row_variances(sets: Sequence[Sequence[Reading]]) -> tuple[list[float], int]:
    """The variance over rows of the mean score on each set of rows, and the degrees of freedom of them all.

    If a set is a single part, such as one group, only the differences between the sets show that noise.
    """
    if not all(same[0]["effects"] for same in sets):
        between = _variance([fmean(reading["score"] for reading in same) for same in sets])
        return [between] * len(sets), max(1, len(sets) - 1)
    effects = [list(map(fmean, zip(*(reading["effects"] for reading in same), strict=False))) for same in sets]
    return [sum(effect**2 for effect in each) for each in effects], sum(len(each) - 1 for each in effects)


def _variance(values: Sequence[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values) / max(1, len(values) - 1)


def worst_loss(readings: Sequence[Reading], references: Sequence[Reading], objective: Objective, picks: int) -> float:
    """Return how much worse than their references these very models may be on new rows, on average.

    The bound holds in 95% of sweeps for all of the `picks` models that the same rows choose among. For bare readings
    it is the plain difference.
    """
    found = mean_of([as_cost(difference_of(*pair), objective) for pair in zip(readings, references, strict=True)])
    return found.mean + critical_t(TOLERANCE_ALPHA / max(1, picks), found.row_freedom) * found.row_error
