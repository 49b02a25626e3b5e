"""What Ray Train sends to a slot's new workers. It does not import torch, which `serve_slot` does more quickly."""

import gc
import importlib
import signal
from dataclasses import dataclass

from ray.train.backend import Backend, BackendConfig

from sweeps.cluster.machine import show_slot_gpus
from sweeps.cluster.slots.queue import SlotSpec


class _Backend(Backend):
    """Sets up nothing but the devices that the workers see."""

    share_cuda_visible_devices = True  # NCCL needs to see its peers' devices


@dataclass
class OwnGroup(BackendConfig):
    """The workers form their process group themselves: on loopback where they can, and anew after an exception."""

    backend: str = "gloo"  # TorchTrainer only reads it to see whether a TPU is meant

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


def serve_slot(config: dict[str, SlotSpec]) -> None:
    """Import what a worker needs, and serve jobs. The slot's trainer runs this on each of its workers."""
    spec = config["spec"]
    show_slot_gpus(spec.gpus, spec.workers)
    # An embedded Ray is started with SIGTERM blocked. Processes that the task starts must not inherit that.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    # Imports make many objects and no garbage. Once they are frozen, no later collection has to look at them.
    gc.disable()
    from sweeps.cluster.slots.worker import serve

    for module in spec.preload:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    serve(spec)
