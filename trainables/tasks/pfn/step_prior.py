"""A prior counted in steps, which resembles hourly and daily measurements: a season, drifts, noise and a trend."""

import math
from collections.abc import Mapping

import torch
from torch import Generator, Tensor

RANGES = {
    "period": (4.0, 100.0),
    "falloff": (0.5, 2.0),
    "departure": (0.05, 0.5),
    "season": (0.2, 3.0),
    "slow": (0.2, 2.0),
    "slow_steps": (15.0, 300.0),
    "fast": (0.1, 1.5),
    "fast_steps": (1.0, 10.0),
    "noise": (0.05, 1.0),
    "trend": (0.01, 0.5),
}
"""The parameters that an example's series share, each drawn log-uniformly. `season`, `slow`, `fast`, `noise` and
`trend` are the weights of the terms."""

USUAL_PERIODS = (7.0, 12.0, 24.0, 24.0, 48.0, 52.0)
"""Days in a week, months in a year, hours in a day (the commonest), half hours in a day and weeks in a year."""
USUAL_SHARE = 0.75
SEASONLESS_SHARE = 0.15
HARMONICS = 6


def sample_step_prior(
    examples: int, series: int, points: int, generator: Generator, ranges: Mapping[str, tuple[float, float]] = RANGES
) -> tuple[Tensor, Tensor, Tensor]:
    """Values (examples, series, points), parameters scaled to 0-1 (examples, series, 10) and periods (examples).

    A period is rounded to whole steps, and is 1 where there is no season.
    """
    low, high = torch.tensor([ranges[name] for name in RANGES]).log().unbind(1)
    scaled = torch.rand(examples, len(RANGES), generator=generator)
    usual = torch.tensor(USUAL_PERIODS)[torch.randint(len(USUAL_PERIODS), (examples,), generator=generator)]
    is_usual = torch.rand(examples, generator=generator) < USUAL_SHARE
    is_usual &= (usual >= ranges["period"][0]) & (usual <= ranges["period"][1])
    scaled[:, 0] = torch.where(is_usual, (usual.log() - low[0]) / (high[0] - low[0]), scaled[:, 0])
    drawn = dict(zip(RANGES, (low + scaled * (high - low)).exp().T[..., None, None], strict=True))  # (examples, 1, 1)
    seasonless = torch.rand(examples, 1, 1, generator=generator) < SEASONLESS_SHARE

    def normal(*shape: int) -> Tensor:
        return torch.randn(examples, *shape, generator=generator)

    coefficients = normal(1, 2 * HARMONICS) + drawn["departure"] * normal(series, 2 * HARMONICS)
    values = drawn["season"].masked_fill(seasonless, 0) * season(
        coefficients, drawn["period"], drawn["falloff"], points
    )
    values += drawn["slow"] * autoregressive(normal(series, points), drawn["slow_steps"])
    values += drawn["fast"] * autoregressive(normal(series, points), drawn["fast_steps"])
    values += drawn["noise"] * normal(series, points)
    values += drawn["trend"] * normal(series, 1) * torch.linspace(-1, 1, points)
    periods = drawn["period"].masked_fill(seasonless, 1).round().long().flatten()
    return values, scaled[:, None].repeat(1, series, 1), periods


def season(coefficients: Tensor, period: Tensor, falloff: Tensor, points: int) -> Tensor:
    """Coefficients (examples, series, sines + cosines) -> periodic series, whose variance is 1 on average."""
    harmonics = torch.arange(1.0, HARMONICS + 1)[:, None]
    angles = 2 * math.pi * harmonics * torch.arange(points) / period  # (examples, harmonics, points)
    sizes = harmonics**-falloff
    sizes = sizes / torch.linalg.vector_norm(sizes, dim=1, keepdim=True)
    return coefficients @ torch.cat([sizes * angles.sin(), sizes * angles.cos()], dim=1)


def autoregressive(shocks: Tensor, time_constant: Tensor) -> Tensor:
    """Standard normal shocks (examples, series, points) -> stationary AR(1) series of variance 1."""
    points = shocks.shape[-1]
    later_size = (1 - torch.exp(-2 / time_constant)).sqrt()
    shocks = torch.cat([shocks[..., :1], later_size * shocks[..., 1:]], dim=-1)
    response = torch.exp(-torch.arange(points) / time_constant)
    # A convolution by FFT, padded so that the end does not wrap round to the start.
    return torch.fft.irfft(torch.fft.rfft(shocks, 2 * points) * torch.fft.rfft(response, 2 * points))[..., :points]
