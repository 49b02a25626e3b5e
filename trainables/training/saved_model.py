"""Refusing a model that loses its score when it is saved, as early in a run as that shows."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainables.data.parts import Part
from trainables.errors import SettingError
from trainables.models.state import differing, leaving_no_trace, load_state, unsaved_state
from trainables.models.weights import Weights
from trainables.task import Progress, Task
from trainables.training.batching_check import check_batching
from trainables.training.comparison import LOSS, Finding, compare_model, tolerance_of
from trainables.training.diagnostics import is_out_of_memory
from trainables.training.evaluation import Evaluator
from trainables.training.ranks import Ranks
from trainables.training.rebuild import rebuild, whole_weights
from trainables.training.spec import RunSpec

KEEP_IN_BUFFERS = (
    "Keep what training changes, and what is drawn at random, in a parameter or in a buffer: "
    "self.register_buffer(NAME, tensor)."
)


@dataclass(frozen=True)
class Claim:
    """What a model in training scored on some validation rows, and what it held outside its state dict."""

    part: Part
    metrics: Mapping[str, float]
    unsaved: Mapping[str, Any]
    progress: Progress


def rebuild_as_a_user(task: Task, weights: Weights, origin: object) -> nn.Module:
    """Load the weights into a model that was built with another seed than the run's, as the user's own will be."""
    weights = whole_weights(task, weights, origin)
    facts = weights.facts | {"seed": weights.facts.get("seed", 0) + 1}
    return rebuild(task, Weights(weights.tensors, facts), origin)


def check_export(
    spec: RunSpec, weights: Weights, claim: Claim, ranks: Ranks, pulse: Callable[[], None] = lambda: None
) -> None:
    """Raise `SettingError` if a model that is built from these weights does not have the claimed score."""
    weights = whole_weights(spec.task, weights, "The saved model")
    model = rebuild_as_a_user(spec.task, weights, "The saved model")
    lost = _lost(claim, model)
    if not all(ranks.gather(_fits_on(model, ranks.device))):
        return
    evaluator = Evaluator(spec.task, model, spec.train, ranks, pulse)
    objective = spec.objective.metric if spec.objective.metric.startswith("val/") else LOSS
    advice = f"These are not saved: {', '.join(lost[:4])}. {KEEP_IN_BUFFERS}" if lost else KEEP_IN_BUFFERS
    try:
        finding = compare_model(evaluator, claim.part, claim.metrics, objective, same_state=ranks.agree(not lost))
    except (AttributeError, TypeError) as error:
        raise SettingError(f"The saved model cannot be scored: {error}. {advice}") from error
    if finding.outcome == "same":
        check_batching(evaluator, claim.part, tolerance_of(model, spec.train.precision).score / 4)
    if not finding.agrees and not _is_warming_up(evaluator, weights, claim, objective):
        raise SettingError(f"{_describe(finding)} {advice}")


def check_best_model(evaluator: Evaluator, part: Part, reported: float) -> None:
    """Raise `SettingError` if a model that was built from a run's best weights misses the reported validation loss."""
    with leaving_no_trace(evaluator.model):
        finding = compare_model(evaluator, part, {LOSS: reported})
    if not finding.agrees:
        raise SettingError(f"{_describe(finding)} {KEEP_IN_BUFFERS}")


def _describe(finding: Finding) -> str:
    return (
        f"The model has {finding.metric} {finding.expected:.6g} in training, but {finding.score:.6g} when it is built "
        "from its saved weights, as every export is."
    )


def _lost(claim: Claim, model: nn.Module) -> list[str]:
    """Name what the model in training held and the fresh one lacks. Adapters are merged away, and do not count."""
    paths = dict(model.named_modules())
    return [name for name in differing(claim.unsaved, unsaved_state(model)) if name.rpartition(".")[0] in paths]


def _fits_on(model: nn.Module, device: torch.device) -> bool:
    """Move the model to the device, unless the model in training leaves no room there."""
    try:
        model.to(device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def _is_warming_up(evaluator: Evaluator, weights: Weights, claim: Claim, objective: str) -> bool:
    """Tell whether `after_update` sets all that was lost, and ends the run at the values of a fresh model.

    A checkpoint from after such a warm-up has its score. An earlier one is caught if it is ever exported.
    """
    model = evaluator.model

    def agrees_at(progress: Progress, expected: Mapping[str, float]) -> bool:
        with torch.no_grad():
            evaluator.task.after_update(model, progress)
        load_state(model, weights.tensors)  # it may also have moved saved tensors, such as an average's
        return compare_model(evaluator, claim.part, expected, objective, same_state=False).agrees

    now = claim.progress
    end = dataclasses.replace(now, step=now.total_steps, epoch=now.epoch * now.total_steps / now.step)
    fresh = evaluator.metrics("val", claim.part)
    return agrees_at(now, claim.metrics) and agrees_at(end, fresh)
