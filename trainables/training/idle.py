"""What a run would accept and then ignore, as far as that depends on its data and its model."""

import warnings

from torch import nn

from trainables.data.parts import DRAW_SIZE, DrawnPart, Fold
from trainables.errors import SettingError
from trainables.task import Task, overrides
from trainables.training.schedules import Schedule
from trainables.training.settings import TrainSettings

LIGHTNING_HOOKS = ("training_step", "validation_step", "configure_optimizers")
OWN_LOOP = "To keep a training loop of your own, name it in the space with `script:` instead of `task:`."


def check_settings(task: Task, settings: TrainSettings, fold: Fold, schedule: Schedule, in_level: bool) -> None:
    drawn = [isinstance(part, DrawnPart) for part in fold.sets.values()]
    if drawn and all(drawn) and (settings.val_batch_size or 0) > DRAW_SIZE:
        raise SettingError(f"train.val_batch_size cannot exceed {DRAW_SIZE}, the rows that a stream draws at a time.")
    needs = {
        "score_before": settings.score_before and "val" not in fold.sets and "a validation set",
        "val_batch_size": not fold.sets and "a validation or test set",
        "extra_val_every": not fold.extras and "extra validation sets",
        "extra_val_figures": settings.extra_val_figures and not overrides(task, "report") and "a task with `report`",
    }
    for name, need in needs.items():
        if need and settings.given(name):
            raise SettingError(f"train.{name} would have no effect: it needs {need}.")
    for problem in _beyond_the_end(settings, schedule, in_level):
        # A run that was given a length may be a quick try of settings that are meant for a long one.
        if not (settings.epochs or settings.steps):
            raise SettingError(f"{problem} Set train.epochs.")
        warnings.warn(problem, stacklevel=2)


def _beyond_the_end(settings: TrainSettings, schedule: Schedule, in_level: bool) -> list[str]:
    epochs, problems = schedule.total / schedule.steps_per_epoch, []
    if settings.amsgrad_epoch is not None and settings.amsgrad_epoch >= epochs and not in_level:
        problems.append(f"train.amsgrad_epoch would have no effect: it needs more than the run's {epochs:g} epochs.")
    if schedule.warmup >= schedule.total and settings.schedule != "constant":
        advice = " Shorten it with pruning.train.warmup_epochs." if in_level else ""
        problems.append(
            f"train.schedule={settings.schedule} would have no effect: the warm-up takes {schedule.warmup} updates, "
            f"and the whole run {schedule.total}.{advice}"
        )
    return problems


def check_hooks(task: Task, model: nn.Module) -> None:
    """Other frameworks call methods that this loop does not."""
    hooks = [f"{type(task).__name__}.{name}" for name in LIGHTNING_HOOKS if hasattr(task, name)]
    if hooks and not overrides(task, "loss"):
        raise SettingError(f"{hooks[0]} is never called. A task needs a method loss(self, model, batch). {OWN_LOOP}")
    if hasattr(model, "configure_optimizers"):
        hooks.append(f"{type(model).__name__}.configure_optimizers")
    methods = [getattr(getattr(task, name), "__code__", None) for name in ("loss", "param_groups")]
    called = {name for code in methods if code for name in code.co_names}
    if ignored := [hook for hook in hooks if hook.partition(".")[2] not in called]:
        warnings.warn(
            f"Nothing calls {' or '.join(ignored)}: updates come from the task's loss and the train.* settings. "
            + OWN_LOOP,
            stacklevel=2,
        )
