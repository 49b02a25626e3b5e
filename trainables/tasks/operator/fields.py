"""Pairs of fields, read or generated, as (examples, height, width, channels)."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from trainables import SettingError
from trainables.tasks.arrays import open_arrays
from trainables.tasks.shards import DiskArray, shape_only

SMALLEST_SIDE = 4


class DiskFields:
    """Fields that are read as they are asked for, as (height, width, channels)."""

    def __init__(self, array: DiskArray, source: str, channels_first: bool) -> None:
        self.array = array
        self.source = source
        self.channels_first = channels_first
        self.shape = _channels_last(shape_only(array), source, channels_first).shape

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int) -> Tensor:
        return _channels_last(self.array.read(index, index + 1), self.source, self.channels_first)[0]

    def any(self) -> bool:
        return any(piece.any() for _, piece in self.array.pieces())


class DiskPairs(Dataset[tuple[Tensor, ...]]):
    """A TensorDataset for fields on the disk, or for some `rows` of them."""

    is_on_disk = True

    def __init__(self, *tensors: DiskFields, rows: list[int] | None = None) -> None:
        self.tensors = tensors
        self.rows = range(len(tensors[0])) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(fields[self.rows[int(index)]] for fields in self.tensors)


Pairs = TensorDataset | DiskPairs


def subset(pairs: Pairs, rows: Tensor) -> Pairs:
    return (
        DiskPairs(*pairs.tensors, rows=rows.tolist()) if isinstance(pairs, DiskPairs) else TensorDataset(*pairs[rows])
    )


def read_pairs(path: Path, setting: str, x_key: str, y_key: str, channels_first: bool) -> tuple[Any, Any]:
    """Two tensors, or two `DiskFields`."""
    source = f"{setting}={path}"
    stored = open_arrays(path, setting, {"task.x_key": x_key, "task.y_key": y_key})
    if channels_first and all(len(array.shape) == 3 for array in stored):
        raise SettingError(f"task.channels_first would have no effect: {source} has no channel axis. Drop it.")
    arrange: Any = _channels_last if isinstance(stored[0], Tensor) else DiskFields
    x = arrange(stored[0], f"{x_key!r} in {source}", channels_first)
    y = arrange(stored[1], f"{y_key!r} in {source}", channels_first)
    if len(x) != len(y):
        raise SettingError(f"{source} has {len(x)} examples in {x_key!r} and {len(y)} in {y_key!r}. They must pair up.")
    if not y.any():
        raise SettingError(f"{y_key!r} in {source} is zero everywhere, so it has no relative error. Check task.y_key.")
    return x, y


def _channels_last(array: Tensor, source: str, channels_first: bool) -> Tensor:
    shape = tuple(array.shape)
    if array.ndim not in (3, 4):
        raise SettingError(
            f"{source} has shape {shape}. It must be (examples, height, width), with or without a channel axis."
        )
    if array.ndim == 3:
        array = array[..., None]
    elif channels_first:
        array = array.movedim(1, -1).contiguous()
    _, height, width, channels = array.shape
    # (examples, 6, 64, 64) is far more likely six channels than a grid of 6 x 64 with 64 of them.
    swapped = height == channels > width if channels_first else width == channels > height
    if swapped or min(height, width) < SMALLEST_SIDE:
        flip = f"task.channels_first={str(not channels_first).lower()}"
        raise SettingError(
            f"{source} has shape {shape}, which reads as a {height} x {width} grid with {channels} channels. "
            + (f"Set {flip} if the channel axis is at the other end. " if len(shape) == 4 else "")
            + f"A grid needs at least {SMALLEST_SIDE} points a side."
        )
    return array


def synthetic_pairs(count: int, size: int = 32) -> tuple[Tensor, Tensor]:
    """Random two-phase materials and the pressure that a uniform source builds up in them, at points i / size."""
    from scipy.ndimage import gaussian_filter

    noise = np.random.default_rng(0).standard_normal((count, size + 1, size + 1))
    phases = gaussian_filter(noise, (0, size / 10, size / 10)) > 0
    pressures = np.stack([solve_darcy(np.where(phase, 10.0, 1.0)) for phase in phases])
    x, y = (torch.from_numpy(field[:, :size, :size, None].astype(np.float32)) for field in (phases, pressures))
    return x, y


def solve_darcy(permeability: np.ndarray) -> np.ndarray:
    """Solve -div(a grad u) = 1 on the unit square by finite differences. The outermost points are held at zero."""
    from scipy.linalg import solveh_banded

    a = permeability
    inner = len(permeability) - 2
    down = (a[1:, 1:-1] + a[:-1, 1:-1]) / 2  # conductances between neighbours: (inner + 1, inner)
    right = (a[1:-1, 1:] + a[1:-1, :-1]) / 2  # (inner, inner + 1)
    bands = np.zeros((inner + 1, inner, inner))
    bands[0] = down[1:] + down[:-1] + right[:, 1:] + right[:, :-1]
    bands[1, :, :-1] = -right[:, 1:-1]
    bands[inner, :-1] = -down[1:-1]
    source = np.full(inner**2, 1 / (inner + 1) ** 2)
    return np.pad(solveh_banded(bands.reshape(inner + 1, -1), source, lower=True).reshape(inner, inner), 1)
