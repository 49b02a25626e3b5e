"""A sweep's slots and their queue, as the driver sees them.

A slot is one long-lived `TorchTrainer.fit()`, whose workers serve trial after trial. Ray's documented recipe, a trainer
inside every trial, pays for new processes and their imports each time.
"""

import contextlib
import dataclasses
import itertools
import pickle
import re
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweeps.cluster.slots.entry import OwnGroup, serve_slot
from sweeps.cluster.slots.private import LeanTrainer, found_no_resources, train_environment
from sweeps.cluster.slots.queue import JobQueue, SlotSpec
from sweeps.errors import SweepError
from sweeps.protocol import Job
from sweeps.redaction import redact

FAILED_STARTS = 3
"""A slot whose workers fail this many times in a row before their first job is given up."""
WIND_DOWN_SECONDS = 30
PEERS_FAIL_SECONDS = 15
"""Longer than Ray Train takes to notice a dead rank, so a failure that outlasts it is no echo of one."""


class Slots:
    """Starts the queue and the slots, and watches over them.

    Each slot has a thread, which starts its trainer when there is a job for it. The first `eager` start at once.
    """

    def __init__(
        self, spec: SlotSpec, count: int, eager: int, retries: int, scratch: str, note: Callable[[str], None]
    ) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor: Any = ray.remote(JobQueue)
        self.queue = actor.options(num_cpus=0, max_concurrency=100_000, scheduling_strategy=here).remote(count, retries)
        self._scratch = scratch
        self._note = note
        self._timeout_s = max(spec.timeout_s, 300)
        self._tokens = itertools.count()
        self._given_up: dict[int, str] = {}
        self.set_aside = 0  # waiting jobs that must avoid a slot, which is then free for another job
        self._load = self.queue.load.remote()
        self._asked = time.monotonic()  # for the queue's load
        self._served = self._asked  # when a job last ran, or none waited
        specs = [dataclasses.replace(spec, number=number, queue=self.queue) for number in range(count)]
        self._threads = [
            threading.Thread(target=self._keep_slot, args=(one, one.number < eager), daemon=True) for one in specs
        ]
        for thread in self._threads:
            thread.start()

    def post(self, address: str, job: Job) -> int:
        """Put a job in the queue, and return the token under which it is known there."""
        token = next(self._tokens)
        self.queue.post.remote(token, address, job.label, pickle.dumps(job))
        return token

    def check(self) -> None:
        """Raises if the queue has died, if no slot can start, or if no slot ever takes a job."""
        given_up = dict(self._given_up)
        for number, error in given_up.items():
            reason = error.splitlines()[-1]
            self._note(f"Slot {number} is given up, as it failed to start {FAILED_STARTS} times: {reason}")
        if len(given_up) == len(self._threads):
            raise SweepError(f"{given_up[0]}\nNo slot could start.")
        now = time.monotonic()
        if now - self._asked < 2 or not ray.wait([self._load], timeout=0)[0]:
            return
        waiting, running, self.set_aside = ray.get(self._load)
        self._load = self.queue.load.remote()
        self._asked = now
        if running or not waiting:
            self._served = now
        elif now - self._served > self._timeout_s:
            raise SweepError(
                f"No slot has started in {self._timeout_s / 60:g} minutes. Other work may hold the resources, a node "
                "may be gone, or this package may be missing on the workers. The same command carries on."
            )
        elif now - self._served > 90:
            self._note("Waiting for a slot to start: the cluster may be busy, or may have lost a node.")

    def close(self) -> None:
        """Tell the slots to end, without waiting for them."""
        self.queue.close.remote()

    def wait(self) -> None:
        """Wait until the slots are gone, so that none writes into the folder after the driver has let go of it."""
        deadline = time.monotonic() + WIND_DOWN_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        ray.kill(self.queue)

    def _keep_slot(self, spec: SlotSpec, now: bool) -> None:
        """Run one slot's trainer whenever it is wanted, until the queue closes or it cannot start."""
        failed_starts = 0
        with contextlib.suppress(ray.exceptions.RayError):
            while ray.is_initialized():
                is_wanted = self.queue.wanted.remote(spec.number, now)
                if not (now or ray.get(is_wanted)):  # an eager slot's workers start beside the queue, and not after it
                    return
                now = False
                error = None
                try:
                    run_slot(spec, f"slot-{spec.number}-{uuid.uuid4().hex[:12]}", self._scratch)
                except Exception as raised:
                    error = raised
                if not ray.is_initialized():
                    return
                reason = cause_of_death(error) if error else "its slot ended"
                ray.get(is_wanted)  # the queue must hear of the start before the end
                had_started = ray.get(self.queue.down.remote(spec.number, reason))
                if had_started:
                    failed_starts = 0
                elif error and not found_no_resources(error):
                    failed_starts += 1
                if failed_starts == FAILED_STARTS:
                    self._given_up[spec.number] = redact(startup_error(error))
                    return


def run_slot(spec: SlotSpec, name: str, storage: str) -> None:
    """Run a slot's trainer until its workers return. Raise if one dies, or if the resources do not come in time."""
    resources = {"CPU": spec.cpus} | ({"GPU": spec.gpus} if spec.gpus else {})
    # Without a fixed hash seed, data that is built from a set of strings would differ between workers, and on a resume.
    variables = train_environment() | spec.variables | {"PYTHONHASHSEED": "0"}
    LeanTrainer(
        serve_slot,
        train_loop_config={"spec": spec},
        torch_config=OwnGroup(),  # type: ignore[arg-type]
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
