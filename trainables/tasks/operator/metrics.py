"""How far predicted fields lie from their references."""

import math

import torch
from torch import Tensor

CHUNK_VALUES = 2**22


def relative_error(predictions: Tensor, targets: Tensor, order: int) -> Tensor:
    """The error by (example, channel): NaN where the reference is all zero, infinite where the prediction is NaN."""
    error = (predictions.double() - targets.double()).flatten(1, -2).norm(order, dim=1)
    size = targets.double().flatten(1, -2).norm(order, dim=1)
    return (error / size).masked_fill(error.isnan(), float("inf")).masked_fill(size == 0, float("nan"))


def field_errors(predictions: Tensor, targets: Tensor) -> dict[str, float]:
    # Copies in 64 bits of a whole large set would take several times its memory.
    examples = max(1, CHUNK_VALUES // targets[0].numel())
    chunks = list(zip(predictions.split(examples), targets.split(examples), strict=True))
    squares = sum(float((guess.double() - truth.double()).square().sum()) for guess, truth in chunks)
    return {
        "rel_l2": float(torch.cat([relative_error(*chunk, 2) for chunk in chunks]).nanmean()),
        "rel_l1": float(torch.cat([relative_error(*chunk, 1) for chunk in chunks]).nanmean()),
        "rmse": math.sqrt(squares / targets.numel()),
    }
