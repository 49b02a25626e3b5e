"""Masks as plain data beside an unchanged model: nothing is wrapped, renamed or hooked."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from trainables.models.lora import adapters, plain_name
from trainables.models.shards import shard_like


def masks_of(tensors: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, Tensor]:
    """Return the masks of saved weights, which are zero exactly where they were pruned."""
    return {name: tensors[name] != 0 for name in names}


def sparsity(masks: Mapping[str, Tensor]) -> float:
    """Fraction of the maskable weights that are switched off."""
    kept = sum(int(mask.sum()) for mask in masks.values())
    return 1 - kept / sum(mask.numel() for mask in masks.values()) if masks else 0.0


class Masks:
    """Keeps a model's pruned weights at exactly zero: under adapters, and in its trailing copies too."""

    def __init__(self, model: nn.Module, copies: Mapping[str, str], kept: Mapping[str, Tensor]) -> None:
        self._model = model
        self._copies = copies
        self.set(kept)

    def set(self, kept: Mapping[str, Tensor]) -> None:
        """Take these masks in place of the present ones, and apply them."""
        self.kept = dict(kept)
        self._weights: list[Tensor] = []
        self._factors: list[Tensor] = []
        self._values: list[Tensor] = []
        if not kept:
            return
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        parameters |= {plain_name(name): weight for name, weight in parameters.items()}
        adapted = adapters(self._model)
        for name, mask in kept.items():
            self.kept[name] = shard_like(mask, parameters[name])
            factor = self.kept[name].to(parameters[name])
            if name in adapted:
                adapted[name].mask = factor
            trailing = [copy + name[len(of) :] for copy, of in self._copies.items() if name.startswith(f"{of}.")]
            for holder in (name, *trailing):
                self._weights.append(parameters[holder])
                self._factors.append(factor)
        self._values = [weight.detach() for weight in self._weights]
        self.apply()

    def follow(self) -> None:
        """Go after weights that have been moved, as to another device or type, since the masks were set."""
        if list(map(Tensor.data_ptr, self._weights)) != list(map(Tensor.data_ptr, self._values)):
            self.set(self.kept)

    def apply(self) -> None:
        """Zero the pruned weights. Momentum and weight decay would revive them, so this follows every update."""
        if self._weights:
            torch._foreach_mul_(self._values, self._factors)

    def apply_to_gradients(self) -> None:
        """Keeps the gradients of pruned weights out of the norm that is clipped."""
        for weight, factor in zip(self._weights, self._factors, strict=True):
            if weight.grad is not None:
                weight.grad.mul_(factor)
