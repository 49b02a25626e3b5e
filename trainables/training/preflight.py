"""One batch through everything that a run will do, before any trial is spent on it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainables.data.parts import DRAW_SIZE, DrawnPart, Fold, Part
from trainables.errors import SettingError
from trainables.task import Progress, Stream
from trainables.training import diagnostics
from trainables.training.energy import find_counters
from trainables.training.evaluation import Evaluator
from trainables.training.lora import plain_name
from trainables.training.metric_totals import MetricTotals
from trainables.training.optimizers import set_rates
from trainables.training.precision import torch_flags
from trainables.training.ranks import Ranks
from trainables.training.setup import set_up, trains_batch_norm
from trainables.training.spec import Pruner, RunSpec
from trainables.training.update import Updater

SCORED_ROWS = 2048
"""Rows of each set that are scored: enough for a metric that needs every class, and still quick."""


@dataclass(frozen=True)
class Preflight:
    """What one batch shows about a run."""

    metrics: list[str]
    counts: dict[str, float]
    stream: bool
    steps_per_epoch: int
    epoch_examples: int
    total_examples: int
    warmup_examples: int
    validation_examples: int
    notes: list[str]


def preflight(
    spec: RunSpec, fold: Fold, ranks: Ranks, pulse: Any = lambda: None, pruner: Pruner | None = None
) -> Preflight:
    settings = spec.train
    with torch_flags(settings, ranks.device):
        setup = set_up(spec, fold, ranks, pruner)
        model, feed, schedule, tally = setup.model, setup.feed, setup.schedule, MetricTotals(ranks)
        evaluator = Evaluator(spec.task, model, settings, ranks, pulse)
        metrics: dict[str, float] = {}
        # Scoring comes first, so that a baseline whose first update blows up still shows its metrics.
        for name, part in fold.sets.items():
            metrics |= {} if name == "test" else evaluator.metrics(name, _some_rows(part))
        if fold.val_alias:
            metrics |= {fold.val_alias + key[3:]: value for key, value in metrics.items() if key.startswith("val/")}
        setup.adapted.train()
        set_rates(setup.optimizer, schedule.rate(0), schedule.weight_decay(0))
        penalty = pruner.penalty if pruner else None
        updater = Updater(spec.task, model, setup.optimizer, settings, ranks, setup.masks, tally, penalty)
        updater.update(feed[0], spec.seed)
        with torch.no_grad():
            spec.task.after_update(model, Progress(1, schedule.total, 1 / feed.steps_per_epoch))
        tally.read()
        metrics |= tally.metrics(settings.loss_weights)
        setup.weights().to_bytes()
    trainable = {plain_name(name): weight for name, weight in model.named_parameters() if weight.requires_grad}
    unused = [name for name, parameter in trainable.items() if parameter.grad is None]
    if len(unused) == len(trainable):
        raise SettingError(f"The loss depends on no trainable parameter, such as {unused[0]}, so nothing would train.")
    notes = [f"No gradient reached {', '.join(unused[:4])}{', ...' * (len(unused) > 4)} in the first batch."] * bool(
        unused
    )
    if trains_batch_norm(setup.adapted) and (parts := ranks.size * settings.accumulation) > 1:
        notes.append(f"Batch norm sees one micro-batch of about {max(2, settings.batch_size // parts)} rows at a time.")
    counts = diagnostics.parameter_counts(model)
    return Preflight(
        metrics=[*metrics, *counts, "seconds", *["joules"] * bool(find_counters(ranks.device))],
        counts=counts,
        stream=isinstance(fold.train, Stream),
        steps_per_epoch=feed.steps_per_epoch,
        epoch_examples=feed.epoch_rows,
        total_examples=feed.examples(schedule.total),
        warmup_examples=feed.examples(schedule.warmup),
        validation_examples=feed.examples(settings.val_steps or feed.steps_per_epoch),
        notes=notes,
    )


def _some_rows(part: Part) -> Part:
    if isinstance(part, DrawnPart):
        return dataclasses.replace(part, rows=min(part.rows, 4 * DRAW_SIZE))
    spread = np.linspace(0, len(part) - 1, min(len(part), SCORED_ROWS)).astype(int)
    return dataclasses.replace(part, indices=part.indices[spread])
