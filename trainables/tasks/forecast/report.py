"""The winner beside its baselines, its plots, and how it bears message loss."""

from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional

from trainables.tasks.fit_plots import confusion_figure
from trainables.tasks.forecast.decoder import Decoder
from trainables.tasks.forecast.series import load_parts
from trainables.tasks.forecast.settings import ForecastSettings
from trainables.tasks.forecast.trunk import SplitTask
from trainables.tasks.forecast.windows import forecast_variable, horizon_errors
from trainables.tasks.ridge import MOST_VALUES, fit_ridge

BATCH_SIZE = 64
RIDGE_WINDOWS = 10_000
MESSAGE_LOSSES = [step / 100 for step in range(11)]

RowScores = Callable[[Any, float], Tensor]
"""(batch, message loss) -> one score per row."""


def mean_score(score: RowScores, part: Any, message_loss: float) -> float:
    # The same draws for every probability and model, so that their differences are not sampling noise.
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return float(torch.cat([score(batch, message_loss) for batch in part.batches(BATCH_SIZE)]).double().mean())


def robustness(score: RowScores, part: Any, metric: str) -> dict[str, Any]:
    """The curve from no message loss to 10%, as a table and a figure."""
    curve = pd.DataFrame({"message loss": MESSAGE_LOSSES, metric: [mean_score(score, part, p) for p in MESSAGE_LOSSES]})
    figure = Figure(figsize=(5.5, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(MESSAGE_LOSSES, curve[metric], marker="o")
    axes.set(xlabel="probability that a link, a receiver or a sender fails", ylabel=metric)
    axes.set_ylim(0, 1.1 * curve[metric].max() or 1)
    return {"robustness": curve, "robustness to message loss": figure}


def forecast_baselines(task: ForecastSettings) -> dict[str, RowScores]:
    """The squared errors of the last value and, where it is cheap, of ridge regression on the training windows.

    The normalised ridge sees and forecasts each window less its last value, so it follows a level that drifts.
    """
    windows = load_parts(task)["train"]
    rows = min(RIDGE_WINDOWS, MOST_VALUES // windows[0][0].numel())

    def history_and_future(values: Tensor) -> tuple[Tensor, Tensor]:
        return values[..., : task.context], forecast_variable(values)[:, task.context :]

    def last(history: Tensor) -> Tensor:
        return forecast_variable(history)[:, -1:]

    past, future = history_and_future(windows[:: -(-len(windows) // rows)][0])
    forecasters: dict[str, Callable[[Tensor], Tensor]] = {"last value": last}
    if ridge := fit_ridge(past, future):
        forecasters["ridge"] = ridge
    if change := fit_ridge(past - past[..., -1:], future - last(past)):
        forecasters["normalised ridge"] = lambda history: last(history) + change(history - history[..., -1:])

    def errors(forecaster: Callable[[Tensor], Tensor]) -> RowScores:
        def score(batch: Any, _message_loss: float) -> Tensor:
            history, actual = history_and_future(batch[0].cpu())
            return horizon_errors(forecaster(history).expand_as(actual), batch)

        return score

    return {name: errors(forecaster) for name, forecaster in forecasters.items()}


def forecast_report(task: ForecastSettings, model: Decoder, last_token: RowScores, data: Any) -> dict[str, Any]:
    source = "synthetic" if task.path is None else task.path.name
    methods = {"model": last_token, **forecast_baselines(task)}
    rows = [
        {"data": source, "set": name, "forecast": method, "mse_last": mean_score(score, data[name], task.message_loss)}
        for name in ("val", "test")
        if name in data
        for method, score in methods.items()
    ]
    curve = robustness(last_token, data["val"], "val/mse_last") if task.devices > 1 else {}
    return {"baselines": pd.DataFrame(rows), "forecasts": _forecast_figure(task, model, data["val"], source), **curve}


def _forecast_figure(task: ForecastSettings, model: Decoder, part: Any, source: str) -> Figure:
    batches = list(part.batches(-(-len(part) // 4)))
    values = torch.stack([batch[0][0] for batch in batches])
    forecasts = model(values[..., : task.context]).cpu().numpy()
    shown = min(task.context, 3 * task.horizon)
    figure = Figure(figsize=(9, 1 + 1.5 * len(values)), layout="constrained")
    panels = figure.subplots(len(values), sharex=True, squeeze=False)[:, 0]
    for axes, actual, forecast in zip(panels, forecast_variable(values).cpu().numpy(), forecasts, strict=True):
        axes.plot(range(-shown, task.horizon), actual[task.context - shown :], color="0.25", lw=1, label="actual")
        axes.plot(forecast, color="tab:blue", label="forecast", marker="." if task.horizon < 20 else None)
    panels[0].set_title(f"{source}, validation windows, z-scored", parse_math=False)
    panels[-1].set_xlabel("steps from the first forecast point")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def vit_report(task: SplitTask, source: str, model: Any, correct: RowScores, data: Any) -> dict[str, Any]:
    methods = {"model": correct, "nearest class mean": _nearest_class_mean(data["train"], len(model.classes))}
    rows = [
        {"data": source, "set": name, "method": method, "accuracy": mean_score(score, data[name], task.message_loss)}
        for name in ("val", "test")
        if name in data
        for method, score in methods.items()
    ]
    items: dict[str, Any] = {"baselines": pd.DataFrame(rows)} if rows else {}
    if "val" in data:
        pairs = [(labels, model(images).argmax(1)) for images, labels in data["val"].batches(BATCH_SIZE)]
        labels, guesses = (torch.cat(column).cpu() for column in zip(*pairs, strict=True))
        items["confusion"] = confusion_figure(labels, guesses, model.classes)
        items |= robustness(correct, data["val"], "val/accuracy") if task.devices > 1 else {}
    return items


def _nearest_class_mean(train: Any, classes: int) -> RowScores:
    totals: Any = 0
    counts: Any = 0
    for images, labels in train.batches(512):
        members = functional.one_hot(labels, classes).to(images.dtype).T  # (classes, batch)
        totals = totals + members @ images.flatten(1)
        counts = counts + members.sum(1, keepdim=True)
    means = totals / counts.clamp_min(1)
    return lambda batch, _message_loss: torch.cdist(batch[0].flatten(1), means).argmin(1) == batch[1]
