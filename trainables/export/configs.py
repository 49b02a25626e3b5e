"""A config for a transformers model whose shapes have changed since it was built: fewer channels, or a new head."""

import copy
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

Shapes = dict[str, tuple[int, ...]]
Kept = Mapping[str, Mapping[int, Tensor]]
"""For each tensor that was cut, and each of its cut dimensions, the original indices that remain."""

MLP_WIDTH = re.compile(r"intermediate_size|n_inner|ffn_dim|ffn_hidden|^d_ff$|^hidden_dim$|^mlp_dim$")
SCALED_TOGETHER = (
    ("num_attention_heads", "num_key_value_heads"),
    ("num_attention_heads",),
    ("num_heads",),
    ("hidden_sizes", "embedding_size"),
    ("hidden_sizes",),
    ("embedding_size",),
    ("num_labels",),
)


def described_shapes(kind: Any, config: Any) -> Shapes:
    """The shapes that `from_pretrained` would expect. The config takes the same checks as one read from a file."""
    with torch.device("meta"):
        model = kind(type(config).from_dict(config.to_dict()))
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def fit_config(model: Any) -> tuple[Any, Shapes]:
    """A copy of the config that describes as many of the model's dimensions as it can, and the shapes it gives.

    Each size that a config may hold is tried, and kept if it makes some dimensions right and none wrong.
    """
    actual = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    config = copy.deepcopy(model.config)
    shapes = described_shapes(type(model), config)
    for path, changes in list(_candidates(config, set(_misfits(shapes, actual).values()))):
        if not (misfits := _misfits(shapes, actual)):
            break
        changed = copy.deepcopy(config)
        try:
            _change(changed, path, changes)
            tried = described_shapes(type(model), changed)
        except Exception:  # each architecture refuses a size in its own way
            continue
        if tried.keys() == shapes.keys() and _misfits(tried, actual).items() < misfits.items():
            config, shapes = changed, tried
    return config, shapes


def _misfits(described: Shapes, actual: Shapes) -> dict[tuple[str, int], tuple[int, int]]:
    """The described and the actual size, for each tensor and dimension in which they differ."""
    return {
        (name, dimension): (expected, size)
        for name in described.keys() & actual.keys()
        for dimension, (expected, size) in enumerate(zip(described[name], actual[name], strict=False))
        if expected != size
    }


def _candidates(config: Any, resized: set[tuple[int, int]], path: tuple[str, ...] = ()) -> Iterator[Any]:
    """Changes to try, each with the path of the part of the config that it is for."""
    widths = [(name,) for name in vars(config) if MLP_WIDTH.search(name)]
    for names in (*widths, *SCALED_TOGETHER):
        if not all(hasattr(config, name) for name in names):
            continue
        tried = []
        for before, now in sorted(resized):
            changes = {name: _scaled(getattr(config, name), before, now) for name in names}
            if changes not in tried:
                tried.append(changes)
                yield path, changes
    for name in config.sub_configs:
        if getattr(config, name, None) is not None:
            yield from _candidates(getattr(config, name), resized, (*path, name))


def _scaled(size: Any, before: int, now: int) -> Any:
    if isinstance(size, list | tuple):
        return [_scaled(one, before, now) for one in size]
    return now if size is None else round(size * Fraction(now, before))


def _change(config: Any, path: tuple[str, ...], changes: Mapping[str, Any]) -> None:
    for name in path:
        config = getattr(config, name)
    if "num_attention_heads" in changes and getattr(config, "head_dim", None) is None:
        # Otherwise the model would make its fewer heads wider.
        config.head_dim = config.hidden_size // config.num_attention_heads
    for name, value in changes.items():
        setattr(config, name, value)


def restore_channels(state: Mapping[str, Tensor], shapes: Shapes, kept: Kept) -> dict[str, Tensor]:
    """The tensors that are smaller than these shapes, with zeros where their channels were removed."""
    restored: dict[str, Tensor] = {}
    for name, dimension in _misfits(shapes, {name: tuple(tensor.shape) for name, tensor in state.items()}):
        tensor = restored.get(name, state[name])
        if dimension not in kept.get(name, {}):
            raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, and its config gives {shapes[name]}")
        shape = [*tensor.shape[:dimension], shapes[name][dimension], *tensor.shape[dimension + 1 :]]
        restored[name] = tensor.new_zeros(shape).index_copy_(dimension, kept[name][dimension].to(tensor.device), tensor)
    return restored
