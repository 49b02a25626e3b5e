"""What a model holds besides parameters of a fixed shape: its modes, buffers that grow, and plain attributes."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainables.models.shards import local, shard_like

Modes = list[tuple[nn.Module, bool]]


def read_modes(model: nn.Module) -> Modes:
    """Return each module with whether it is in training mode."""
    return [(module, module.training) for module in model.modules()]


def restore_modes(modes: Modes) -> None:
    """Put each module back in its mode. Parents come first, since `train` also switches their children."""
    for module, training in modes:
        if module.training != training:
            module.train(training)


def in_mode(model: nn.Module, training: bool = False) -> nn.Module:
    """Put the model in eval or training mode, and return it. A model's own `train` often returns nothing."""
    if training:
        model.train()
    else:
        model.eval()
    return model


def copy_model(model: nn.Module, stand_ins: Iterable[tuple[Tensor, Tensor]] = ()) -> nn.Module:
    """Copy a model. Each of the `stand_ins` is one of its tensors, and what the copy gets in its place.

    `deepcopy` alone refuses computed attributes, such as weight norm's weight.
    """
    held = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    computed = {id(value): value.detach().clone() for value in held if not value.is_leaf}
    return copy.deepcopy(model, computed | {id(tensor): stand_in for tensor, stand_in in stand_ins})


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def widen(model: nn.Module) -> None:
    """Turn the model's bf16 and fp16 tensors into fp32, in place. Unlike `model.float()`, this leaves fp64 alone.

    Its layers still take inputs in half precision, to which the user's code may cast them.
    """
    for layer in model.modules():
        if any(map(is_half, layer.parameters(recurse=False))) and not isinstance(layer, torch.jit.ScriptModule):
            layer.register_forward_pre_hook(_widen_inputs)
    model._apply(_widened)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and is_half(value) else value


def _widen_inputs(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Cast a layer's half inputs to fp32, unless autocast settles the types or the layer is in half again."""
    weight = next(layer.parameters())
    if is_half(weight) or torch.is_autocast_enabled(weight.device.type):
        return None
    return tuple(map(_widened, inputs))


def resize_buffers(model: nn.Module, saved: Mapping[str, Any], placeholders_only: bool = False) -> None:
    """Give buffers their saved shapes. Some take their size from the first batch, as quantisation observers do.

    A placeholder is a buffer that is None, is empty or holds one number. A sparse buffer also takes the saved
    count of values.
    """
    device = next(model.parameters(), torch.empty(0)).device
    for path, module in model.named_modules(remove_duplicate=False):
        # `named_buffers` leaves out those that are None.
        for name, buffer in list(module._buffers.items()):
            tensor = saved.get(f"{path}.{name}".lstrip("."))
            if not isinstance(tensor, Tensor):
                continue
            if buffer is None:
                setattr(module, name, tensor.to(device, copy=True))
            elif not is_dense(buffer) and buffer.shape == tensor.shape:
                setattr(module, name, tensor.to_sparse(layout=buffer.layout).to(buffer.device, copy=True))
            elif is_dense(buffer) and buffer.shape != tensor.shape and (buffer.numel() <= 1 or not placeholders_only):
                buffer.data = buffer.new_empty(tensor.shape)


def load_state(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Load some or all of a state dict that was saved by this version of the model's code."""
    resize_buffers(model, saved)
    # The model's own state dict carries its modules' versions. Without them, a module would assume an old format.
    state = model.state_dict()
    layouts = {name: own.layout for name, own in state.items() if isinstance(own, Tensor) and not is_dense(own)}
    saved = {name: shard_like(value, state.get(name)) for name, value in saved.items()}
    state.clear()
    state.update(saved)
    state.update({name: saved[name].to_sparse(layout=layouts[name]) for name in layouts.keys() & saved.keys()})
    model.load_state_dict(state, strict=False)


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Undo what running the model does to its buffers and attributes, such as a count of its calls."""
    tables = [(table, dict(table)) for module in model.modules() for table in (vars(module), module._buffers)]
    buffers = [(one, one.clone()) for one in model.buffers() if is_dense(one) and 0 not in one.stride()]
    yield
    for table, entries in tables:
        table.clear()
        table.update(entries)
    for buffer, before in buffers:
        if buffer.shape == before.shape:
            buffer.detach().copy_(before)
        else:
            buffer.data = before


def unsaved_state(model: nn.Module) -> dict[str, Any]:
    """A summary of each attribute and buffer that the state dict leaves out, by name."""
    saved = model.state_dict().keys()
    found = {}
    for path, module in model.named_modules():
        held = {**vars(module), **dict(module.named_buffers(recurse=False))}
        for name in held.keys() - _MODULE_INTERNALS:
            if not name.startswith(_FSDP_INTERNALS):
                found[f"{path}.{name}".lstrip(".")] = held[name]
    return summaries({name: value for name, value in found.items() if name not in saved})


_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_FSDP_INTERNALS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params", "__composable_api_")


def summaries(values: Mapping[str, Any]) -> dict[str, Any]:
    """Small values that differ where numbers, arrays or containers of them do. Other objects are left out."""
    found = {name: _summary(value) for name, value in values.items()}
    return {name: summary for name, summary in found.items() if summary is not None}


def _summary(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return f"{value.shape} {np.abs(value.astype(float)).sum()}"
    if isinstance(value, nn.Parameter):
        return None
    if is_dense(value) and not value.is_meta:
        return f"{tuple(value.shape)} {magnitude(value)}"
    if isinstance(value, bool | int | float | np.number):
        return repr(value)
    if isinstance(value, list | tuple | dict):
        items: Iterable[Any] = value.values() if isinstance(value, dict) else value
        return len(value), [_summary(item) for item in list(items)[-8:] if not isinstance(item, list | tuple | dict)]
    return None


def magnitude(tensor: Tensor) -> float:
    """The sum of the absolute values, in double precision, so that a small change anywhere shows."""
    parts = local(tensor).detach().reshape(-1).split(2**20)
    return sum(part.cpu().to(torch.cdouble if part.is_complex() else torch.double).abs().sum().item() for part in parts)


def differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return the names whose values differ, or that only one of the two has."""
    return sorted(name for name in first.keys() | second.keys() if first.get(name) != second.get(name))
