"""X and Y, read or generated, as (trajectories, time, ..., variables)."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainables import SettingError
from trainables.tasks.arrays import open_arrays
from trainables.tasks.shards import DiskArray, shape_only, spread_sample

BLOCK_BYTES = 2**16


@dataclass(frozen=True)
class DiskFrames:
    """Some trajectories and frames of an array on the disk, indexed like a tensor of them."""

    array: DiskArray
    has_trajectories: bool
    frame_shape: tuple[int, ...]
    trajectories: range
    frames: range

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.trajectories), len(self.frames), *self.frame_shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.array.dtype

    def __len__(self) -> int:
        return len(self.trajectories)

    def __getitem__(self, index: Any) -> Any:
        """Slices give a smaller `DiskFrames`. One trajectory and a slice of its frames are read."""
        trajectory, frames = index if isinstance(index, tuple) else (index, slice(None))
        span = self.frames[frames.start : frames.stop]
        if isinstance(trajectory, slice):
            return replace(self, trajectories=self.trajectories[trajectory], frames=span)
        if self.has_trajectories:
            row = self.trajectories[trajectory]
            return self.array.read(row, row + 1, slice(span.start, span.stop)).reshape(-1, *self.frame_shape)
        return self.array.read(span.start, span.stop).reshape(-1, *self.frame_shape)


Frames = Tensor | DiskFrames


def masked_frames(frames: Frames, mask: Tensor) -> Tensor:
    """The frames that a (trajectory, frame) mask selects. From the disk, only a sample of them is read."""
    if isinstance(frames, Tensor):
        return frames[mask]
    # Each read opens a file, so the sample is made of blocks of neighbouring frames.
    frame_bytes = math.prod(frames.frame_shape) * frames.dtype.itemsize
    block = max(1, min(BLOCK_BYTES // frame_bytes, mask.shape[1]))
    places = mask.nonzero()
    blocks = torch.stack([places[:, 0], places[:, 1] // block * block], dim=1).numpy()
    return torch.cat(
        [
            frames[trajectory, start : start + block][mask[trajectory, start : start + block]]
            for trajectory, start in spread_sample(np.unique(blocks, axis=0), block * frame_bytes).tolist()
        ]
    )


def read_frames(path: Path, x_key: str, y_key: str, trajectories: bool | None) -> tuple[Frames, Frames]:
    stored = open_arrays(path, "task.path", {"task.x_key": x_key, "task.y_key": y_key})
    x, y = map(shape_only, stored)
    shapes = f"In task.path={path}, {x_key!r} has shape {tuple(x.shape)} and {y_key!r} has shape {tuple(y.shape)}."
    if trajectories is None:
        trajectories = _has_trajectories(x, y, shapes)
    if not trajectories:
        x = x[None]
        y = y[None]
    leading = "trajectories and time" if trajectories else "time"
    if x.ndim < 3 or x.shape[:2] != y.shape[:2]:
        raise SettingError(f"{shapes} Both must start with the same {leading}, and {x_key!r} must end with variables.")
    y = y[..., None] if y.ndim == 2 else y
    return _as_frames(stored[0], x.shape, trajectories), _as_frames(stored[1], y.shape, trajectories)


def _as_frames(array: Tensor | DiskArray, shape: torch.Size, has_trajectories: bool) -> Frames:
    if isinstance(array, Tensor):
        return array.reshape(shape)
    return DiskFrames(array, has_trajectories, tuple(shape[2:]), range(shape[0]), range(shape[1]))


def _has_trajectories(x: Tensor, y: Tensor, shapes: str) -> bool:
    if x.ndim < 4 or x.shape[:2] != y.shape[:2]:
        return False
    # The second axis is time, unless it is a field's first axis. That is likely only if X is square or on Y's grid.
    if x.ndim == 4 and x.shape[1] != x.shape[2] and x.shape[2:3] != y.shape[2:3]:
        return True
    raise SettingError(
        f"{shapes} The first axis could be trajectories or time. Say which with task.trajectories=true or false."
    )


def synthetic_frames(count: int = 300, frames: int = 16, points: int = 32) -> tuple[Tensor, Tensor]:
    """Random waves that drift round a ring and fade, and four probes on it.

    One frame of probes cannot tell the eight amplitudes apart. Several frames can.
    """
    generator = torch.Generator().manual_seed(0)
    wavenumber = torch.arange(1.0, 5.0)
    cosine, sine = torch.randn(2, count, 1, 1, 4, generator=generator) / wavenumber
    time = torch.arange(frames)[:, None, None] / 32
    angle = 2 * math.pi * wavenumber * (torch.arange(points)[:, None] / points - time)  # (frames, points, waves)
    y = ((cosine * angle.cos() + sine * angle.sin()) * (-0.1 * wavenumber**2 * time).exp()).sum(-1, keepdim=True)
    return y[:, :, :: points // 4].contiguous(), y
