"""Which slices of a model's tensors must be removed together.

Each row, column or element of a model's tensor is a node. Nodes that meet in the forward pass are joined, and a set of
joined nodes is a unit: one channel, or one attention head, with everything that produces and reads it.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

NO_NODE = 0
"""The label of a value that belongs to no channel, such as the data."""


class Axis(NamedTuple):
    """A dimension of a named tensor. With no `dimension`, each element of the tensor has a node of its own.

    A grouped convolution's second dimension has separate nodes for each of its `parts`.
    """

    name: str
    dimension: int | None
    parts: int = 1


class Wiring:
    """A union-find over nodes, and what the trace has learnt about them. Labels are tensors of nodes."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.nodes: dict[Axis, Tensor] = {}
        self.outputs: dict[Axis, None] = {}
        """The axes along which a layer produces channels, in the order of the forward pass."""
        self.inputs: set[Axis] = set()
        self.summed: list[Tensor] = []
        """Channels that are read by a sum or a dot product instead of a layer."""
        self.predicted: list[Tensor] = []
        self.held: list[tuple[Tensor, str]] = []
        """Channels that cannot be removed, and why."""
        self.balanced: list[Tensor] = []
        """Channels as (groups, channels per group), where every group must lose the same number."""
        self.statistics: list[Tensor | None] = []
        """For each call that takes a mean or a variance, the channels that it is taken over, if any."""
        self.normalised: list[Tensor] = []
        """Channels that pass a layer norm or an RMS norm."""
        self.seen: dict[str, list[Tensor]] = defaultdict(list)
        """The labels of the tensors that each module's own code handled."""
        self.trains = False
        """Whether the example also ran in training mode."""
        self._units = torch.zeros(1, dtype=torch.long)
        self._produced = torch.zeros(1, dtype=torch.bool)

    def __len__(self) -> int:
        return len(self._units)

    def axis(self, axis: Axis) -> Tensor:
        """The axis's nodes, as a vector."""
        if axis not in self.nodes:
            shape = self.shapes[axis.name]
            count = shape.numel() if axis.dimension is None else shape[axis.dimension] * axis.parts
            self.nodes[axis] = torch.arange(len(self), len(self) + count)
            self._units = torch.cat([self._units, self.nodes[axis]])
            self._produced = torch.cat([self._produced, torch.zeros(count, dtype=torch.bool)])
        return self.nodes[axis]

    def add_output(self, axis: Axis) -> None:
        self.outputs[axis] = None
        units = self.units(self.axis(axis))
        self._produced[units] = True

    def units(self, labels: Tensor) -> Tensor:
        """Each node's unit, which is named after its lowest node."""
        return self._units[labels]

    def produced(self, labels: Tensor) -> bool:
        """Whether a layer produces any of these channels, as opposed to a table or a gain alone."""
        return bool(self._produced[self.units(labels)].any())

    def join(self, first: Tensor, second: Tensor) -> None:
        """Join the nodes that face each other when the two are broadcast."""
        pairs = torch.stack(torch.broadcast_tensors(first, second)).reshape(2, -1)
        pairs = pairs[:, (pairs != NO_NODE).all(dim=0)]
        while True:
            low, high = self.units(pairs).aminmax(dim=0)
            if torch.equal(low, high):
                return
            self._units.scatter_reduce_(0, high, low, "amin")
            while not torch.equal(shorter := self._units[self._units], self._units):
                self._units = shorter
            self._produced[self._units[self._produced]] = True

    def merge(self, labels: Tensor, dimensions: list[int]) -> Tensor:
        """Make one unit of the channels along these dimensions."""
        if not dimensions:
            return labels
        merged = labels.amax(dimensions, keepdim=True)
        self.join(labels, merged)
        return self.compact(merged)

    def compact(self, labels: Tensor) -> Tensor:
        """The labels' units, with length 1 in every dimension along which they do not change."""
        return without_repeats(self.units(without_repeats(labels)))


def without_repeats(labels: Tensor) -> Tensor:
    """Padding has no node, and does not count as a change."""
    for dimension in varying(labels):
        first = labels.narrow(dimension, 0, 1)
        if labels.stride(dimension) == 0 or torch.equal(labels, first.expand_as(labels)):
            labels = first
    if not labels.all():
        for dimension in varying(labels):
            highest = labels.amax(dimension, keepdim=True)
            if ((labels == highest) | (labels == NO_NODE)).all():
                labels = highest
    return labels


def varying(labels: Tensor) -> list[int]:
    """The dimensions along which compact labels change."""
    return [dimension for dimension, size in enumerate(labels.shape) if size > 1]
