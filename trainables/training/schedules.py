"""The learning rate and weight decay of each update."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trainables.directions import known_mode
from trainables.errors import SettingError, nearest
from trainables.settings import Objective
from trainables.training.settings import DEFAULT_EPOCHS, TrainSettings


def total_steps(settings: TrainSettings, steps_per_epoch: int) -> int:
    """Return the number of updates in a full run."""
    epochs = settings.epochs or (None if settings.steps else DEFAULT_EPOCHS)
    return min(limit for limit in (settings.steps, epochs and epochs * steps_per_epoch) if limit)


class Schedule:
    """Every schedule is a function of the step, except `plateau`, which also has state."""

    def __init__(self, settings: TrainSettings, objective: Objective, steps_per_epoch: int) -> None:
        self.settings = settings
        self.steps_per_epoch = steps_per_epoch
        self.total = total_steps(settings, steps_per_epoch)
        self.warmup = settings.warmup_steps or round((settings.warmup_epochs or 0) * steps_per_epoch)
        self.watched = settings.plateau_metric or "val/loss"
        self.plateau = None
        if settings.schedule == "plateau":
            # Torch's scheduler gets an optimiser of its own, so that warm-up and per-group factors stay out of it.
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
                torch.optim.SGD([torch.zeros(1)], lr=settings.lr),
                mode=self._plateau_mode(objective),
                factor=settings.plateau_factor,
                patience=settings.plateau_patience,
                min_lr=settings.min_lr,
                eps=0,
            )

    def _plateau_mode(self, objective: Objective) -> Any:
        """Return the direction of the watched metric, or refuse if it is in doubt."""
        known = objective.mode if self.watched == objective.metric else known_mode(self.watched)
        if mode := self.settings.plateau_mode or known:
            return mode
        raise SettingError(f"train.plateau_metric={self.watched} needs train.plateau_mode=min or max.")

    def rate(self, step: int) -> float:
        """Return the rate of the update that follows `step` finished ones."""
        settings = self.settings
        peak = settings.lr
        floor = settings.min_lr
        if step < self.warmup:
            return peak * (settings.warmup_start + (1 - settings.warmup_start) * step / self.warmup)
        step -= self.warmup
        match settings.schedule:
            case "cosine":
                return _cosine(peak, floor, step / (self.total - self.warmup))
            case "restarts":
                cycle, within = divmod(step / (settings.restart_epochs * self.steps_per_epoch), 1)
                return _cosine(max(floor, peak * settings.restart_decay**cycle), floor, within)
            case "exponential":
                return max(floor, peak * settings.decay_rate ** (step / (settings.decay_steps or self.steps_per_epoch)))
        return self.plateau.optimizer.param_groups[0]["lr"] if self.plateau else peak

    def weight_decay(self, step: int) -> float:
        """Return the weight decay of the update that follows `step` finished ones."""
        start = self.settings.weight_decay
        end = self.settings.weight_decay_end
        epochs = self.settings.weight_decay_epochs
        if end is None:
            return start
        return start + (end - start) * min(1, step / (epochs * self.steps_per_epoch if epochs else self.total))

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        """Show the plateau schedule a validation. Every rank has the same metrics, and so cuts at the same time."""
        if self.plateau is None:
            return
        if self.watched not in metrics:
            raise SettingError(f"train.plateau_metric={self.watched} is not reported. {nearest(self.watched, metrics)}")
        if step >= self.warmup:
            self.plateau.step(metrics[self.watched])

    def repeat_plateau_cuts(self, cuts: Sequence[tuple[float, float]], step: int) -> None:
        """Take the rate that another run had at this step, from the epochs and rates of its cuts."""
        for epoch, rate in cuts:
            if step >= round(epoch * self.steps_per_epoch):
                self._set_plateau_rate(rate)

    def _set_plateau_rate(self, rate: float) -> None:
        assert self.plateau is not None
        self.plateau.optimizer.param_groups[0]["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        if self.plateau is None:
            return {}
        return {"plateau": self.plateau.state_dict(), "rate": self.rate(self.warmup)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.plateau:
            self.plateau.load_state_dict(state["plateau"])
            self._set_plateau_rate(state["rate"])


def _cosine(peak: float, floor: float, fraction: float) -> float:
    return floor + (peak - floor) * (1 + math.cos(math.pi * fraction)) / 2
