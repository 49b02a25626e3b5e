"""What is measured on a few training rows around a cut: gradients before it, and batch norm's statistics after it."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor, nn

from trainables.models.state import in_mode, read_modes, restore_modes
from trainables.pruning.example import Example

GRADIENT_ROWS = 4
"""Rows in a batch whose gradient is squared. In a large batch of a trained model, the rows' gradients cancel."""
NORM_ROWS = 512


def gradient_norms(model: nn.Module, examples: Iterable[Example], names: Collection[str]) -> dict[str, Tensor]:
    """Return the L2 norm of each weight's gradient over the examples. Those that no gradient reaches are left out."""
    squares: dict[str, Tensor] = {}
    for example in examples:
        for name, gradient in example.gradients(model).items():
            if name in names:
                squares[name] = gradient.abs().float().square().add_(squares.get(name, 0))
    return {name: total.sqrt() for name, total in squares.items()}


def batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    """Return the batch norms that keep statistics, without those that the model's own `train()` holds still."""
    modes = read_modes(model)
    modules = in_mode(model, training=True).modules()
    norms = [module for module in modules if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    norms = [norm for norm in norms if norm.training and norm.track_running_stats and norm.momentum != 0]
    restore_modes(modes)
    return norms


def measure_norms(model: nn.Module, norms: Iterable[Any], examples: Iterable[Example]) -> None:
    """Replace these norms' running statistics by their mean over the examples. Dropout is off, as it is in scoring."""
    modes = read_modes(model)
    momenta = {norm: norm.momentum for norm in norms}
    values: Counter[nn.Module] = Counter()

    def average_evenly(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        norm.training = inputs[0].numel() > norm.num_features  # a single value has no variance
        if norm.training:
            values[norm] += inputs[0].numel()
            norm.momentum = inputs[0].numel() / values[norm]

    model.eval()
    with contextlib.ExitStack() as hooks:
        for norm in momenta:
            hooks.enter_context(norm.register_forward_pre_hook(average_evenly))
        for example in examples:
            example.losses(model)
    for norm, momentum in momenta.items():
        norm.momentum = momentum
    restore_modes(modes)
