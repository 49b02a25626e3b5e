"""Is the winner real? The statistics of reruns on shared seeds. Costs are scores whose sign makes lower better."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from statistics import fmean

LEVEL = 0.95
"""Of the intervals. Equal configurations are called different in at most 5% of sweeps, over all pairs together."""


@dataclass(frozen=True)
class Estimate:
    """`behind` says that this trial is worse than the winner beyond chance."""

    trial: int
    mean: float
    low: float
    high: float
    behind: bool
    costs: tuple[float, ...]


@dataclass(frozen=True)
class Gap:
    """How much more one trial costs than another: the mean and standard deviation over the seeds that both ran."""

    mean: float
    deviation: float
    seeds: int

    @property
    def error(self) -> float:
        return self.deviation / math.sqrt(self.seeds)

    def reach(self, alpha: float, seeds: int | None = None) -> float:
        """How far above the true gap the mean lies with chance `alpha`, now or with that many `seeds`."""
        return critical_t(alpha, seeds or self.seeds) * self.deviation / math.sqrt(seeds or self.seeds)

    def is_clear(self, alpha: float) -> bool:
        """A paired, one-sided t-test."""
        return self.mean > self.reach(alpha)


@lru_cache
def critical_t(alpha: float, seeds: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(seeds - 1, 1 - alpha))


def pair_alpha(trials: int) -> float:
    """The error rate, shared among all ordered pairs (Bonferroni): any could have come out as winner and loser."""
    return (1 - LEVEL) / max(2, trials * (trials - 1))


def gap(costs: Mapping[int, Sequence[float]], trial: int, other: int) -> Gap:
    """`trial` less `other`. Pairing by seed cancels whatever a seed does to both.

    Pooling the noise of all trials, as Tukey's test does, would be sharper, but claims up to four times too often when
    one trial is much the noisiest.
    """
    gaps = sorted(one - two for one, two in zip(costs[trial], costs[other], strict=False))
    mean, variance = _mean_and_variance(gaps)
    rounding = 1e-6 * max(map(abs, costs[trial]))  # of float32
    # A score that moves in steps, like an accuracy, often repeats a gap exactly, which hides the noise of its steps.
    if any(later - earlier <= rounding for earlier, later in pairwise(gaps)):
        variance += _step(costs, rounding) ** 2 / 6
    return Gap(mean, math.sqrt(variance), len(gaps))


def estimate(trial: int, costs: Sequence[float], behind: bool) -> Estimate:
    """A trial's mean over seeds, with its interval. That of a share, such as an accuracy, stays between 0 and 1."""
    mean, variance = _mean_and_variance(costs)
    reach = Gap(mean, math.sqrt(variance), len(costs)).reach((1 - LEVEL) / 2)
    low, high = mean - reach, mean + reach
    if all(-1 <= cost <= 0 for cost in costs):
        low, high = max(low, -1.0), min(high, 0.0)
    return Estimate(trial, mean, low, high, behind, tuple(costs))


def _mean_and_variance(values: Sequence[float]) -> tuple[float, float]:
    mean = fmean(values)
    return mean, sum((value - mean) ** 2 for value in values) / (len(values) - 1)


def _step(costs: Mapping[int, Sequence[float]], rounding: float) -> float:
    """The smallest difference between two costs that is more than `rounding`.

    If three seeds have changed no trial's cost, the task ignores its seed, and only that rounding is left.
    """
    if max(map(len, costs.values())) >= 3 and all(max(each) - min(each) <= rounding for each in costs.values()):
        return rounding
    steps = (later - earlier for earlier, later in pairwise(sorted(chain(*costs.values()))))
    return min((step for step in steps if step > rounding), default=rounding)
