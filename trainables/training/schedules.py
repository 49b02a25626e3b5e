"""The learning rate and weight decay of each update."""

import inspect
import math
import pkgutil
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import PolynomialLR, ReduceLROnPlateau

from trainables.directions import known_mode
from trainables.errors import SettingError, nearest
from trainables.settings import Objective
from trainables.training.settings import DEFAULT_EPOCHS, TrainSettings

ONE_CYCLE = {"_target_": "torch.optim.lr_scheduler.OneCycleLR"}
LENGTH_ARGUMENTS = ("total_steps", "T_max", "num_training_steps")
"""What the schedulers of torch and transformers call the length of the run."""


def total_steps(settings: TrainSettings, steps_per_epoch: int) -> int:
    """Return the number of updates in a full run."""
    epochs = settings.epochs or (None if settings.steps else DEFAULT_EPOCHS)
    return min(limit for limit in (settings.steps, epochs and epochs * steps_per_epoch) if limit)


class TorchScheduler:
    """Any scheduler of torch's kind, as a function of its step.

    It drives a stand-in optimiser, and is built and stepped afresh to go back. So a checkpoint holds nothing of it.
    """

    def __init__(self, described: Mapping[str, Any], rate: float, length: int) -> None:
        self.described = described
        self.rate = rate
        self.length = length
        self._restart()

    @property
    def own_length(self) -> int | None:
        """The number of steps after which the scheduler would refuse to go on, if there is one."""
        return getattr(self.scheduler, "total_steps", None)

    def has_own_rate(self) -> bool:
        """Tell whether the scheduler starts from the same rate whatever its optimiser's is."""
        faster = TorchScheduler(self.described, 2 * self.rate, self.length)
        start = self.optimizer.param_groups[0].get("initial_lr")
        return start is not None and start == faster.optimizer.param_groups[0].get("initial_lr")

    def group_at(self, step: int) -> Mapping[str, Any]:
        """Return the `lr` after this many steps, and the `momentum`, which is None unless the scheduler sets it."""
        if self.own_length:
            step = min(step, self.own_length - 1)  # a refit has more rows, and so more updates, than its folds
        if step < self.step:
            self._restart()
        while self.step < step:
            self.scheduler.step()
            self.step += 1
        return self.optimizer.param_groups[0]

    def _restart(self) -> None:
        self.step = 0
        self.optimizer = torch.optim.SGD([torch.zeros(1)], lr=self.rate)
        self.optimizer.param_groups[0]["momentum"] = None
        try:
            self.scheduler = self._build(self.described)
            if isinstance(self.scheduler, ReduceLROnPlateau):
                raise TypeError("it needs a metric. Use train.schedule=plateau")
            if not callable(getattr(self.scheduler, "step", None)):
                raise TypeError("what it returns has no step()")
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            target = self.described["_target_"]
            raise SettingError(f"train.schedule._target_={target} cannot be built: {error}.") from None
        self.optimizer.step()  # a scheduler warns if it steps first

    def _build(self, value: Any) -> Any:
        """Build a mapping with `_target_` as a scheduler or, with `_partial_`, as a function. Leave all else."""
        if isinstance(value, list):
            return [self._build(item) for item in value]
        if not (isinstance(value, Mapping) and "_target_" in value):
            return value
        target = pkgutil.resolve_name(value["_target_"])
        arguments = {name: self._build(item) for name, item in value.items() if name not in ("_target_", "_partial_")}
        if value.get("_partial_") and value is not self.described:
            return partial(target, **arguments)
        taken = inspect.signature(target).parameters
        known = {"optimizer": self.optimizer, "max_lr": self.rate}
        if "steps_per_epoch" not in arguments:
            known |= dict.fromkeys(LENGTH_ARGUMENTS, self.length)
        if target is PolynomialLR:  # elsewhere, this is the length of a warm-up
            known["total_iters"] = self.length
        return target(**{name: item for name, item in known.items() if name in taken} | arguments)


class Schedule:
    """Every schedule is a function of the step, except `plateau`, which also has state."""

    def __init__(self, settings: TrainSettings, objective: Objective, steps_per_epoch: int) -> None:
        self.settings = settings
        self.steps_per_epoch = steps_per_epoch
        self.total = total_steps(settings, steps_per_epoch)
        self.warmup = settings.warmup_steps or round((settings.warmup_epochs or 0) * steps_per_epoch)
        self.watched = settings.plateau_metric or "val/loss"
        self.scheduler = None
        self.updates_per_step = steps_per_epoch if settings.schedule_interval == "epoch" else 1
        described = ONE_CYCLE if settings.schedule == "onecycle" else settings.schedule
        if isinstance(described, dict):
            length = math.ceil((self.total - self.warmup) / self.updates_per_step)
            self.scheduler = TorchScheduler(described, settings.lr, max(1, length))
        self.plateau = None
        if settings.schedule == "plateau":
            # Torch's scheduler gets an optimiser of its own, so that warm-up and per-group factors stay out of it.
            self.plateau = ReduceLROnPlateau(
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
        if self.scheduler:
            return float(self.scheduler.group_at(step // self.updates_per_step)["lr"])
        match settings.schedule:
            case "linear":
                return floor + (peak - floor) * (1 - step / (self.total - self.warmup))
            case "cosine":
                return _cosine(peak, floor, step / (self.total - self.warmup))
            case "restarts":
                cycle, within = divmod(step / (settings.restart_epochs * self.steps_per_epoch), 1)
                return _cosine(max(floor, peak * settings.restart_decay**cycle), floor, within)
            case "exponential":
                return max(floor, peak * settings.decay_rate ** (step / (settings.decay_steps or self.steps_per_epoch)))
        return self.plateau.optimizer.param_groups[0]["lr"] if self.plateau else peak

    def momentum(self, step: int) -> float | None:
        """Return the momentum of that update, if the schedule moves it too, as `onecycle` does."""
        if self.scheduler is None:
            return None
        return self.scheduler.group_at(max(0, step - self.warmup) // self.updates_per_step)["momentum"]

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
