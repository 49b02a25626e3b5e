"""The synthetic prior: groups of related series, each a trend times three seasons times noise."""

import math
from collections.abc import Mapping

import torch
from torch import Generator, Tensor

Ranges = Mapping[str, tuple[float, float]]

RANGES = {
    "year": (-8.0, 8.0),
    "month": (-4.0, 4.0),
    "week": (-2.0, 2.0),
    "slope": (-0.015, 0.015),
    "base": (0.996, 1.0016),
    "slope_offset": (-1.0, 2.0),
    "base_offset": (-1.0, 2.0),
    "shape": (0.8, 5.0),
    "noise": (0.0, 0.8),
    "resolution": (0.1, 1.0),
}
"""The parameters of one series, which the identification head regresses. `resolution` is in points per day."""

SEASONS = ("year", "month", "week")
MIN_HARMONICS = 4
MAX_HARMONICS = 11
MONTH_DAYS = 365 / 12


def sample_prior(
    examples: int, series: int, points: int, generator: Generator, ranges: Ranges = RANGES
) -> tuple[Tensor, Tensor]:
    """Values (examples, series, points) and their parameters scaled to 0-1 (examples, series, 10)."""
    parameters = draw_parameters(examples, series, generator, ranges)
    waves = draw_waves(examples, generator)
    # (-ln U / ln 2)^(1/k) is Weibull with shape k and median 1.
    uniform = 1 - torch.rand(examples, series, points, generator=generator)
    weibull = (-uniform.log2()) ** (1 / parameters["shape"][..., None])
    values = signal(parameters, waves, points) * (1 + parameters["noise"][..., None] * (weibull - 1))
    scaled = [(parameters[name] - low) / (high - low) for name, (low, high) in ranges.items()]
    return values, torch.stack(scaled, dim=-1)


def signal(parameters: Mapping[str, Tensor], waves: Tensor, points: int) -> Tensor:
    """Trend times seasons, without noise: (examples, series, points)."""
    each = {name: value[..., None] for name, value in parameters.items()}  # (examples, series, 1)
    span = torch.ceil(points / each["resolution"][:, :1])
    days = span * torch.linspace(0, 1, points)  # (examples, 1, points)
    values = 1 + each["slope"] * (days - each["slope_offset"] * span)
    values = values * torch.exp(each["base"].log() * (days - each["base_offset"] * span))

    calendar = ((days // MONTH_DAYS, 12.0), ((days % MONTH_DAYS).floor(), MONTH_DAYS), (days.floor(), 7.0))
    harmonics = torch.arange(1, MAX_HARMONICS + 1)
    for name, (index, period), wave in zip(SEASONS, calendar, waves.unbind(1), strict=True):
        angle = (2 * math.pi / period) * (index % period) * harmonics[:, None]  # (examples, harmonics, points)
        values = values * (1 + each[name] * (wave[:, :1] @ angle.sin() + wave[:, 1:] @ angle.cos()))
    return values


def draw_waves(examples: int, generator: Generator) -> Tensor:
    """Sine and cosine coefficients of unit norm, shared by an example's series: (examples, seasons, 2, harmonics)."""
    harmonics = torch.arange(1, MAX_HARMONICS + 1)
    count = torch.randint(MIN_HARMONICS, MAX_HARMONICS + 1, (examples, 1, 1, 1), generator=generator)
    waves = torch.randn(examples, len(SEASONS), 2, MAX_HARMONICS, generator=generator) / harmonics
    waves = waves * (harmonics <= count)
    return waves / torch.linalg.vector_norm(waves, dim=(2, 3), keepdim=True)


def draw_parameters(examples: int, series: int, generator: Generator, ranges: Ranges = RANGES) -> dict[str, Tensor]:
    """Each of `RANGES`, as (examples, series)."""

    def uniform(low: Tensor | float, high: Tensor | float, columns: int) -> Tensor:
        return low + (high - low) * torch.rand(examples, columns, generator=generator)

    def clustered(name: str, sd: float) -> Tensor:
        ends = uniform(*ranges[name], 2)
        centres = uniform(ends[:, :1], ends[:, 1:], 2)
        chosen = centres.gather(1, torch.randint(2, (examples, series), generator=generator))
        return (chosen + sd * torch.randn(examples, series, generator=generator)).clamp(*ranges[name])

    drawn = {name: clustered(name, 0.15) for name in SEASONS}

    slope = clustered("slope", 5e-4)
    growth = clustered("base", 1e-4) - 1
    direction = torch.where(uniform(0, 1, 1) < 0.5, -1, 1)
    drawn["slope"] = (direction * slope.abs()).clamp(*ranges["slope"])
    drawn["base"] = (1 + direction * growth.abs()).clamp(*ranges["base"])
    drawn["slope_offset"] = uniform(*ranges["slope_offset"], series)
    drawn["base_offset"] = uniform(*ranges["base_offset"], series)

    # The halves alternate, so that the context and the held-out series both hold some of each.
    half = torch.arange(series) % 2
    drawn["shape"] = uniform(uniform(*ranges["shape"], 2)[:, half], uniform(*ranges["shape"], 2)[:, half], series)

    band = torch.bucketize(uniform(0, 1, 1), torch.tensor([0.6, 0.9]))
    drawn["noise"] = uniform(torch.tensor([0.0, 0.2, 0.6])[band], torch.tensor([0.1, 0.4, 0.8])[band], series)
    low, high = ranges["noise"]
    drawn["noise"] = low + drawn["noise"] * ((high - low) / RANGES["noise"][1])  # the bands stretch with the range

    low, high = ranges["resolution"]
    drawn["resolution"] = uniform(math.log(low), math.log(high), 1).exp().expand(examples, series)
    return drawn
