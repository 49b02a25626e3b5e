"""Is the winner real? The statistics of reruns on shared seeds."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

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


def compare(costs: Mapping[int, Sequence[float]]) -> list[Estimate]:
    """Each trial's costs on the same two or more seeds, lower being better. Returns estimates, the winner's first.

    Trials are compared with Tukey's test on a two-way layout, so whatever a seed does to all of them cancels, and
    picking the best of several is allowed for. An interval describes one trial's mean over seeds.
    """
    from scipy import stats

    table = np.array(list(costs.values()))  # (trial, seed)
    trials, seeds = table.shape
    means = table.mean(axis=1)
    margins = stats.t.ppf((1 + LEVEL) / 2, seeds - 1) * table.std(axis=1, ddof=1) / math.sqrt(seeds)
    least = math.inf
    if trials > 1:
        freedom = (trials - 1) * (seeds - 1)
        residuals = table - means[:, None] - table.mean(axis=0) + table.mean()
        least = _tukey(trials, freedom) * math.sqrt((residuals**2).sum() / freedom / seeds)
    estimates = [
        Estimate(
            trial, float(mean), float(mean - margin), float(mean + margin), bool(mean - means.min() > least + 1e-12)
        )
        for trial, mean, margin in zip(costs, means, margins, strict=True)
    ]
    return sorted(estimates, key=lambda estimate: estimate.mean)


@functools.cache
def _tukey(trials: int, freedom: int) -> float:
    from scipy import stats

    return float(stats.studentized_range.ppf(LEVEL, trials, freedom))
