"""Many training runs: searches and pruning experiments on Ray.

The public names load on first use, because Ray's helper processes import this package too.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sweeps.api import ComparisonResult, Result, compare_sweeps, load, sweep
    from sweeps.errors import SweepError

__all__ = ["ComparisonResult", "Result", "SweepError", "compare_sweeps", "load", "sweep"]

_LAZY = dict.fromkeys(__all__, "sweeps.api") | {"SweepError": "sweeps.errors"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
