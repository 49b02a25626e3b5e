"""Moved to `curves`."""

from sweeps.search.curves import nothing_learnt as nothing_learnt
