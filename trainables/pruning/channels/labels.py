"""A label for every element of every tensor in a forward pass.

Labels are kept beside a tensor's memory, element for element. So every view of the tensor (a reshape, a slice, a
permutation) finds its labels through its own strides, and writing through a view needs no special care.
"""

import bisect
import itertools
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from trainables.pruning.channels.wiring import Axis, Wiring, varying


def carries_channels(value: object) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested or not value.numel():
        return False
    return value.is_floating_point() or value.is_complex()


def _through(memory: Tensor, tensor: Tensor) -> Tensor:
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _blank(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=torch.long)


class Labels:
    """A positive label is a node. A negative one is a position in one of the model's own tensors.

    Positions become nodes only when the tensor is used, since a matrix product needs its rows and columns, and an
    addition its elements. `aliases` maps each of the model's tensors to the one whose nodes it shares.
    """

    def __init__(self, wiring: Wiring, tensors: Mapping[str, Tensor], aliases: Mapping[str, str]) -> None:
        self.wiring = wiring
        self._tensors = tensors
        self._names = list(dict.fromkeys(aliases.values()))
        self._starts = list(itertools.accumulate((tensors[name].numel() for name in self._names), initial=0))
        starts = dict(zip(self._names, self._starts, strict=False))
        self._own = WeakIdKeyDictionary()
        for name, source in aliases.items():
            self._own[tensors[name].untyped_storage()] = tensors[name], starts[source]
        self._real = WeakIdKeyDictionary()
        self._complex = WeakIdKeyDictionary()

    def is_own(self, tensor: Tensor) -> bool:
        """Whether this is one of the model's tensors, or a view of one."""
        own = self._own.get(tensor.untyped_storage())
        return own is not None and own[0].dtype == tensor.dtype

    def read(self, tensor: object) -> Tensor | None:
        """One label for each element, or None if the tensor has none."""
        if not isinstance(tensor, Tensor) or not carries_channels(tensor):
            return None
        if self.is_own(tensor):
            whole, start = self._own[tensor.untyped_storage()]
            memory = _blank(whole)
            _through(memory, whole).copy_(torch.arange(-1 - start, -1 - start - whole.numel(), -1).view(whole.shape))
        else:
            memory = self._memories(tensor).get(tensor.untyped_storage())
        return None if memory is None else _through(memory, tensor)

    def write(self, tensor: Tensor, labels: Tensor) -> None:
        if not self.is_own(tensor):
            memories = self._memories(tensor)
            storage = tensor.untyped_storage()
            if storage not in memories:
                memories[storage] = _blank(tensor)
            _through(memories[storage], tensor).copy_(labels)

    def _memories(self, tensor: Tensor) -> WeakIdKeyDictionary:
        return self._complex if tensor.is_complex() else self._real

    def channels(self, tensor: object) -> Tensor | None:
        """The tensor's units, in compact form."""
        labels = self.read(tensor)
        if labels is None:
            return None
        while (lowest := int(labels.min())) < 0:
            name, start = self._source(lowest)
            positions = -1 - labels - start
            nodes = self.wiring.axis(Axis(name, None))
            labels = torch.where(positions >= 0, nodes[positions.clamp(min=0)], labels)
        labels = self.wiring.compact(labels)
        return labels if labels.any() else None

    def weight(self, tensor: Tensor) -> Tensor | None:
        """The positions of a tensor that is nothing but one parameter: viewed, indexed, cast or scaled."""
        labels = self.read(tensor)
        if labels is None:
            return None
        lowest, highest = map(int, labels.aminmax())
        if highest >= 0 or self._source(lowest) != self._source(highest):
            return None
        source = self._tensors[self._source(lowest)[0]]
        return labels if isinstance(source, nn.Parameter) and source.ndim > 1 else None

    def axis_of(self, weight: Tensor, dimension: int) -> tuple[Axis, Tensor] | None:
        """The parameter's axis that runs along this dimension of a weight, and the index on it of each slice."""
        line = weight.movedim(dimension, -1)[(0,) * (weight.ndim - 1)]
        name, start = self._source(int(line[0]))
        shape = self.wiring.shapes[name]
        indices = torch.unravel_index(-1 - line - start, shape)
        moving = [own for own in varying(self._tensors[name]) if indices[own].min() < indices[own].max()]
        return (Axis(name, moving[0]), indices[moving[0]]) if moving else None

    def _source(self, label: int) -> tuple[str, int]:
        index = bisect.bisect_right(self._starts, -1 - label) - 1
        return self._names[index], self._starts[index]
