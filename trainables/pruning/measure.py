"""Whether a pruned model is really smaller and faster. Non-zeros, bytes and latency are separate facts."""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from trainables.data.parts import Fold
from trainables.pruning.masks import sparsity
from trainables.training.evaluation import Evaluator
from trainables.training.patterns import inside
from trainables.training.precision import autocast
from trainables.training.weights import Weights

NOISE = 0.1
"""Latencies that differ by less than this are called equal."""


def example_batch(evaluator: Evaluator, fold: Fold) -> Any:
    """A validation batch of the training batch's size."""
    part = dataclasses.replace(fold.sets["val"], place=evaluator.place)
    return next(part.batches(max(2, evaluator.settings.batch_size // evaluator.settings.accumulation)))


def latencies_ms(evaluator: Evaluator, models: Sequence[nn.Module], batch: Any, seconds: float) -> list[float]:
    """The fastest call of each model, taken in turns so that other load on the machine hits them alike."""
    task, device = evaluator.task, evaluator.ranks.device
    call = task.predict
    with torch.no_grad(), autocast(evaluator.settings, device):
        try:
            call(models[0].eval(), batch)
        except Exception:  # the default `predict` does not fit every task
            call = task.loss
    best, rounds, started = [math.inf] * len(models), 0, time.perf_counter()
    while rounds < 5 or (rounds < 2000 and time.perf_counter() - started < seconds):
        for index, model in enumerate(models):
            with torch.set_grad_enabled(call == task.loss), autocast(evaluator.settings, device):
                model.eval()
                before = time.perf_counter()
                call(model, batch)
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                best[index] = min(best[index], 1000 * (time.perf_counter() - before))
        rounds += 1
        evaluator.pulse()
    return best


def speed_up(dense_ms: float, pruned_ms: float) -> float:
    ratio = dense_ms / pruned_ms
    return 1.0 if abs(ratio - 1) < NOISE else ratio


def measure_level(evaluator: Evaluator, fold: Fold, weights: Weights) -> dict[str, Any]:
    """`evaluator` holds the level's plain model. Trailing copies do not count as non-zeros: prediction needs none."""
    model = evaluator.model
    copies = evaluator.task.copies(model)
    own = {name: weight for name, weight in model.named_parameters() if not inside(name, copies)}
    return {
        "sparsity": round(weights.facts.get("sparsity", sparsity(weights.masks)), 12),
        "nonzeros": sum(int(weight.count_nonzero()) for weight in own.values()),
        "bytes": len(Weights(weights.tensors, weights.facts).to_bytes(compact=True)),
        "latency_ms": latencies_ms(evaluator, [model], example_batch(evaluator, fold), seconds=0.1)[0],
        "layers": {name: [int(w.count_nonzero()), w.numel()] for name, w in own.items() if w.ndim > 1},
    }
