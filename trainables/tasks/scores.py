"""The usual scores of classification and regression."""

import math

from torch import Tensor


def plain_scores(predictions: Tensor, targets: Tensor) -> dict[str, float]:
    """Scores of logits (rows, classes) against class numbers, or of values against values.

    AUROC is the mean of each present class against the rest. A score that the rows do not define is NaN.
    """
    predictions = predictions.double()
    if targets.is_floating_point():
        errors = predictions - targets
        variance = targets.double().var(correction=0).item()
        mse = errors.square().mean().item()
        return {
            "rmse": math.sqrt(mse),
            "mae": errors.abs().mean().item(),
            "r2": 1 - mse / variance if variance else math.nan,
        }
    right = (predictions.argmax(1) == targets).double()
    present = targets.unique().tolist()
    log_probabilities = predictions.log_softmax(1)
    areas = [_auroc(log_probabilities[:, label], targets == label) for label in present]
    return {
        "auroc": _mean(areas),
        "accuracy": right.mean().item(),
        "balanced_accuracy": _mean([right[targets == label].mean().item() for label in present]),
    }


def _auroc(values: Tensor, members: Tensor) -> float:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(members, values)) if values.isfinite().all() and not members.all() else math.nan


def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else math.nan
