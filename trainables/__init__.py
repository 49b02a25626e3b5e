"""One training run, in plain PyTorch.

These names are the public interface. They load on first use, so that reading settings does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainables.errors import SettingError
from trainables.frameworks import attach
from trainables.own_loop import log, trial_folder
from trainables.task import Mean, Metric, Progress, PruneGroup, Rows, Stream, Task

if TYPE_CHECKING:
    from trainables.checks.check_task import check_task
    from trainables.data.series import read_series
    from trainables.data.tables import find_column, read_table
    from trainables.fitting import fit, load_model
    from trainables.models.ema import update_ema
    from trainables.models.weights import load_sparse
    from trainables.pruning.experiment import prune

_LAZY = {
    "check_task": "trainables.checks.check_task",
    "find_column": "trainables.data.tables",
    "fit": "trainables.fitting",
    "load_model": "trainables.fitting",
    "load_sparse": "trainables.models.weights",
    "prune": "trainables.pruning.experiment",
    "read_series": "trainables.data.series",
    "read_table": "trainables.data.tables",
    "update_ema": "trainables.models.ema",
}

__all__ = [
    "Mean",
    "Metric",
    "Progress",
    "PruneGroup",
    "Rows",
    "SettingError",
    "Stream",
    "Task",
    "attach",
    "check_task",
    "find_column",
    "fit",
    "load_model",
    "load_sparse",
    "log",
    "prune",
    "read_series",
    "read_table",
    "trial_folder",
    "update_ema",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
