"""A sweep's slots and their queue, as the driver sees them."""

import contextlib
import dataclasses
import itertools
import pickle
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweeps.cluster.slots.private import found_no_resources
from sweeps.cluster.slots.queue import JobQueue
from sweeps.cluster.slots.spec import SlotSpec
from sweeps.cluster.slots.trainer import cause_of_death, run_slot, startup_error
from sweeps.errors import SweepError
from sweeps.protocol import Job
from sweeps.redaction import redact

FAILED_STARTS = 3
"""A slot whose workers fail this many times in a row before their first job is given up."""
WIND_DOWN_SECONDS = 30


class Slots:
    """Each slot has a thread, which starts its trainer when there is a job for it. The first `eager` start at once."""

    def __init__(
        self, spec: SlotSpec, count: int, eager: int, retries: int, scratch: str, note: Callable[[str], None]
    ) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor: Any = ray.remote(JobQueue)
        self.queue = actor.options(num_cpus=0, max_concurrency=100_000, scheduling_strategy=here).remote(count, retries)
        self._scratch, self._note, self._timeout_s = scratch, note, max(spec.timeout_s, 300)
        self._tokens = itertools.count()
        self._given_up: dict[int, str] = {}
        self.set_aside = 0  # waiting jobs that must avoid a slot, which is then free for another job
        self._load = self.queue.load.remote()
        self._asked = self._served = time.monotonic()
        specs = [dataclasses.replace(spec, number=number, queue=self.queue) for number in range(count)]
        self._threads = [
            threading.Thread(target=self._keep_slot, args=(one, one.number < eager), daemon=True) for one in specs
        ]
        for thread in self._threads:
            thread.start()

    def post(self, address: str, job: Job) -> int:
        """Returns the token under which the queue knows the job."""
        token = next(self._tokens)
        self.queue.post.remote(token, address, job.label, pickle.dumps(job))
        return token

    def check(self) -> None:
        """Raises if the queue has died, if no slot can start, or if no slot ever takes a job."""
        given_up = dict(self._given_up)
        for number, error in given_up.items():
            self._note(
                f"Slot {number} is given up, as it failed to start {FAILED_STARTS} times: {error.splitlines()[-1]}"
            )
        if len(given_up) == len(self._threads):
            raise SweepError(f"{given_up[0]}\nNo slot could start.")
        now = time.monotonic()
        if now - self._asked < 2 or not ray.wait([self._load], timeout=0)[0]:
            return
        waiting, running, self.set_aside = ray.get(self._load)
        self._load, self._asked = self.queue.load.remote(), now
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
        """Until the slots are gone, so that none can write into the folder after the driver has let go of it."""
        deadline = time.monotonic() + WIND_DOWN_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        ray.kill(self.queue)

    def _keep_slot(self, spec: SlotSpec, now: bool) -> None:
        failed_starts = 0
        with contextlib.suppress(ray.exceptions.RayError):
            while ray.is_initialized() and ray.get(self.queue.wanted.remote(spec.number, now)):
                now, error = False, None
                try:
                    run_slot(spec, f"slot-{spec.number}-{uuid.uuid4().hex[:12]}", self._scratch)
                except Exception as raised:
                    error = raised
                if not ray.is_initialized():
                    return
                if ray.get(self.queue.down.remote(spec.number, cause_of_death(error) if error else "its slot ended")):
                    failed_starts = 0
                elif error and not found_no_resources(error):
                    failed_starts += 1
                if failed_starts == FAILED_STARTS:
                    self._given_up[spec.number] = redact(startup_error(error))
                    return
