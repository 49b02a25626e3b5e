"""The one comparison that decides whether a saved or converted model has the score that was reported for it.

The loop, the preflight, `check_task` and every export use it, so they cannot disagree. It lies beside the evaluator,
below `checks/`, because the loop needs it too.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from trainables.data.batches import tensors_in
from trainables.data.parts import Part
from trainables.training.evaluation import Evaluator
from trainables.training.precision import HALF

LOSS = "val/loss"
SMALLEST_SCALE = 1e-3
"""A score near zero is a difference of larger numbers, so its rounding error does not shrink with it."""
TIPPED_ROWS = 2
"""Rows that rounding may move to the other side of a metric that counts, such as accuracy."""
REPEATS = 12
"""Validations that measure the spread of a score that turns out to be random."""
DEVIATIONS = 6
"""How far from their mean a reported score may lie. It was the best of many draws, and the spread is an estimate."""


@dataclass(frozen=True)
class Tolerance:
    """The relative differences that rounding explains. A score is a mean, in which errors cancel."""

    score: float
    outputs: float


ON_A_CPU = Tolerance(score=1e-4, outputs=1e-3)
ON_A_GPU = Tolerance(score=2e-3, outputs=2e-2)  # GPUs differ in their use of TF32
IN_HALF_PRECISION = Tolerance(score=2e-2, outputs=1e-1)


@dataclass(frozen=True)
class Finding:
    """What the check of one file found. results/README.md describes the fields."""

    outcome: Literal["same", "within_noise", "differs", "failed", "left_out"]
    metric: str | None = None
    expected: float | None = None
    score: float | None = None
    note: str | None = None

    @property
    def agrees(self) -> bool:
        return self.outcome in ("same", "within_noise")

    def __str__(self) -> str:
        if self.outcome == "failed":
            return f"fails ({self.note})"
        return f"gives {self.metric} {self.score:.6g}, not {self.expected:.6g}"


def tolerance_of(model: nn.Module, precision: str = "fp32") -> Tolerance:
    """Return the tolerance for this model, on the device that holds it, when it runs at this `train.precision`."""
    weights = list(model.parameters())
    if precision in HALF or any(weight.dtype in HALF.values() for weight in weights):
        return IN_HALF_PRECISION
    return ON_A_CPU if all(weight.is_cpu for weight in weights) else ON_A_GPU


def compare_model(
    evaluator: Evaluator, rows: Part, reported: Mapping[str, float], objective: str = LOSS, same_state: bool = True
) -> Finding:
    """Score the evaluator's model on these validation rows, and compare its objective and loss with the reported."""
    metrics = [metric for metric in (objective, LOSS) if metric.startswith("val/") and metric in reported]
    expected = {metric: reported[metric] for metric in metrics}
    tolerance = tolerance_of(evaluator.model, evaluator.settings.precision)
    return compare_scores(lambda: evaluator.metrics("val", rows), expected, tolerance, len(rows), same_state)


def compare_scores(
    score: Callable[[], Mapping[str, float]],
    expected: Mapping[str, float],
    tolerance: Tolerance,
    row_count: int,
    same_state: bool = True,
) -> Finding:
    """Call `score`, and compare its metrics with the expected ones. The finding names the first that disagrees.

    It is called again only after a disagreement, to see whether the score is random. Noise can hide a fault, so it
    excuses a difference only with `same_state`: the caller has seen that both models hold the same values.
    """
    draws = [score()]
    if same_state and _disagreeing(draws, expected, tolerance, row_count):
        draws += [score(), score()]
        if any(draw.get(metric) != draws[0].get(metric) for draw in draws for metric in expected):
            draws += [score() for _ in range(REPEATS - len(draws))]
    if wrong := _disagreeing(draws, expected, tolerance, row_count):
        return Finding("differs", wrong[0], expected[wrong[0]], draws[0].get(wrong[0], math.nan))
    metric = next(iter(expected))
    outcome: Any = "same" if len(draws) == 1 else "within_noise"
    return Finding(outcome, metric, expected[metric], draws[0].get(metric, math.nan))


def _disagreeing(
    draws: Sequence[Mapping[str, float]], expected: Mapping[str, float], tolerance: Tolerance, row_count: int
) -> list[str]:
    """Return the metrics whose difference neither rounding nor the spread of the draws explains."""
    # Where the loss is the same to the last bit, nothing was rounded otherwise, and no row has been tipped.
    is_exact = LOSS in expected and draws[0].get(LOSS) == expected[LOSS]

    def agrees(metric: str) -> bool:
        values = [draw.get(metric, math.nan) for draw in draws]
        if not all(map(math.isfinite, [expected[metric], *values])):
            return not any(map(math.isfinite, [expected[metric], *values]))
        size = abs(expected[metric])
        allowed = [tolerance.score * max(size, SMALLEST_SCALE), DEVIATIONS * statistics.pstdev(values)]
        if metric != LOSS and not is_exact:
            allowed.append(TIPPED_ROWS / row_count * max(size, 1))
        return abs(statistics.fmean(values) - expected[metric]) <= max(allowed)

    return [metric for metric in expected if not agrees(metric)]


def output_gap(expected: Any, found: Any) -> float:
    """Return the largest difference between the tensors of two outputs, relative to their size."""
    expected_tensors = tensors_in(expected)
    found_tensors = tensors_in(found)
    if [one.squeeze().shape for one in expected_tensors] != [one.squeeze().shape for one in found_tensors]:
        return math.inf
    gaps = [0.0]
    for one, other in zip(expected_tensors, found_tensors, strict=True):
        dtype = torch.promote_types(one.dtype, torch.float32)
        one = one.flatten().to(dtype).nan_to_num(0, 0, 0)
        other = other.flatten().to(one.device, dtype).nan_to_num(0, 0, 0)
        gaps.append(float((one - other).norm() / one.norm().clamp(min=1e-6)))
    return max(gaps)
