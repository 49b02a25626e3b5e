"""The winner's errors beside two baselines, and its output beside the reference."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainables.tasks.reconstruct.metrics import frame_errors
from trainables.tasks.ridge import fit_ridge

BATCH_SIZE = 16
SCATTER_POINTS = 4000


def reconstruct_report(model: Callable[[Tensor], Tensor], data: Mapping[str, Any], source: str) -> dict[str, Any]:
    import pandas as pd

    baselines = _baselines(data["train"])
    rows = []
    figures = {}
    for name in [name for name in data if name != "train"] or ["train"]:
        batches = [(x.cpu(), w.cpu(), y.cpu(), model(x).cpu()) for x, w, y in data[name].batches(BATCH_SIZE)]
        x, weights, y, predicted = (torch.cat(column) for column in zip(*batches, strict=True))
        guesses = {method: guess(x.flatten(0, 1)).reshape(y.shape) for method, guess in baselines.items()}
        for method, guess in {"model": predicted, **guesses}.items():
            rows.append({"data": source, "set": name, "method": method, **frame_errors(guess, y, weights)})
        if y[0, 0, ..., 0].numel() == 1:
            once = list({key: index for index, key in enumerate(_frame_keys(x, y))}.values())
            y, predicted = (frames.flatten(0, 1)[None, once] for frames in (y, predicted))
        figures[f"output_{name}"] = _draw(y, predicted, f"{source}: {name} set")
    return {"errors": pd.DataFrame(rows), **figures}


def _baselines(train: Any) -> dict[str, Callable[[Tensor], Tensor]]:
    """Two ways to guess a frame of Y from that frame of X, fitted on the training frames."""
    x, y = _distinct_frames(train)
    mean = y.mean(dim=0)
    ridge = fit_ridge(x, y)
    return {"mean frame": lambda new: mean.expand(len(new), *mean.shape)} | (
        {"ridge per frame": ridge} if ridge else {}
    )


def _distinct_frames(part: Any) -> tuple[Tensor, Tensor]:
    """Each frame once. Overlapping windows repeat frames, which would flatter a leave-one-out error."""
    frames: dict[int, tuple[Tensor, Tensor]] = {}
    for x, _, y in part.batches(BATCH_SIZE):
        x = x.cpu()
        y = y.cpu()
        for key, inputs, targets in zip(_frame_keys(x, y), x.flatten(0, 1), y.flatten(0, 1), strict=True):
            frames[key] = inputs.clone(), targets.clone()
    xs, ys = zip(*frames.values(), strict=True)
    return torch.stack(xs), torch.stack(ys)


def _frame_keys(x: Tensor, y: Tensor) -> list[int]:
    pairs = zip(x.flatten(0, 1).numpy(), y.flatten(0, 1).numpy(), strict=True)
    return [hash((inputs.tobytes(), targets.tobytes())) for inputs, targets in pairs]


def _draw(y: Tensor, predicted: Tensor, title: str) -> Any:
    """A figure with one row of plots for each of the first four variables."""
    from matplotlib.figure import Figure

    variables = min(y.shape[-1], 4)
    single = y[0, 0, ..., 0].numel() == 1
    typical = int((predicted - y).square().flatten(1).mean(dim=1).argsort()[len(y) // 2])
    figure = Figure(figsize=(13, 0.4 + 3 * variables), layout="constrained")
    figure.suptitle(title if single else f"{title}, the window with the median error")
    for variable, axes in enumerate(figure.subplots(variables, 2 if single else 4, squeeze=False)):
        reference = y[..., variable]
        guess = predicted[..., variable]
        if single:
            axes[0].plot(reference.flatten()[:300], label="reference")
            axes[0].plot(guess.flatten()[:300], label="output")
            axes[0].set(title=f"variable {variable}", xlabel="frame of this set")
            axes[0].legend()
        else:
            _draw_fields(axes[:3], reference[typical], guess[typical], variable)
        drawn = torch.randint(reference.numel(), (SCATTER_POINTS,), generator=torch.Generator().manual_seed(0)).unique()
        axes[-1].scatter(reference.flatten()[drawn], guess.flatten()[drawn], s=12, alpha=0.4, linewidths=0)
        axes[-1].axline((float(reference.mean()),) * 2, slope=1, color="black", linewidth=0.8)
        axes[-1].set(title="all windows", xlabel="reference", ylabel="output")
    return figure


def _draw_fields(axes: Any, reference: Tensor, guess: Tensor, variable: int) -> None:
    """An image of one variable: points against time, or the middle slice of a 2D or 3D field's middle frame."""
    labels = {"xlabel": "point", "ylabel": "frame"} if reference.ndim == 2 else {}
    while reference.ndim > 2:
        reference = reference[len(reference) // 2]
        guess = guess[len(guess) // 2]
    shared = {"vmin": float(reference.min()), "vmax": float(reference.max())}
    reach = float((guess - reference).abs().max())
    panels: dict[str, tuple[Tensor, dict[str, Any]]] = {
        f"reference, variable {variable}": (reference, shared),
        "output": (guess, shared),
        "error": (guess - reference, {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}),
    }
    for panel, (name, (image, style)) in zip(axes, panels.items(), strict=True):
        panel.figure.colorbar(panel.imshow(image.numpy(), aspect="auto", **style), ax=panel)
        panel.set(title=name, **labels)
