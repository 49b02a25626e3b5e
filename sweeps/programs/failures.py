"""Turning a job's exception into a `Failure`, and its warnings into notes."""

import contextlib
import errno
import os
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import trainables
from sweeps.config import cells
from sweeps.protocol import Failure, Job
from sweeps.redaction import redact
from trainables.errors import SettingError, is_out_of_memory
from trainables.storage import StorageError

MAX_NOTES = 20
"""For each job."""
DEVICE_ERROR = re.compile(r"AcceleratorError|(CUDA|HIP|cuDNN|NCCL|CUDA driver) (error|init)|CU(BLAS|DNN|FFT|SOLVER)_")
HARDWARE_ERROR = re.compile(r"\bECC error|\bXid\b|fallen off the bus")
NO_MEMORY = re.compile(r"out of memory|MemoryError|can't allocate memory|RESOURCE_EXHAUSTED", re.I)
DISK_FULL = re.compile(
    rf"{os.strerror(errno.ENOSPC)}|{os.strerror(errno.EDQUOT)}|PytorchStreamWriter failed writing|unexpected pos \d+ vs"
)
"""The last two are all that `torch.save` says of a full disk."""
WORKPLACE_PREFIX = "sweep-work-"
IN_WORKPLACE = re.compile(rf"""(?:/[^/\s'"]+)*/{WORKPLACE_PREFIX}\w+/tree(?=/)""")
CONTROLS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
OUR_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (os.path.dirname(__file__), trainables.__file__))


class Cancelled(Exception):
    """The driver no longer wants this job."""


class Edited(Exception):
    """Going on would mix the results of two versions of the task."""


class Unreported(Exception):
    """The user's own loop has not given the objective in a form that can be read."""


class ScriptFailed(Exception):
    """A script's process has crashed or hung. Its last lines stand in for a traceback."""

    def __init__(self, reason: str, last_lines: str, kind: Any) -> None:
        super().__init__(reason)
        self.failure = _failure(kind, _shown(reason), _shown(last_lines))


def with_original_paths(text: str) -> str:
    """A text, such as a traceback, with the user's own paths in place of those in a run's working folder."""
    return IN_WORKPLACE.sub("", text) if WORKPLACE_PREFIX in text else text


def _shown(text: str) -> str:
    """A program's words as they may be stored and printed: without secrets, and unable to steer a terminal."""
    return redact(CONTROLS.sub("", with_original_paths(text)))


def _failure(kind: Any, reason: str, details: str) -> Failure:
    """The reason for a full disk begins the sweep's last message, so it is a whole sentence."""
    if kind == "storage":
        reason = f"A run found its disk full: {reason.rstrip('.')}."
    return Failure(kind, reason, details)


def kind_of_crash(error: str, last_lines: str = "") -> Any:
    """What kind of failure a program's error is. Of another process, its words are all that can be known."""
    if NO_MEMORY.search(error):
        return "memory"
    if DEVICE_ERROR.search(error) or HARDWARE_ERROR.search(error):
        return "device"
    return "storage" if DISK_FULL.search(f"{error}\n{last_lines}") else "bug"


def describe(error: BaseException, job: Job) -> Failure:
    """A failure is written into the records, so it is redacted here, where it is made."""
    message = _shown(str(error))
    if isinstance(error, ScriptFailed):
        return error.failure
    if isinstance(error, Edited | Unreported):
        return Failure("edited" if isinstance(error, Edited) else "unreported", message)
    if isinstance(error, SettingError) or (isinstance(error, FileNotFoundError) and job.kind == "check"):
        return Failure("setting", message)
    if isinstance(error, StorageError | Cancelled):
        return Failure("storage" if isinstance(error, StorageError) else "cancelled", message)
    summary = traceback.TracebackException.from_exception(error)
    # If the error arose in the user's code, the traceback starts there.
    ours = [index for index, frame in enumerate(summary.stack) if frame.filename.startswith(OUR_FOLDERS)]
    below = summary.stack[ours[-1] + 1 :] if ours else []
    if any(with_original_paths(frame.filename).startswith((job.setup.code, cells.__path__[0])) for frame in below):
        summary.stack = traceback.StackSummary.from_list(below)
    headline = f"{type(error).__name__}: {message}".splitlines()[0][:300]
    stack = _shown("".join(summary.format()))
    if is_out_of_memory(error):
        return Failure("memory", headline, stack)
    return _failure(kind_of_crash(f"{type(error).__name__}: {message}"), headline, stack)


@contextlib.contextmanager
def warnings_as_notes(code: str, note: Callable[[str], None]) -> Iterator[None]:
    """Warnings from the task's `code` and from this project go to `note`. Those of libraries stay in the log."""
    noted: set[str] = set()
    with warnings.catch_warnings():
        show = warnings.showwarning

        def divert(message: Any, category: type[Warning], filename: str, *rest: Any, **named: Any) -> None:
            path = with_original_paths(filename)
            folder = next((folder for folder in (*OUR_FOLDERS, code + os.sep) if path.startswith(folder)), None)
            if category is not UserWarning or not folder or "site-packages" in path.removeprefix(folder):
                show(message, category, filename, *rest, **named)
            elif str(message) not in noted and len(noted) < MAX_NOTES:
                noted.add(str(message))
                note(redact(str(message)))

        warnings.showwarning = divert
        yield
