"""The points that follow real series, with quantiles."""

from typing import Any

import torch

from trainables import SettingError
from trainables.tasks.pfn.model import Forecaster, bin_mean, bin_quantile, units
from trainables.tasks.pfn.series import context_places, find_period

QUANTILES = (0.1, 0.5, 0.9)


def next_points(
    model: Forecaster,
    table: Any,
    *,
    history: int,
    context: int,
    stride: int,
    period: int | None,
    align: bool,
    related: bool,
) -> dict[str, Any]:
    """Each column's mean forecast and quantiles. The context is chosen as `SeriesWindows` chooses it."""
    # As in `SeriesWindows`, the level is taken out before the values are rounded to the model's precision.
    levels = torch.tensor(table.median().to_numpy())[:, None]
    values = torch.tensor(table.to_numpy().T) - levels
    if align and len(table) > history:
        stride += -stride % (period or find_period(values.float(), history))
    shifts, lags = context_places(context, len(values) if related else 1, stride)
    if len(table) < (needed := history + int(lags.max())):
        raise SettingError(
            f"The series have {len(table)} points, and the model reads the last {needed}: its history, and "
            f"{context} earlier windows as context. Give it longer series."
        )
    values = values.to(model.ema_decay)
    times = len(table) + torch.arange(-history, model.horizon) - lags[:-1, None]
    columns: dict[str, Any] = {}
    for column, name in enumerate(table.columns):
        past = values[None, None, column, -history:]
        logits = model.logits(values[(column + shifts[:-1, None]) % len(values), times][None], past)
        centre, spread = units(past)
        scaled = {name: bin_mean(logits)} | {
            f"{name}_q{level * 100:.0f}": bin_quantile(logits, level) for level in QUANTILES
        }
        columns |= {key: ((centre + spread * one)[0, 0].cpu() + levels[column]).numpy() for key, one in scaled.items()}
    return columns
