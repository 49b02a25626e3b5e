"""The luck of a search: how much better than its winner a configuration that it missed may be.

Near the best that a space holds, the leaders lie close together, and far from it they lie far apart. So the spread of
their true scores bounds what is left to gain. It cannot show a good region that no trial came near.
"""

import math
from collections.abc import Sequence

import numpy as np

from trainables.intervals import critical_t

LEADERS = 3
"""The trials of each arm that run on the fresh seeds: its winner and two runners-up."""
TAIL_SHARE = 0.25
"""Student's t is taken at this share of the error rate. The usual half is too much if searches share no luck."""


def room_to_gain(scores: Sequence[Sequence[float]], alpha: float) -> float:
    """Bound what a search has missed, from each leader's scores on the same seeds, less the noise of those seeds."""
    table = np.array(scores)  # (leader, seed)
    if len(table) < 2:
        return 0.0
    leaders, seeds = table.shape
    means = table.mean(axis=1)
    residuals = table - means[:, None] - table.mean(axis=0) + table.mean()
    noise = (residuals**2).sum() / ((leaders - 1) * (seeds - 1))
    variance = max(float(means.var(ddof=1) - noise / seeds), 0.0)
    return critical_t(TAIL_SHARE * alpha, leaders - 1) * math.sqrt(variance)
