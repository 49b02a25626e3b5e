"""What each of a slot's workers does with a job."""

import contextlib
import dataclasses
import gc
import pkgutil
from collections.abc import Callable
from typing import Any, Protocol

import torch

from sweeps.programs.failures import describe, warnings_as_notes
from sweeps.protocol import Failure, Job, Outcome
from sweeps.redaction import hide_credentials, use_secrets
from trainables.training.parallel import Ranks
from trainables.training.spec import Callbacks


class Runner(Protocol):
    """Does the jobs of one kind of program. A runner lives as long as its worker, so it may keep data between jobs."""

    def __init__(self, ranks: Ranks, host: str) -> None:
        """`host` is the address at which the slot's other workers reach this one."""

    def run(self, job: Any, callbacks: Callbacks) -> Any:
        """Do the job and return its result, or raise. Validations go to `callbacks.report`."""


class JobRunner:
    """Gives each job to its runner. `localise` replaces the driver's paths in a job with this machine's."""

    def __init__(self, ranks: Ranks, localise: Callable[[Job], Job] = lambda job: job, host: str = "127.0.0.1") -> None:
        self.ranks = ranks
        self._localise = localise
        self._host = host
        self._runners: dict[str, Runner] = {}

    def _runner_of(self, job: Job) -> Runner:
        if job.runner not in self._runners:
            self._runners[job.runner] = pkgutil.resolve_name(job.runner)(self.ranks, self._host)
        return self._runners[job.runner]

    def run(self, job: Job, callbacks: Callbacks, note: Callable[[str], None]) -> Outcome:
        """The job's exception travels in its outcome, so that the slot survives."""
        use_secrets(job.setup.secrets)
        try:
            job = self._localise(job)
        except OSError as error:
            return Outcome(failure=Failure("storage", str(error)))
        callbacks = dataclasses.replace(callbacks, pauses=job.pauses, deadline=job.deadline)
        runner = self._runner_of(job)
        with warnings_as_notes(job.setup.code, note):
            try:
                if job.uses_device and self.ranks.device.index is not None:
                    torch.cuda.set_device(self.ranks.device)
                outcome = Outcome(hide_credentials(runner.run(job, callbacks)))
            except (Exception, SystemExit) as error:
                outcome = Outcome(failure=describe(error, job))
        if outcome.failure or self.ranks.size > 1 or self.ranks.device.type == "cuda":
            gc.collect()  # reference cycles would keep a model, and DDP's hold on its process group, alive
        if self.ranks.device.type == "cuda":
            # After a device-side assert every CUDA call raises. That must not replace the job's own outcome.
            with contextlib.suppress(RuntimeError):
                torch.cuda.empty_cache()
        return outcome
