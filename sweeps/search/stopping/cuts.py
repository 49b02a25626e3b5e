"""How hard halving cuts at each rung. That follows from how much the trials so far show early scores to be worth."""

import itertools
import operator
from dataclasses import dataclass

import numpy as np

from sweeps.search.learning import EARLY, starts_flat
from sweeps.search.stopping.rungs import RungTable

CORRELATIONS, STEEPNESSES = (0.0, 0.7), (0.8, 1.3)
"""The steepness rises with the rank correlation between rungs, from the first of these to the second."""
UNMEASURED_STEEPNESS = 1.1
FLAT_STEEPNESS = 1.3
BUDGETS, FLAT_CUTS = (5, 10), (0.5, 0.08)
"""An early rung at which all trials are flat cuts with a share of the steepness. The last of these drops only the
worst. A budget of a few full trainings could then start too few trials, so it cuts harder."""
PROBES = 3
"""Flat trials are only waited for once this many of their leaders have stayed flat up to the last early rung."""


@dataclass(frozen=True)
class Cuts:
    """Of all trials, `shares[rung] ** steepness` go on from a rung. At a steepness of 1, all rounds cost alike.

    `waits` says that the trials learn late, so that few are cut early. `probe_rung` is set while they are flat at the
    first rung, and it is not yet known whether they stay so up to that rung.
    """

    shares: list[float]
    steepness: float
    waits: bool = False
    probe_rung: int | None = None


def choose_cuts(table: RungTable, budget: float | None = None) -> Cuts:
    ratios = [rung / end for rung, end in itertools.pairwise([*table.rungs, 1.0])]
    early = sum(rung < EARLY for rung in table.rungs)
    flat = starts_flat(table.trials, table.rungs[0])
    if flat and (early == 1 or len(table.results[early - 1]) >= PROBES):
        flat_cut = float(np.interp(budget or BUDGETS[-1], BUDGETS, FLAT_CUTS))
        ratios[:early] = [ratio**flat_cut for ratio in ratios[:early]]
        return Cuts(list(itertools.accumulate(ratios, operator.mul)), FLAT_STEEPNESS, waits=True)
    correlation = table.rank_correlation()
    steepness = UNMEASURED_STEEPNESS if correlation is None else np.interp(correlation, CORRELATIONS, STEEPNESSES)
    shares = list(itertools.accumulate(ratios, operator.mul))
    return Cuts(shares, float(steepness), probe_rung=early - 1 if flat else None)
