"""Serving a task that forecasts: series go in, and the points that follow them come out."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from trainables.data.series import read_series
from trainables.task import Task

STEP_COLUMN = "steps_ahead"


def forecast_file(task: Task, model: torch.nn.Module, state: Any, path: Path, **options: Any) -> pd.DataFrame:
    """A row for each step ahead: its time if the file has times, then the task's columns."""
    series = read_series(path, task.forecast_columns(state), **options)
    with torch.no_grad():
        columns = task.forecast(model, series, state)
    ahead = pd.DataFrame({str(name): np.asarray(values) for name, values in columns.items()})
    if series.index.name is None or len(series) < 2:
        ahead.insert(0, STEP_COLUMN, np.arange(1, len(ahead) + 1), allow_duplicates=True)
    else:
        ahead.insert(0, series.index.name, next_times(series.index, len(ahead)), allow_duplicates=True)
    return ahead


def forecast_frame(task: Task, model: torch.nn.Module, state: Any, frame: pd.DataFrame) -> pd.DataFrame:
    """The frame is read as a file, so that its times, order and gaps are treated as in training."""
    timed = isinstance(frame.index, pd.DatetimeIndex)
    frame = frame.rename_axis(frame.index.name or "time") if timed else frame
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "series.parquet")
        frame.reset_index(drop=frame.index.name is None).rename(columns=str).to_parquet(path, index=False)
        return forecast_file(task, model, state, path)


def next_times(times: pd.Index, count: int) -> pd.Index:
    """The times after the last one, by the calendar (months, working days) where the latest times follow it."""
    if isinstance(times, pd.DatetimeIndex) and len(times) > 2:
        for latest in (times[-64:], times[-8:]):
            if frequency := pd.infer_freq(latest):
                return pd.date_range(times[-1], periods=count + 1, freq=frequency)[1:]
    step = times.to_series().diff().quantile(0.5, interpolation="lower")
    following = pd.Index([times[-1] + step * ahead for ahead in range(1, count + 1)])
    if following.dtype.kind == "f" and not (following.to_numpy() % 1).any():
        return following.astype("int64")
    return following
