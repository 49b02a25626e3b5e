"""The main figure of CATS: error against message loss, with a curve for each pruning level."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

from trainables.tasks.forecast.decoder import Decoder
from trainables.tasks.forecast.report import BATCH_SIZE, MESSAGE_LOSSES
from trainables.tasks.forecast.windows import horizon_errors

REPEATS = 10


def level_curves(levels: Iterable[tuple[float, Decoder]], data: Any, context: int, windows: int) -> dict[str, Any]:
    """A table and a figure, from at most `windows` evenly spaced test windows; without those, validation windows."""
    name = "test" if "test" in data else "val"
    stride = -(-len(data[name]) // windows)
    rows = []
    for sparsity, model in levels:
        for message_loss in MESSAGE_LOSSES:
            seeds = range(REPEATS if message_loss else 1)
            errors = torch.tensor([_error(model, data[name], context, stride, message_loss, seed) for seed in seeds])
            rows.append((sparsity, message_loss, errors.mean().item(), errors.std(correction=0).item()))
    table = pd.DataFrame(rows, columns=["sparsity", "message loss", f"{name}/mse_last", "sd over repeats"])
    return {"message loss by level": table, "error against message loss": _figure(table, f"{name}/mse_last")}


def _error(model: Decoder, part: Any, context: int, stride: int, message_loss: float, seed: int) -> float:
    # Every level loses the same messages, so that the differences between the curves are not sampling noise.
    errors = []
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        for batch in part.batches(BATCH_SIZE * stride):
            spaced = [item[::stride] for item in batch]
            forecasts = model.every_token(spaced[0][..., :context], message_loss)[:, -1]
            errors.append(horizon_errors(forecasts, spaced))
    return torch.cat(errors).double().mean().item()


def _figure(table: pd.DataFrame, metric: str) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for sparsity, curve in table.groupby("sparsity"):
        colour = colormaps["viridis"](0.9 * sparsity)
        points = curve["message loss"], curve[metric], curve["sd over repeats"]
        axes.errorbar(*points, color=colour, marker=".", label=f"{sparsity:.0%}")
    axes.set(xlabel="probability that a link, a receiver or a sender fails", ylabel=metric)
    figure.legend(title="pruned", loc="outside right upper", frameon=False)
    return figure
