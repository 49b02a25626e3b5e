"""The compact form of a pruned tensor: one bit per weight, and the values that are not zero."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor


def pack(tensors: Mapping[str, Tensor], names: Iterable[str]) -> tuple[dict[str, Tensor], dict[str, list[int]]]:
    """The tensors with the named ones packed, and the shapes of those."""
    packed, shapes = dict(tensors), {}
    for name in names:
        tensor = packed.pop(name)
        present = tensor != 0
        packed[f"{name}:bits"] = torch.from_numpy(np.packbits(present.numpy().reshape(-1)))
        packed[f"{name}:values"] = tensor[present]
        shapes[name] = list(tensor.shape)
    return packed, shapes


def unpack(packed: Mapping[str, Tensor], shapes: Mapping[str, list[int]]) -> dict[str, Tensor]:
    tensors = dict(packed)
    for name, shape in shapes.items():
        bits, values = tensors.pop(f"{name}:bits"), tensors.pop(f"{name}:values")
        present = torch.from_numpy(np.unpackbits(bits.numpy(), count=math.prod(shape))).bool().view(shape)
        tensors[name] = values.new_zeros(shape).masked_scatter_(present, values)
    return tensors
