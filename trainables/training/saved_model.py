"""Whether a reported score is the score of the saved model."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainables.data.parts import Part
from trainables.errors import SettingError
from trainables.models.state import differing, leaving_no_trace, unsaved_state
from trainables.models.weights import Weights
from trainables.task import Progress, Task
from trainables.training.batching_check import check_batching
from trainables.training.diagnostics import is_out_of_memory
from trainables.training.evaluation import Evaluator
from trainables.training.precision import HALF
from trainables.training.ranks import Ranks
from trainables.training.rebuild import rebuild
from trainables.training.spec import RunSpec

KEEP_IN_BUFFERS = "Keep what training changes in a parameter, or in a buffer: self.register_buffer(NAME, tensor)."


@dataclass(frozen=True)
class Claim:
    """What a model in training scored on some validation rows, and what it held outside its state dict."""

    part: Part
    metrics: Mapping[str, float]
    unsaved: Mapping[str, Any]
    progress: Progress


def check_export(spec: RunSpec, weights: Weights, claim: Claim, ranks: Ranks, pulse: Any = lambda: None) -> None:
    """Refuse a model that scores otherwise once it is built from its weights. Warn where that may be harmless."""
    model = rebuild(spec.task, weights, "The saved model")
    lost = _lost(claim, model)
    if not all(ranks.gather(_fits_on(model, ranks.device))):
        return
    evaluator = Evaluator(spec.task, model, spec.train, ranks, pulse)
    place = f" These are not saved: {', '.join(lost[:4])}." if lost else ""
    try:
        metrics = evaluator.metrics("val", claim.part)
    except (AttributeError, TypeError) as error:
        raise SettingError(f"The saved model cannot be scored: {error}.{place} {KEEP_IN_BUFFERS}") from error
    # A score such as accuracy may agree by chance, or differ by one row through rounding. So the loss decides.
    reported, tolerance = claim.metrics["val/loss"], _tolerance(evaluator)
    gap = _relative(reported, metrics["val/loss"])
    if gap <= tolerance:
        check_batching(evaluator, claim.part, tolerance / 4)
        return
    noise = _noise(evaluator, claim.part, metrics["val/loss"])
    if gap <= 20 * noise or (gap <= 10 * tolerance and not lost):
        return
    message = (
        f"The model has val/loss {reported:.6g} in training, but {metrics['val/loss']:.6g} when it is built from "
        f"its saved weights, as every export is.{place} {KEEP_IN_BUFFERS}"
    )
    ranked = spec.objective.metric
    same_objective = ranked != "val/loss" and ranked in metrics and metrics[ranked] == claim.metrics[ranked]
    doubtful = gap < max(1e-3, 10 * tolerance) or noise > tolerance / 100 or same_objective
    if not ranks.agree(doubtful or _follows_progress(spec.task, model, claim, lost)):
        raise SettingError(message)
    warnings.warn(message, stacklevel=2)


def warn_if_score_is_lost(evaluator: Evaluator, part: Part, reported: float) -> None:
    """For a model that was built from its saved weights, after a run that reported this validation loss."""
    with leaving_no_trace(evaluator.model):
        loss = evaluator.metrics("val", part)["val/loss"]
        gap = _relative(reported, loss)
        if gap <= 10 * _tolerance(evaluator) or gap <= 20 * _noise(evaluator, part, loss):
            return
    warnings.warn(
        f"The saved model has val/loss {loss:.6g}, but {reported:.6g} was reported. {KEEP_IN_BUFFERS}", stacklevel=3
    )


def _noise(evaluator: Evaluator, part: Part, loss: float) -> float:
    """Scoring may be random, or change the model, as it does with quantisation observers."""
    return _relative(loss, evaluator.metrics("val", part)["val/loss"]) if math.isfinite(loss) else 0.0


def _lost(claim: Claim, model: nn.Module) -> list[str]:
    """Adapters are merged away, so only the fresh model's modules count."""
    paths = dict(model.named_modules())
    return [name for name in differing(claim.unsaved, unsaved_state(model)) if name.rpartition(".")[0] in paths]


def _fits_on(model: nn.Module, device: torch.device) -> bool:
    """The model in training may leave no room for a second one."""
    try:
        model.to(device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def _relative(first: float, second: float) -> float:
    """Losses near zero are differences of larger numbers, so their rounding errors do not shrink with them."""
    return abs(first - second) / max(abs(first), 1e-3) if math.isfinite(second) else math.inf


def _tolerance(evaluator: Evaluator) -> float:
    """Merging adapters changes the order of additions, which matters more in half precision and with TF32."""
    types = {parameter.dtype for parameter in evaluator.model.parameters()}
    if evaluator.settings.precision in HALF or types & set(HALF.values()):
        return 2e-2
    return 1e-5 if evaluator.ranks.device.type == "cpu" else 2e-3


def _follows_progress(task: Task, model: nn.Module, claim: Claim, lost: list[str]) -> bool:
    """Whether `after_update` sets what was lost. A warm-up that it drives may end where a fresh model starts."""
    with torch.no_grad():
        task.after_update(model, claim.progress)
    return len(_lost(claim, model)) < len(lost)
