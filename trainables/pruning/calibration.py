"""What is measured on a few training rows around a cut: gradients before it, and batch norm's statistics after it."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainables.models.state import read_modes, restore_modes
from trainables.pruning.example import Example

GRADIENT_ROWS = 4
"""Rows in a batch whose gradient is squared. In a large batch of a trained model, the rows' gradients cancel."""
NORM_ROWS = 512


def gradient_norms(model: nn.Module, examples: Iterable[Example], names: Collection[str]) -> dict[str, Tensor]:
    """Return the L2 norm of each weight's gradient over the examples, or zeros if the loss does not depend on it."""
    squares = {name: torch.zeros_like(model.get_parameter(name), dtype=torch.float32) for name in names}
    for example in examples:
        for name, gradient in example.gradients(model).items():
            if name in squares:
                squares[name] += gradient.abs().float().square()
    return {name: total.sqrt() for name, total in squares.items()}


def batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    """Return the batch norms that keep statistics, without those that the model's own `train()` holds still."""
    modes = read_modes(model)
    norms = [module for module in model.train().modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    norms = [norm for norm in norms if norm.training and norm.track_running_stats and norm.momentum != 0]
    restore_modes(modes)
    return norms


def measure_norms(model: nn.Module, examples: Iterable[Example]) -> None:
    """Replace batch norm's running statistics by their mean over the examples. Dropout is off, as it is in scoring."""
    modes = read_modes(model)
    momenta = {norm: norm.momentum for norm in batch_norms(model)}
    calls: Counter[nn.Module] = Counter()

    def average_evenly(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        norm.training = inputs[0].numel() > norm.num_features  # a single value has no variance
        if norm.training:
            calls[norm] += 1
            norm.momentum = 1 / calls[norm]

    model.eval()
    with contextlib.ExitStack() as hooks:
        for norm in momenta:
            hooks.enter_context(norm.register_forward_pre_hook(average_evenly))
        for example in examples:
            example.losses(model)
    for norm, momentum in momenta.items():
        norm.momentum = momentum
    restore_modes(modes)
