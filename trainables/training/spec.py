"""What a run is given, and what it gives back. This module does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from trainables.settings import Objective
from trainables.task import Task
from trainables.training.history import Report, Updates
from trainables.training.settings import TrainSettings

if TYPE_CHECKING:
    from torch import Tensor, nn

    from trainables.models.masks import Masks


@dataclass(frozen=True)
class Refit:
    """Training on all rows, with no validation: it ends at `epochs`, and repeats a fold's plateau cuts."""

    epochs: float
    rates: Sequence[tuple[float, float]] = ()


class Pruner(Protocol):
    """How a pruning level takes part in its run."""

    def inherited_state(self) -> Any:
        """The task's state, as JSON, that the starting weights were trained with; None if they do not say."""

    def start(self, state: Any) -> tuple[nn.Module, dict[str, Tensor]]:
        """The model to train, and its masks."""

    def for_cut_model(self, settings: TrainSettings) -> TrainSettings:
        """The settings, with name patterns that choose the same parts in the model which `start` has returned."""

    @property
    def dense_lr(self) -> float:
        """The dense run's `train.lr`, beside which the task's groups have their own rates."""

    def before_update(self, step: int, total: int, model: nn.Module, masks: Masks) -> None: ...

    def settled(self, step: int, total: int) -> bool:
        """Whether the masks are final, so that a checkpoint can be the best."""

    @property
    def penalty(self) -> Callable[[nn.Module, Any], Tensor] | None: ...

    @property
    def facts(self) -> dict[str, Any]:
        """What the level's weight file must also hold."""


@dataclass(frozen=True)
class RunSpec:
    """Everything that decides a run's result, besides its data."""

    task: Task
    train: TrainSettings
    objective: Objective
    seed: int = 0
    refit: Refit | None = None
    snapshot_step: int | None = None
    """Keep the weights of this step as `rewind.safetensors`."""
    last_step: int | None = None
    """End here, while the schedules still span the full run. With 0, the starting weights are only scored."""


@dataclass(frozen=True)
class Callbacks:
    """The run's link to whoever started it. All but `pulse` are called on the leading rank alone.

    At each of `pauses`, a number of examples seen, the run validates, saves itself and asks `go_on`. At the
    `deadline`, a Unix time, it pauses unasked. `log` gets the training curve between the validations.
    """

    report: Callable[[Sequence[Report]], None] = lambda reports: None
    pauses: Sequence[int] = ()
    go_on: Callable[[], bool] = lambda: True
    pulse: Callable[[], None] = lambda: None
    deadline: float | None = None
    log: Callable[[Updates], None] = lambda updates: None


@dataclass(frozen=True)
class RunResult:
    """`score` and `metrics` belong to the checkpoint named `weights`."""

    state: Literal["complete", "paused", "stopped", "diverged"]
    reason: str
    score: float | None
    metrics: dict[str, float]
    weights: str | None
    best_epoch: float | None
    history: list[Report] = field(repr=False)
