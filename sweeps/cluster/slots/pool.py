"""The slots of one sweep, on whatever Ray there is."""

import contextlib
import itertools
import math
import os
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweeps.cluster.runtime.start import Runtime
from sweeps.cluster.shipping.transfer import prepare_transfer
from sweeps.cluster.slots.mailbox import Mailbox
from sweeps.cluster.slots.trainer import SlotSpec, run_slot
from sweeps.cluster.tune.tuner import Relay, run_tuner
from sweeps.config.load import Config
from sweeps.config.settings import SweepSettings
from sweeps.errors import SweepError
from sweeps.results.folder import SweepFolder
from sweeps.stages.dispatch import Dispatcher
from trainables.errors import SettingError

RESTARTS = 5
"""Of the mailbox, or of one slot's trainer, before the sweep gives up."""
WIND_DOWN_SECONDS = 30


def workers_on(node: Mapping[str, float], cpus: int, gpus: float) -> int:
    by_gpu = int(node.get("GPU", 0)) * int(1 / gpus + 1e-9) if gpus else math.inf
    return int(min(node.get("CPU", 0) // cpus, by_gpu))


def fit_slots(settings: SweepSettings, nodes: Sequence[Mapping[str, float]]) -> tuple[int, float]:
    """How many slots to run on nodes with these resources, and each worker's GPUs."""
    total = {name: sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU")}
    gpus = float(total["GPU"] > 0) if settings.gpus is None else settings.gpus
    fitting = sum(workers_on(node, settings.cpus, gpus) for node in nodes) // settings.workers
    if (settings.slots or 1) > fitting:
        workers = (settings.slots or 1) * settings.workers
        asked = f"workers={settings.workers}" + f" in slots={settings.slots}" * bool(settings.slots)
        need = f"{workers * settings.cpus} CPUs" + f" and {workers * gpus:g} GPUs" * bool(gpus)
        where = "this machine has" if len(nodes) == 1 else f"the cluster's {len(nodes)} nodes have"
        raise SettingError(
            f"{asked} needs {need}, but {where} {total['CPU']:g} CPUs and {total['GPU']:g} GPUs. "
            "Lower workers, slots, cpus or gpus."
        )
    return settings.slots or fitting, gpus


class _MailboxDied(Exception):
    pass


class RayPool:
    """A slot's trainer starts when there is a job for it. So the first batch is checked before the others start."""

    def __init__(self, config: Config, folder: SweepFolder, runtime: Runtime) -> None:
        self._settings, self._runtime = config.settings, runtime
        nodes = [node for node in ray.nodes() if node["Alive"]]
        self.slots, self._gpus = fit_slots(config.settings, [node["Resources"] for node in nodes])
        able = [node for node in nodes if workers_on(node["Resources"], config.settings.cpus, self._gpus)]
        transfer: tuple[Any, list[str]] = (None, []) if runtime.local else prepare_transfer(config, folder.root, able)
        self._transfer, self._notes = transfer
        self._logs = (folder / "logs").uri if folder.root.local else ""
        self._running: tuple[Any, list[threading.Thread]] | None = None
        if self._logs:
            os.makedirs(self._logs, exist_ok=True)

    def drive(self, dispatcher: Dispatcher) -> None:
        for text in self._notes:
            dispatcher.note(text)
        for _ in range(RESTARTS):
            try:
                return self._drive_once(dispatcher)
            except _MailboxDied:
                self.wait()
                dispatcher.recall("The mailbox between the driver and the slots died, so the slots were restarted.")
        raise SweepError(f"The mailbox actor died {RESTARTS} times. The same command carries on.")

    def _drive_once(self, dispatcher: Dispatcher) -> None:
        name = f"sweep-{uuid.uuid4().hex[:12]}"
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        mailbox = Mailbox.options(name=name, scheduling_strategy=here).remote()  # type: ignore[attr-defined]
        errors: list[Exception] = []
        threads = [
            threading.Thread(target=self._keep_slot, args=(self._spec(number, mailbox), name, errors), daemon=True)
            for number in range(self.slots)
        ]
        for thread in threads:
            thread.start()
        health = _Health(mailbox, errors, self._settings.timeout_minutes * 60, dispatcher)
        self._running = mailbox, threads
        try:
            run_tuner(Relay(dispatcher, mailbox, name, health.check), self._runtime.scratch)
        finally:
            mailbox.close.remote()

    def wait(self) -> None:
        """Until the slots are gone, so that none can write into the folder after the driver has let go of it."""
        if self._running is None:
            return
        (mailbox, threads), self._running = self._running, None
        deadline = time.monotonic() + WIND_DOWN_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        ray.kill(mailbox)

    def _spec(self, number: int, mailbox: Any) -> SlotSpec:
        settings = self._settings
        return SlotSpec(
            number,
            mailbox,
            settings.workers,
            settings.cpus,
            self._gpus,
            local=self._runtime.local,
            timeout_s=settings.timeout_minutes * 60,
            idle_s=settings.cluster.idle_minutes * 60,
            directory=os.getcwd(),
            logs=self._logs,
            transfer=self._transfer,
        )

    def _keep_slot(self, spec: SlotSpec, name: str, errors: list[Exception]) -> None:
        failures = 0
        with contextlib.suppress(ray.exceptions.RayError):
            for start in itertools.count():
                if not ray.is_initialized() or not ray.get(spec.mailbox.wanted.remote(spec.number)):
                    return
                try:
                    run_slot(spec, f"{name}-{spec.number}-{start}", self._runtime.scratch)
                except Exception as error:
                    if (failures := failures + 1) == RESTARTS:
                        errors.append(error)
                        return
                if ray.is_initialized():
                    ray.get(spec.mailbox.down.remote(spec.number, "its slot failed"))


class _Health:
    """Notices a dead mailbox, a slot that cannot start, and jobs that no slot ever takes."""

    def __init__(self, mailbox: Any, errors: list[Exception], timeout_s: float, dispatcher: Dispatcher) -> None:
        self._mailbox, self._errors, self._dispatcher = mailbox, errors, dispatcher
        self._timeout_s = max(timeout_s, 300)
        self._load = mailbox.load.remote()
        self._asked = self._served = time.monotonic()

    def check(self) -> None:
        if self._errors:
            raise SweepError(f"A slot failed {RESTARTS} times: {self._errors[0]}")
        now = time.monotonic()
        if now - self._asked < 2 or not ray.wait([self._load], timeout=0)[0]:
            return
        try:
            waiting, running = ray.get(self._load)
        except ray.exceptions.RayError:
            raise _MailboxDied from None
        self._load, self._asked = self._mailbox.load.remote(), now
        if running or not waiting:
            self._served = now
        elif now - self._served > self._timeout_s:
            raise SweepError(
                f"No slot has started in {self._timeout_s / 60:g} minutes. Other work may hold the resources, a node "
                "may be gone, or this package may be missing on the workers. The same command carries on."
            )
        elif now - self._served > 90:
            self._dispatcher.note("Waiting for a slot to start: the cluster may be busy, or may have lost a node.")
