"""The check of a cut: the smaller model must compute what the uncut one does with those channels zeroed."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainables.models.layers import layer_kinds
from trainables.models.state import copy_model, in_mode
from trainables.models.surgery import Surgery, replay_cuts, zero_cut_weights
from trainables.pruning.channels.rules import DISTANCES, STATISTICS, reduced_dimensions
from trainables.pruning.channels.wiring import Wiring
from trainables.pruning.example import Example, operation_name

TOLERANCE = 1e-4
"""Relative to the outputs' size. A sum over fewer channels rounds differently, by about 1e-6 in single precision."""


class CutCheck:
    """`tensors` is that part of a surgery, and `dropped` says for each unit whether it goes."""

    def __init__(self, model: nn.Module, example: Example, wiring: Wiring, tensors: Any, dropped: Tensor) -> None:
        self.model = model
        self.example = example
        self.trains = wiring.trains
        zeroed = copy_model(model)
        zero_cut_weights(zeroed, tensors)
        kept = [None if labels is None else ~dropped[wiring.units(labels)] for labels in wiring.statistics]
        with _KeptStatistics(kept):
            self.expected = self._results(zeroed)
        precisions = [torch.finfo(weight.dtype).eps for weight in model.parameters() if weight.is_floating_point()]
        self.tolerance = max(TOLERANCE, 4 * max(precisions))

    def fault(self, surgery: Surgery) -> str | None:
        """What is wrong with the model after this surgery, if anything."""
        cut = copy_model(self.model)
        try:
            replay_cuts(cut, [surgery])
            found = self._results(cut)
            if self.trains:
                self.example.losses(in_mode(cut, training=True))
        except Exception as error:
            return f"cutting it failed with {type(error).__name__}: {error}".splitlines()[0][:160]
        if len(found) != len(self.expected) or not all(map(self._close, found, self.expected)):
            return "the cut model's outputs differ from those with the same channels zeroed"
        return None

    def _results(self, model: nn.Module) -> list[Tensor]:
        """The predictions and losses, and the size of each layer's output, which shows what a small gain would hide."""
        sizes: list[Tensor] = []

        def note(layer: nn.Module, inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor):
                sizes.append(output.detach().abs().sum(dtype=torch.float64))

        for module in in_mode(model).modules():
            if isinstance(module, layer_kinds()):
                module.register_forward_hook(note)
        return [*self.example.predictions(model), *self.example.losses(model), *sizes]

    def _close(self, found: Tensor, expected: Tensor) -> bool:
        if found.shape != expected.shape:
            return False
        if not expected.is_floating_point():
            return torch.equal(found, expected)
        # Masked logits are infinite, or as large as the type allows. They must agree, and do not set the scale.
        ordinary = expected.abs() < torch.finfo(expected.dtype).max / 4
        scale = float(expected.detach()[ordinary].abs().max()) if ordinary.any() else 0.0
        return torch.allclose(found, expected, rtol=self.tolerance, atol=self.tolerance * scale + 1e-7, equal_nan=True)


class _KeptStatistics(TorchDispatchMode):
    """Takes means and variances over the kept channels only, as the norms of the cut model do."""

    def __init__(self, kept: Iterable[Tensor | None]) -> None:
        super().__init__()
        self.kept = iter(kept)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(func)
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        kept = next(self.kept, None) if name in STATISTICS else None
        if kept is None or kept.all():
            return result
        x = args[0]
        kept = kept.expand(args[0].shape)
        if name in DISTANCES:
            return func(x[kept], args[1][kept], *args[2:], **kwargs)
        if name == "native_layer_norm":
            shape, gain, bias, epsilon = args[1:5]
            return _scaled(_standardised(x, kept, range(-len(shape), 0), epsilon), gain, bias, shape), *result[1:]
        if name == "native_group_norm":
            gain, bias, rows, channels, _, groups, epsilon = args[1:8]
            grouped = _standardised(x.reshape(rows, groups, -1), kept.reshape(rows, groups, -1), [2], epsilon)
            return _scaled(grouped.view(x.shape), gain, bias, [channels] + [1] * (x.ndim - 2)), *result[1:]
        dimensions = reduced_dimensions(args[1] if len(args) > 1 else None, x.ndim)
        correction = 1 if kwargs.get("correction") is None else kwargs["correction"]
        mean, variance = _moments(x, kept, dimensions, correction)
        return {"mean": mean, "var": variance, "std": variance.sqrt()}[name].view(result.shape).to(result.dtype)


def _moments(x: Tensor, kept: Tensor, dimensions: Iterable[int], correction: float) -> tuple[Tensor, Tensor]:
    dimensions = list(dimensions)
    count = kept.sum(dimensions, keepdim=True)
    mean = x.where(kept, 0).sum(dimensions, keepdim=True) / count
    return mean, (x - mean).where(kept, 0).square().sum(dimensions, keepdim=True) / (count - correction)


def _standardised(x: Tensor, kept: Tensor, dimensions: Iterable[int], epsilon: float) -> Tensor:
    mean, variance = _moments(x, kept, dimensions, 0)
    return ((x - mean) / (variance + epsilon).sqrt()).where(kept, 0).to(x.dtype)


def _scaled(x: Tensor, gain: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if gain is None else x * gain.view(shape)
    return (x if bias is None else x + bias.view(shape)).contiguous()
