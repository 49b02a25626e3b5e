"""Choosing the channels and heads that go, and removing those whose cut passes the check."""

import warnings
from collections.abc import Sequence

import torch
from torch import Generator, Tensor, nn

from trainables.errors import SettingError
from trainables.models.huggingface import is_transformers_model, peft_parameters
from trainables.models.layers import inputs_first, layer_kinds, layer_name, name_layers
from trainables.models.patterns import inside, select
from trainables.models.state import in_mode
from trainables.models.surgery import Surgery, named_tensors, replay_cuts
from trainables.pruning.channels.checking import CutCheck
from trainables.pruning.channels.groups import Group, find_groups, marked, parameter_counts, squared_norms
from trainables.pruning.channels.resizing import Resizing
from trainables.pruning.channels.shares import global_shares, lowest_units
from trainables.pruning.channels.tracing import tensor_aliases, trace
from trainables.pruning.channels.wiring import Axis
from trainables.pruning.example import Example
from trainables.pruning.levels import Cut

MIXED_BY_NORM = "a norm mixes their channels; a transformers model loses those only if pruning.include names them all"
Plan = tuple[Group, Tensor]
"""A group, and the units that it is to lose."""


class ChannelCutter:
    """`model` and `example` are on the CPU. `uncut` is the model at its full size, which sparsity refers to."""

    def __init__(self, model: nn.Module, uncut: nn.Module, example: Example, cut: Cut) -> None:
        self.model = in_mode(model)
        self.example = example
        self.cut = cut
        self.full = {name: tensor.shape for name, tensor in named_tensors(uncut).items()}
        self.copies = example.task.copies(model)
        example.losses(model)  # a fault of the task itself is raised here, and not blamed on a cut
        self.wiring = trace(model, example)
        self.aliases = tensor_aliases(model, self.copies)
        self.whole: dict[str, str] = {}
        """The layers that stay whole against the user's wish, and why."""
        self.groups = self._wanted(find_groups(model, self.wiring, self._lost))
        self._guess: set[str] = set()

    def remove(self, sparsity: float, generator: Generator, measured: Tensor | None = None) -> list[Surgery]:
        """Shrink the model in place, and return what was done.

        `measured` holds a score for each unit of `wiring`. Where it has none above zero, magnitudes decide.
        """
        plans = self._plans(sparsity, generator, measured)
        if not plans and self.cut.round_to > 1 and any(group.bands for group in self.groups):  # a later level may cut
            warnings.warn(f"At sparsity {sparsity:g}, pruning.round_to leaves every layer as it was.", stacklevel=1)
            return []
        surgery, done = self._passing(plans)
        for group in self.groups:
            if group.obstacle and not self._lost(group.axes[0]):
                self.whole |= dict.fromkeys(group.layers, group.obstacle)
        if surgery is None and not self.share_removed():
            cause = name_layers(self.whole) or "no hidden layer would lose one"
            problem = f"No channel can be removed at sparsity {sparsity:g}: {cause}."
            raise SettingError(problem, way_out="Try pruning=imp instead.")
        if self.whole:
            warnings.warn(f"Some layers stay whole: {name_layers(self.whole)}.", stacklevel=1)
        if normalised := [group.layers[0] for group in done if group.normalised]:
            note = dict.fromkeys(normalised, "pruning.exclude would keep them")
            warnings.warn(f"Norms now average over fewer channels after {name_layers(note)}.", stacklevel=1)
        cuts = [] if surgery is None else [surgery]
        replay_cuts(self.model, cuts)
        return cuts

    def share_removed(self) -> float:
        """Of the output channels of all hidden layers that were to be cut, those that stay whole included."""
        axes = {(axis.name, axis.dimension) for group in self.groups for axis in group.axes}
        for path, layer in self.model.named_modules():  # a layer that is down to one channel is in no group
            name = f"{path}.weight".lstrip(".")
            dimension = int(inputs_first(layer))
            if (
                isinstance(layer, layer_kinds())
                and self.aliases.get(name) == name
                and self._lost(Axis(name, dimension))
            ):
                axes.add((name, dimension))
        lost = sum(self._lost(Axis(*axis)) for axis in axes)
        return lost / sum(self.full[name][dimension or 0] for name, dimension in axes) if lost else 0.0

    def _lost(self, axis: Axis) -> int:
        dimension = axis.dimension or 0
        return self.full[axis.name][dimension] - self.model.get_parameter(axis.name).shape[dimension]

    def _wanted(self, groups: Sequence[Group]) -> list[Group]:
        """The hidden layers that the patterns select."""
        names = [path for path, module in self.model.named_modules() if isinstance(module, layer_kinds())]
        names = [name for name in names if not inside(f"{name}.", self.copies)]
        names = list(dict.fromkeys([*names, *(layer for group in groups for layer in group.layers)]))
        included = set(select(names, self.cut.include, "pruning.include"))
        excluded = set(select(names, self.cut.exclude, "pruning.exclude"))
        adapters = {layer_name(name) for name in peft_parameters(self.model)}
        configured = [
            f"{path}." if path else "" for path, module in self.model.named_modules() if is_transformers_model(module)
        ]
        wanted = []
        for group in groups:
            layers = set(group.layers)
            if not (group.bands or group.obstacle) or layers & excluded or layers <= adapters:
                continue
            if self.cut.include and not layers & included:
                continue
            if group.normalised and not layers <= included and any(n.startswith(tuple(configured)) for n in layers):
                self.whole |= {} if self.cut.include else dict.fromkeys(group.layers, MIXED_BY_NORM)
                continue
            wanted.append(group)
        return wanted

    def _plans(self, sparsity: float, generator: Generator, measured: Tensor | None) -> list[Plan]:
        scores = squared_norms(self.model, self.wiring)
        if self.cut.random:
            scores = torch.rand(len(scores), generator=generator)
        elif measured is not None:
            for band in (band for group in self.groups for band in group.bands if measured[band].any()):
                scores[band] = measured[band]
        groups = [group for group in self.groups if group.bands]
        shares = [max(1 - sparsity, self.cut.floor)] * len(groups)
        if groups and self.cut.allocation != "uniform":
            costs = parameter_counts(self.model, self.wiring) if self.cut.allocation == "parameters" else None
            shares = global_shares(groups, scores, 1 - sparsity, self.cut.floor, costs)
        round_to = self.cut.round_to
        lowest = [lowest_units(group, scores, share, round_to) for group, share in zip(groups, shares, strict=True)]
        return [(group, units) for group, units in zip(groups, lowest, strict=True) if len(units)]

    def _passing(self, plans: Sequence[Plan]) -> tuple[Surgery | None, list[Group]]:
        """The surgery of all plans or, if that fails its check, of those that pass when added one by one."""
        if len(plans) > 1 and isinstance(together := self._checked(plans), dict):
            return together, [group for group, _ in plans]
        surgery = None
        passed: list[Plan] = []
        for group, units in plans:
            outcome = self._checked([*passed, (group, units)])
            if isinstance(outcome, str):
                self.whole |= dict.fromkeys(group.layers, outcome)
            else:
                surgery = outcome
                passed.append((group, units))
        return surgery, [group for group, _ in passed]

    def _checked(self, plans: Sequence[Plan]) -> Surgery | str:
        """A surgery that carries out these plans and passes the check, or the reason why there is none."""
        dropped = marked(self.wiring, [units for _, units in plans])
        faults = []
        try:
            resizing = Resizing(self.model, self.wiring, self.aliases, dropped)
            check = CutCheck(self.model, self.example, self.wiring, resizing.tensors, dropped)
        except Exception as error:
            return f"its cut could not be checked, for {type(error).__name__}: {error}".splitlines()[0][:160]
        for guess in resizing.guesses(self._guess):
            surgery = resizing.surgery(guess, self.copies)
            if (fault := check.fault(surgery)) is None:
                self._guess = guess
                return surgery
            faults.append(fault)
        return faults[0]
