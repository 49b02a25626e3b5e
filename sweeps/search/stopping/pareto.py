"""Ranking trials on several objectives at once."""

import numpy as np


def pareto_places(costs: np.ndarray) -> np.ndarray:
    """Give each row of `costs` (trial, objective) one number to rank it by. Below 1 is the Pareto front.

    The whole part is the row's layer: 0 if no row beats it, 1 if only those of layer 0 do, and so on. The fraction
    orders a layer so that any first few rows are spread along it. Of equal rows, the first beats the others. A row
    with a NaN neither beats nor is beaten.
    """
    no_worse = np.ones((len(costs), len(costs)), bool)
    for column in costs.T:
        no_worse &= column[:, None] <= column
    beats = no_worse & (~no_worse.T | ~np.tri(len(costs), dtype=bool))  # (winner, loser)
    ranks = np.array([np.searchsorted(np.sort(column), column) for column in costs.T]).T

    places = np.empty(len(costs))
    beaten_by = beats.sum(axis=0)
    layer = 0
    while len(members := np.flatnonzero(beaten_by == 0)):
        places[members[_spread(ranks[members])]] = layer + np.arange(len(members)) / len(members)
        beaten_by -= beats[members].sum(axis=0)
        beaten_by[members] = -1
        layer += 1
    return places


def _spread(ranks: np.ndarray) -> list[int]:
    """Order rows from the best on the first objective, taking next the one that is furthest from all before it."""
    gaps = np.abs(ranks[:, None] - ranks).sum(axis=2)
    order = [int(ranks[:, 0].argmin())]
    nearest = gaps[order[0]]
    while len(order) < len(ranks):
        nearest[order[-1]] = -1
        order.append(int(nearest.argmax()))
        nearest = np.minimum(nearest, gaps[order[-1]])
    return order
