"""Joules, from the differences of cumulative hardware counters."""

import contextlib
import math
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from trainables.training.ranks import Ranks


@dataclass(frozen=True)
class Counter:
    name: str
    joules: Callable[[], float]
    wraps_at: float = math.inf


def find_counters(device: torch.device, root: Path = Path("/sys")) -> list[Counter]:
    """Cray's counter of the whole node; otherwise RAPL's processor packages and NVML's count for this GPU."""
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
    """Sums over nodes and GPUs. Ranks that share a counter count it once."""

    def __init__(self, ranks: Ranks, counters: list[Counter]) -> None:
        self.ranks = ranks
        names = ranks.gather([counter.name for counter in counters])
        self.measures = all(names)
        taken = {name for earlier in names[: ranks.rank] for name in earlier}
        self._last = {counter: counter.joules() for counter in counters if counter.name not in taken}

    def spent(self) -> float | None:
        """Joules since the last call, or None where they are not measured. Every rank must call this together."""
        if not self.measures:
            return None
        total = 0.0
        for counter, before in self._last.items():
            self._last[counter] = now = counter.joules()
            total += now - before if now >= before or math.isinf(counter.wraps_at) else now - before + counter.wraps_at
        return sum(self.ranks.gather(total))
