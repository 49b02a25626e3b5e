"""Plots of predictions against the truth, for classes and for numbers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MOST_LABELLED = 20


def confusion_figure(labels: Tensor, guesses: Tensor, classes: Sequence[str]) -> Any:
    """How many validation rows of each class were given each class, shaded by their share of the true class."""
    from matplotlib.figure import Figure

    count = len(classes)
    table = torch.bincount(labels * count + guesses, minlength=count**2).reshape(count, count)
    shares = table / table.sum(1, keepdim=True).clamp_min(1)
    figure = Figure(figsize=(5.5, 5), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true", title="Validation rows by class")
    if count <= MOST_LABELLED:
        names = [name[:24] for name in classes]
        slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if sum(map(len, names)) > 40 else {}
        # Matplotlib would otherwise read a label with dollar signs as a formula.
        axes.set_xticks(range(count), names, parse_math=False, **slant)
        axes.set_yticks(range(count), names, parse_math=False)
        for row, column in table.nonzero().tolist():
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(int(table[row, column])), ha="center", va="center", color=colour, size=9)
    return figure


def scatter_figure(targets: Tensor, predictions: Tensor, name: str) -> Any:
    """Predicted against true values."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.subplots()
    axes.scatter(targets.numpy(), predictions.float().numpy(), s=10, alpha=0.5, linewidths=0, rasterized=True)
    axes.axline((float(targets.mean()),) * 2, slope=1, color="grey", linewidth=1)
    axes.set_title(f"{name}, validation rows", parse_math=False)
    axes.set(xlabel="true", ylabel="predicted")
    return figure
