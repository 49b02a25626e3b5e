"""The winner's errors beside the baselines', and forecast plots."""

from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from trainables import Task
from trainables.tasks.pfn.metrics import errors_by_method
from trainables.tasks.pfn.model import Forecaster, bin_mean, bin_quantile, units
from trainables.tasks.pfn.series import SeriesWindows

BATCH_SIZE = 16
PANELS = 8


def report(task: Task, model: Forecaster, data: Any, real_sets: dict[str, SeriesWindows]) -> dict[str, Any]:
    prior = _joined(list(data["val"].batches(BATCH_SIZE)))
    sets = {"prior (synthetic)": prior}
    shown = _rows(prior, slice(PANELS))
    figures = {"forecasts on the synthetic prior": _plot(model, shown, ["synthetic"] * len(shown["context"]))}
    by_column = {}
    for name, windows in real_sets.items():
        if name not in data:
            continue
        real = _joined(list(data[name].batches(BATCH_SIZE)))
        suffix = "" if name == "series" else f" of {name}"
        sets[f"{windows.path.name} (zero-shot)"] = real
        places = {windows.columns[int(c)]: (real["column"] == c).nonzero()[:, 0] for c in real["column"].unique()}
        columns = {column: _rows(real, place) for column, place in places.items()}
        by_column[f"zero-shot errors by column{suffix}"] = _table(task, model, columns)
        latest = _rows(real, torch.stack([place[-1] for place in places.values()])[:PANELS])
        levels = windows.levels[latest["column"].cpu()][:, None]
        figures[f"zero-shot forecasts{suffix}"] = _plot(model, latest, list(places)[:PANELS], levels)
    return {"forecast errors": _table(task, model, sets), **by_column, **figures}


def _joined(batches: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def _rows(batch: dict[str, Tensor], rows: Any) -> dict[str, Tensor]:
    return {key: value[rows] for key, value in batch.items()}


def _table(task: Task, model: Forecaster, sets: dict[str, dict[str, Tensor]]) -> pd.DataFrame:
    rows = []
    for name, examples in sets.items():
        starts = range(0, len(examples["context"]), BATCH_SIZE)
        forecasts, targets = zip(
            *(task.predict(model, _rows(examples, slice(start, start + BATCH_SIZE))) for start in starts), strict=True
        )
        for method, errors in errors_by_method(torch.cat(forecasts), _joined(list(targets))).items():
            rows.append({"data": name, "forecast": method.replace("_", " "), **errors})
    return pd.DataFrame(rows)


def _plot(model: Forecaster, examples: dict[str, Tensor], titles: list[str], levels: Tensor | float = 0.0) -> Figure:
    """The first held-out series of each example, in its own units."""
    series = examples["held_out"][:, :1]
    history = series[..., : -model.horizon]
    centre, spread = units(history)
    logits = model.logits(examples["context"], history)
    scaled = (bin_mean(logits), bin_quantile(logits, 0.1), bin_quantile(logits, 0.9))
    mean, low, high = ((centre + spread * values)[:, 0].cpu() + levels for values in scaled)
    actual = series[:, 0].cpu() + levels

    time = range(-history.shape[-1], model.horizon)
    columns = min(2, len(titles))
    rows = (len(titles) + 1) // 2
    figure = Figure(figsize=(10, 0.6 + 1.9 * rows), layout="constrained")
    for index, title in enumerate(titles):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.plot(time, actual[index], color="0.25", linewidth=1, label="actual")
        axes.plot(range(model.horizon), mean[index], color="tab:blue", marker=".", label="forecast mean")
        axes.fill_between(range(model.horizon), low[index], high[index], alpha=0.2, label="10% to 90%")
        axes.set_title(title, fontsize="medium", parse_math=False)
    figure.supxlabel("steps from the first forecast point", fontsize="medium")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure
