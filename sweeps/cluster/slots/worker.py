"""What each of a slot's workers runs: job after job, inside one `TorchTrainer.fit()`."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import ray.train
import torch

from sweeps.cluster.shipping.transfer import receiving
from sweeps.cluster.slots.link import QueueLink
from sweeps.cluster.slots.logs import open_log
from sweeps.cluster.slots.spec import SlotSpec
from sweeps.cluster.slots.watchdog import Watchdog
from sweeps.protocol import Job, Outcome
from sweeps.worker.job_runner import JobRunner
from trainables.training.ranks import Ranks
from trainables.training.spec import Callbacks


def serve(spec: SlotSpec) -> None:
    """Returns when the queue is closed or dead, or has had no job for a while."""
    with receiving(spec.transfer) as localise:
        _serve(spec, localise)


def _serve(spec: SlotSpec, localise: Callable[[Job], Job]) -> None:
    context = ray.train.get_context()
    ranks = Ranks(context.get_world_rank(), context.get_world_size(), _device(spec))
    torch.set_num_threads(spec.cpus)
    with contextlib.suppress(OSError):
        os.chdir(spec.directory)
    group = None
    if ranks.size > 1:
        from sweeps.cluster.slots.group import Group

        group = Group(ranks, spec.local)
    log = open_log(spec, ranks.rank)
    link, runner = QueueLink(spec.queue, spec.number), JobRunner(ranks, localise)
    watchdog = Watchdog(spec.queue, spec.number, spec.timeout_s, link.flush)
    callbacks = Callbacks(report=link.report, go_on=link.go_on, pulse=watchdog.pulse)
    note = link.note if ranks.leads else lambda text: None
    while True:
        job = link.take(spec.idle_s) if ranks.leads else None
        if (job := group.share(job) if group else job) is None:
            return
        with log.capturing(job) if log else contextlib.nullcontext(), watchdog.watching():
            outcome = runner.run(job, callbacks, note)
        if group:
            outcome = _settle(group, outcome, link)
        if ranks.leads:
            link.end(outcome)


def _device(spec: SlotSpec) -> torch.device:
    if not spec.gpus:
        return torch.device("cpu")
    from ray.train.torch import get_device

    # Ray also schedules on logical GPUs, where torch has none to use.
    if (device := get_device() if torch.cuda.is_available() else torch.device("cpu")).type == "cuda":
        torch.cuda.set_device(device)
    return device


def _settle(group: Any, outcome: Outcome, link: QueueLink) -> Outcome:
    try:
        return group.settle(outcome)
    except RuntimeError:
        # A failure that the peers never confirmed is either this rank's own, or just the echo of a peer's death.
        if outcome.failure and not any(
            word in outcome.failure.message.lower() for word in ("gloo", "nccl", "connection")
        ):
            link.end(outcome)
            link.flush(now=True)
        raise
