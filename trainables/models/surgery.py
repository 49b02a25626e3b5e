"""Removed channels and blocks as plain data, so that a shrunken model can be rebuilt from its class."""

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainables.models.layers import owner

Surgery = dict[str, dict[str, Any]]
"""`tensors` maps a name to [dimension, kept indices] pairs. `attributes` maps names like fc.in_features to values.

For the second dimension of a grouped convolution, the kept indices are one list for each group.

Where blocks go, `blocks` maps the path of a list or sequence to the names of the members that stay, and `configs` maps
the path of a transformers model to new values in its config. All names are those from before the surgery.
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
    """Remove the recorded channels and blocks from a model of the uncut size, in place."""
    for surgery in cuts:
        # Tied weights stay tied, and a layer that has two names is cut once.
        before = {name: getattr(*owner(model, name)) for name in surgery["tensors"]}
        replaced: dict[int, Tensor] = {}
        for name, old in before.items():
            if id(old) not in replaced:
                new = _selected(old.detach(), surgery["tensors"][name])
                replaced[id(old)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            setattr(*owner(model, name), replaced[id(old)])
        for name, value in surgery["attributes"].items():
            setattr(*owner(model, name), tuple(value) if isinstance(value, list) else value)
        for path, changes in surgery.get("configs", {}).items():
            _change_config(model.get_submodule(path), changes)
        for path, kept in surgery.get("blocks", {}).items():
            members = model.get_submodule(path)._modules
            staying = {new: members[old] for old, new in _renumbered(kept).items()}
            members.clear()
            members.update(staying)


def _renumbered(kept: list[str]) -> dict[str, str]:
    """Map the names of the blocks that stay to their new ones. Numbers close up, as in a shorter model."""
    are_numbers = all(name.isdigit() for name in kept)
    return {name: str(index) if are_numbers else name for index, name in enumerate(kept)}


def _change_config(part: nn.Module, changes: Mapping[str, Any]) -> None:
    """Give a transformers model and its layers a changed copy of their config. The task may build more from the old."""
    copies: dict[int, Any] = {}
    config = copy.deepcopy(part.config, copies)
    for name, value in changes.items():
        *path, attribute = name.split(".")
        setattr(functools.reduce(getattr, path, config), attribute, value)
    for module in part.modules():
        if id(vars(module).get("config")) in copies:
            module.config = copies[id(module.config)]


def name_after(cuts: Iterable[Surgery], name: str) -> str | None:
    """Return what a module or tensor is called after these cuts, or None if it went with its block."""
    for surgery in cuts:
        for path, kept in surgery.get("blocks", {}).items():
            prefix = f"{path}." if path else ""
            if name.startswith(prefix):
                block, dot, rest = name.removeprefix(prefix).partition(".")
                if block not in kept:
                    return None
                name = prefix + _renumbered(kept)[block] + dot + rest
    return name


def name_before(cuts: Sequence[Surgery], name: str) -> str:
    """Return what a module or tensor was called before these cuts."""
    for surgery in reversed(cuts):
        for path, kept in surgery.get("blocks", {}).items():
            prefix = f"{path}." if path else ""
            if name.startswith(prefix):
                block, dot, rest = name.removeprefix(prefix).partition(".")
                earlier = {new: old for old, new in _renumbered(kept).items()}
                name = prefix + earlier.get(block, block) + dot + rest
    return name


@torch.no_grad()
def zero_cut_weights(model: nn.Module, tensors: Mapping[str, Any]) -> None:
    """Zero what a surgery's `tensors` would remove from the parameters."""
    for name, weight in model.named_parameters():
        if name in tensors:
            positions = torch.arange(weight.numel()).view(weight.shape)
            kept = torch.zeros(weight.numel(), dtype=torch.bool)
            kept[_selected(positions, tensors[name])] = True
            weight.masked_fill_(~kept.view(weight.shape), 0)
