"""How large the inputs are that each weight multiplies, for the criterion of Wanda (Sun et al., 2023)."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainables.pruning.example import Example
from trainables.pruning.operands import Factors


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
        self.names, self.squares = names, squares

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
    kernel, transposed, groups = args[1], args[6], args[8]
    sums = sums[:, None] if transposed else sums.view(groups, -1).repeat_interleave(len(kernel) // groups, dim=0)
    return sums.view(*sums.shape, *[1] * (kernel.ndim - 2))
