"""Giving the script's own instance of the model a level's shapes and weights."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from trainables.attached.order import LevelStart
from trainables.attached.recorded import RecordedTask
from trainables.errors import SettingError
from trainables.models.layers import owner
from trainables.models.masks import Masks
from trainables.models.state import is_dense, load_state
from trainables.models.surgery import Surgery, replay_cuts
from trainables.models.weights import Weights, read_weights, snapshot, unwrapped
from trainables.pruning.levels import Level
from trainables.pruning.pruner import LevelPruner, level_spec
from trainables.settings import Objective
from trainables.storage import Location
from trainables.training.adapting import rebuild
from trainables.training.parallel import Ranks

STAND_IN = Objective(metric="val/loss")


class AttachedPruner(LevelPruner):
    """Cuts a script's model on the CPU, so that every rank cuts alike."""

    def __init__(self, task: RecordedTask, start: LevelStart) -> None:
        level = start.level
        if start.fresh:
            load_state(task.template, read_weights(Location(start.fresh)).tensors)
        if level.cut and level.cut.structure == "layers":  # blocks are ranked by the loss without each
            dense = read_weights(Location(start.weights[level.dense.key]))
            task = dataclasses.replace(task, reference=rebuild(task, dense, "The dense level"))
        spec = level_spec(task, STAND_IN, dataclasses.replace(level, train=task.train_settings))
        super().__init__(spec, level, task.fold(), Location(start.levels), Ranks())
        self._files = start.weights

    def weights_of(self, level: Level) -> Weights:
        return read_weights(Location(self._files[level.key]))

    def _saved_facts(self) -> None:
        """A script's level that was cut off starts afresh."""

    def first_weights(self) -> Weights:
        """Return the weights that the level starts from, with their masks."""
        model, kept = self.start({})
        Masks(model, self.task.copies(model), kept)
        return Weights(snapshot(model.state_dict()), self.facts | {"pruned": list(kept)}, kept)


def shrink(model: nn.Module, cuts: Iterable[Surgery]) -> None:
    """Replay cuts, keeping each parameter the object that it was, since an optimiser may already hold it."""
    for surgery in cuts:
        places = [owner(model, name) for name in surgery["tensors"]]
        before = [getattr(*place) for place in places]
        replay_cuts(model, [surgery])
        for place, parameter in zip(places, before, strict=True):
            if isinstance(parameter, nn.Parameter):
                parameter.grad = None
                parameter.data = getattr(*place).data
                setattr(*place, parameter)


def overwrite(model: nn.Module, tensors: Mapping[str, Any]) -> None:
    """Load weights wherever the model is by now, without spoiling a graph that awaits its backward pass."""
    own = model.state_dict(keep_vars=True)
    given = unwrapped(tensors, own)
    places = {id(own[name]) for name in given.keys() & own.keys()}  # a file may hold one name of tied weights
    wrong = [name for name in own.keys() - given.keys() if id(own[name]) not in places] + list(
        given.keys() - own.keys()
    )
    parameters = {name: one for name, one in own.items() if isinstance(one, nn.Parameter) and name in given}
    lazy = {name for name, one in parameters.items() if nn.parameter.is_lazy(one)}
    wrong += [name for name in parameters.keys() - lazy if parameters[name].shape != given[name].shape]
    if wrong:
        raise SettingError(
            f"The sweep's weights do not fit the script's model, which differs in {min(wrong)}.",
            way_out="Call trainables.attach after the last change to the model's layers.",
        )
    in_place = {name for name in given.keys() - lazy if is_dense(own[name]) and own[name].shape == given[name].shape}
    with torch.no_grad():
        for name in in_place:
            own[name].data.copy_(given[name])
    if rest := given.keys() - in_place:
        load_state(model, {name: given[name] for name in rest})
