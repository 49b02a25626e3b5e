"""Removed channels as plain data, so that a shrunken model can be rebuilt from its class."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainables.models.layers import owner

Surgery = dict[str, dict[str, Any]]
"""`tensors` maps a name to [dimension, kept indices] pairs. `attributes` maps names like fc.in_features to values.

For the second dimension of a grouped convolution, the kept indices are one list for each group.
"""


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def _selected(tensor: Tensor, selections: Iterable[Any]) -> Tensor:
    for dimension, kept in selections:
        indices = torch.atleast_2d(torch.tensor(kept, device=tensor.device))
        parts = zip(tensor.chunk(len(indices)), indices, strict=True)
        tensor = torch.cat([part.index_select(dimension, own) for part, own in parts])
    return tensor


def replay_cuts(model: nn.Module, cuts: Iterable[Surgery]) -> None:
    """Remove the recorded channels from a model of the uncut size, in place."""
    for surgery in cuts:
        # Tied weights stay tied. Holding the old tensor keeps its id from being used again.
        replaced: dict[int, tuple[Any, Any]] = {}
        for name, selections in surgery["tensors"].items():
            old = getattr(*owner(model, name))
            if id(old) not in replaced:
                new = _selected(old.detach(), selections)
                replaced[id(old)] = old, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            setattr(*owner(model, name), replaced[id(old)][1])
        for name, value in surgery["attributes"].items():
            setattr(*owner(model, name), tuple(value) if isinstance(value, list) else value)


@torch.no_grad()
def zero_cut_weights(model: nn.Module, tensors: Mapping[str, Any]) -> None:
    """Zero what a surgery's `tensors` would remove from the parameters."""
    for name, weight in model.named_parameters():
        if name in tensors:
            positions = torch.arange(weight.numel()).view(weight.shape)
            kept = torch.zeros(weight.numel(), dtype=torch.bool)
            kept[_selected(positions, tensors[name])] = True
            weight.masked_fill_(~kept.view(weight.shape), 0)
