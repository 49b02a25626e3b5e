"""Many training runs: searches and pruning experiments on Ray.

The public names load on first use, because Ray's helper processes import this package too.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sweeps.api import Result, load, sweep
    from sweeps.errors import SweepError

_LAZY = {"Result": "sweeps.api", "load": "sweeps.api", "sweep": "sweeps.api", "SweepError": "sweeps.errors"}

__all__ = ["Result", "SweepError", "load", "sweep"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
