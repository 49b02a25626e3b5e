"""Moving, slicing and joining batches of any shape."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trainables.errors import SettingError
from trainables.graphs import is_graph


def _entries(batch: Any) -> Mapping[str, Any]:
    if isinstance(batch, Mapping):
        return batch
    return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}


def _like(batch: Any, items: Any) -> Any:
    """A container of the batch's own type, with other items."""
    if isinstance(batch, tuple | list):
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping) and not isinstance(batch, MutableMapping):
        return items
    changed = copy.copy(batch)
    for key, item in items.items():
        if isinstance(changed, MutableMapping):
            changed[key] = item
        else:
            object.__setattr__(changed, key, item)
    return changed


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild tuples, lists, dicts, dataclasses and graphs around changed leaves. A `PackedSequence` is a leaf."""
    if isinstance(batch, Tensor | PackedSequence):
        return change(batch)
    if isinstance(batch, tuple | list):
        return _like(batch, [map_leaves(item, change) for item in batch])
    if isinstance(batch, Mapping) or dataclasses.is_dataclass(type(batch)):
        return _like(batch, {key: map_leaves(item, change) for key, item in _entries(batch).items()})
    if is_graph(batch):
        changed = copy.copy(batch)
        for store in changed.stores:
            for key, item in store.to_dict().items():
                store[key] = map_leaves(item, change)
        return changed
    return change(batch)


def own_copy(row: Any) -> Any:
    """Copy a row or a batch, so that code which changes it in place leaves the original as it is."""
    return map_leaves(row, _own_leaf)


def _own_leaf(leaf: Any) -> Any:
    """Copy an array, or an object with the arrays that it holds. Objects within an object stay shared."""
    if isinstance(leaf, Tensor):
        return leaf.clone()
    own = copy.copy(leaf)
    if own is not leaf:
        for name, value in list(getattr(own, "__dict__", {}).items()):
            if isinstance(value, Tensor | np.ndarray | list | dict):
                vars(own)[name] = map_leaves(value, _own_array)
    return own


def _own_array(leaf: Any) -> Any:
    return _own_leaf(leaf) if isinstance(leaf, Tensor) else leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def tensors_in(batch: Any) -> list[Tensor]:
    leaves: list[Any] = []
    map_leaves(batch, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


@dataclasses.dataclass(frozen=True)
class Placement:
    """Puts a batch on the model's device, in double precision if the model is."""

    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    double: bool = False

    def __call__(self, batch: Any) -> Any:
        return batch if self.device.type == "cpu" and not self.double else map_leaves(batch, self._place)

    def _place(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.to(self.device) if hasattr(leaf, "to") else leaf
        leaf = leaf.to(self.device, non_blocking=True)
        return leaf.double() if self.double and leaf.is_floating_point() else leaf


def row_layout(small: Any, large: Any, sizes: tuple[int, int]) -> Any:
    """From a stream's batches of two sizes: True where an item has one entry per row, False where the rows share it."""
    if isinstance(small, Mapping) or dataclasses.is_dataclass(type(small)):
        return {key: row_layout(item, _entries(large)[key], sizes) for key, item in _entries(small).items()}
    if isinstance(small, str) or not hasattr(small, "__len__") or getattr(small, "ndim", 1) == 0:
        return False
    if isinstance(small, tuple | list) and len(small) == len(large):
        return [row_layout(*pair, sizes) for pair in zip(small, large, strict=True)]
    return (len(small), len(large)) == sizes


def slice_rows(batch: Any, layout: Any, rows: int, start: int, stop: int) -> Any:
    """Rows `start:stop` of a batch of `rows`."""
    if stop - start == rows:
        return batch
    if not _has_rows(layout):
        raise SettingError(
            f"A stream's batch must be split over workers or micro-batches, but nothing in it has {rows} rows. "
            "Return tensors or lists with the rows first, in a tuple, dict or dataclass."
        )
    return _sliced(batch, layout, slice(start, stop))


def _has_rows(layout: Any) -> bool:
    if isinstance(layout, bool):
        return layout
    return any(map(_has_rows, layout.values() if isinstance(layout, dict) else layout))


def _sliced(batch: Any, layout: Any, rows: slice) -> Any:
    if isinstance(layout, bool):
        return batch[rows] if layout else batch
    if isinstance(layout, list):
        return _like(batch, [_sliced(item, inner, rows) for item, inner in zip(batch, layout, strict=True)])
    return _like(batch, {key: _sliced(item, layout[key], rows) for key, item in _entries(batch).items()})


def to_host(values: Any) -> Any:
    """Predictions as detached CPU tensors, with half precision widened so that numpy can read them."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        leaf = leaf.detach().cpu()
        return leaf.float() if leaf.dtype in (torch.float16, torch.bfloat16) else leaf

    return map_leaves(values, move)


def join_rows(parts: Sequence[Any]) -> Any:
    """Concatenate the predictions of several batches. Ragged ones become a list with an item per row."""
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {key: join_rows([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(join_rows(items) for items in zip(*parts, strict=True))
    if isinstance(first, Tensor | np.ndarray) and all(part.shape[1:] == first.shape[1:] for part in parts):
        return torch.cat([torch.atleast_1d(torch.as_tensor(part)) for part in parts])
    return [row for part in parts for row in part]
