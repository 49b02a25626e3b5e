"""Which settings decided a trial's rank: permutation importance, out of bag, in a forest of randomised trees."""

from dataclasses import dataclass

import numpy as np

from sweeps.reporting.snapshot import Snapshot

FEWEST_TRIALS = 12
MOST_TRIALS = 500
"""With more trials than this, the forest gets a sample that is spread evenly over the ranks."""
TREES = 60


@dataclass(frozen=True)
class Importances:
    """`shares` add up to 1, largest first. `explained` is the forest's R squared on trials that it has not seen."""

    shares: dict[str, float]
    explained: float


def ranks(values: list[float]) -> np.ndarray:
    """Each value's rank on a scale from 0 to 1. Ties share their mean rank."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / (2 * len(values))


def importances(snapshot: Snapshot) -> Importances | None:
    """None where there are too few trials, or where the settings do not predict the ranks."""
    keys = list(snapshot.axes)
    stride = len(snapshot.ranked) // MOST_TRIALS + 1
    if len(keys) < 2 or len(snapshot.ranked) < max(FEWEST_TRIALS, 2 * len(keys)):
        return None
    from sklearn.ensemble import ExtraTreesRegressor

    # The forest fits ranks, since one exploded score would hold all the variance. An inactive key stands at -1.
    y = ranks(snapshot.costs[::stride])
    places = [[snapshot.position(trial, key) for key in keys] for trial in snapshot.ranked[::stride]]
    x = np.nan_to_num(np.array(places, dtype=np.float32), nan=-1.0)
    forest = ExtraTreesRegressor(TREES, bootstrap=True, oob_score=True, random_state=0).fit(x, y)
    generator = np.random.default_rng(0)
    added_error = np.zeros(len(keys))
    for tree, drawn in zip(forest.estimators_, forest.estimators_samples_, strict=True):
        if not len(unseen := np.setdiff1d(np.arange(len(y)), drawn)):
            continue
        rows = np.tile(unseen, 4)
        shuffled = np.tile(x[rows], (len(keys) + 1, 1, 1))  # (each key shuffled, then none; row; key)
        for column in range(len(keys)):
            shuffled[column, :, column] = generator.choice(x[:, column], len(rows))
        errors = ((tree.predict(shuffled.reshape(-1, len(keys))).reshape(-1, len(rows)) - y[rows]) ** 2).mean(axis=1)
        added_error += errors[:-1] - errors[-1]
    added_error = added_error.clip(min=0)
    if forest.oob_score_ < 0.1 or not added_error.sum():
        return None
    shares = sorted(zip(keys, (added_error / added_error.sum()).tolist(), strict=True), key=lambda pair: -pair[1])
    return Importances(dict(shares), float(forest.oob_score_))
