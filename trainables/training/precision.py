"""Torch's process-wide switches, set for one run and put back after it."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from trainables.errors import SettingError
from trainables.training.settings import TrainSettings

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(settings: TrainSettings, device: torch.device) -> Any:
    """Return the context in which the loss runs at this `train.precision`."""
    if settings.precision in HALF:
        # The cache would hold a copy of every block's weights.
        return torch.autocast(device.type, HALF[settings.precision], cache_enabled=not settings.shard)
    return contextlib.nullcontext()


@contextlib.contextmanager
def restored_flags() -> Iterator[None]:
    """Undo whatever the settings or the user's code switch inside the block."""
    cudnn = torch.backends.cudnn
    pairs: list[tuple[Any, Any]] = [
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        *((partial(getattr, cudnn, name), partial(setattr, cudnn, name)) for name in ("benchmark", "deterministic")),
    ]
    before = [read() for read, _ in pairs]
    with _restored_tf32():
        try:
            yield
        finally:
            for (read, write), value in zip(pairs, before, strict=True):
                if read() != value:
                    write(value)


@contextlib.contextmanager
def _restored_tf32() -> Iterator[None]:
    """Put back both of torch's sets of TF32 switches. Reading the older raises once the newer contradicts it."""
    backends = torch.backends
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    # Parents come before their children, which inherit from them.
    owners: list[Any] = [backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    owners += [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]  # type: ignore[attr-defined]
    matmul = torch.get_float32_matmul_precision
    convolutions = partial(getattr, cudnn, "allow_tf32")
    old_matmul = _or_none(matmul)
    old_convolutions = _or_none(convolutions)
    before = [owner.fp32_precision for owner in owners]

    def restore_newer() -> None:
        for owner, value in zip(owners, before, strict=True):
            for attempt in ("none", value):  # "none" inherits
                if owner.fp32_precision != value:
                    owner.fp32_precision = attempt

    try:
        yield
    finally:
        restore_newer()
        if _or_none(matmul) != old_matmul:
            torch.set_float32_matmul_precision(old_matmul or "highest")
        if _or_none(convolutions) != old_convolutions:
            cudnn.allow_tf32 = old_convolutions is not False
        restore_newer()  # the older switches set the newer ones too


def _or_none(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except RuntimeError:
        return None


@contextlib.contextmanager
def torch_flags(settings: TrainSettings, device: torch.device) -> Iterator[None]:
    """Set torch's switches as the settings ask, and put them back afterwards."""
    if settings.tf32 and device.type != "cuda":
        raise SettingError("train.tf32 would have no effect: it needs a GPU. Drop it with train.tf32=false.")
    with restored_flags():
        if settings.tf32 is not None:
            torch.set_float32_matmul_precision("high" if settings.tf32 else "highest")
            torch.backends.cudnn.allow_tf32 = settings.tf32
            for layers in (torch.backends.cudnn.conv, torch.backends.cudnn.rnn):  # type: ignore[attr-defined]
                layers.fp32_precision = "tf32" if settings.tf32 else "ieee"  # type: ignore[union-attr]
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
