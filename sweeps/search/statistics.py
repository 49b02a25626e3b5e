"""Is the winner real? The statistics of reruns on shared seeds."""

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

    Each trial is compared with the winner by a paired t-test, so whatever a seed does to both cancels. The level is
    shared among all pairs (Bonferroni), since any of them could have come out as winner and loser. Pooling the noise,
    as Tukey's test does, would be sharper, but claims up to four times too often when one trial is much the noisiest.
    An interval describes one trial's mean over seeds.
    """
    from scipy import stats

    table = np.array(list(costs.values()), dtype=float)  # (trial, seed)
    trials, seeds = table.shape
    means = table.mean(axis=1)
    margins = stats.t.ppf((1 + LEVEL) / 2, seeds - 1) * table.std(axis=1, ddof=1) / math.sqrt(seeds)
    gaps = table - table[means.argmin()]
    # A score that moves in steps, like an accuracy, often repeats a gap exactly. Rounding two scores adds this noise.
    errors = np.sqrt((gaps.var(axis=1, ddof=1) + _step(table) ** 2 / 6) / seeds)
    critical = stats.t.ppf(1 - (1 - LEVEL) / max(2, trials * (trials - 1)), seeds - 1)
    behind = gaps.mean(axis=1) > critical * errors
    estimates = [
        Estimate(trial, float(mean), float(mean - margin), float(mean + margin), bool(worse))
        for trial, mean, margin, worse in zip(costs, means, margins, behind, strict=True)
    ]
    return sorted(estimates, key=lambda estimate: estimate.mean)


def _step(table: np.ndarray) -> float:
    """The smallest difference between two costs that is more than float32's rounding."""
    steps, rounding = np.diff(np.sort(table, axis=None)), 1e-6 * float(np.abs(table).max())
    return float(min(steps[steps > rounding], default=rounding))
