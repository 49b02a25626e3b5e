"""What each of a slot's workers does with a job."""

import contextlib
import dataclasses
import gc
from collections.abc import Callable
from typing import Any, Protocol

import torch

from sweeps.protocol import Failure, Job, Outcome
from sweeps.worker.failures import describe, warnings_as_notes
from sweeps.worker.scripts.runner import ScriptRunner
from sweeps.worker.task_runner import TaskRunner
from trainables.training.ranks import Ranks
from trainables.training.spec import Callbacks


class Runner(Protocol):
    """One kind of training code. A runner lives as long as its worker, so it may keep data between jobs."""

    def run(self, job: Job, callbacks: Callbacks) -> Any:
        """Do the job and return its result, or raise. Validations go to `callbacks.report`."""


class JobRunner:
    """Gives each job to its runner. `localise` replaces the driver's paths in a job with this machine's."""

    def __init__(self, ranks: Ranks, localise: Callable[[Job], Job] = lambda job: job, host: str = "127.0.0.1") -> None:
        self.ranks, self._localise = ranks, localise
        self._tasks: Runner = TaskRunner(ranks)
        self._scripts: Runner = ScriptRunner(ranks, host)

    def run(self, job: Job, callbacks: Callbacks, note: Callable[[str], None]) -> Outcome:
        """The job's exception travels in its outcome, so that the slot survives."""
        try:
            job = self._localise(job)
        except OSError as error:
            return Outcome(failure=Failure("storage", str(error)))
        callbacks = dataclasses.replace(callbacks, pauses=job.pauses, deadline=job.deadline)
        runner = self._scripts if "script" in job.context else self._tasks
        with warnings_as_notes(job.context["code"], note):
            try:
                outcome = Outcome(runner.run(job, callbacks))
            except (Exception, SystemExit) as error:
                outcome = Outcome(failure=describe(error, job))
        if outcome.failure or self.ranks.size > 1 or self.ranks.device.type == "cuda":
            gc.collect()  # reference cycles would keep a model, and DDP's hold on its process group, alive
        if self.ranks.device.type == "cuda":
            # After a device-side assert every CUDA call raises. That must not replace the job's own outcome.
            with contextlib.suppress(RuntimeError):
                torch.cuda.empty_cache()
        return outcome
