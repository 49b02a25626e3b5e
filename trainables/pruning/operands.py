"""The tensors that a model's layers really multiply by, and the size of their inputs, seen while it runs.

They need not be its parameters: a layer may normalise its weight first, and a parameter may be a table or a gain.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from trainables.data.batches import tensors_in
from trainables.pruning.example import Example, operation_name

PRODUCTS = {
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
    """The uses as a factor of each matrix that the loss touches, with these masks on."""
    counter = _ZeroCounter(model, example)
    try:
        counter.run(masks)
    except Exception as error:  # some kernels cannot be watched, and a fault of the task itself shows in training
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:160]
        warnings.warn(
            f"Zeros are counted on the stock layers' parameters, as watching failed ({reason}).", stacklevel=1
        )
        return {}
    return {name: counter.found.get(name, []) for name in counter.touched}


class Factors(TorchDispatchMode):
    """Shows each product to `note`, and knows which of the model's matrices its factors were computed from."""

    def __init__(self, model: nn.Module, example: Example) -> None:
        super().__init__()
        self.model = model
        self.example = example
        self.touched: set[str] = set()
        self._sizes = {name: weight.numel() for name, weight in model.named_parameters() if weight.ndim > 1}
        self._sources = WeakIdKeyDictionary(dict.fromkeys(tensors_in(example.batch)))
        for name in self._sizes:
            self._sources[model.get_parameter(name)] = frozenset([name])

    def run(self, masks: Mapping[str, Tensor]) -> None:
        """Compute the loss in eval mode, with these masks on. The model stays as it was."""
        model = self.model
        training = self.model.training
        model.eval()
        before = [(tensor, tensor.data) for tensor in (*model.buffers(), *map(model.get_parameter, masks))]
        try:
            for buffer in model.buffers():  # quantisation observers update theirs even in eval mode
                buffer.data = buffer.data.clone()
            for name, mask in masks.items():
                model.get_parameter(name).data = model.get_parameter(name).data * mask
            with self:
                self.example.losses(model)
        finally:
            for tensor, values in before:
                tensor.data = values
            model.train(training)

    def note(self, operation: str, args: Any, factors: Sequence[Tensor]) -> None:
        raise NotImplementedError

    def is_activation(self, tensor: Tensor) -> bool:
        return self._sources.get(tensor, frozenset()) is None

    def weights_in(self, factor: Tensor) -> set[str]:
        """The matrices that a factor is made of. Of a direction and its gains, only the direction counts."""
        matrices = (self._sources.get(factor) or ()) if factor.layout == torch.strided else ()
        largest = max((self._sizes[name] for name in matrices), default=0)
        return {name for name in matrices if self._sizes[name] == largest or name.endswith("weight")}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled():  # there, torch leaves `linear` and the like in one piece
            with self:
                if (returned := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return returned
        name = operation_name(func)
        returned = func(*args, **kwargs or {})
        if name.endswith("_like") or name.startswith("new_"):
            return returned
        inputs = tensors_in(list(args[:1] if name in ("index", "index_select") else args))
        matrices = frozenset().union(*(self._sources.get(tensor) or () for tensor in inputs))
        self.touched |= matrices
        activation = any(map(self.is_activation, inputs))
        if name in PRODUCTS:
            self.note(name, args, args[PRODUCTS[name]])
        elif name == "mul" and activation:
            self.note(name, args, inputs)
        activation = activation or name in PRODUCTS or "embedding" in name
        for tensor in tensors_in(returned):
            if not isinstance(tensor, nn.Parameter):
                # A mask that is read off a weight is no longer that weight.
                own = frozenset() if tensor.dtype == torch.bool else matrices
                self._sources[tensor] = None if activation else own
        return returned


class _ZeroCounter(Factors):
    def __init__(self, model: nn.Module, example: Example) -> None:
        super().__init__(model, example)
        self.found: dict[str, list[Operand]] = {}

    def note(self, operation: str, args: Any, factors: Sequence[Tensor]) -> None:
        activations = any(map(self.is_activation, factors))
        for factor in factors:
            for name in self.weights_in(factor):
                # A product of computed tensors alone is a step in making a weight, as in an orthogonal layer.
                if activations or factor.untyped_storage() is self.model.get_parameter(name).untyped_storage():
                    values = torch.view_as_real(factor.resolve_conj()) if factor.is_complex() else factor
                    operand = Operand(values.numel(), int((values == 0).sum()), activations and operation in PRODUCTS)
                    self.found.setdefault(name, []).append(operand)


def input_norms(model: nn.Module, examples: Sequence[Example], names: Iterable[str]) -> dict[str, Tensor]:
    """For each weight, the L2 norm of its input over the examples, in a tensor of its parameter's shape.

    A parameter that the examples never multiply by has no entry.
    """
    squares: dict[str, Tensor] = {}
    for example in examples:
        _InputSquares(model, example, set(names), squares).run({})
    return {name: total.sqrt() for name, total in squares.items() if total.any()}


class _InputSquares(Factors):
    def __init__(self, model: nn.Module, example: Example, names: set[str], squares: dict[str, Tensor]) -> None:
        super().__init__(model, example)
        self.names = names
        self.squares = squares

    def note(self, operation: str, args: Any, factors: Sequence[Tensor]) -> None:
        if operation in ("mul", "_trilinear"):
            return
        for side, factor in enumerate(factors):
            for name in self.weights_in(factor) & self.names:
                weight = self.model.get_parameter(name)
                if factor.untyped_storage().nbytes() // factor.element_size() != weight.numel():
                    continue
                if name not in self.squares:
                    self.squares[name] = torch.zeros_like(weight, dtype=torch.float32)
                # The factor may be a transposed slice of the weight. The same view of the sums lines up with it.
                sizes = [size if stride else 1 for size, stride in zip(factor.shape, factor.stride(), strict=True)]
                view = self.squares[name].as_strided(sizes, factor.stride(), factor.storage_offset())
                view += _squares(operation, args, factors[1 - side].detach().abs().float().square(), side)


def _squares(operation: str, args: Any, squares: Tensor, side: int) -> Tensor:
    """The input's squares, summed over rows and positions, and laid along the weight's input dimension."""
    along = 1 if operation == "convolution" else squares.ndim - (1 if side else 2)
    sums = squares.movedim(along, 0).flatten(1).sum(dim=1)
    if operation != "convolution":
        return sums[:, None] if side else sums
    kernel = args[1]
    transposed = args[6]
    groups = args[8]
    sums = sums[:, None] if transposed else sums.view(groups, -1).repeat_interleave(len(kernel) // groups, dim=0)
    return sums.view(*sums.shape, *[1] * (kernel.ndim - 2))
