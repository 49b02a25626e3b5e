"""Errors over windows, with every frame counted once."""

from torch import Tensor


def frame_sum(values: Tensor, weights: Tensor) -> Tensor:
    """Average (windows, time, ...) within each frame, and add the frames up by their (windows, time) weights."""
    return (values.flatten(2).mean(dim=2) * weights).sum()


def frame_errors(predictions: Tensor, targets: Tensor, weights: Tensor) -> dict[str, float]:
    error, weights = predictions.double() - targets.double(), weights.double()
    mse, mae = (float(frame_sum(size, weights) / weights.sum()) for size in (error.square(), error.abs()))
    return {"mse": mse, "rmse": mse**0.5, "mae": mae}
