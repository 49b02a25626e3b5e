"""The jobs of a task, as plain data. `runner.py` says which function does each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from sweeps.protocol import Job, RefitPlan, RerunPlan
from trainables.export.settings import DeploySettings
from trainables.pruning.levels import Level

Move = Callable[[Any], Any]


@dataclass(frozen=True, kw_only=True)
class TaskJob(Job):
    runner: ClassVar[str] = "sweeps.programs.task.runner:TaskRunner"


@dataclass(frozen=True, kw_only=True)
class CheckJob(TaskJob):
    """Try the baseline on a few batches and, if the sweep will prune, its last `level`.

    The slot must find `sweep_id` in the file `manifest`, which shows that it sees the sweep's folder. `alternatives`
    has, for each searched `task.*` key, the baseline's task settings with another value of that key. `metrics` are
    those that rank trials, `starts` the values of `train.init_from`, and `checkpoint` is `pruning.checkpoint`.
    """

    kind: ClassVar[str] = "check"
    seed: int
    manifest: str
    sweep_id: str
    level: Level | None
    alternatives: dict[str, dict[str, Any]]
    metrics: tuple[str, ...] = ()
    starts: tuple[str, ...] = ()
    checkpoint: str | None = None

    def relocated(self, code: str | None, move: Move) -> Self:
        moved = super().relocated(code, move)
        return replace(
            moved,
            level=self.level and _moved(self.level, move),
            alternatives=move(self.alternatives),
            starts=tuple(map(move, self.starts)),
            checkpoint=move(self.checkpoint),
        )


@dataclass(frozen=True, kw_only=True)
class YardstickJob(TaskJob):
    """Observe how the task scores its models."""

    kind: ClassVar[str] = "yardstick"


@dataclass(frozen=True, kw_only=True)
class TrainJob(TaskJob):
    """Train one fold, or all rows if `fold` is None. Then measure the `costs` that the objectives need.

    The `early_costs` are measured before the training, and go with its reports.
    """

    kind: ClassVar[str] = "train"
    folder: str
    fold: int | None
    seed: int
    resumes: bool
    refit: RefitPlan | None
    costs: tuple[str, ...]
    timed_rows: int
    rerun: RerunPlan | None = None
    early_costs: tuple[str, ...] = ()

    @property
    def position(self) -> dict[str, Any]:
        return {"fold": self.fold}


@dataclass(frozen=True, kw_only=True)
class LevelJob(TaskJob):
    """Train one pruning level. `folder` holds a subfolder for each level."""

    kind: ClassVar[str] = "level"
    level: Level
    folder: str

    @property
    def position(self) -> dict[str, Any]:
        return {"level": self.level.number}

    def relocated(self, code: str | None, move: Move) -> Self:
        return replace(super().relocated(code, move), level=_moved(self.level, move))


@dataclass(frozen=True, kw_only=True)
class CostsJob(TaskJob):
    """Measure these `costs` of the untrained model."""

    kind: ClassVar[str] = "costs"
    seed: int
    costs: tuple[str, ...]
    timed_rows: int


@dataclass(frozen=True, kw_only=True)
class ExportJob(TaskJob):
    """Write a trial's model into `folder`, which is moved to `destination` once it is whole.

    `folds` are the weight files of the trial's folds. `refit` was trained on all rows, and is the model if given.
    """

    kind: ClassVar[str] = "export"
    folds: list[str]
    refit: str | None
    folder: str
    destination: str


@dataclass(frozen=True, kw_only=True)
class ScoreOnTestJob(TaskJob):
    """Score a checkpoint that is not exported on the test set."""

    kind: ClassVar[str] = "test"
    weights: str
    fold: int | None


@dataclass(frozen=True, kw_only=True)
class ExportPrunedJob(TaskJob):
    """Write the `pruned` weights into `folder`, which is moved to `destination`, and compare them with `dense`.

    `validated` is the level that was scored on the validation rows of `fold`. It is `pruned` itself, unless that was
    trained again on all rows. `levels` has the sparsity and the weight file of each level in its chain.
    """

    kind: ClassVar[str] = "export_pruned"
    pruned: str
    dense: str
    validated: str
    fold: int
    levels: list[tuple[float, str]]
    folder: str
    destination: str


@dataclass(frozen=True, kw_only=True)
class DeployJob(TaskJob):
    """A step of the deploy stage. It uses the validation rows of `fold`."""

    kind: ClassVar[str] = "deploy"
    deploy: DeploySettings
    fold: int = 0


@dataclass(frozen=True, kw_only=True)
class DeployCheckJob(DeployJob):
    """Export the untrained baseline, and try on it the cut of each of the `levels`."""

    levels: list[Level]

    def relocated(self, code: str | None, move: Move) -> Self:
        return replace(super().relocated(code, move), levels=[_moved(level, move) for level in self.levels])


@dataclass(frozen=True, kw_only=True)
class CandidatesJob(DeployJob):
    """Write a checkpoint's file in one precision into `folder`, and score it. `form` is the first form to try.

    A quantised file is made from the one in full precision, whose folder is `source`.
    """

    weights: str
    folder: str
    form: int
    precision: str
    source: str | None


@dataclass(frozen=True, kw_only=True)
class TimeFilesJob(DeployJob):
    """Time exported files, each given by its folder and its name."""

    files: list[tuple[str, str]]


@dataclass(frozen=True, kw_only=True)
class ScoreFileJob(DeployJob):
    """Score an exported file on the test set."""

    weights: str
    file: str
    form: int


def _moved(level: Level, move: Move) -> Level:
    return replace(level, train=move(level.train), source=move(level.source))
