"""What this process may use of its machine. Ray and psutil count all of it, also within a Slurm job or a pod."""

import contextlib
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

from trainables.errors import SettingError

PROCESS = Path("/proc/self")
MEMORY_FILES = (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes"))
"""A control group's limit and use, in versions 2 and 1."""


def usable_cores() -> int:
    """Count the cores that this process's affinity, its control groups and its Slurm job all allow."""
    limits: list[float] = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if (allocated := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal():
        limits.append(int(allocated))  # not every Slurm confines its jobs
    for group in _control_groups("cpu"):
        with contextlib.suppress(OSError, ValueError):  # the group has no quota
            if (group / "cpu.max").exists():
                quota, period = map(int, (group / "cpu.max").read_text().split())
            else:
                quota = int((group / "cpu.cfs_quota_us").read_text())
                period = int((group / "cpu.cfs_period_us").read_text())
            if quota > 0:
                limits.append(quota / period)
    return max(1, int(min(limits)))


def available_bytes() -> int:
    """Return the memory that this process can still take, before the machine or one of its control groups is full."""
    limits = [psutil.virtual_memory().available]
    for group in _control_groups("memory"):
        for limit_file, usage_file in MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # the group has no limit
                free = int((group / limit_file).read_text()) - int((group / usage_file).read_text())
                limits.append(free + _cached_bytes(group))
    return max(0, min(limits))


def _cached_bytes(group: Path) -> int:
    """Return how much of a group's memory holds copies of files, which the system drops when it needs the room."""
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file"))


def _control_groups(controller: str) -> Iterator[Path]:
    """Give the folder of this process's control group, and those of the groups above it, whose limits hold too."""
    try:
        memberships = [line.split(":", 2) for line in (PROCESS / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (PROCESS / "mountinfo").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in memberships:
        for _, _, _, root, mounted_at, *_, kind, _, options in mounts:
            is_version_1 = kind == "cgroup" and controller in set(controllers.split(",")) & set(options.split(","))
            is_version_2 = kind == "cgroup2" and not controllers
            if (is_version_1 or is_version_2) and Path(group).is_relative_to(root):
                below = Path(group).relative_to(root)
                yield from (mounted_at / part for part in (below, *below.parents))


def gpu_variables() -> dict[str, str]:
    """Return the variables with which a Ray that starts here hands out the right GPUs."""
    variables = {}
    devices = _nvidia_devices()
    if any(map(_is_mig_slice, devices)):
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    # Slurm names AMD's GPUs in this variable, which Ray refuses. HIP numbers those that it leaves from 0.
    if "ROCR_VISIBLE_DEVICES" in os.environ and "HIP_VISIBLE_DEVICES" not in os.environ:
        variables["HIP_VISIBLE_DEVICES"] = ",".join(map(str, range(len(_listed("ROCR_VISIBLE_DEVICES")))))
    return variables


def gpu_count() -> int | None:
    """Count the GPUs once `gpu_variables` are set. None leaves it to Ray, which takes all slices of a GPU for one."""
    if _is_apple_silicon():
        return 0
    visible = _listed("CUDA_VISIBLE_DEVICES")
    return len(visible) if any(map(_is_mig_slice, visible)) else None


def refuse_unusable_gpus(gpus: float | None, workers: int) -> None:
    """Refuse settings that this machine's kind of GPU cannot meet, once `gpu_variables` are set."""
    if gpus and _is_apple_silicon():
        raise SettingError(
            f"gpus={gpus:g} needs an NVIDIA or AMD GPU. A sweep does not hand out that of Apple Silicon.",
            "gpus",
            "Leave gpus out. A task then trains on the CPU, and a script can still choose `mps` itself.",
        )
    if gpus != 0:
        _refuse_ranks_on_slices(workers)


def show_slot_gpus(gpus: float, workers: int) -> None:
    """In a slot's worker, before torch looks for GPUs: let every library see those of the slot, and no others.

    Ray leaves all of them visible to a worker that asks for none. It shares a slot's GPUs among its workers only in
    CUDA's variable, and ROCm prefers its own.
    """
    if not gpus:
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
        return
    _refuse_ranks_on_slices(workers)
    if "HIP_VISIBLE_DEVICES" in os.environ and "CUDA_VISIBLE_DEVICES" in os.environ:
        os.environ["HIP_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]


def _refuse_ranks_on_slices(workers: int) -> None:
    if workers > 1 and any(map(_is_mig_slice, _listed("CUDA_VISIBLE_DEVICES"))):
        raise SettingError(
            f"workers={workers} cannot train on MIG slices, which NCCL does not connect.",
            "workers",
            "Set workers=1 for a trial on each slice, or name whole GPUs in CUDA_VISIBLE_DEVICES.",
        )


def _is_mig_slice(device: str) -> bool:
    return device.startswith("MIG-")


def _nvidia_devices() -> list[str]:
    """Name the visible NVIDIA devices, with its slices in place of each GPU that is split by MIG."""
    listing = ""
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    every_gpu = []
    devices_of = {}
    for index, lines in re.findall(r"^GPU (\d+):(.*(?:\n .*)*)", listing, re.M):
        gpu, *slices = re.findall(r"\(UUID: (\S+)\)", lines) or [index]
        every_gpu.append(gpu)
        devices_of[index] = devices_of[gpu] = slices or [gpu]
    visible = _listed("CUDA_VISIBLE_DEVICES") if "CUDA_VISIBLE_DEVICES" in os.environ else every_gpu
    return [device for name in visible for device in devices_of.get(name, [name])]


def _listed(variable: str) -> list[str]:
    return [name for name in os.environ.get(variable, "").split(",") if name]


def _is_apple_silicon() -> bool:
    return platform.system() == "Darwin" and platform.machine() == "arm64"
