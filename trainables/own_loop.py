"""What a training loop of your own can say to the sweep that runs it. Outside a sweep, nothing here has any effect."""

import contextlib
import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainables.probe.sweeps_probe import CHANNEL_VARIABLE, numbers_in, send, speaks

FOLDER_VARIABLE = "TRAINABLES_TRIAL_FOLDER"
RESUMABLE_VARIABLE = "TRAINABLES_RESUMABLE"
ORDER_VARIABLE = "TRAINABLES_ORDER"
"""Names the folder that says what the sweep wants of an attached model."""
CANNOT_RESUME = "trainables/cannot_resume"
"""Logged, as if it were a metric, by a run that would not go on exactly after a pause."""


@dataclass(frozen=True)
class _Listener:
    """The slot, for a function that runs in its process. `endings` are called once that has returned."""

    logged: Callable[[dict[str, float]], bool]
    asked: Callable[[dict[str, Any]], bool]
    endings: list[Callable[[], None]] = field(default_factory=list)


_lock = threading.Lock()
_listeners: dict[int, _Listener] = {}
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
        goes_on = listener.logged(numbers) if listener else send({"kind": "log", "numbers": numbers}, asks=True)
    if not goes_on:
        raise SystemExit(0)


def trial_folder() -> Path:
    """A folder for this run's own files, which becomes `best/files/` if it wins. Outside a sweep, the working one."""
    return Path(os.environ.get(FOLDER_VARIABLE) or os.getcwd())


def ask(message: dict[str, Any]) -> bool:
    """Put a question to the sweep, which answers once it has read all that the run has printed."""
    if listener := _listeners.get(os.getpid()):
        return listener.asked(message)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError):  # the script may have replaced or closed it
            stream.flush()
    return send(message, asks=True)


def at_end(ending: Callable[[], None]) -> None:
    """Call a function when the run ends: as its function returns, or its process exits or is paused."""
    if listener := _listeners.get(os.getpid()):
        listener.endings.append(ending)
        return
    from multiprocessing.util import Finalize

    Finalize(None, ending, exitpriority=100)  # unlike `atexit`, this also serves a forked process

    def terminate(number: int, frame: Any) -> None:
        ending()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    can_handle = threading.current_thread() is threading.main_thread()
    if os.environ.get(RESUMABLE_VARIABLE) and can_handle and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, terminate)


@contextlib.contextmanager
def listening(
    logged: Callable[[dict[str, float]], bool], asked: Callable[[dict[str, Any]], bool] = lambda message: False
) -> Iterator[None]:
    """Send this process's `log` calls to `logged`, which says whether to go on, and its questions to `asked`."""
    listener = _listeners[os.getpid()] = _Listener(logged, asked)
    try:
        yield
    finally:
        del _listeners[os.getpid()]
        for ending in listener.endings:
            ending()


def random_state() -> Any:
    """Return the state of the generators that a script draws from unless it has its own."""
    import numpy as np
    import torch

    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda


def set_random_state(state: Any) -> None:
    import numpy as np
    import torch

    python, numpy, cpu, cuda = state
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(cpu)
    if cuda is not None:
        torch.cuda.set_rng_state(cuda)
