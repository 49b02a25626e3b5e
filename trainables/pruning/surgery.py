"""Removed channels as plain data, so that a shrunken model can be rebuilt from its class without torch-pruning."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

Surgery = dict[str, dict[str, Any]]
"""`tensors` maps a name to [dimension, kept indices] pairs. `attributes` maps names like fc.in_features to values."""


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def replay_cuts(model: nn.Module, cuts: Iterable[Surgery]) -> None:
    for surgery in cuts:
        # Tied weights stay tied. Holding the old tensor keeps its id from being used again.
        replaced: dict[int, tuple[Any, Any]] = {}
        for name, selections in surgery["tensors"].items():
            old = getattr(*_owner(model, name))
            if id(old) not in replaced:
                new = old.detach()
                for dimension, kept in selections:
                    new = new.index_select(dimension, torch.tensor(kept, device=new.device))
                replaced[id(old)] = old, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            setattr(*_owner(model, name), replaced[id(old)][1])
        for name, value in surgery["attributes"].items():
            setattr(*_owner(model, name), tuple(value) if isinstance(value, list) else value)


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def sizes(model: nn.Module) -> dict[str, Any]:
    """Every module attribute that could be a size."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) is int or (isinstance(value, tuple) and all(type(item) is int for item in value))
    }


def number_elements(model: nn.Module) -> None:
    """Overwrite each tensor with its elements' positions, so that `observed_surgery` can see which ones remain."""
    for tensor in named_tensors(model).values():
        if tensor.is_floating_point():
            tensor.data = torch.arange(tensor.numel(), dtype=torch.float64).view(tensor.shape)


def observed_surgery(whole: nn.Module, numbered: nn.Module, copies: Mapping[str, str]) -> Surgery:
    """What was done to a numbered copy of `whole`, extended to the modules that trail the changed ones."""
    before = named_tensors(whole)
    tensors: dict[str, Any] = {}
    for name, tensor in named_tensors(numbered).items():
        shape = before[name].shape
        for dimension in (dimension for dimension, size in enumerate(shape) if tensor.shape[dimension] != size):
            along = tensor.detach().movedim(dimension, 0).reshape(tensor.shape[dimension], -1)[:, 0].long()
            kept = torch.unravel_index(along, shape)[dimension].tolist()
            tensors.setdefault(name, []).append([dimension, kept])
    old = sizes(whole)
    surgery = {"tensors": tensors, "attributes": {n: size for n, size in sizes(numbered).items() if size != old.get(n)}}
    for changes in surgery.values():
        for copy, source in copies.items():
            changes |= {copy + n[len(source) :]: how for n, how in changes.items() if n.startswith(f"{source}.")}
    return surgery
