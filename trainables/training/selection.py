"""Picking a run's best checkpoint, and ending the run by its scores."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from trainables.settings import Objective
from trainables.training.settings import TrainSettings


class Ending(NamedTuple):
    """How a run ends, and why."""

    state: Literal["complete", "paused", "stopped", "diverged"]
    reason: str


TRAINED = Ending("complete", "trained to the end")


@dataclass
class Selection:
    """The best checkpoint so far. Smoothing only picks it: `score` is that checkpoint's raw value."""

    smoothed: float | None = None
    best_smoothed: float | None = None
    since_best: int = 0
    score: float | None = None
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    def observe(self, step: int, metrics: dict[str, float], objective: Objective, smoothing: float) -> bool:
        """Take in a validation. Returns whether it is the best so far."""
        value = metrics[objective.metric]
        self.smoothed = value if self.smoothed is None else smoothing * self.smoothed + (1 - smoothing) * value
        if self.best_smoothed is not None and objective.cost(self.smoothed) >= objective.cost(self.best_smoothed):
            self.since_best += 1
            return False
        self.best_smoothed = self.smoothed
        self.since_best = 0
        self.score = value
        self.step = step
        self.metrics = metrics
        return True

    def ending(self, epoch: float, objective: Objective, settings: TrainSettings) -> Ending | None:
        """Tell whether the scores so far end the run early."""
        if self.smoothed is None:
            return None
        cost = objective.cost(self.smoothed)
        if settings.stop_at is not None and cost <= objective.cost(settings.stop_at):
            return Ending("complete", f"{objective.metric} reached train.stop_at={settings.stop_at}")
        hopeless = settings.give_up_at is not None and cost > objective.cost(settings.give_up_at)
        if hopeless and epoch >= settings.give_up_epoch:
            return Ending("stopped", f"{objective.metric} was worse than train.give_up_at={settings.give_up_at}")
        if settings.patience and self.since_best >= settings.patience:
            return Ending("complete", f"no new best in train.patience={settings.patience} validations")
        return None
