"""What a training loop of your own can say to the sweep that runs it. Outside a sweep, nothing here has any effect."""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

FOLDER_VARIABLE = "TRAINABLES_TRIAL_FOLDER"
RESUMABLE_VARIABLE = "TRAINABLES_RESUMABLE"
CHANNEL_VARIABLE = "TRAINABLES_CHANNEL"
"""Names a folder with two named pipes. Each line of JSON in `reports` is answered by a line in `answers`."""
GO_ON, STOP = b"go on\n", b"stop\n"

_lock = threading.Lock()
_listeners: dict[int, Callable[[dict[str, float]], bool]] = {}
"""By process id, so that a forked child does not report into its copy of the parent's listener."""


def log(metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
    """Report numbers: `log(val_acc=0.93, epoch=4)`, or `log({"val/acc": 0.93})`. Other values are left out.

    If the sweep stops or pauses the trial here, this raises `SystemExit`. So save a checkpoint first, then log. With
    several processes, only rank 0 is heard.
    """
    listener, channel = _listeners.get(os.getpid()), os.environ.get(CHANNEL_VARIABLE)
    if (listener is None and not channel) or os.environ.get("RANK", "0") != "0":
        return
    numbers = numbers_in({**(metrics or {}), **named})
    with _lock:
        goes_on = listener(numbers) if listener else _ask(Path(str(channel)), numbers)
    if not goes_on:
        raise SystemExit(0)


def trial_folder() -> Path:
    """A folder for this run's own files, which becomes `best/files/` if it wins. Outside a sweep, the working one."""
    return Path(os.environ.get(FOLDER_VARIABLE) or os.getcwd())


def numbers_in(values: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """The numbers, one-element tensors and arrays among the values. A nested name is written `outer/inner`."""
    found: dict[str, float] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            found |= numbers_in(value, f"{prefix}{name}/")
        elif not isinstance(value, bool):
            with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
                found[f"{prefix}{name}"] = float(value.item() if hasattr(value, "item") else value)
    return found


@contextlib.contextmanager
def listening(listener: Callable[[dict[str, float]], bool]) -> Iterator[None]:
    """Send this process's `log` calls to `listener`, which answers whether the run goes on."""
    _listeners[os.getpid()] = listener
    try:
        yield
    finally:
        del _listeners[os.getpid()]


def _ask(channel: Path, numbers: dict[str, float]) -> bool:
    with open(channel / "answers", "rb", buffering=0) as answers:
        with open(channel / "reports", "w", encoding="utf-8") as reports:
            print(json.dumps(numbers), file=reports)
        return answers.readline() == GO_ON
