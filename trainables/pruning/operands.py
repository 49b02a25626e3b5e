"""The tensors that a model's layers really multiply by, seen while it runs.

They need not be its parameters: a layer may normalise its weight first, and a parameter may be a table or a gain.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from trainables.data.batches import tensors_in
from trainables.pruning.example import Example, operation_name

FACTORS = {
    **dict.fromkeys(("mm", "bmm", "_grouped_mm", "convolution"), slice(0, 2)),
    **dict.fromkeys(("addmm", "baddbmm"), slice(1, 3)),
    "_trilinear": slice(0, 3),
}
"""Which arguments of each matrix product are multiplied."""


@dataclass(frozen=True)
class Operand:
    """One use of a parameter, or of a tensor that is computed from it, as a factor."""

    size: int
    zeros: int
    on_activations: bool
    """Whether this is a matrix product whose other factor depends on the batch."""


def operands(model: nn.Module, example: Example, masks: Mapping[str, Tensor]) -> dict[str, list[Operand]]:
    """The uses as a factor of each matrix that the loss touches, with these masks on. The model stays as it was."""
    sources, training = _Sources(model, example.batch), model.training
    model.eval()
    # Some layers, such as quantisation observers, update their buffers even in eval mode.
    before = [(tensor, tensor.data) for tensor in (*model.buffers(), *map(model.get_parameter, masks))]
    try:
        for buffer in model.buffers():
            buffer.data = buffer.data.clone()
        for name, mask in masks.items():
            model.get_parameter(name).data = model.get_parameter(name).data * mask
        with sources:
            example.losses(model)
    finally:
        for tensor, values in before:
            tensor.data = values
        model.train(training)
    return sources.found


class _Sources(TorchDispatchMode):
    """Notes for each tensor the matrices that it was computed from, or None once it depends on the batch."""

    def __init__(self, model: nn.Module, batch: Any) -> None:
        super().__init__()
        self.found: dict[str, list[Operand]] = {}
        self.sizes = {name: weight.numel() for name, weight in model.named_parameters() if weight.ndim > 1}
        self.sources = WeakIdKeyDictionary(dict.fromkeys(tensors_in(batch)))
        for name in self.sizes:
            self.sources[model.get_parameter(name)] = frozenset([name])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, returned = operation_name(func), func(*args, **kwargs or {})
        if name.endswith("_like") or name.startswith("new_"):
            return returned
        inputs = tensors_in(list(args[:1] if name in ("index", "index_select") else args))
        sources = [self.sources.get(tensor, frozenset()) for tensor in inputs]
        matrices = frozenset().union(*filter(None, sources))
        for matrix in matrices:
            self.found.setdefault(matrix, [])
        if name in FACTORS:
            self._note(args[FACTORS[name]], product=True)
        elif name == "mul" and None in sources:
            self._note(inputs, product=False)
        activation = name in FACTORS or name.startswith(("embedding", "_embedding")) or None in sources
        for tensor in tensors_in(returned):
            if not isinstance(tensor, nn.Parameter):
                self.sources[tensor] = None if activation else matrices
        return returned

    def _note(self, factors: Any, product: bool) -> None:
        sources = [self.sources.get(factor, frozenset()) for factor in factors]
        for factor, matrices in zip(factors, sources, strict=True):
            if matrices and factor.layout == torch.strided:
                operand = Operand(factor.numel(), int((factor == 0).sum()), product and None in sources)
                # Of a direction and its gains, the direction is the weight.
                largest = max(self.sizes[matrix] for matrix in matrices)
                for matrix in matrices:
                    if self.sizes[matrix] == largest or matrix.endswith("weight"):
                        self.found[matrix].append(operand)
