"""Whether a pruned model is really smaller and faster. Non-zeros, bytes and latency are separate facts."""

import dataclasses
import math
import statistics
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainables.data.parts import Fold
from trainables.export.timing import Call, time_in_turns
from trainables.models.layers import layer_name, name_layers
from trainables.models.masks import sparsity
from trainables.models.patterns import inside
from trainables.models.state import in_mode
from trainables.models.weights import Weights
from trainables.pruning.example import Example
from trainables.pruning.maskable import ZEROS_LOST
from trainables.pruning.operands import operands
from trainables.training.evaluation import Evaluator
from trainables.training.precision import autocast

NOISE = 0.1
"""Latencies that differ by less than this are called equal."""


def example_batch(evaluator: Evaluator, fold: Fold) -> Any:
    """Return a validation batch of the training batch's size. A run on all rows has only training rows to give."""
    rows = max(2, evaluator.settings.batch_size // evaluator.settings.accumulation)
    part = fold.sets.get("val") or fold.sample(rows)
    return next(dataclasses.replace(part, place=evaluator.place).batches(rows))


def latencies_ms(evaluator: Evaluator, models: Sequence[nn.Module], batch: Any, seconds: float) -> list[float]:
    """Return the milliseconds of each model's median call in its quietest turn."""
    return [min(turns) for turns in _time_models(evaluator, models, batch, seconds, fewest_turns=5)]


def _time_models(
    evaluator: Evaluator, models: Sequence[nn.Module], batch: Any, seconds: float, fewest_turns: int
) -> list[list[float]]:
    """Time the task's `predict` on each model in turns. Its loss stands in where `predict` does not fit the task."""
    task = evaluator.task
    device = evaluator.ranks.device
    step = task.predict
    with torch.no_grad(), autocast(evaluator.settings, device):
        try:
            step(in_mode(models[0]), batch)
        except Exception:
            step = task.loss

    def call(model: nn.Module) -> None:
        step(model, batch)
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def open_model(model: nn.Module) -> Call:
        return partial(call, in_mode(model))

    openers = [partial(open_model, model) for model in models]
    with torch.set_grad_enabled(step == task.loss), autocast(evaluator.settings, device):
        return time_in_turns(openers, seconds, fewest_turns, evaluator.pulse)


def speed_up(dense_ms: float, pruned_ms: float) -> float:
    ratio = dense_ms / pruned_ms
    return 1.0 if abs(ratio - 1) < NOISE else ratio


def speed_up_beyond_noise(dense_ms: Sequence[float], pruned_ms: Sequence[float]) -> float:
    """Return the speed-up that timings in turns show: 1.0 unless one model wins far more turns than by chance."""
    wins = sum(pruned < dense for dense, pruned in zip(dense_ms, pruned_ms, strict=True))
    turns = len(dense_ms)
    if abs(wins - turns / 2) < 1.25 * math.sqrt(turns):  # a sign test, at 2.5 standard deviations
        return 1.0
    # One lucky call can set the ratio of the fastest, and steady load that of the medians. The smaller claim is made.
    ratios = [speed_up(pick(dense_ms), pick(pruned_ms)) for pick in (min, statistics.median)]
    return max(1.0, min(ratios)) if wins > turns / 2 else min(1.0, max(ratios))


def compare_latency(evaluator: Evaluator, dense: nn.Module, batch: Any, seconds: float) -> dict[str, float]:
    """Time the evaluator's pruned model against the dense one. With the same shapes, it is never called faster."""
    dense_ms, pruned_ms = _time_models(evaluator, [dense, evaluator.model], batch, seconds, fewest_turns=12)
    shapes = [[weight.shape for weight in model.parameters()] for model in (dense, evaluator.model)]
    claimed = 1.0 if shapes[0] == shapes[1] else speed_up_beyond_noise(dense_ms, pruned_ms)
    return {"latency_ms": min(pruned_ms), "dense_latency_ms": min(dense_ms), "speed_up": claimed}


def _true_sparsity(model: nn.Module, example: Example, masks: Mapping[str, Tensor]) -> float:
    """Return the masks' share of zeros, less those missing from the tensors that the layers multiply by."""
    missing = {}
    for name, uses in operands(model, example, {}).items():
        if name in masks:
            zeros = [use.zeros for use in uses if use.size == masks[name].numel()]
            masked = int((~masks[name]).sum())
            missing[name] = max(0, masked - min(zeros, default=masked))
    if dense := {layer_name(name): ZEROS_LOST for name, count in missing.items() if count}:
        warnings.warn(f"The sparsity leaves out zeros that are missing in {name_layers(dense)}.", stacklevel=1)
    return sparsity(masks) - sum(missing.values()) / sum(mask.numel() for mask in masks.values())


def measure_level(evaluator: Evaluator, fold: Fold, weights: Weights) -> dict[str, Any]:
    """Count and time the level's plain model, which `evaluator` holds. Trailing copies are not counted."""
    model = evaluator.model
    batch = example_batch(evaluator, fold)
    copies = evaluator.task.copies(model)
    own = {name: weight for name, weight in model.named_parameters() if not inside(name, copies)}
    share = weights.facts.get("sparsity", 0.0)
    if weights.masks and "sparsity" not in weights.facts:
        with autocast(evaluator.settings, evaluator.ranks.device):
            share = _true_sparsity(model, Example(evaluator.task, batch), weights.masks)
    return {
        "sparsity": round(share, 12),
        "parameters": sum(weight.numel() for weight in own.values()),
        "nonzeros": sum(int(weight.count_nonzero()) for weight in own.values()),
        "bytes": len(Weights(weights.tensors, weights.facts).to_bytes(compact=True)),
        "latency_ms": latencies_ms(evaluator, [model], batch, seconds=0.1)[0],
        "layers": {name: [int(w.count_nonzero()), w.numel()] for name, w in own.items() if w.ndim > 1},
    }
