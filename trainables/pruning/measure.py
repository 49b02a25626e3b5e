"""Whether a pruned model is really smaller and faster. Non-zeros, bytes and latency are separate facts."""

import dataclasses
import math
import statistics
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainables.data.parts import Fold
from trainables.models.layers import layer_name, name_layers
from trainables.models.masks import sparsity
from trainables.models.patterns import inside
from trainables.models.weights import Weights
from trainables.pruning.example import Example
from trainables.pruning.maskable import ZEROS_LOST
from trainables.pruning.operands import operands
from trainables.training.evaluation import Evaluator
from trainables.training.precision import autocast

NOISE = 0.1
"""Latencies that differ by less than this are called equal."""


def example_batch(evaluator: Evaluator, fold: Fold) -> Any:
    """A validation batch of the training batch's size."""
    part = dataclasses.replace(fold.sets["val"], place=evaluator.place)
    return next(part.batches(max(2, evaluator.settings.batch_size // evaluator.settings.accumulation)))


def latencies_ms(evaluator: Evaluator, models: Sequence[nn.Module], batch: Any, seconds: float) -> list[float]:
    """The fastest call of each model."""
    return [min(times) for times in _timings_ms(evaluator, models, batch, seconds, turns=5)]


def _timings_ms(
    evaluator: Evaluator, models: Sequence[nn.Module], batch: Any, seconds: float, turns: int
) -> list[list[float]]:
    """Each model's calls, taken in at least this many turns, so that other load on the machine hits them alike."""
    task, device = evaluator.task, evaluator.ranks.device
    call = task.predict
    with torch.no_grad(), autocast(evaluator.settings, device):
        try:
            call(models[0].eval(), batch)
        except Exception:  # the default `predict` does not fit every task
            call = task.loss
    times: list[list[float]] = [[] for _ in models]
    rounds, started = 0, time.perf_counter()
    while rounds < turns or (rounds < 2000 and time.perf_counter() - started < seconds):
        for index, model in enumerate(models):
            with torch.set_grad_enabled(call == task.loss), autocast(evaluator.settings, device):
                model.eval()
                before = time.perf_counter()
                call(model, batch)
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                times[index].append(1000 * (time.perf_counter() - before))
        rounds += 1
        evaluator.pulse()
    return times


def speed_up(dense_ms: float, pruned_ms: float) -> float:
    ratio = dense_ms / pruned_ms
    return 1.0 if abs(ratio - 1) < NOISE else ratio


def speed_up_beyond_noise(dense_ms: Sequence[float], pruned_ms: Sequence[float]) -> float:
    """From calls taken in turns. 1.0 unless the same model wins far more turns than chance gives it."""
    wins, turns = sum(pruned < dense for dense, pruned in zip(dense_ms, pruned_ms, strict=True)), len(dense_ms)
    if abs(wins - turns / 2) < 1.25 * math.sqrt(turns):  # a sign test, at 2.5 standard deviations
        return 1.0
    # One lucky call can set the ratio of the fastest, and steady load that of the medians. The smaller claim is made.
    ratios = [speed_up(pick(dense_ms), pick(pruned_ms)) for pick in (min, statistics.median)]
    return max(1.0, min(ratios)) if wins > turns / 2 else min(1.0, max(ratios))


def compare_latency(evaluator: Evaluator, dense: nn.Module, batch: Any, seconds: float) -> dict[str, float]:
    """`evaluator` holds the pruned model. With the dense one's shapes it runs the same kernels, and is no faster."""
    dense_ms, pruned_ms = _timings_ms(evaluator, [dense, evaluator.model], batch, seconds, turns=12)
    shapes = [[weight.shape for weight in model.parameters()] for model in (dense, evaluator.model)]
    claimed = 1.0 if shapes[0] == shapes[1] else speed_up_beyond_noise(dense_ms, pruned_ms)
    return {"latency_ms": min(pruned_ms), "dense_latency_ms": min(dense_ms), "speed_up": claimed}


def _true_sparsity(model: nn.Module, example: Example, masks: Mapping[str, Tensor]) -> float:
    """The masks' share of zeros, less those that are missing from the tensors that the layers multiply by."""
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
    """`evaluator` holds the level's plain model. Trailing copies are not counted: prediction needs none."""
    model, batch = evaluator.model, example_batch(evaluator, fold)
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
