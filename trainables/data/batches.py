"""Moving, slicing and joining batches of any shape."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainables.errors import SettingError


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild tuples, lists, dicts and dataclasses around changed leaves."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, tuple | list):
        items = [map_leaves(item, change) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping) and not hasattr(batch, "to"):
        return {key: map_leaves(item, change) for key, item in batch.items()}
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        changed = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(changed, field.name, map_leaves(getattr(batch, field.name), change))
        return changed
    return change(batch)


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


def slice_rows(batch: Any, rows: int, start: int, stop: int) -> Any:
    """Rows `start:stop` of a batch of `rows`. A tensor whose first dimension is not `rows` is shared by all of them."""
    if stop - start == rows:
        return batch
    cuts = 0

    def cut(leaf: Any) -> Any:
        nonlocal cuts
        if isinstance(leaf, str | Mapping) or not hasattr(leaf, "__len__") or getattr(leaf, "ndim", 1) == 0:
            return leaf
        if len(leaf) != rows:
            return leaf
        cuts += 1
        return leaf[start:stop]

    part = map_leaves(batch, cut)
    if not cuts:
        raise SettingError(
            f"A stream's batch must be split over workers or micro-batches, but nothing in it has {rows} rows. "
            "Return tensors with the rows first, in a tuple, dict or dataclass."
        )
    return part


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
