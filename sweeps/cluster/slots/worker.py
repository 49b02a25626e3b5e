"""What each of a slot's workers runs: job after job, inside one `TorchTrainer.fit()`."""

import contextlib
import os
from collections.abc import Callable

import ray.train
import torch

from sweeps.cluster.shipping.transfer import receiving
from sweeps.cluster.slots.group import Group
from sweeps.cluster.slots.link import QueueLink
from sweeps.cluster.slots.logs import open_log
from sweeps.cluster.slots.spec import SlotSpec
from sweeps.cluster.slots.watchdog import Watchdog
from sweeps.programs.failures import Cancelled
from sweeps.programs.runner import JobRunner
from sweeps.protocol import SLOT_FAULTS, Job
from trainables.training.ranks import Ranks
from trainables.training.spec import Callbacks


def serve(spec: SlotSpec) -> None:
    """Returns when the queue is closed or has had no job for a while, or when this process should be replaced."""
    with receiving(spec.transfer) as localise:
        _serve(spec, localise)


def _serve(spec: SlotSpec, localise: Callable[[Job], Job]) -> None:
    context = ray.train.get_context()
    ranks = Ranks(context.get_world_rank(), context.get_world_size(), _device(spec))
    torch.set_num_threads(spec.cpus)
    with contextlib.suppress(OSError):
        os.chdir(spec.directory)
    host = "127.0.0.1" if spec.local else ray.util.get_node_ip_address()
    log, runner = open_log(spec, ranks.rank), JobRunner(ranks, localise, host)
    link = QueueLink(spec.queue, spec.number, _place(spec))
    group = Group(ranks, spec, link, host) if ranks.size > 1 else None
    watchdog = Watchdog(spec.queue, spec.number, spec.timeout_s, link.flush)

    def pulse() -> None:
        if link.is_cancelled:
            raise Cancelled("the trial was stopped")
        watchdog.pulse()

    callbacks = Callbacks(report=link.report, go_on=link.go_on, pulse=pulse)
    note = link.note if ranks.leads else lambda text: None
    while True:
        job = link.take(spec.idle_s) if ranks.leads else None
        if (job := group.share(job) if group else job) is None:
            return
        with watchdog.watching(), log.capturing(job) if log else contextlib.nullcontext():
            outcome = runner.run(job, callbacks, note)
        if group:
            outcome = group.settle(outcome)
        if ranks.leads:
            link.end(outcome)
        if outcome.failure and outcome.failure.kind in SLOT_FAULTS:
            link.flush(now=True)
            return


def _device(spec: SlotSpec) -> torch.device:
    if not spec.gpus:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} cannot use the GPU of {ray.util.get_node_ip_address()}.")
    from ray.train.torch import get_device

    torch.cuda.set_device(device := get_device())
    return device


def _place(spec: SlotSpec) -> str:
    """A restarted slot may get another GPU, so a fault is held against the GPU and not against the slot's number."""
    if not spec.gpus:
        return f"slot {spec.number}"
    gpus = ", ".join(map(str, ray.get_gpu_ids()))
    return f"the slot on GPU {gpus} of {ray.util.get_node_ip_address()}"
