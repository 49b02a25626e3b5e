"""Series cut in time order, and the windows of each part."""

import math
from pathlib import Path

import torch
from torch import Generator, Tensor
from torch.utils.data import Dataset

from trainables import SettingError


def synthetic_series(length: int = 8000) -> Tensor:
    """Three hourly series (columns, time): daily and weekly cycles, a slow drift and noise."""
    generator = torch.Generator().manual_seed(0)
    angles = 2 * math.pi * torch.arange(length, dtype=torch.float64) / torch.tensor([[24], [12], [168]])
    sines, cosines = torch.randn(2, 3, 3, generator=generator, dtype=torch.float64) * torch.tensor([1, 0.4, 0.6])
    drift, noise = torch.randn(2, 3, length, generator=generator, dtype=torch.float64)
    return sines @ angles.sin() + cosines @ angles.cos() + 0.03 * drift.cumsum(1) + 0.2 * noise


def z_scored(values: Tensor, train_end: int, names: list[str], path: Path | None) -> Tensor:
    """Each column in units of its training part's standard deviation."""
    sd, mean = torch.std_mean(values[:, :train_end], dim=1, keepdim=True, correction=0)
    flat = (values[:, :train_end] == values[:, :1]).all(1).tolist()
    if constant := [name for name, is_flat in zip(names, flat, strict=True) if is_flat]:
        raise SettingError(f"{path} is constant over the training part in {constant}. Name others in task.columns.")
    return ((values - mean) / sd).float()


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """The windows whose last `horizon` points lie in `part`, or at most `limit` of them, evenly spaced.

    A row is (values, first): the context and the horizon, and the first position that lies in the part. The context
    may reach back before the part, as a forecaster's would.
    """

    def __init__(self, values: Tensor, part: range, context: int, horizon: int, limit: int | None = None) -> None:
        start = max(0, part.start - context)
        self.windows = values[:, start : part.stop].unfold(1, context + horizon, 1)  # (columns, starts, points), a view
        self.first = part.start - start
        count = self.windows.shape[0] * self.windows.shape[1]
        self.picks = torch.linspace(0, count - 1, min(count, limit or count), dtype=torch.float64).round().long()

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, index: int | slice | Tensor) -> tuple[Tensor, Tensor]:
        picks, starts = self.picks[index], self.windows.shape[1]
        return self.windows[picks // starts, picks % starts].clone(), (self.first - picks % starts).clamp_min(0)

    def sample(self, batch_size: int, generator: Generator) -> tuple[Tensor, Tensor]:
        return self[torch.randint(len(self), (batch_size,), generator=generator)]
