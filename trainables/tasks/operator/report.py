"""The winner's errors beside two baselines, and its fields beside the references."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainables.tasks.operator.grids import Placement, resample
from trainables.tasks.operator.metrics import field_errors, relative_error
from trainables.tasks.ridge import fit_ridge

BATCH_SIZE = 8


def operator_report(
    predict: Callable[[Any], Tensor], data: Mapping[str, Any], source: str, placement: Placement
) -> dict[str, Any]:
    import pandas as pd

    train_x, train_y = _fields(data["train"])
    mean = train_y.mean(dim=0, keepdim=True)
    ridge = fit_ridge(train_x, train_y)
    rows = []
    figures = {}
    for name in [name for name in data if name != "train"] or ["train"]:
        x, y = _fields(data[name])
        predicted = torch.cat([predict(batch).cpu() for batch in data[name].batches(BATCH_SIZE)])
        guesses = {"model": predicted, "mean field": mean.expand(len(y), -1, -1, -1)}
        if ridge is not None:
            guesses["ridge"] = ridge(resample(x, train_x.shape[1:3], placement))
        grid = f"{y.shape[1]}x{y.shape[2]}"
        for method, guess in guesses.items():
            errors = field_errors(resample(guess, y.shape[1:3], placement), y)
            rows.append({"data": source, "set": name, "grid": grid, "method": method, **errors})
        figures[f"fields_{name}"] = _draw(x, y, predicted, f"{source}: {name} set, {grid}")
    return {"errors": pd.DataFrame(rows), **figures}


def _fields(part: Any) -> tuple[Tensor, Tensor]:
    xs, ys = zip(*((x.cpu(), y.cpu()) for x, y in part.batches(BATCH_SIZE)), strict=True)
    return torch.cat(xs), torch.cat(ys)


def _draw(x: Tensor, y: Tensor, predicted: Tensor, title: str) -> Any:
    """The median and the worst example, each in its worst output channel."""
    from matplotlib.figure import Figure

    errors = relative_error(predicted, y, 2)
    order = errors.nanmean(dim=1).nan_to_num(0).argsort()
    figure = Figure(figsize=(12, 5.4), layout="constrained")
    figure.suptitle(title)
    for axes, label, index in zip(
        figure.subplots(2, 4), ("median", "worst"), order[[len(order) // 2, -1]], strict=True
    ):
        channel = int(errors[index].nan_to_num(0).argmax())
        reference = y[index, ..., channel]
        guess = predicted[index, ..., channel]
        shared = {"vmin": float(reference.min()), "vmax": float(reference.max())}
        reach = float((guess - reference).abs().max())
        panels: dict[str, tuple[Tensor, dict[str, Any]]] = {
            "input, channel 0": (x[index, ..., 0], {"cmap": "gray"}),
            f"reference, channel {channel}": (reference, shared),
            "prediction": (guess, shared),
            f"error (relative L2 {errors[index, channel]:.3f})": (
                guess - reference,
                {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach},
            ),
        }
        for panel, (name, (image, style)) in zip(axes, panels.items(), strict=True):
            figure.colorbar(panel.imshow(image.numpy(), **style), ax=panel, shrink=0.85)
            panel.set(title=name, xticks=[], yticks=[])
        axes[0].set_ylabel(f"{label} example")
    return figure
