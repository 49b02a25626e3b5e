"""From the traced units to groups: the layers that share their channels, and the channels that they could lose."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from trainables.models.layers import inputs_first, is_layer_weight, layer_name, layer_of, owner
from trainables.pruning.channels.wiring import Axis, Wiring, varying


@dataclass
class Group:
    """`bands` are sets of interchangeable units. Each band loses the same share, which keeps splits and groups even."""

    axes: list[Axis]
    bands: list[Tensor] = field(default_factory=list)
    obstacle: str | None = None
    """Why some of its hidden channels cannot go. A group with neither bands nor an obstacle is an output layer."""
    normalised: bool = False
    channels: int = 0
    """How many of its layers' output channels lie in the bands."""
    left: float = 1.0
    """The share of these that earlier levels have left."""

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(layer_name(axis.name) for axis in self.axes))


def marked(wiring: Wiring, labels: Iterable[Tensor]) -> Tensor:
    """For each unit, whether it is among the labels."""
    found = torch.zeros(len(wiring), dtype=torch.bool)
    for some in labels:
        found[wiring.units(some)] = True
    return found


def find_groups(model: nn.Module, wiring: Wiring, lost: Callable[[Axis], int]) -> list[Group]:
    """`lost` tells how much shorter an axis is than in the uncut model."""
    read = marked(wiring, [*(wiring.nodes[axis] for axis in wiring.inputs), *wiring.summed])
    hidden = read & ~marked(wiring, wiring.predicted)
    held = marked(wiring, (labels for labels, _ in wiring.held))
    normalised = marked(wiring, wiring.normalised)
    signatures = _signatures(wiring)
    groups = []
    for axes in _sharing_axes(model, wiring):
        units = torch.cat([wiring.units(wiring.nodes[axis]) for axis in axes]).unique()
        units = units[hidden[units]]
        free = units[~held[units]]
        bands = [free[signatures[free] == signature] for signature in signatures[free].unique()]
        group = Group(axes, sorted((band for band in bands if len(band) > 1), key=lambda band: int(band[0])))
        group.normalised = bool(normalised[units].any())
        if group.bands:
            banded = marked(wiring, group.bands)
            group.channels = sum(int(banded[wiring.units(wiring.nodes[axis])].sum()) for axis in axes)
            group.left = group.channels / (group.channels + sum(lost(axis) * axis.parts for axis in axes))
        elif len(units):
            reasons = (why for labels, why in wiring.held if torch.isin(wiring.units(labels), units).any())
            group.obstacle = next(reasons, "its channels only work together")
        groups.append(group)
    return [*groups, *_computed_layers(model, wiring)]


def _computed_layers(model: nn.Module, wiring: Wiring) -> list[Group]:
    """The layers whose weight was seen only element by element, as under weight norm."""
    followed = {axis.name for axis in wiring.nodes if axis.dimension is not None}
    matrices = {name for name, weight in model.named_parameters() if len(varying(weight)) > 1}
    return [
        Group([Axis(name, int(inputs_first(layer_of(model, name))))], obstacle="its weight is computed from others")
        for name, dimension, _ in wiring.nodes
        if dimension is None and name in matrices - followed and is_layer_weight(model, name)
    ]


def _signatures(wiring: Wiring) -> Tensor:
    """A hash of the axes that each unit appears on, and how often. Units with one hash are interchangeable."""
    places = [*wiring.nodes.values(), *(part for parts in wiring.balanced for part in parts)]
    hashes = torch.randint(2**40, (len(places),), generator=torch.Generator().manual_seed(0))
    signatures = torch.zeros(len(wiring), dtype=torch.long)
    for nodes, value in zip(places, hashes, strict=True):
        signatures.index_add_(0, wiring.units(nodes), value.expand(len(nodes)))
    return signatures


def _sharing_axes(model: nn.Module, wiring: Wiring) -> list[list[Axis]]:
    """The output axes, gathered where they share a unit. All layers of one recurrent module have one `hidden_size`."""
    gathered: list[tuple[set[object], list[Axis]]] = []
    for axis in wiring.outputs:
        keys: set[object] = set(wiring.units(wiring.nodes[axis]).tolist())
        module = owner(model, axis.name)[0]
        keys |= {module} if isinstance(module, nn.RNNBase) else set()
        touching = [entry for entry in gathered if not keys.isdisjoint(entry[0])]
        gathered = [entry for entry in gathered if keys.isdisjoint(entry[0])]
        axes = [earlier for _, own in touching for earlier in own]
        gathered.append((keys.union(*(own for own, _ in touching)), [*axes, axis]))
    order = {axis: index for index, axis in enumerate(wiring.outputs)}
    return sorted((sorted(axes, key=order.__getitem__) for _, axes in gathered), key=lambda axes: order[axes[0]])


def squared_norms(model: nn.Module, wiring: Wiring) -> Tensor:
    """For each unit, the sum of squares of its rows and columns in all weights, and of its norms' gains."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    scores = torch.zeros(len(wiring), dtype=torch.float64)
    for axis, nodes in wiring.nodes.items():
        if axis.name in parameters and (axis.dimension is not None or axis.name.endswith("weight")):
            squares = parameters[axis.name].detach().abs().double().square()
            scores.index_add_(0, wiring.units(nodes), _sum_per_node(squares, axis))
    return scores


def squared_contributions(model: nn.Module, wiring: Wiring, input_norms: Mapping[str, Tensor]) -> Tensor:
    """For each unit, the sum of squares of the weights that read it, each times the norm of its input."""
    scores = torch.zeros(len(wiring), dtype=torch.float64)
    for axis in sorted(wiring.inputs):
        if axis.name in input_norms:
            squares = (model.get_parameter(axis.name).detach().abs().double() * input_norms[axis.name]).square()
            scores.index_add_(0, wiring.units(wiring.nodes[axis]), _sum_per_node(squares, axis))
    return scores


def squared_loss_changes(model: nn.Module, wiring: Wiring, gradients: Iterable[Mapping[str, Tensor]]) -> Tensor:
    """For each unit, the square of the loss's first-order change without it, summed over the batches' gradients.

    A unit is gone once the weights that read it are zero, so their changes add up before they are squared (Molchanov
    et al., 2019).
    """
    scores = torch.zeros(len(wiring), dtype=torch.float64)
    for own in gradients:
        changes = torch.zeros_like(scores)
        for axis in sorted(wiring.inputs, key=str):
            if axis.name in own:
                gradient = own[axis.name]
                products = (model.get_parameter(axis.name).detach().to(gradient.device) * gradient.conj()).real
                changes.index_add_(
                    0, wiring.units(wiring.nodes[axis]), _sum_per_node(products.float(), axis).to(scores)
                )
        scores += changes.square()
    return scores


def parameter_counts(model: nn.Module, wiring: Wiring) -> Tensor:
    """For each unit, how many parameters go with it."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    counts = torch.zeros(len(wiring), dtype=torch.float64)
    for axis, nodes in wiring.nodes.items():
        if axis.name in parameters:
            each = torch.tensor(parameters[axis.name].numel() / len(nodes), dtype=torch.float64)
            counts.index_add_(0, wiring.units(nodes), each.expand(len(nodes)))
    return counts


def _sum_per_node(values: Tensor, axis: Axis) -> Tensor:
    if axis.dimension is None:
        return values.flatten()
    parts = values.chunk(axis.parts)
    return torch.cat([part.movedim(axis.dimension, 0).reshape(part.shape[axis.dimension], -1).sum(1) for part in parts])
