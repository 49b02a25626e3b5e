"""Torch's process-wide switches, set for one run and put back after it."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from trainables.errors import SettingError
from trainables.training.settings import TrainSettings

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(settings: TrainSettings, device: torch.device) -> Any:
    if settings.precision in HALF:
        return torch.autocast(device.type, HALF[settings.precision])
    return contextlib.nullcontext()


@contextlib.contextmanager
def restored_flags() -> Iterator[None]:
    """Undo whatever the settings or the user's code switch inside the block."""
    switches = [(torch.backends.cudnn, name) for name in ("allow_tf32", "benchmark", "deterministic")]
    pairs: list[tuple[Any, Any]] = [
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    ]
    before = [getattr(owner, name) for owner, name in switches], [read() for read, _ in pairs]
    try:
        yield
    finally:
        for (owner, name), value in zip(switches, before[0], strict=True):
            setattr(owner, name, value)
        for (read, write), value in zip(pairs, before[1], strict=True):
            if read() != value:
                write(value)


@contextlib.contextmanager
def torch_flags(settings: TrainSettings, device: torch.device) -> Iterator[None]:
    if settings.tf32 and device.type != "cuda":
        raise SettingError("train.tf32 would have no effect: it needs a GPU. Drop it with train.tf32=false.")
    with restored_flags():
        if settings.tf32 is not None:
            torch.set_float32_matmul_precision("high" if settings.tf32 else "highest")
            torch.backends.cudnn.allow_tf32 = settings.tf32
        if settings.precision == "fp64":
            torch.set_default_dtype(torch.float64)
        if settings.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.set_deterministic_debug_mode("error")
            torch.backends.cudnn.benchmark = False
        try:
            yield
        finally:
            if settings.compile:
                # Past a few recompilations of one function, torch would silently stop compiling it.
                torch.compiler.reset()
