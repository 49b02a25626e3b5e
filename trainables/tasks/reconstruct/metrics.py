"""Errors over windows, with every frame counted once."""

from torch import Tensor

CHUNK_VALUES = 2**22


def frame_sum(values: Tensor, weights: Tensor) -> Tensor:
    """Average (windows, time, ...) within each frame, and add the frames up by their (windows, time) weights."""
    return (values.flatten(2).mean(dim=2) * weights).sum()


def frame_errors(predictions: Tensor, targets: Tensor, weights: Tensor) -> dict[str, float]:
    # Copies in 64 bits of a whole large set would take several times its memory.
    windows = max(1, CHUNK_VALUES // targets[0].numel())
    weights = weights.double()
    squares = sizes = 0.0
    for guess, truth, shares in zip(*(part.split(windows) for part in (predictions, targets, weights)), strict=True):
        error = guess.double() - truth.double()
        squares += float(frame_sum(error.square(), shares))
        sizes += float(frame_sum(error.abs(), shares))
    mse = squares / float(weights.sum())
    mae = sizes / float(weights.sum())
    return {"mse": mse, "rmse": mse**0.5, "mae": mae}
