"""The records of a validation, and of the updates between two. This module does not import torch."""

from typing import NotRequired, TypedDict


class Report(TypedDict):
    """`score` is the best value of the objective so far. `warm` says that the warm-up is over.

    A sweep adds the untrained model's `costs` that are among its objectives, to compare trials before they end.
    """

    step: int
    epoch: float
    examples: float
    seconds: float
    time: float
    metrics: dict[str, float]
    score: float | None
    warm: bool
    costs: NotRequired[dict[str, float]]


class Updates(TypedDict):
    """A point of the training curve: the mean loss since the point before, and the rate of the last update."""

    step: int
    time: float
    loss: float
    lr: float
