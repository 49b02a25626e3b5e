"""The windows of one part of some series."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor
from torch.utils.data import Dataset


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """The windows whose last `horizon` points lie in each series' span, or at most `limit` of them, evenly spaced.

    A series is (time,), or (variables, time) with the forecast one first. A row is (values, first): the context and
    the horizon, and the first position that lies in the span. The context may reach back before the span, as a
    forecaster's would.
    """

    def __init__(
        self, spans: Sequence[tuple[Tensor, range]], context: int, horizon: int, limit: int | None = None
    ) -> None:
        pieces, starts, firsts, length = [], [], [], 0
        for series, span in spans:
            begin = max(0, span.start - context)
            pieces.append(series[..., begin : span.stop])
            offsets = torch.arange(max(0, span.stop - begin - context - horizon + 1))
            starts.append(length + offsets)
            firsts.append((span.start - begin - offsets).clamp_min(0))
            length += span.stop - begin
        # The pieces lie end to end. This view has a window at every point, and `starts` picks those inside a piece.
        self.windows = torch.cat(pieces, dim=-1).unfold(-1, context + horizon, 1).movedim(-2, 0)
        count = sum(map(len, starts))
        picks = torch.linspace(0, count - 1, min(count, limit or count), dtype=torch.float64).round().long()
        self.starts, self.firsts = torch.cat(starts)[picks], torch.cat(firsts)[picks]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int | slice | Tensor) -> tuple[Tensor, Tensor]:
        return self.windows[self.starts[index]].clone(), self.firsts[index].clone()

    def sample(self, batch_size: int, generator: Generator) -> tuple[Tensor, Tensor]:
        return self[torch.randint(len(self), (batch_size,), generator=generator)]


def forecast_variable(values: Tensor) -> Tensor:
    """(batch, points), from a batch of windows with or without covariates."""
    return values if values.ndim == 2 else values[:, 0]
