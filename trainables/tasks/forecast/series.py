"""The series of a file or a folder, z-scored and cut in time order."""

import math
import warnings
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from trainables import SettingError, find_column
from trainables.data.series import task_series
from trainables.tasks.forecast.settings import ForecastSettings
from trainables.tasks.forecast.windows import Windows
from trainables.tasks.table_folders import table_files


def synthetic_series(length: int = 8000) -> Tensor:
    """Three hourly series (columns, time): daily and weekly cycles, a slow drift and noise."""
    generator = torch.Generator().manual_seed(0)
    angles = 2 * math.pi * torch.arange(length, dtype=torch.float64) / torch.tensor([[24], [12], [168]])
    sines, cosines = torch.randn(2, 3, 3, generator=generator, dtype=torch.float64) * torch.tensor([1, 0.4, 0.6])
    drift, noise = torch.randn(2, 3, length, generator=generator, dtype=torch.float64)
    return sines @ angles.sin() + cosines @ angles.cos() + 0.03 * drift.cumsum(1) + 0.2 * noise


def load_parts(task: ForecastSettings) -> dict[str, Windows]:
    """The windows of "train", "val" and, unless its fraction is 0, "test". Each file is cut by its own length."""
    is_folder = task.path is not None and task.path.is_dir()
    spans: dict[str, list[tuple[Tensor, range]]] = {}
    measured: list[Tensor] = []
    too_short = []
    for file in table_files(task.path) if task.path and is_folder else [task.path]:
        table, is_measured = _read(task, file)
        parts = _spans(task, len(table))
        if shortfall := _shortfall(task, parts):
            if not is_folder:
                raise SettingError(f"The {shortfall}")
            too_short.append(f"{file}, whose {shortfall}")
            continue
        targets, covariates = column_roles(task, table, file)
        values = _z_scored(table[targets + covariates], parts["train"].stop, file)
        measured += [torch.tensor(is_measured[name].to_numpy()) for name in targets]
        for series in with_covariates(values, len(covariates)):
            for name, span in parts.items():
                spans.setdefault(name, []).append((series, span))
    if not spans:
        reason = f"Its files are all too short, such as {too_short[0]}" if too_short else "Put CSV files in it."
        raise SettingError(f"task.path={task.path} holds no series to train on. {reason}")
    if too_short:
        warnings.warn(f"{len(too_short)} file(s) are too short and are left out, such as {too_short[0]}", stacklevel=2)
    windows = {"train": Windows(spans.pop("train"), task.context, task.horizon)}
    for name, pairs in spans.items():
        limit = task.val_windows if name == "val" else None
        windows[name] = Windows(pairs, task.context, task.horizon, limit, measured if task.strict else ())
        if not len(windows[name]):
            raise SettingError(
                f"The {name} part of task.path={task.path} has only gaps, so there is nothing to score. "
                "End the series earlier with task.rows, or change task.val_fraction and task.test_fraction."
            )
    return windows


def column_roles(task: ForecastSettings, table: pd.DataFrame, where: object) -> tuple[list[str], list[str]]:
    """The columns to forecast and the covariates, as the table spells them."""
    covariates = [find_column(table, name, where) for name in task.covariates]
    named = [find_column(table, name, where) for name in task.columns]
    if not (targets := named or [name for name in table if name not in covariates]):
        raise SettingError(f"{where} has only task.covariates={covariates}, and no other column to forecast.")
    return targets, covariates


def with_covariates(values: Tensor, covariates: int) -> Tensor:
    """(targets + covariates, time) -> (targets, 1 + covariates, time). Without covariates, the values as they are."""
    if not covariates:
        return values
    targets = values[:-covariates]
    shared = values[-covariates:]
    return torch.cat([targets[:, None], shared.expand(len(targets), -1, -1)], dim=1)


def _read(task: ForecastSettings, file: Path | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The series with their gaps filled, and which of their values were measured."""
    if file is None:
        table = pd.DataFrame(synthetic_series().T.numpy(), columns=["a", "b", "c"])
        measured = table.notna()
    else:
        series = task_series(file, task.forecast_columns({}), task.gaps, task.strict)
        table = series.values
        measured = series.measured
    if task.rows is not None and task.rows > len(table) and file == task.path:
        raise SettingError(f"task.rows={task.rows} is more than the {len(table)} rows there are. Lower or unset it.")
    return table.iloc[: task.rows], measured.iloc[: task.rows]


def _spans(task: ForecastSettings, length: int) -> dict[str, range]:
    """The points of each part of a series of this length."""
    val_end = length - round(length * task.test_fraction)
    train_end = val_end - round(length * task.val_fraction)
    spans = {"train": range(train_end), "val": range(train_end, val_end)}
    if task.test_fraction:
        spans["test"] = range(val_end, length)
    return spans


def _shortfall(task: ForecastSettings, spans: dict[str, range]) -> str | None:
    """Which part holds no whole window, if any."""
    length = sum(map(len, spans.values()))
    for name, span in spans.items():
        needed = task.horizon + task.context if name == "train" else task.horizon
        if len(span) < needed:
            return (
                f"{name} part has {len(span)} of the series' {length} points, and one window needs {needed}. "
                "Lower task.context or task.horizon, or change task.val_fraction and task.test_fraction."
            )
    return None


def _z_scored(table: pd.DataFrame, train_end: int, path: Path | None) -> Tensor:
    """(columns, time), each column in units of its training part's standard deviation."""
    values = torch.tensor(table.to_numpy().T)
    sd, mean = torch.std_mean(values[:, :train_end], dim=1, keepdim=True, correction=0)
    flat = (values[:, :train_end] == values[:, :1]).all(1).tolist()
    if constant := [name for name, is_flat in zip(table, flat, strict=True) if is_flat]:
        raise SettingError(f"{path} is constant over the training part in {constant}. Name others in task.columns.")
    return ((values - mean) / sd).float()
