"""Running jobs one after another in one process, so that nothing but loaded data carries over."""

import contextlib
import dataclasses
import gc
import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

import sweeps
import trainables
from sweeps.config.code import code_fingerprints
from sweeps.config.tasks import build_task, import_task
from sweeps.protocol import Failure, Job, Outcome
from sweeps.worker import checking, exporting, training
from sweeps.worker.inputs import JobInputs
from trainables.contract import data_key
from trainables.data.parts import Data, load_data
from trainables.data.settings import FoldSettings
from trainables.errors import SettingError
from trainables.settings import Objective
from trainables.storage import StorageError
from trainables.task import Task
from trainables.training.diagnostics import is_out_of_memory
from trainables.training.precision import restored_flags
from trainables.training.ranks import Ranks
from trainables.training.spec import Callbacks

KINDS = {
    "check": checking.check,
    "train": training.train_run,
    "level": training.train_pruning_level,
    "export": exporting.export_best,
    "export_pruned": exporting.export_pruned,
}
CACHED_DATA = 2
"""Loaded copies that a slot holds. A searched setting that changes the data usually has few values."""


class JobRunner:
    """One rank's workplace. `localise` replaces the driver's paths in a job with this machine's."""

    def __init__(self, ranks: Ranks, localise: Callable[[Job], Job] = lambda job: job) -> None:
        self.ranks, self._localise = ranks, localise
        self._data: dict[str, Data] = {}
        self._checked_code = False

    def perform(self, job: Job, callbacks: Callbacks) -> Any:
        """Do the job, and let its exception out."""
        context = job.context
        with restored_flags():
            kind = import_task(job.task["_target_"], context["code"])
            if not self._checked_code and code_fingerprints(kind) != context["code_marks"]:
                raise Edited("The task's code was edited during the sweep, and a slot has just read the new version.")
            self._checked_code = True
            task = build_task(kind, job.task)
            data = self._load(task, FoldSettings(**context["folds"]))
            callbacks = dataclasses.replace(callbacks, pauses=job.pauses, deadline=job.deadline)
            callbacks.pulse()
            inputs = JobInputs(task, data, Objective(**context["objective"]), self.ranks, callbacks)
            return KINDS[job.kind](inputs, **job.arguments)  # type: ignore[operator]

    def run(self, job: Job, callbacks: Callbacks) -> Outcome:
        """Do the job. Its exception travels as a result, so that the slot survives."""
        try:
            job = self._localise(job)
        except OSError as error:
            return Outcome(failure=Failure("storage", str(error)))
        with _noted_warnings(job.context["code"]) as notes:
            try:
                outcome = Outcome(self.perform(job, callbacks), notes=notes)
            except (Exception, SystemExit) as error:
                outcome = Outcome(failure=describe(error, job), notes=notes)
        if outcome.failure or self.ranks.size > 1 or self.ranks.device.type == "cuda":
            gc.collect()  # reference cycles would keep a model, and DDP's hold on its process group, alive
        if self.ranks.device.type == "cuda":
            torch.cuda.empty_cache()
        return outcome

    def _load(self, task: Task, folds: FoldSettings) -> Data:
        key = data_key(task) + repr(folds)
        if key not in self._data:
            while len(self._data) >= CACHED_DATA:
                del self._data[next(iter(self._data))]
            self._data[key] = load_data(task, folds)
        self._data[key] = self._data.pop(key)  # the least recently used comes first
        return self._data[key]


class Cancelled(Exception):
    """The driver no longer wants this job."""


class Edited(Exception):
    """Going on would mix the results of two versions of the task."""


def describe(error: BaseException, job: Job) -> Failure:
    if isinstance(error, Edited):
        return Failure("edited", str(error))
    if isinstance(error, SettingError) or (isinstance(error, FileNotFoundError) and job.kind == "check"):
        return Failure("setting", str(error))
    if isinstance(error, StorageError | Cancelled):
        return Failure("storage" if isinstance(error, StorageError) else "cancelled", str(error))
    summary = traceback.TracebackException.from_exception(error)
    ours = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (sweeps, trainables))
    # The user's own frames come first, if there are any.
    theirs = [index for index, frame in enumerate(summary.stack) if frame.filename.startswith(ours)]
    start = theirs[-1] + 1 if theirs and theirs[-1] + 1 < len(summary.stack) else 0
    if any(frame.filename.startswith(job.context["code"]) for frame in summary.stack[start:]):
        summary.stack = traceback.StackSummary.from_list(summary.stack[start:])
    message = f"{type(error).__name__}: {error}".splitlines()[0][:300]
    return Failure("memory" if is_out_of_memory(error) else "bug", message, "".join(summary.format()))


@contextlib.contextmanager
def _noted_warnings(code: str) -> Iterator[list[str]]:
    """Collect the warnings of the task and the platform, for the driver to show once. Libraries' go to the log."""
    notes: list[str] = []
    own = (code + os.sep, *(os.path.dirname(package.__file__ or "") + os.sep for package in (sweeps, trainables)))
    with warnings.catch_warnings():
        show = warnings.showwarning

        def note(message: Any, category: type[Warning], filename: str, *rest: Any, **named: Any) -> None:
            folder = next((folder for folder in reversed(own) if filename.startswith(folder)), None)
            if category is UserWarning and folder and "site-packages" not in filename.removeprefix(folder):
                notes.extend([str(message)] * (str(message) not in notes and len(notes) < 20))
            else:
                show(message, category, filename, *rest, **named)

        warnings.showwarning = note
        yield notes
