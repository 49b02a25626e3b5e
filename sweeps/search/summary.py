"""Moved to `curves`."""

from sweeps.results.trial import State as State
from sweeps.search.curves import TrialSummary as TrialSummary
