"""What the stages of a sweep share."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sweeps.config.identity import portable
from sweeps.config.load import DATA_SUFFIXES, Config
from sweeps.config.recipes import Recipe
from sweeps.protocol import Event, Job, Outcome
from sweeps.results.folder import SweepFolder
from sweeps.results.trial import Trial
from sweeps.results.writer import ResultsWriter
from sweeps.stages.stage import Pool, Stage, raise_if_fatal, result_of
from sweeps.stages.status import Status
from trainables.pruning.levels import Level
from trainables.settings import Objective


@dataclass
class Context:
    """`outdated` trials were made by an earlier command, no longer fit the space, and cannot win.

    Steering replaces `config` while the sweep runs, and then calls each of `on_steering`.
    `make_room` frees disk before a run, and spares the weights of the levels that `needed_levels` give.
    """

    config: Config
    writer: ResultsWriter
    status: Status
    pool: Pool
    outdated: set[int] = field(default_factory=set)
    on_steering: list[Callable[[], None]] = field(default_factory=list)
    make_room: Callable[[int], None] = lambda running_levels: None
    needed_levels: list[Callable[[], list[Level]]] = field(default_factory=list)
    has_searched: bool = False
    _was_steered: bool = False

    @property
    def folder(self) -> SweepFolder:
        return self.writer.folder

    @property
    def objective(self) -> Objective:
        return self.config.settings.objective[0]

    def job(self, kind: Any, label: str, recipe: Recipe, arguments: dict[str, Any], **options: Any) -> Job:
        config, settings = self.config, self.config.settings
        shared: dict[str, Any] = {
            "code": config.code,
            "code_marks": config.code_marks,
            "data_marks": self._data_marks(recipe),
            "objective": self.objective.model_dump(exclude_unset=True),
            "folds": settings.folds.model_dump(exclude_unset=True),
        }
        if settings.own_loop:
            shared["script"] = {
                "metrics": [one.metric for one in settings.objective],
                "resumable": settings.resumable,
                "cpus": settings.cpus,
                "timeout_s": settings.timeout_minutes * 60,
            }
        return Job(kind, label, shared, recipe.task, arguments, **options)

    def _data_marks(self, recipe: Recipe) -> dict[str, str]:
        """By field: the fingerprint that each of the task's data files had when this command began."""
        known, home = self.writer.manifest["fingerprints"], self.config.template.composed.path.parent
        marks = {
            name: known.get(f"data task.{name} ({portable(path, home)})", "absent")
            for name, path in recipe.task.items()
            if isinstance(path, str) and path.lower().endswith(DATA_SUFFIXES)
        }
        return {name: mark for name, mark in marks.items() if mark != "absent"}

    def train_job(self, label: str, trial: Trial, fold: int | None, seed: int | None = None, **options: Any) -> Job:
        """One fold of a trial; with no fold, its refit; with a seed, a rerun."""
        self.make_room(0)
        recipe, folder = self.config.recipe(trial.values), self.folder.run(trial.number, fold, seed)
        arguments = {"train": recipe.train, "fold": fold, "folder": folder.uri, "refit": options.pop("refit", None)}
        arguments["seed"] = self.config.settings.seed if seed is None else seed
        if names := self.config.measured_objectives:
            arguments["costs"] = {"names": names, "batch_size": self.config.settings.deploy.batch_size}
        return self.job("train", label, recipe, arguments, **options)

    def run(self, job: Job) -> Any:
        """The result of a job whose failure ends the sweep."""
        return result_of(job.label, self.attempt(job))

    def attempt(self, job: Job) -> Outcome:
        outcomes = []

        def on_event(event: Event) -> None:
            if event.kind == "note":
                self.status.note(event.content)
            elif event.kind == "end":
                outcomes.append(event.content)

        self.pool.run(job, on_event)
        raise_if_fatal(outcomes[0])
        return outcomes[0]

    def search(self, stage: Stage, **options: bool) -> None:
        """Run a search stage. Steering that arrives as Tune winds down gets another turn."""
        self._was_steered = True
        while self._was_steered:
            self._was_steered = False
            self.pool.tune(stage, **options)

    def take_up_steering(self) -> None:
        self._was_steered = True
        for listener in self.on_steering:
            listener()
        self.pool.ask_again()

    def settings_of(self, trial: Trial) -> dict[str, Any]:
        """The trial's searched values and the space's fixed ones, by dotted key."""
        return self.config.recipe(trial.values).flat() | trial.values

    def deadline(self, share: float = 1.0) -> float | None:
        """The Unix time at which this share of `budget.hours` is spent."""
        hours = self.config.settings.budget.hours
        return hours and time.time() + share * hours * 3600 - self.writer.seconds

    def baseline(self) -> Trial | None:
        return next((trial for trial in self.writer.trials.values() if trial.values == self.config.baseline), None)

    def ranking(self) -> list[Trial]:
        """The complete trials, best first. Only these can win."""
        complete = [trial for trial in self.writer.trials.values() if trial.state == "complete"]
        complete = [trial for trial in complete if trial.number not in self.outdated]
        return sorted(complete, key=self.standing)

    def standing(self, trial: Trial) -> tuple[float, int]:
        return self.objective.cost(trial.score or 0.0), trial.number


def has_passed(deadline: float | None) -> bool:
    return deadline is not None and time.time() >= deadline
