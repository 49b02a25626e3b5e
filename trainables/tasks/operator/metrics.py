"""How far predicted fields lie from their references."""

from torch import Tensor


def relative_error(predictions: Tensor, targets: Tensor, order: int) -> Tensor:
    """The error by (example, channel): NaN where the reference is all zero, infinite where the prediction is NaN."""
    error = (predictions.double() - targets.double()).flatten(1, -2).norm(order, dim=1)
    size = targets.double().flatten(1, -2).norm(order, dim=1)
    return (error / size).masked_fill(error.isnan(), float("inf")).masked_fill(size == 0, float("nan"))


def field_errors(predictions: Tensor, targets: Tensor) -> dict[str, float]:
    return {
        "rel_l2": float(relative_error(predictions, targets, 2).nanmean()),
        "rel_l1": float(relative_error(predictions, targets, 1).nanmean()),
        "rmse": float((predictions.double() - targets.double()).square().mean().sqrt()),
    }
