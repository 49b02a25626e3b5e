"""Refusing a model that loses its score when it is saved, as early in a run as that shows."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from trainables.data.parts import Part, RowPart, some_rows
from trainables.errors import SettingError, is_out_of_memory
from trainables.models.state import differing, leaving_no_trace, load_state, unsaved_state
from trainables.models.weights import Weights, read_weights
from trainables.seeds import generator_states, seed_all
from trainables.storage import Location
from trainables.task import Progress, Task
from trainables.training.adapting import rebuild, whole_weights
from trainables.training.comparison import LOSS, Finding, compare_model, tolerance_of
from trainables.training.evaluation import Evaluator
from trainables.training.parallel import Ranks
from trainables.training.precision import autocast
from trainables.training.spec import RunSpec
from trainables.training.terms import Term, read_terms, without_gradients

REBATCHED_ROWS = 256
KEEP_IN_BUFFERS = (
    "Keep what training changes, and what is drawn at random, in a parameter or in a buffer: "
    "self.register_buffer(NAME, tensor)."
)


class WarmUp(NamedTuple):
    """Where a run stands that is scored ahead of its first validation, and where it will stand at that."""

    now: Progress
    first_validation: Progress


@dataclass(frozen=True)
class Claim:
    """What a model in training scored on some validation rows, and what it held outside its state dict."""

    part: Part
    metrics: Mapping[str, float]
    unsaved: Mapping[str, Any]
    warm_up: WarmUp | None = None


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
        _note_batching(evaluator, claim.part, tolerance_of(model, spec.train.precision).score / 4)
    if not finding.agrees and not _is_warming_up(evaluator, weights, claim, objective):
        raise SettingError(f"{_describe(finding)} {advice}")


def check_file_on_leader(
    spec: RunSpec, file: Location, claim: Claim | None, ranks: Ranks, pulse: Callable[[], None]
) -> None:
    """`check_file` for a sharded run, so that only one rank holds the whole model."""
    alone = Ranks(device=ranks.device)
    ranks.together(lambda: check_file(spec, file, claim, alone, pulse) if ranks.leads else None)


def check_file(spec: RunSpec, file: Location, claim: Claim | None, ranks: Ranks, pulse: Callable[[], None]) -> None:
    """Raise `SettingError` if this weight file cannot be loaded, or misses the claimed score."""
    if claim:
        check_export(spec, read_weights(file), claim, ranks, pulse)
    else:
        rebuild(spec.task, read_weights(file), "The saved model")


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
    """Tell whether `after_update` sets all that was lost, and is back at a fresh model's values by any checkpoint."""
    if claim.warm_up is None:
        return False
    model = evaluator.model

    def agrees_at(progress: Progress, expected: Mapping[str, float]) -> bool:
        with torch.no_grad():
            evaluator.task.after_update(model, progress)
        load_state(model, weights.tensors)  # it may also have moved saved tensors, such as an average's
        return compare_model(evaluator, claim.part, expected, objective, same_state=False).agrees

    fresh = evaluator.metrics("val", claim.part)
    return agrees_at(claim.warm_up.now, claim.metrics) and agrees_at(claim.warm_up.first_validation, fresh)


def _note_batching(evaluator: Evaluator, part: Part, tolerance: float) -> None:
    """Warn of a plain loss term that is no mean over its batch's rows, and so gives some rows more weight than others.

    The same rows are dealt into other batches of the same size. A stream's rows stay as they were drawn.
    """
    size = evaluator.settings.validation_rows
    if not isinstance(part, RowPart) or len(part) <= size:
        return
    rows = some_rows(part, max(REBATCHED_ROWS, 4 * size)).indices
    assert rows is not None
    count = math.ceil(len(rows) / size)
    dealt = np.concatenate([rows[first::count] for first in range(count)])
    try:
        usual = _plain_terms(evaluator, dataclasses.replace(part, indices=rows), size)
        # Batches of one row can only be compared with larger ones.
        changed = _plain_terms(evaluator, dataclasses.replace(part, indices=dealt), max(2, size)) if usual else {}
    except Exception:  # the task may rely on its rows' order, or on batches of one
        return
    for name in sorted(usual.keys() & changed.keys()):
        if not math.isclose(usual[name], changed[name], rel_tol=tolerance, abs_tol=tolerance / 10):
            warnings.warn(
                f"val/{name} depends on which rows share a batch, and so on train.val_batch_size. If it is a mean over "
                "tokens without padding, over weighted classes or over the rows that collate keeps, return "
                "Mean(total, count) from the task's loss. If it compares rows, keep val_batch_size the same.",
                stacklevel=2,
            )
            return


def _plain_terms(evaluator: Evaluator, part: RowPart, size: int) -> dict[str, float]:
    """Return the mean of each added term that is not a `Mean`, or nothing if the batches or the loss are random."""
    device = evaluator.ranks.device
    means = dict[str, float]()

    def terms_of(first: int, last: int) -> dict[str, Term]:
        with autocast(evaluator.settings, device):
            return read_terms(evaluator.task.loss(evaluator.model, evaluator.place(part.batch(first, last))), device)

    seed_all(0, device)
    start = generator_states(device)
    for first, last in part.spans(size):
        for name, term in without_gradients(partial(terms_of, first, last)).items():
            if term.added and term.weight is None:
                means[name] = means.get(name, 0.0) + term.value.item() * (last - first) / len(part)
    return means if generator_states(device) == start else {}
