"""The windows of one part of some series."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor
from torch.utils.data import Dataset


class Windows(Dataset[tuple[Tensor, ...]]):
    """The windows whose last `horizon` points lie in each series' span, or at most `limit` of them, evenly spaced.

    A series is (time,), or (variables, time) with the forecast one first. A row is (values, first): the context and
    the horizon, and the first position that lies in the span. The context may reach back before the span, as a
    forecaster's would.

    `measured` may say, for each series, which points were no gaps before they were filled. If some were, a row has
    those flags as a third item, and a window with no measured point in its horizon is left out.
    """

    def __init__(
        self,
        spans: Sequence[tuple[Tensor, range]],
        context: int,
        horizon: int,
        limit: int | None = None,
        measured: Sequence[Tensor] = (),
    ) -> None:
        reaches = [slice(max(0, span.start - context), span.stop) for _, span in spans]
        piece_starts = []
        piece_firsts = []
        length = 0
        for (_, span), reach in zip(spans, reaches, strict=True):
            offsets = torch.arange(max(0, reach.stop - reach.start - context - horizon + 1))
            piece_starts.append(length + offsets)
            piece_firsts.append((span.start - reach.start - offsets).clamp_min(0))
            length += reach.stop - reach.start
        starts = torch.cat(piece_starts)
        firsts = torch.cat(piece_firsts)
        # The pieces lie end to end. This view has a window at every point, and `starts` picks those inside a piece.
        pieces = [series[..., reach] for (series, _), reach in zip(spans, reaches, strict=True)]
        self.windows = torch.cat(pieces, dim=-1).unfold(-1, context + horizon, 1).movedim(-2, 0)
        self.measured = None
        flag_pieces = [flags[reach] for flags, reach in zip(measured, reaches, strict=False)]
        if not all(piece.all() for piece in flag_pieces):
            self.measured = torch.cat(flag_pieces).unfold(0, context + horizon, 1)
            can_score = self.measured[:, context:].any(1)[starts]
            starts = starts[can_score]
            firsts = firsts[can_score]
        count = min(len(starts), limit or len(starts))
        picks = torch.linspace(0, len(starts) - 1, count, dtype=torch.float64).round().long()
        self.starts = starts[picks]
        self.firsts = firsts[picks]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int | slice | Tensor) -> tuple[Tensor, ...]:
        row = self.windows[self.starts[index]].clone(), self.firsts[index].clone()
        return row if self.measured is None else (*row, self.measured[self.starts[index]].clone())

    def sample(self, batch_size: int, generator: Generator) -> tuple[Tensor, ...]:
        return self[torch.randint(len(self), (batch_size,), generator=generator)]


def measured_points(batch: Sequence[Tensor]) -> Tensor | None:
    """Which points (batch, points) of a batch of windows were measured, or None if all count."""
    return batch[-1] if batch[-1].dtype == torch.bool else None


def mean_square(misses: Tensor, measured: Tensor | None) -> Tensor:
    """The mean squared error along the last axis. A filled gap is no truth to compare with, and does not count."""
    if measured is None:
        return misses.square().mean(-1)
    measured = measured.to(misses.device)
    return (misses.square() * measured).sum(-1) / measured.sum(-1).clamp_min(1)


def horizon_errors(forecasts: Tensor, batch: Sequence[Tensor]) -> Tensor:
    """Each window's mean squared error, for forecasts (batch, horizon) of its last points."""
    horizon = forecasts.shape[1]
    misses = forecasts - forecast_variable(batch[0])[:, -horizon:].to(forecasts.device)
    measured = measured_points(batch)
    return mean_square(misses, None if measured is None else measured[:, -horizon:])


def forecast_variable(values: Tensor) -> Tensor:
    """(batch, points), from a batch of windows with or without covariates."""
    return values if values.ndim == 2 else values[:, 0]
