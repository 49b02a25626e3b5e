"""How many slots fit on a cluster's nodes."""

import math
from collections.abc import Mapping, Sequence

from sweeps.config.settings import SweepSettings
from trainables.errors import SettingError


def workers_on(node: Mapping[str, float], cpus: int, gpus: float) -> int:
    by_gpu = int(node.get("GPU", 0)) * int(1 / gpus + 1e-9) if gpus else math.inf
    return int(min(node.get("CPU", 0) // cpus, by_gpu))


def fit_slots(settings: SweepSettings, nodes: Sequence[Mapping[str, float]]) -> tuple[int, float]:
    """How many slots to run on nodes with these resources, and each worker's GPUs."""
    total = {name: sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU")}
    gpus = float(total["GPU"] > 0) if settings.gpus is None else settings.gpus
    fitting = sum(workers_on(node, settings.cpus, gpus) for node in nodes) // settings.workers
    if (settings.slots or 1) <= fitting:
        return settings.slots or fitting, gpus
    workers = (settings.slots or 1) * settings.workers
    asked, need = f"workers={settings.workers}", f"{workers * settings.cpus} CPUs"
    if settings.slots:
        asked += f" in slots={settings.slots}"
    if gpus:
        need += f" and {workers * gpus:g} GPUs"
    where = "this machine has" if len(nodes) == 1 else f"the cluster's {len(nodes)} nodes have"
    raise SettingError(
        f"{asked} needs {need}, but {where} {total['CPU']:g} CPUs and {total['GPU']:g} GPUs. "
        "Lower workers, slots, cpus or gpus."
    )
