"""X and Y, read or generated, as (trajectories, time, ..., variables)."""

import math
from pathlib import Path

import torch
from torch import Tensor

from trainables import SettingError
from trainables.tasks.arrays import read_arrays


def read_frames(path: Path, x_key: str, y_key: str, trajectories: bool | None) -> tuple[Tensor, Tensor]:
    x, y = read_arrays(path, "task.path", {"task.x_key": x_key, "task.y_key": y_key})
    shapes = f"In task.path={path}, {x_key!r} has shape {tuple(x.shape)} and {y_key!r} has shape {tuple(y.shape)}."
    if trajectories is None:
        trajectories = _has_trajectories(x, y, shapes)
    if not trajectories:
        x, y = x[None], y[None]
    leading = "trajectories and time" if trajectories else "time"
    if x.ndim < 3 or x.shape[:2] != y.shape[:2]:
        raise SettingError(f"{shapes} Both must start with the same {leading}, and {x_key!r} must end with variables.")
    return x, y[..., None] if y.ndim == 2 else y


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
