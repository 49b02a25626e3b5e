"""A slot's process group, which outlives a trial's exception.

When one rank raises, its peers stay blocked in a collective. Under gloo the rank destroys the group, which closes its
sockets and fails the peers too; all swap outcomes through the store, and they form a new group. Under NCCL destroying
is itself collective, so the peers stay blocked: the rank then sends its failure to the driver, and ends the slot.
"""

import gc
import os
import pickle
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import psutil
import ray

# Both pin whichever group exists when they are first imported, and its sockets would then never close.
import torch._dynamo
import torch.distributed as dist
import torch.distributed.nn  # noqa: F401

from sweeps.cluster.slots.queue import SlotSpec
from sweeps.protocol import Outcome
from trainables.training.parallel import Ranks

FOREVER = timedelta(days=365)
"""The watchdog bounds every wait, and can say where it hangs."""


class Group:
    """One rank's part in the group. `give_up` sends its failure to the driver if its peers stay blocked."""

    def __init__(self, ranks: Ranks, spec: SlotSpec, host: str, give_up: Callable[[Outcome], None]) -> None:
        self.ranks = ranks
        self._spec = spec
        self._send_failure = give_up
        self._jobs = 0
        # Gloo would go by the host's name, which often stands for a loopback address.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(one.address == host for one in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        self.store = self._open_store(host)
        self._form()

    def _open_store(self, host: str) -> Any:
        """Open the store through which the ranks talk. The leader hosts it, and the queue tells the others where."""
        if not self.ranks.leads:
            host, port = ray.get(self._spec.queue.meet.remote(self._spec.number, None))
            return dist.TCPStore(host, port, timeout=FOREVER)
        # Left to itself, the store listens on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, timeout=FOREVER, master_listen_fd=listener.detach()
        )
        ray.get(self._spec.queue.meet.remote(self._spec.number, (host, port)))
        return store

    def _form(self) -> None:
        """Form a new process group."""
        backend = "cpu:gloo,cuda:nccl" if self.ranks.device.type == "cuda" else "gloo"
        store = dist.PrefixStore(f"group-{self._jobs}", self.store)
        dist.init_process_group(
            backend, store=store, rank=self.ranks.rank, world_size=self.ranks.size, timeout=timedelta(days=7)
        )

    def share(self, job: Any) -> Any:
        """Return the leader's next job, on every rank."""
        self._jobs += 1
        key = f"{self._jobs}/job"
        if not self.ranks.leads:
            return pickle.loads(self.store.get(key))
        self.store.set(key, pickle.dumps(job))
        for old in ("job", "failures", *range(self.ranks.size)):
            self.store.delete_key(f"{self._jobs - 2}/{old}")
        return job

    def settle(self, outcome: Outcome) -> Outcome:
        """Agree on the job's outcome: the leader's, or the failure of the rank that failed first."""
        order = self.store.add(f"{self._jobs}/failures", 1) if outcome.failure else 0
        keys = [f"{self._jobs}/{rank}" for rank in range(self.ranks.size)]
        self.store.set(keys[self.ranks.rank], pickle.dumps((order, outcome.failure)))
        timer = threading.Timer(self._spec.peers_fail_s, self._give_up, [outcome])
        if order == 1:
            timer.start()
        if outcome.failure and self.ranks.device.type != "cuda":
            self._dissolve()
        self.store.wait(keys)
        failures = sorted(pair for pair in map(pickle.loads, self.store.multi_get(keys)) if pair[1])
        if failures:
            self._dissolve()
        timer.cancel()
        if not failures:
            return outcome
        self._form()
        return Outcome(failure=failures[0][1])

    def _give_up(self, outcome: Outcome) -> None:
        """Send this rank's failure, and end the slot."""
        self._send_failure(outcome)
        os._exit(1)

    def _dissolve(self) -> None:
        """Destroy the process group, and let its sockets close."""
        if dist.is_initialized():
            dist.destroy_process_group()
            gc.collect()
