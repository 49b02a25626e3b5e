"""Assembling the pieces of a run."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainables.data.parts import Fold
from trainables.models.lora import merged_state
from trainables.models.masks import Masks, masks_of
from trainables.models.weights import Weights, decode_state, encode_state
from trainables.seeds import Purpose, derive, seed_all
from trainables.task import Task
from trainables.training.adapting import ADAPTING_FIELDS, Adapted, adapt, starting_model
from trainables.training.feed import Feed
from trainables.training.idle import check_hooks, check_settings
from trainables.training.optimizers import build_optimizer
from trainables.training.ranks import Ranks
from trainables.training.schedules import Schedule
from trainables.training.spec import Pruner, RunSpec


def fit_state(task: Task, fold: Fold) -> Any:
    """The task's state, as JSON. Models are always built from this form, so a reloaded one cannot differ."""
    seed_all(derive(Purpose.PREPARE))
    return encode_state(task.prepare(fold.for_prepare()))


def trains_batch_norm(adapted: Adapted) -> bool:
    still = set(map(id, adapted.still))
    return any(isinstance(m, nn.modules.batchnorm._BatchNorm) and id(m) not in still for m in adapted.model.modules())


@dataclass(frozen=True)
class Setup:
    """A model on its device, with its optimiser, schedule and batches."""

    spec: RunSpec
    state: Any
    adapted: Adapted
    masks: Masks
    optimizer: Optimizer
    feed: Feed
    schedule: Schedule
    pruner: Pruner | None

    @property
    def model(self) -> nn.Module:
        return self.adapted.model

    def weights(self) -> Weights:
        """The present weights, not copied: only those that train, but all in a level, whose successor needs them."""
        model = self.adapted.as_built()
        facts = {"state": self.state, "pruned": list(self.masks.kept), "precision": self.spec.train.precision}
        facts |= {"seed": self.spec.seed, "validation_rows": self.spec.train.validation_rows}
        if self.pruner:
            return Weights(merged_state(model), facts | self.pruner.facts, self.masks.kept)
        if self.adapted.base is None:
            return Weights(merged_state(model), facts)
        adapting = self.spec.train.model_dump(include=ADAPTING_FIELDS)
        facts |= {"base": self.adapted.base, "adapting": adapting}
        return Weights(self.adapted.trained_state(), facts)


def set_up(spec: RunSpec, fold: Fold, ranks: Ranks, pruner: Pruner | None = None, state: Any = None) -> Setup:
    """`state` is that of a run that is being resumed."""
    task, settings = spec.task, spec.train
    # Fitted once: another process may get another result, such as a vocabulary in the order of a set.
    state = pruner.inherited_state() if pruner and state is None else state
    if state is None:
        state = ranks.agree(fit_state(task, fold) if ranks.leads else None)
    if pruner:
        model, kept = pruner.start(decode_state(state))
    else:
        model, pruned = starting_model(task, decode_state(state), settings, spec.seed)
        kept = masks_of(model.state_dict(), pruned)
    check_hooks(task, model)
    adapted = adapt(task, model, settings, spec.seed)
    model.to(ranks.device)
    masks = Masks(model, task.copies(model), kept)
    feed = Feed(fold, settings, spec.seed, ranks.rank, ranks.size, 2 if trains_batch_norm(adapted) else 1)
    schedule = Schedule(settings, spec.objective, feed.steps_per_epoch)
    if not spec.refit and spec.last_step != 0:
        check_settings(task, settings, fold, schedule, in_level=pruner is not None)
    return Setup(spec, state, adapted, masks, build_optimizer(task, model, settings), feed, schedule, pruner)
