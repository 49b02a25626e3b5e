"""The three architectures. Each maps (batch, time, *x_shape) to (batch, time, *y_shape), variables last."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from trainables.tasks.reconstruct.scalers import Scaler

CONVOLUTIONS: dict[int, Callable[..., nn.Module]] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
INTERPOLATIONS = {1: "linear", 2: "bilinear", 3: "trilinear"}
COARSE_SIDE = 4


def resize(field: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Interpolate (batch, channels, *grid) linearly."""
    if len(grid) == 1 and torch.are_deterministic_algorithms_enabled() and not field.is_cpu:
        # On a GPU, torch has a deterministic backward pass in two and three dimensions only.
        return resize(field[:, :, None], (1, *grid))[:, :, 0]
    return nn.functional.interpolate(field, grid, mode=INTERPOLATIONS[len(grid)])


class Reconstructor(nn.Module):
    """A network between its two scalers: takes and returns the data's own units."""

    def __init__(self, network: nn.Module, x_scaler: Scaler, y_scaler: Scaler) -> None:
        super().__init__()
        self.network = network
        self.x_scaler = x_scaler
        self.y_scaler = y_scaler

    def forward(self, x: Tensor) -> Tensor:
        return self.y_scaler.inverse(self.network(self.x_scaler(x)))


class TimeAttention(nn.Module):
    """A transformer with one token per frame, in which every frame attends to the whole window."""

    def __init__(self, window: int, width: int, depth: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.position = nn.Parameter(0.3 * torch.randn(window, width))
        blocks = (
            nn.TransformerEncoderLayer(width, heads, 2 * width, dropout, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.blocks = nn.Sequential(*blocks)

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.shape[1] != self.position.shape[0]:
            raise ValueError(f"This model reads windows of {self.position.shape[0]} frames, not {tokens.shape[1]}.")
        return self.blocks(tokens + self.position)


def _frame_head(inputs: int, width: int, y_shape: Sequence[int]) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, math.prod(y_shape)), nn.Unflatten(2, (-1, *y_shape[1:]))
    )


class MlpTransformer(nn.Module):
    def __init__(self, x_shape: Sequence[int], y_shape: Sequence[int], width: int, attention: TimeAttention) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(math.prod(x_shape), width), nn.GELU(), nn.Linear(width, width))
        self.attention = attention
        self.head = _frame_head(width, width, y_shape)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.attention(self.embed(x.flatten(2))))


class Lstm(nn.Module):
    """A bidirectional LSTM, so that each frame sees the whole window, as in the transformers."""

    def __init__(self, x_shape: Sequence[int], y_shape: Sequence[int], width: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.embed = nn.Linear(math.prod(x_shape), width)
        between = dropout if depth > 1 else 0.0
        self.lstm = nn.LSTM(width, width, depth, batch_first=True, dropout=between, bidirectional=True)
        self.dropout = nn.Dropout(dropout)
        self.head = _frame_head(2 * width, width, y_shape)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.dropout(self.lstm(self.embed(x.flatten(2)))[0]))


class CnnTransformer(nn.Module):
    """Convolutions squeeze each frame into a token and expand it again. Fine detail bypasses the token."""

    def __init__(
        self, x_shape: Sequence[int], y_shape: Sequence[int], width: int, channels: int, attention: TimeAttention
    ) -> None:
        super().__init__()
        conv = CONVOLUTIONS[len(x_shape) - 1]
        self.y_grid = tuple(y_shape[:-1])
        self.stem = nn.Sequential(conv(x_shape[-1], channels, 3, padding=1), nn.GELU())
        self.down = nn.Sequential()
        grid = list(x_shape[:-1])
        while max(grid) > COARSE_SIDE:
            strides = [2 if side > COARSE_SIDE else 1 for side in grid]
            self.down.extend([conv(channels, channels, 3, stride=tuple(strides), padding=1), nn.GELU()])
            grid = [math.ceil(side / stride) for side, stride in zip(grid, strides, strict=True)]
        self.embed = nn.Linear(channels * math.prod(grid), width)
        self.attention = attention
        self.coarse_grid = tuple(min(side, 2 * COARSE_SIDE) for side in self.y_grid)
        self.expand = nn.Linear(width, channels * math.prod(self.coarse_grid))
        self.head = nn.Sequential(
            conv(2 * channels, channels, 3, padding=1), nn.GELU(), conv(channels, y_shape[-1], 3, padding=1)
        )

    def forward(self, x: Tensor) -> Tensor:
        frames = x.shape[:2]
        fine = self.stem(x.flatten(0, 1).movedim(-1, 1))  # (batch * time, channels, *x_grid)
        tokens = self.attention(self.embed(self.down(fine).flatten(1)).unflatten(0, frames))
        coarse = self.expand(tokens.flatten(0, 1)).unflatten(1, (-1, *self.coarse_grid))
        both = torch.cat([resize(part, self.y_grid) for part in (fine, coarse)], dim=1)
        return self.head(both).movedim(1, -1).unflatten(0, frames)
