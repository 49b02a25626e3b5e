"""Figures about a run that are not its loss."""

from typing import Any

import psutil
import torch
from torch import Tensor, nn

from trainables.models.lora import plain_name

HISTOGRAM_BINS = 32


def parameter_counts(model: nn.Module) -> dict[str, float]:
    """The model's own parameters, and those that train, adapters included."""
    named = list(model.named_parameters())
    return {
        "parameters": sum(parameter.numel() for name, parameter in named if ".lora_" not in name),
        "trainable_parameters": sum(parameter.numel() for _, parameter in named if parameter.requires_grad),
    }


class MemoryGauge:
    """Peak memory of this run: the GPU's, or else the most that the process held when it was looked at."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._process, self._peak = device, psutil.Process(), 0
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def peak_mb(self) -> float:
        cuda = self.device.type == "cuda"
        now = torch.cuda.max_memory_allocated(self.device) if cuda else self._process.memory_info().rss
        self._peak = max(self._peak, now)
        return self._peak / 2**20


class Timing:
    """Where the time of the updates since the last report went."""

    def __init__(self) -> None:
        self._sums = (0.0, 0.0, 0.0, 0.0)

    def add(self, updates: int, examples: int, seconds: float, data_seconds: float) -> None:
        before = self._sums
        self._sums = (before[0] + updates, before[1] + examples, before[2] + seconds, before[3] + data_seconds)

    def take(self) -> dict[str, float]:
        (updates, examples, seconds, data_seconds), self._sums = self._sums, (0.0, 0.0, 0.0, 0.0)
        if not updates:
            return {}
        return {
            "speed/data_ms": 1000 * data_seconds / updates,
            "speed/step_ms": 1000 * (seconds - data_seconds) / updates,
            "speed/examples_per_s": examples / seconds,
        }


def _weights_and_gradients(model: nn.Module) -> dict[str, Tensor]:
    found = {}
    for name, parameter in model.named_parameters():
        for kind, tensor in (("weights", parameter), ("gradients", parameter.grad)):
            if tensor is not None and parameter.requires_grad:
                values = tensor.detach()
                found[f"{kind}/{plain_name(name)}"] = (values.abs() if values.is_complex() else values).float()
    return found


def statistics(model: nn.Module) -> dict[str, float]:
    """Of each trainable parameter, and of its gradient in the last update."""
    found: dict[str, float] = {}
    for name, values in _weights_and_gradients(model).items():
        figures = torch.stack([values.mean(), values.std(correction=0), values.abs().max()]).tolist()
        found.update(zip((f"{name}/mean", f"{name}/std", f"{name}/max"), figures, strict=True))
    return found


def histograms(model: nn.Module) -> dict[str, Any]:
    found = {}
    for name, values in _weights_and_gradients(model).items():
        counts, edges = torch.histogram(values[values.isfinite()].cpu(), HISTOGRAM_BINS)
        found[name] = {"counts": counts.long().tolist(), "edges": edges.tolist()}
    return found


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and ("out of memory" in text or "can't allocate memory" in text)
    )
