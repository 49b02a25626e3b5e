"""Figures about a run that are not its loss: its size, memory, speed, weight statistics and energy."""

import contextlib
import math
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from trainables.models.lora import plain_name
from trainables.training.parallel import Ranks

HISTOGRAM_BINS = 32


def parameter_counts(model: nn.Module) -> dict[str, float]:
    """Count the model's own parameters, and those that train, adapters included."""
    named = list(model.named_parameters())
    return {
        "parameters": sum(parameter.numel() for name, parameter in named if ".lora_" not in name),
        "trainable_parameters": sum(parameter.numel() for _, parameter in named if parameter.requires_grad),
    }


class MemoryGauge:
    """Peak memory of this run: the GPU's, or else the most that the process held when it was looked at."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._process = psutil.Process()
        self._peak = 0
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
        self._restart()

    def _restart(self) -> None:
        self.updates = 0
        self.examples = 0
        self.seconds = 0.0
        self.data_seconds = 0.0

    def add(self, updates: int, examples: int, seconds: float, data_seconds: float) -> None:
        """Count some updates. `data_seconds` is the part of `seconds` that they waited for their batches."""
        self.updates += updates
        self.examples += examples
        self.seconds += seconds
        self.data_seconds += data_seconds

    def take(self) -> dict[str, float]:
        """Return the `speed/` metrics, and start counting again."""
        if not self.updates:
            return {}
        metrics = {
            "speed/data_ms": 1000 * self.data_seconds / self.updates,
            "speed/step_ms": 1000 * (self.seconds - self.data_seconds) / self.updates,
            "speed/examples_per_s": self.examples / self.seconds,
        }
        self._restart()
        return metrics


def _weights_and_gradients(model: nn.Module) -> dict[str, Tensor]:
    found = {}
    for name, parameter in model.named_parameters():
        for kind, tensor in (("weights", parameter), ("gradients", parameter.grad)):
            if tensor is not None and parameter.requires_grad:
                values = tensor.detach()
                found[f"{kind}/{plain_name(name)}"] = (values.abs() if values.is_complex() else values).float()
    return found


def statistics(model: nn.Module) -> dict[str, float]:
    """Return the mean, spread and largest value of each trainable parameter, and of its last gradient."""
    found: dict[str, float] = {}
    for name, values in _weights_and_gradients(model).items():
        figures = torch.stack([values.mean(), values.std(correction=0), values.abs().max()]).tolist()
        found.update(zip((f"{name}/mean", f"{name}/std", f"{name}/max"), figures, strict=True))
    return found


def histograms(model: nn.Module) -> dict[str, Any]:
    """Return a histogram of each trainable parameter, and of its last gradient."""
    found = {}
    for name, values in _weights_and_gradients(model).items():
        counts, edges = torch.histogram(values[values.isfinite()].cpu(), HISTOGRAM_BINS)
        found[name] = {"counts": counts.long().tolist(), "edges": edges.tolist()}
    return found


@dataclass(frozen=True)
class Counter:
    """A hardware counter of the joules spent so far."""

    name: str
    joules: Callable[[], float]
    wraps_at: float = math.inf


def find_counters(device: torch.device, root: Path = Path("/sys")) -> list[Counter]:
    """Return Cray's counter of the whole node; otherwise RAPL's processor packages and NVML's count for this GPU."""
    cray = _file_counter(root / "cray/pm_counters/energy", 1.0)
    if cray:
        return [cray]
    packages = sorted((root / "class/powercap").glob("intel-rapl:?"))
    counters = [_file_counter(package / "energy_uj", 1e-6, package / "max_energy_range_uj") for package in packages]
    # `psys` covers the whole platform, packages included.
    counters = [c for c, package in zip(counters, packages, strict=True) if c and "psys" not in _text(package / "name")]
    return [counter for counter in (*counters, _gpu_counter(device)) if counter]


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _file_counter(path: Path, unit: float, limit: Path | None = None) -> Counter | None:
    if not _text(path):
        return None
    wraps_at = float(_text(limit) or "inf") * unit if limit else math.inf
    return Counter(f"{socket.gethostname()}:{path}", lambda: float(path.read_text().split()[0]) * unit, wraps_at)


def _gpu_counter(device: torch.device) -> Counter | None:
    if device.type != "cuda":
        return None
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        name = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        handle = pynvml.nvmlDeviceGetHandleByUUID(name)
        pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    except pynvml.NVMLError:
        return None
    return Counter(name, lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000)


class EnergyMeter:
    """Sums the joules of all nodes and GPUs. Ranks that share a counter count it once."""

    def __init__(self, ranks: Ranks, counters: list[Counter]) -> None:
        self.ranks = ranks
        names = ranks.gather([counter.name for counter in counters])
        self.measures = all(names)
        taken = {name for earlier in names[: ranks.rank] for name in earlier}
        self._last = {counter: counter.joules() for counter in counters if counter.name not in taken}

    def spent(self) -> float | None:
        """Return the joules since the last call, if they are measured. Every rank must call this together."""
        if not self.measures:
            return None
        total = 0.0
        for counter, before in self._last.items():
            self._last[counter] = now = counter.joules()
            total += now - before if now >= before or math.isinf(counter.wraps_at) else now - before + counter.wraps_at
        return sum(self.ranks.gather(total))
