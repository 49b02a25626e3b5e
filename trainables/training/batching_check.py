"""Whether the validation loss is that of the rows, whichever of them share a batch."""

import dataclasses
import math
import warnings
from functools import partial

import numpy as np

from trainables.data.parts import Part, RowPart, some_rows
from trainables.seeds import generator_states, seed_all
from trainables.training.evaluation import Evaluator
from trainables.training.precision import autocast
from trainables.training.terms import Term, read_terms, without_gradients

ROWS = 256


def check_batching(evaluator: Evaluator, part: Part, tolerance: float) -> None:
    """Warn of a plain loss term that is no mean over its batch's rows, and so gives some rows more weight than others.

    The same rows are dealt into other batches of the same size. A stream's rows stay as they were drawn.
    """
    size = evaluator.settings.validation_rows
    if not isinstance(part, RowPart) or len(part) <= size:
        return
    rows = some_rows(part, max(ROWS, 4 * size)).indices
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
    """The mean of each added term that is not a `Mean`. None are given if the batches or the loss are random."""
    device, means = evaluator.ranks.device, dict[str, float]()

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
