"""Keeping a trailing copy of a module."""

from operator import attrgetter

import torch
from torch import nn


@torch.no_grad()
def update_ema(copy: nn.Module, source: nn.Module, decay: float) -> None:
    """Move `copy` towards `source`: copy = decay * copy + (1 - decay) * source. Buffers are taken as they are."""
    # Reading by attribute gives a LoRA layer's weight with its adapter merged in.
    names, parameters = zip(*copy.named_parameters(), strict=True)
    torch._foreach_lerp_(list(parameters), [attrgetter(name)(source) for name in names], 1 - decay)
    for name, buffer in copy.named_buffers():
        buffer.copy_(attrgetter(name)(source))
