"""The record of one validation. This module does not import torch."""

from typing import TypedDict


class Report(TypedDict):
    """`score` is the best value of the objective so far. `warm` says that the warm-up is over."""

    step: int
    epoch: float
    examples: float
    seconds: float
    time: float
    metrics: dict[str, float]
    score: float | None
    warm: bool
