"""A slot: one long-lived `TorchTrainer.fit()`, whose workers serve trial after trial.

Ray's documented recipe, a trainer inside every trial, pays for new processes and their imports each time.
"""

import re
from dataclasses import dataclass

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig

from sweeps.cluster.slots.entry import serve_slot
from sweeps.cluster.slots.private import LeanTrainer, train_environment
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


def run_slot(spec: SlotSpec, name: str, storage: str) -> None:
    """Blocks until the workers have returned. Raises if one dies, or if the resources do not come in time."""
    resources = {"CPU": spec.cpus} | ({"GPU": spec.gpus} if spec.gpus else {})
    # Without a fixed hash seed, data that is built from a set of strings would differ between workers, and on a resume.
    variables = train_environment() | {"PYTHONHASHSEED": "0"}
    LeanTrainer(
        serve_slot,
        train_loop_config={"spec": spec},
        torch_config=_OwnGroup(),  # type: ignore[arg-type]
        scaling_config=ScalingConfig(num_workers=spec.workers, use_gpu=bool(spec.gpus), resources_per_worker=resources),
        run_config=RunConfig(  # type: ignore[call-arg]  # mypy sees Train v1's classes
            name=name,
            storage_path=storage,
            worker_runtime_env={"env_vars": variables},
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),  # type: ignore[call-arg]
        ),
    ).fit()


def cause_of_death(error: Exception) -> str:
    """A few words on why `run_slot` raised, for the note on the job that it was running."""
    text = str(error).lower()
    reason = "its worker was killed for using too much memory" if "low on memory" in text else "its worker died"
    if detail := re.search(r"worker exit detail: (.{20,160}?)\.( |$)", text):
        reason += f" ({detail[1]})"
    return reason


def startup_error(error: BaseException | None) -> str:
    """What `run_slot` raised, followed by its causes. Train's own message often leaves them out."""
    messages = []
    while error is not None:
        messages.append(str(error).strip() or type(error).__name__)
        error = getattr(error, "controller_failure", error).__cause__
    return "\n".join(messages)
