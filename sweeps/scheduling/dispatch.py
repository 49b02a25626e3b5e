"""Handing work to the slots."""

import time
from typing import Any

from sweeps.config.checked import Config
from sweeps.config.recipes import Recipe
from sweeps.errors import StartFailed, SweepError
from sweeps.identity.inputs import mark_as_output, stamp, watched_files
from sweeps.protocol import WRITING_JOBS, Event, Job, Outcome, Setup
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.stage import Pool, raise_if_fatal, result_of
from sweeps.scheduling.status import Status
from trainables.errors import SettingError


class Dispatcher:
    """Sets up the jobs of one command, and runs those that involve no decision. Stages run the rest on `pool`."""

    def __init__(self, config: Config, writer: ResultsWriter, pool: Pool, status: Status) -> None:
        self.pool = pool
        self._config = config
        self._writer = writer
        self._fingerprints = writer.manifest["fingerprints"]
        self._status = status

    def setup(self, recipe: Recipe) -> Setup:
        config = self._config
        return Setup(
            code=config.code,
            code_marks=config.code_marks,
            data_marks=[{**record, "path": path} for path, record in watched_files(config, recipe, self._fingerprints)],
            program=recipe.program,
            train=recipe.train,
            objective=config.settings.objective[0],
            folds=config.settings.folds,
            secrets=config.secrets,
        )

    def own_job(self, job: Job) -> Job:
        """The job by which the sweep's program does this one."""
        config = self._config
        writer = self._writer
        return config.program.own_job(job, config.settings, writer.folder.root, writer.manifest.get("facts", {}))

    def run(self, job: Job) -> Any:
        """The result of a job whose failure ends the sweep."""
        return result_of(job.label, self.attempt(job))

    def run_on_baseline(self, job: Job) -> Any:
        """Like `run`, but an arm's baseline is only the start of its search, for which another point will do."""
        outcome = self.attempt(job)
        try:
            return result_of(job.label, outcome)
        except (SettingError, SweepError) as error:
            if self._config.arm and outcome.failure and outcome.failure.kind != "cancelled":
                raise StartFailed(error) from None
            raise

    def attempt(self, job: Job) -> Outcome:
        """The outcome of a job that the sweep can do without."""
        outcomes = []
        recipe = Recipe(job.setup.program, job.setup.train, section=self._config.program.key)
        watched = watched_files(self._config, recipe, self._fingerprints) if job.kind in WRITING_JOBS else []
        stamps = [stamp(path, record) for path, record in watched]

        def on_event(event: Event) -> None:
            if event.kind == "note":
                self._status.note(event.content)
            elif event.kind == "end":
                outcomes.append(event.content)
                for (path, record), before in zip(watched, stamps, strict=True):
                    if stamp(path, record) != before:
                        mark_as_output(record)

        self.pool.run(self.own_job(job), on_event)
        raise_if_fatal(outcomes[0])
        return outcomes[0]


def deadline_of(config: Config, seconds_spent: float, share: float = 1.0) -> float | None:
    """The Unix time at which this share of `budget.hours` is spent."""
    hours = config.settings.budget.hours
    return hours and time.time() + share * hours * 3600 - seconds_spent


def has_passed(deadline: float | None) -> bool:
    return deadline is not None and time.time() >= deadline
