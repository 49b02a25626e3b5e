"""Real series in the layout of the prior's examples: to score the model on, and to forecast what follows them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainables import SettingError
from trainables.tasks.pfn.model import Forecaster, bin_mean, bin_quantile, units

MAX_ROWS_FOR_PERIOD = 20_000


def find_period(values: Tensor, longest: int) -> int:
    """The season's length in series (columns, time), up to `longest` steps, or 1 if they show none.

    It is a lag at which the series differs from its own past less than at the lags on either side. Of such dips the
    deepest counts, and a shorter one that is nearly as deep comes first, since every multiple of a period dips too.
    """
    values = values[:, :MAX_ROWS_FOR_PERIOD].double()
    lags = range(1, min(longest + 1, values.shape[1] // 2) + 1)
    gaps = torch.stack([(values[:, lag:] - values[:, :-lag]).abs().mean(dim=1) for lag in lags])  # (lag, column)
    gaps = (gaps / gaps.mean(dim=0).clamp_min(1e-30)).mean(dim=1)
    depths = gaps.cummax(dim=0).values - gaps
    dips = [index for index in range(1, len(gaps) - 1) if gaps[index - 1] > gaps[index] <= gaps[index + 1]]
    deepest = max((float(depths[index]) for index in dips), default=0.0)
    if deepest < 0.05:
        return 1
    return 1 + next(index for index in dips if depths[index] >= 0.7 * deepest)


def context_places(context: int, sources: int, stride: int) -> tuple[Tensor, Tensor]:
    """For each context window and then the held-out one: how many columns further on it lies, and how far back."""
    order = torch.arange(context - 1, -1, -1)
    held_out = torch.zeros(1, dtype=torch.long)
    return torch.cat([order % sources, held_out]), torch.cat([stride * (1 + order // sources), held_out])


def _before_measured_points(origins: Tensor, measured: Tensor, horizon: int) -> Tensor:
    """The origins whose whole horizon was measured."""
    return origins[measured.unfold(0, horizon, 1).all(1)[origins]]


class SeriesWindows(Dataset[dict[str, Tensor]]):
    """Forecasts from evenly spaced origins in each column. The context is earlier windows of the same column.

    Context windows lie `stride` apart, at least one horizon, so none holds a value to be forecast. With
    `align`, the stride is rounded up to a multiple of the period, so that all windows are in the same phase.
    With `related`, the context is the latest such window of the column and of the columns after it, and reaches
    further back only when the columns run out.
    """

    def __init__(
        self,
        path: Path,
        columns: tuple[str, ...],
        *,
        history: int,
        horizon: int,
        context: int,
        stride: int,
        windows: int,
        period: int | None = None,
        align: bool = False,
        related: bool = False,
        gaps: tuple[float, ...] = (),
        strict: bool = True,
    ) -> None:
        from trainables.data.series import task_series  # pandas is slow to import

        series = task_series(path, columns, gaps, strict)
        table = series.values
        self.path = path
        self.columns = [str(name) for name in table.columns]
        # Errors do not depend on a column's level, and float32 would lose small changes around a large one.
        self.levels = torch.tensor(table.median().to_numpy())
        self.values = (torch.tensor(table.to_numpy().T) - self.levels[:, None]).float()  # (columns, time)
        self.period = period or find_period(self.values, history)
        sources = len(self.columns) if related else 1
        self.shifts, lags = context_places(context, sources, stride + -stride % self.period if align else stride)
        self.offsets = torch.arange(-history, horizon) - lags[:, None]

        first = history + int(lags.max())
        last = len(table) - horizon
        if first > last:
            raise SettingError(
                f"task.series={path} has {len(table)} rows, and one forecast needs {first + horizon}. "
                "Use a longer file, or lower task.history, task.context or task.series_stride."
            )
        self.cases = []
        for column, name in enumerate(table):
            origins = torch.arange(last, first - 1, -1)
            if strict:
                origins = _before_measured_points(origins, torch.tensor(series.measured[name].to_numpy()), horizon)
            if not len(origins):
                raise SettingError(
                    f"task.series={path} has no {horizon} points in a row without a gap in column {name!r}, and a "
                    "filled gap cannot score a forecast. Lower task.horizon, or use other columns. With "
                    "task.strict=false, filled points are scored too."
                )
            places = torch.linspace(last, last + 1 - len(origins), windows, dtype=torch.float64).round().long()
            values = self.values[column]
            # Errors are measured in units of the history's spread, which a flat history does not have.
            self.cases += [
                (column, origin)
                for origin in origins[last - places].unique().tolist()
                if (values[origin - history : origin] != values[origin - 1]).any()
            ]
        if not self.cases:
            raise SettingError(f"task.series={path} is constant in every window. Use columns that vary.")

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        column, origin = self.cases[index]
        windows = self.values[(column + self.shifts[:, None]) % len(self.columns), origin + self.offsets]
        return {
            "context": windows[:-1],
            "held_out": windows[-1:],
            "column": torch.tensor(column),
            "period": torch.tensor(self.period),
        }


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
