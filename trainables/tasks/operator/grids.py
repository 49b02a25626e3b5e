"""Where the points of a regular grid lie in the unit square, and how values move between grids."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

Placement = Literal["left", "centres", "ends"]


def spacing(count: int, placement: Placement) -> float:
    return 1 / (count - 1 if placement == "ends" else count)


def axis(count: int, placement: Placement, like: Tensor) -> Tensor:
    """The coordinates along one axis: i / n, (i + 1/2) / n or i / (n - 1)."""
    steps = torch.arange(count, dtype=like.dtype, device=like.device)
    return (steps + (0.5 if placement == "centres" else 0.0)) * spacing(count, placement)


def grid_points(shape: Sequence[int], placement: Placement, like: Tensor) -> Tensor:
    """Every point of a grid, row by row: (height * width, 2)."""
    rows, columns = torch.meshgrid([axis(count, placement, like) for count in shape], indexing="ij")
    return torch.stack([rows.flatten(), columns.flatten()], dim=1)


def resample(field: Tensor, shape: Sequence[int], placement: Placement) -> Tensor:
    """Interpolate (batch, height, width, channels) bilinearly onto another grid. Edge values extend outwards."""
    if tuple(field.shape[1:3]) == tuple(shape):
        return field
    weights = []
    for have, want in zip(field.shape[1:3], shape, strict=True):
        source = axis(have, placement, field)
        target = axis(want, placement, field).clamp(source[0], source[-1])
        weights.append((1 - (target[:, None] - source).abs() / spacing(have, placement)).clamp(min=0))
    return torch.einsum("jw,biwc->bijc", weights[1], torch.einsum("ih,bhwc->biwc", weights[0], field))


def interpolate(field: Tensor, points: Tensor, placement: Placement, sharpness: float) -> Tensor:
    """Average (batch, height, width, channels) around each point by softmax(-eps * squared distance).

    `sharpness` is eps * spacing^2. The softmax over a grid is the product of one softmax per axis.
    """
    rows, columns = (
        (-sharpness * ((along[:, None] - axis(count, placement, points)) / spacing(count, placement)) ** 2).softmax(1)
        for along, count in zip(points.unbind(1), field.shape[1:3], strict=True)
    )
    weights = (rows[:, :, None] * columns[:, None, :]).flatten(1)  # (points, height * width)
    return weights @ field.flatten(1, 2)
