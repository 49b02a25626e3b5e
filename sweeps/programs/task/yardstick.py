"""Observing how a task scores its models, so that two arms can be shown to be scored alike before either trains."""

import contextlib
import dataclasses
from typing import Any

import torch

from sweeps.programs.task.inputs import JobInputs
from sweeps.programs.task.jobs import YardstickJob
from sweeps.programs.task.scoring import PROBED_ROWS, scoring_signature
from sweeps.protocol import Yardstick
from trainables.data.batches import tensors_in
from trainables.data.parts import Fold, Part, some_rows
from trainables.models.state import in_mode
from trainables.row_fingerprints import rows_fingerprint
from trainables.task import Stream
from trainables.training.evaluation import Evaluator, predict_pair
from trainables.training.parallel import Ranks
from trainables.training.precision import torch_flags
from trainables.training.setup import set_up
from trainables.training.terms import read_terms, without_gradients

TARGET_ROWS = 512


def observe_yardstick(inputs: JobInputs, job: YardstickJob) -> Yardstick | None:
    """Look at the rows, their targets and the objective, with the untrained model."""
    if not inputs.ranks.leads:
        return None
    spec = inputs.spec(job.setup.train)
    alone = Ranks(device=inputs.ranks.device)
    fold = inputs.data.fold(0)
    is_stream = isinstance(fold.train, Stream)
    # An arm may compute in half precision, or in other batches, and still be scored by the same loss.
    precision = "fp64" if spec.train.precision == "fp64" else "fp32"
    settings = spec.train.model_copy(update={"precision": precision, "val_batch_size": PROBED_ROWS})
    with torch_flags(settings, alone.device):
        evaluator = Evaluator(inputs.task, set_up(spec, fold, alone).model, settings, alone, inputs.callbacks.pulse)
        parts = fold.sets if is_stream else fold.sets | {"train": fold.sample(TARGET_ROWS)}
        targets = {name: _targets(evaluator, part) for name, part in parts.items()}
        found = Yardstick(rows_fingerprint(inputs.data), is_stream, targets)
        return _with_loss(found, evaluator, fold, inputs.objective.metric)


def _with_loss(found: Yardstick, evaluator: Evaluator, fold: Fold, metric: str) -> Yardstick:
    """Add what identifies the objective, if it is the task's loss or a term of it."""
    name, _, term = metric.partition("/")
    part = fold.sets.get("val" if name == fold.val_alias else name) or fold.sample(PROBED_ROWS)
    part = dataclasses.replace(some_rows(part, PROBED_ROWS), place=evaluator.place)
    model = in_mode(evaluator.model)
    batch = part.batch(*part.spans(PROBED_ROWS)[0])
    terms = without_gradients(lambda: read_terms(evaluator.task.loss(model, batch), evaluator.ranks.device))
    if term != "loss" and term not in terms:
        return found
    signature = scoring_signature(evaluator, fold, metric)
    found = dataclasses.replace(found, is_loss=True, loss_of_fixed_outputs=float(signature) if signature else None)
    with contextlib.suppress(Exception):  # a score may refuse so few rows, and the default `predict` may not fit
        found = dataclasses.replace(found, untrained_loss=evaluator.metrics(name, part)[f"{name}/{term}"])
        found = dataclasses.replace(found, untrained_weights=_total(list(model.parameters())))
        outputs = without_gradients(lambda: predict_pair(evaluator.task, model, batch)[0])
        found = dataclasses.replace(found, untrained_outputs=_total(outputs))
    return found


def _targets(evaluator: Evaluator, part: Part) -> float | None:
    """Stand for the targets of rows from all over a set. None if the task does not show them."""
    try:
        return _total(evaluator.predictions(some_rows(part, TARGET_ROWS))[1])
    except Exception:  # a task needs no `predict`, and the default one may not fit its model
        return None


def _total(value: Any) -> float | None:
    """A weighted sum of the numbers in some tensors. Unlike a hash, it allows for rounding, types and shapes."""
    generator = torch.Generator().manual_seed(0)
    totals = []
    for tensor in tensors_in(value):
        numbers = tensor.detach().cpu().to_dense().flatten()
        sizes = (numbers + 0.5).abs().double().nan_to_num(0.0, 0.0).log1p()
        totals.append(float(sizes @ torch.rand(len(sizes), generator=generator, dtype=torch.float64)))
    return sum(totals) if totals else None
