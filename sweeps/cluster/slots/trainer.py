"""A slot: one long-lived `TorchTrainer.fit()`, whose workers serve trial after trial.

Ray's documented recipe, a trainer inside every trial, pays for new processes and their imports each time. Train's
controller loads this module too, so it must not import torch.
"""

import re
from dataclasses import dataclass
from typing import Any

from ray.train import UserCallback
from ray.train.backend import Backend, BackendConfig

from sweeps.cluster.slots.spec import SlotSpec


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see its peers' devices


@dataclass
class _OwnGroup(BackendConfig):
    """The workers form their process group themselves: on loopback where they can, and anew after an exception."""

    backend: str = "gloo"  # TorchTrainer only reads it to see whether a TPU is meant

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _ReportLoss(UserCallback):
    """Frees a dead worker's job at once, also if the slot can never be restarted."""

    def __init__(self, spec: SlotSpec) -> None:
        self.spec = spec

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        text = " ".join(str(error) for error in worker_exceptions.values()).lower()
        reason = "its worker was killed for using too much memory" if "low on memory" in text else "its worker died"
        if detail := re.search(r"worker exit detail: (.{20,160}?)\.( |$)", text):
            reason += f" ({detail[1]})"
        self.spec.queue.lost.remote(self.spec.number, reason)


def _serve(config: dict[str, SlotSpec]) -> None:
    from sweeps.cluster.slots.worker import serve

    serve(config["spec"])


def run_slot(spec: SlotSpec, name: str, storage: str) -> None:
    """Blocks until the workers have returned. Train restarts them whenever one dies."""
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from sweeps.cluster.private import without_helper_actors

    resources = {"CPU": spec.cpus} | ({"GPU": spec.gpus} if spec.gpus else {})
    trainer = TorchTrainer(
        _serve,
        train_loop_config={"spec": spec},
        torch_config=_OwnGroup(),  # type: ignore[arg-type]
        scaling_config=ScalingConfig(num_workers=spec.workers, use_gpu=bool(spec.gpus), resources_per_worker=resources),
        run_config=RunConfig(  # type: ignore[call-arg]  # mypy sees Train v1's class
            name=name,
            storage_path=storage,
            # Otherwise data that is built from a set of strings would differ between workers, and on a resume.
            worker_runtime_env={"env_vars": {"PYTHONHASHSEED": "0"}},
            failure_config=FailureConfig(max_failures=-1),
            callbacks=[_ReportLoss(spec)],  # type: ignore[list-item]
        ),
    )
    without_helper_actors(trainer).fit()
