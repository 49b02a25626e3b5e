"""What the stages of a sweep share."""

import time
from dataclasses import dataclass, field
from typing import Any

from sweeps.config.load import Config
from sweeps.config.recipes import Recipe
from sweeps.protocol import Job
from sweeps.results.folder import SweepFolder
from sweeps.results.trial import Trial
from sweeps.results.writer import ResultsWriter
from trainables.settings import Objective


@dataclass
class Status:
    """What the terminal shows besides the trials. `done` is the finished share of the present stage."""

    stage: str = "starting"
    done: float | None = None
    since: float = field(default_factory=time.monotonic)
    done_before: float = 0.0
    leader: Trial | None = None
    lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def begin(self, stage: str, done: float | None = None) -> None:
        self.stage, self.done, self.done_before, self.since = stage, done, done or 0.0, time.monotonic()
        self.lines.append(f"{stage[0].upper()}{stage[1:]} ...")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.lines.append(f"Note: {text}")

    def seconds_left(self) -> float | None:
        if self.done is None or self.done - self.done_before < 0.02:
            return None
        return (time.monotonic() - self.since) * max(0.0, 1 - self.done) / (self.done - self.done_before)


@dataclass
class Context:
    """`facts` is what the first batch showed. `outdated` trials no longer fit the space, and cannot win."""

    config: Config
    writer: ResultsWriter
    status: Status
    slots: int = 1
    facts: dict[str, Any] = field(default_factory=dict)
    outdated: set[int] = field(default_factory=set)

    @property
    def folder(self) -> SweepFolder:
        return self.writer.folder

    @property
    def objective(self) -> Objective:
        return self.config.settings.objective[0]

    def job(self, kind: Any, label: str, recipe: Recipe, arguments: dict[str, Any], **options: Any) -> Job:
        return make_job(self.config, kind, label, recipe, arguments, **options)

    def train_job(self, label: str, trial: Trial, fold: int | None, seed: int | None = None, **options: Any) -> Job:
        """One fold of a trial; with no fold, its refit; with a seed, a rerun."""
        recipe, folder = self.config.recipe(trial.values), self.folder.run(trial.number, fold, seed)
        arguments = {"train": recipe.train, "fold": fold, "folder": folder.uri, "refit": options.pop("refit", None)}
        arguments["seed"] = self.config.settings.seed if seed is None else seed
        return self.job("train", label, recipe, arguments, **options)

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


def make_job(config: Config, kind: Any, label: str, recipe: Recipe, arguments: dict[str, Any], **options: Any) -> Job:
    settings = config.settings
    folds = settings.folds.model_dump(exclude_unset=True)
    context = {"code": config.code, "objective": settings.objective[0].model_dump(), "folds": folds}
    context["code_marks"] = config.code_marks
    return Job(kind, label, context, recipe.task, arguments, **options)
