"""Turning a job's exception into a `Failure`, and its warnings into notes."""

import contextlib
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
from trainables.errors import SettingError
from trainables.storage import StorageError
from trainables.training.diagnostics import is_out_of_memory

MAX_NOTES = 20
"""For each job."""
DEVICE_ERROR = re.compile(r"AcceleratorError|(CUDA|HIP|cuDNN|NCCL|CUDA driver) (error|init)|CU(BLAS|DNN|FFT|SOLVER)_")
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
        self.failure = Failure(kind, reason, last_lines)


def describe(error: BaseException, job: Job) -> Failure:
    """A failure is written into the records, so it is redacted here, where it is made."""
    message = redact(str(error))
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
    if any(frame.filename.startswith((job.setup.code, cells.__path__[0])) for frame in below):
        summary.stack = traceback.StackSummary.from_list(below)
    headline = f"{type(error).__name__}: {message}".splitlines()[0][:300]
    stack = redact("".join(summary.format()))
    if is_out_of_memory(error):
        return Failure("memory", headline, stack)
    return Failure("device" if DEVICE_ERROR.search(f"{type(error).__name__}: {message}") else "bug", headline, stack)


@contextlib.contextmanager
def warnings_as_notes(code: str, note: Callable[[str], None]) -> Iterator[None]:
    """Warnings from the task's `code` and from this project go to `note`. Those of libraries stay in the log."""
    noted: set[str] = set()
    with warnings.catch_warnings():
        show = warnings.showwarning

        def divert(message: Any, category: type[Warning], filename: str, *rest: Any, **named: Any) -> None:
            folder = next((folder for folder in (*OUR_FOLDERS, code + os.sep) if filename.startswith(folder)), None)
            if category is not UserWarning or not folder or "site-packages" in filename.removeprefix(folder):
                show(message, category, filename, *rest, **named)
            elif str(message) not in noted and len(noted) < MAX_NOTES:
                noted.add(str(message))
                note(redact(str(message)))

        warnings.showwarning = divert
        yield
