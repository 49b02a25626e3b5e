"""Which checkpoint is the best, and when a run has gone on long enough."""

from dataclasses import dataclass, field

from trainables.settings import Objective
from trainables.training.settings import TrainSettings


@dataclass
class Selection:
    """Smoothing only picks the checkpoint: `score` is that checkpoint's raw value."""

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
        self.best_smoothed, self.since_best = self.smoothed, 0
        self.score, self.step, self.metrics = value, step, metrics
        return True

    def ending(self, epoch: float, objective: Objective, settings: TrainSettings) -> tuple[str, str] | None:
        """The state and the reason, if the run should end here."""
        if self.smoothed is None:
            return None
        cost = objective.cost(self.smoothed)
        if settings.stop_at is not None and cost <= objective.cost(settings.stop_at):
            return "complete", f"{objective.metric} reached train.stop_at={settings.stop_at}"
        hopeless = settings.give_up_at is not None and cost > objective.cost(settings.give_up_at)
        if hopeless and epoch >= settings.give_up_epoch:
            return "stopped", f"{objective.metric} was worse than train.give_up_at={settings.give_up_at}"
        if settings.patience and self.since_best >= settings.patience:
            return "complete", f"no new best in train.patience={settings.patience} validations"
        return None
