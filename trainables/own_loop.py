"""What a training loop of your own can say to the sweep that runs it. Outside a sweep, nothing here has any effect."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainables.probe.sweeps_probe import CHANNEL_VARIABLE, numbers_in, send, speaks

FOLDER_VARIABLE = "TRAINABLES_TRIAL_FOLDER"
RESUMABLE_VARIABLE = "TRAINABLES_RESUMABLE"
CANNOT_RESUME = "trainables/cannot_resume"
"""Logged, as if it were a metric, by a run that would not go on exactly after a pause."""

_lock = threading.Lock()
_listeners: dict[int, Callable[[dict[str, float]], bool]] = {}
"""By process id, so that a forked child does not report into its copy of the parent's listener."""


def log(metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
    """Report numbers: `log(val_acc=0.93, epoch=4)`, or `log({"val/acc": 0.93})`. Other values are left out.

    If the sweep stops or pauses the trial here, this raises `SystemExit`. So save a checkpoint first, then log. With
    several processes, only rank 0 is heard.
    """
    listener = _listeners.get(os.getpid())
    if (listener is None and CHANNEL_VARIABLE not in os.environ) or not speaks():
        return
    numbers = numbers_in({**(metrics or {}), **named})
    with _lock:
        goes_on = listener(numbers) if listener else send({"kind": "log", "numbers": numbers}, asks=True)
    if not goes_on:
        raise SystemExit(0)


def trial_folder() -> Path:
    """A folder for this run's own files, which becomes `best/files/` if it wins. Outside a sweep, the working one."""
    return Path(os.environ.get(FOLDER_VARIABLE) or os.getcwd())


@contextlib.contextmanager
def listening(listener: Callable[[dict[str, float]], bool]) -> Iterator[None]:
    """Send this process's `log` calls to `listener`, which answers whether the run goes on."""
    _listeners[os.getpid()] = listener
    try:
        yield
    finally:
        del _listeners[os.getpid()]
