"""Assembling the pieces of a run, and refusing what it would accept and then ignore."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainables.data.parts import DRAW_SIZE, DrawnPart, Fold
from trainables.errors import SettingError
from trainables.identity import task_facts
from trainables.models.lora import merged_state
from trainables.models.masks import Masks, masks_of
from trainables.models.patterns import select_blocks
from trainables.models.weights import Weights, decode_state
from trainables.task import Task, overrides
from trainables.training.adapting import ADAPTING_FIELDS, Adapted, adapt, fit_state, starting_model
from trainables.training.feed import Feed
from trainables.training.optimizers import build_optimizer
from trainables.training.parallel import Parallel, Ranks, Replicated
from trainables.training.precision import HALF
from trainables.training.recomputing import recompute
from trainables.training.schedules import Schedule
from trainables.training.seen_rows import Record, record_rows
from trainables.training.settings import TrainSettings
from trainables.training.spec import Pruner, RunSpec

LIGHTNING_HOOKS = ("training_step", "validation_step", "configure_optimizers")
OWN_LOOP = "To keep a training loop of your own, name it in the space with `script:` instead of `task:`."
MOST_START_IN_AVERAGE = 0.25


def trains_batch_norm(adapted: Adapted) -> bool:
    """Tell whether a batch norm computes its statistics from each batch."""
    still = set(map(id, adapted.still))
    return any(isinstance(m, nn.modules.batchnorm._BatchNorm) and id(m) not in still for m in adapted.model.modules())


@dataclass(frozen=True)
class Setup:
    """A model on its device, with its optimiser, schedule and batches."""

    spec: RunSpec
    fold: Fold
    state: Any
    adapted: Adapted
    parallel: Parallel
    masks: Masks
    optimizer: Optimizer
    feed: Feed
    schedule: Schedule
    pruner: Pruner | None

    @property
    def model(self) -> nn.Module:
        return self.adapted.model

    @cached_property
    def trained_rows(self) -> Record:
        return record_rows(self.fold)

    def weights(self) -> Weights:
        """Return the present weights, not copied: those that train, but all in a level, whose successor needs them."""
        model = self.adapted.as_built()
        facts = {
            "task": task_facts(self.spec.task),
            "state": self.state,
            "pruned": list(self.masks.kept),
            "precision": self.spec.train.precision,
            "seed": self.spec.seed,
            "validation_rows": self.spec.train.validation_rows,
            "trained_rows": self.trained_rows,
        }
        if self.parallel.is_sharded:
            facts["sharded"] = True
        if self.pruner:
            return Weights(merged_state(model), facts | self.pruner.facts, self.masks.kept)
        if self.adapted.base is None:
            return Weights(merged_state(model), facts)
        adapting = self.spec.train.model_dump(include=ADAPTING_FIELDS)
        facts |= {"base": self.adapted.base, "adapting": adapting}
        return Weights(self.adapted.trained_state(), facts)


def set_up(spec: RunSpec, fold: Fold, ranks: Ranks, pruner: Pruner | None = None, state: Any = None) -> Setup:
    """Build a run's model, optimiser, schedule and batches. `state` is the task's, in a run that is being resumed."""
    task = spec.task
    settings = spec.train
    # Fitted once: another process may get another result, such as a vocabulary in the order of a set.
    state = pruner.inherited_state() if pruner and state is None else state
    if state is None:
        state = ranks.agree(fit_state(task, fold) if ranks.leads else None)
    if pruner:
        model, kept = pruner.start(decode_state(state))
    else:
        model, pruned = starting_model(task, decode_state(state), settings, spec.seed)
        kept = masks_of(model.state_dict(), pruned)
    _check_hooks(task, model)
    for_model = pruner.for_cut_model(settings) if pruner else settings
    adapted = adapt(task, model, for_model, spec.seed)
    parallel = _distribute(task, model, for_model, ranks, is_masked=bool(kept) or pruner is not None)
    masks = Masks(model, task.copies(model), kept)
    feed = Feed(fold, settings, spec.seed, ranks.rank, ranks.size, 2 if trains_batch_norm(adapted) else 1)
    schedule = Schedule(settings, spec.objective, feed.steps_per_epoch)
    if not spec.refit and spec.last_step != 0:
        _check_settings(task, settings, fold, schedule, in_level=pruner is not None)
    optimizer = build_optimizer(task, model, for_model, pruner.dense_lr if pruner else settings.lr)
    return Setup(spec, fold, state, adapted, parallel, masks, optimizer, feed, schedule, pruner)


def is_sharded_run(settings: TrainSettings, ranks: Ranks) -> bool:
    """Tell whether `train.shard` takes effect. One worker holds the whole model."""
    return bool(settings.shard) and ranks.size > 1


def _distribute(task: Task, model: nn.Module, settings: TrainSettings, ranks: Ranks, is_masked: bool) -> Parallel:
    """Apply `train.recompute` and `train.shard`, and put the model on the ranks' devices."""
    recomputed = select_blocks(model, settings.recompute, "train.recompute") if settings.recompute else {}
    sharded = select_blocks(model, settings.shard, "train.shard") if settings.shard else {}
    if is_sharded_run(settings, ranks) and (settings.precision in HALF or (settings.lora and is_masked)):
        # Such a block computes with a copy of its gathered weights, which would stay until the backward pass.
        recomputed |= sharded
    if recomputed:
        recompute(model, recomputed.values())
    if not is_sharded_run(settings, ranks):
        return Replicated(model, ranks, settings.compile)
    from trainables.training.sharding import Sharded  # FSDP is slow to import

    return Sharded(model, sharded, ranks, splits_scoring=not overrides(task, "predict"))


def _check_settings(task: Task, settings: TrainSettings, fold: Fold, schedule: Schedule, in_level: bool) -> None:
    """Refuse settings that can have no effect with this task and data."""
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
    for surprise in _surprises(settings, schedule, in_level):
        warnings.warn(surprise, stacklevel=2)
    for problem in _beyond_the_end(settings, schedule, in_level):
        # A run that was given a length may be a quick try of settings that are meant for a long one.
        if not (settings.epochs or settings.steps):
            raise SettingError(f"{problem} Set train.epochs.")
        warnings.warn(problem, stacklevel=2)


def _surprises(settings: TrainSettings, schedule: Schedule, in_level: bool) -> Iterator[str]:
    """Describe what a scheduler or a moving average does to this run, as in torch, but perhaps not as meant."""
    if settings.ema and (start := settings.ema**schedule.total) > MOST_START_IN_AVERAGE:
        yield (
            f"With train.ema={settings.ema}, the starting weights are still {start:.0%} of the average after the run's "
            f"{schedule.total} updates. Lower it, or train longer."
        )
    if (scheduler := schedule.scheduler) is None:
        return
    for name in ("momentum", "beta1"):
        if settings.given(name) and schedule.momentum(0) is not None:
            yield f"train.schedule cycles the momentum, as in torch, in place of train.{name}."
    if settings.given("lr") and not in_level and scheduler.has_own_rate():
        yield "train.schedule has a rate of its own, such as max_lr, which takes the place of train.lr."
    if scheduler.own_length not in (None, scheduler.length):
        yield (
            f"train.schedule is made for {scheduler.own_length} steps, and the run has {scheduler.length}. "
            "Without total_steps, epochs and steps_per_epoch, it spans each run."
        )


def _beyond_the_end(settings: TrainSettings, schedule: Schedule, in_level: bool) -> list[str]:
    """Describe the settings that would only take effect after the run's last update."""
    epochs = schedule.total / schedule.steps_per_epoch
    problems = []
    if settings.amsgrad_epoch is not None and settings.amsgrad_epoch >= epochs and not in_level:
        problems.append(f"train.amsgrad_epoch would have no effect: it needs more than the run's {epochs:g} epochs.")
    if schedule.warmup >= schedule.total and settings.schedule != "constant":
        advice = " Shorten it with pruning.train.warmup_epochs." if in_level else ""
        problems.append(
            f"train.schedule={settings.schedule} would have no effect: the warm-up takes {schedule.warmup} updates, "
            f"and the whole run {schedule.total}.{advice}"
        )
    return problems


def _check_hooks(task: Task, model: nn.Module) -> None:
    """Name the methods that other frameworks call, and this loop does not."""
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
