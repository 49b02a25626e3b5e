"""Telling whether two sweeps' scores mean the same, whatever their models are."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trainables.data.parts import Fold, some_rows
from trainables.training.evaluation import Evaluator

PROBED_ROWS = 64


def scoring_signature(evaluator: Evaluator, fold: Fold, metric: str) -> str | None:
    """The objective's value when the model's outputs are replaced by fixed numbers.

    That value follows from the task's loss and scores and from the validation rows, and not from the model. It is None
    where the model has a part in the scoring, as when `forward` returns the loss or the loss has a weight penalty.
    """
    name = metric.partition("/")[0]
    if (rows := fold.sets.get("val" if name == fold.val_alias else name)) is None:
        return None
    settings = evaluator.settings.model_copy(update={"val_batch_size": PROBED_ROWS})
    probe = dataclasses.replace(evaluator, settings=settings)

    def measure(count: int, **changes: Any) -> float:
        return probe.metrics(name, dataclasses.replace(some_rows(rows, count), **changes))[metric]

    try:
        with evaluator.model.register_forward_hook(_fixed_outputs):
            value = measure(PROBED_ROWS)
            with _doubled(evaluator.model):
                reads_weights = measure(PROBED_ROWS) != value
            reads_targets = rows.indices is None or measure(PROBED_ROWS, indices=_others(rows)) != value
    except Exception:  # the user's loss or score may refuse made-up outputs in any way
        return None
    return f"{value:.5g}" if math.isfinite(value) and reads_targets and not reads_weights else None


def _others(rows: Any) -> Any:
    """The probed rows, each moved up by one place."""
    return torch.from_numpy(some_rows(rows, PROBED_ROWS).indices).roll(1).numpy()


def _fixed_outputs(model: nn.Module, inputs: Any, outputs: Any) -> Any:
    """Numbers in the shape of the outputs that would do as logits, probabilities or variances. A scalar stays."""

    def fixed(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.ndim == 0:
            return tensor
        drawn = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))
        return (0.05 + 0.9 * drawn).to(tensor)

    return tree_map_only(Tensor, fixed, outputs)


@contextlib.contextmanager
def _doubled(model: nn.Module) -> Iterator[None]:
    """Give the model other weights for a moment."""
    originals = {parameter: parameter.data for parameter in model.parameters() if parameter.is_floating_point()}
    try:
        for parameter, original in originals.items():
            parameter.data = 2 * original
        yield
    finally:
        for parameter, original in originals.items():
            parameter.data = original
