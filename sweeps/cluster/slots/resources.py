"""How many slots a sweep gets, and on which device they train."""

import math
from collections.abc import Callable, Mapping, Sequence

import psutil
import ray

from sweeps.cluster.private import autoscaler_limits
from sweeps.cluster.runtime.start import Runtime
from sweeps.config.settings import SweepSettings
from trainables.errors import SettingError

DRIVER_BYTES_PER_SLOT = 250 * 2**20
"""Tune keeps one trainable actor on the driver's node for each slot."""
PROBE_SECONDS = 60


def plan_slots(settings: SweepSettings, runtime: Runtime, note: Callable[[str], None]) -> tuple[int, float]:
    """How many slots to run, and each worker's GPUs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = _usable_gpus(settings, nodes, runtime, note)
    fitting = sum(workers_on(node, settings.cpus, gpus) for node in nodes) // settings.workers
    if settings.slots and settings.slots > fitting and not runtime.embedded:
        note(f"The cluster has room for {fitting} of slots={settings.slots} now. The others start as nodes join.")
    elif (settings.slots or 1) > fitting:
        raise _too_few(settings, gpus, nodes, runtime)
    affordable = max(1, psutil.virtual_memory().available // 2 // DRIVER_BYTES_PER_SLOT)
    if not settings.slots and affordable < fitting:
        note(f"{fitting} slots would fit, but this node's memory allows for {affordable}. slots= overrides that.")
    return settings.slots or min(fitting, affordable), gpus


def workers_on(node: Mapping[str, float], cpus: int, gpus: float) -> int:
    by_gpu = int(node.get("GPU", 0)) * int(1 / gpus + 1e-9) if gpus else math.inf
    return int(min(node.get("CPU", 0) // cpus, by_gpu))


def _usable_gpus(
    settings: SweepSettings, nodes: Sequence[Mapping[str, float]], runtime: Runtime, note: Callable[[str], None]
) -> float:
    present = any(node.get("GPU") for node in nodes)
    gpus = float(present or autoscaler_limits().get("GPU", 0) > 0) if settings.gpus is None else settings.gpus
    if not gpus or not present or _probe(gpus, runtime):
        return gpus
    cause = "Ray sees a GPU, but torch cannot use it: its build may be for CPUs only, or not fit the driver."
    if settings.gpus:
        raise SettingError(f"gpus={settings.gpus:g} cannot be met. {cause} Mend that, or set gpus=0.")
    note(f"{cause} The sweep trains on all CPU cores.")
    return 0.0


def _probe(gpus: float, runtime: Runtime) -> bool:
    """Whether torch can use a GPU. If none is free to try, it is taken to work: each worker checks its own too."""
    if runtime.embedded:
        return _cuda_works()
    answer = ray.remote(num_cpus=0, num_gpus=gpus, max_retries=0)(_cuda_works).remote()
    try:
        return ray.get(answer, timeout=PROBE_SECONDS)
    except ray.exceptions.RayError:
        ray.cancel(answer, force=True)
        return True


def _cuda_works() -> bool:
    import torch

    return torch.cuda.is_available()


def _too_few(
    settings: SweepSettings, gpus: float, nodes: Sequence[Mapping[str, float]], runtime: Runtime
) -> SettingError:
    total = {name: sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU")}
    workers = (settings.slots or 1) * settings.workers
    asked, need = f"workers={settings.workers}", f"{workers * settings.cpus} CPUs"
    if settings.slots:
        asked += f" in slots={settings.slots}"
    if gpus:
        need += f" and {workers * gpus:g} GPUs"
    where = "this machine has" if len(nodes) == 1 else f"the cluster's {len(nodes)} nodes have"
    growing = "" if runtime.embedded else " If more nodes will join, say how many slots to ask for, with slots=."
    return SettingError(
        f"{asked} needs {need}, but {where} {total['CPU']:g} CPUs and {total['GPU']:g} GPUs. "
        f"Lower workers, slots, cpus or gpus.{growing}"
    )
