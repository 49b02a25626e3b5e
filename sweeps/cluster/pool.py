"""Running a sweep's stages on Ray: Tune decides, and the slots train."""

import itertools
import os
import uuid
from collections.abc import Callable
from typing import Any

import ray

from sweeps.cluster.runtime.start import Runtime
from sweeps.cluster.shipping.transfer import prepare_transfer
from sweeps.cluster.slots.resources import plan_slots, workers_on
from sweeps.cluster.slots.slots import Slots
from sweeps.cluster.slots.spec import SlotSpec
from sweeps.cluster.tune.callbacks import UserCallbacks
from sweeps.cluster.tune.live import LiveTrials
from sweeps.cluster.tune.schedulers import NamedScheduler, StageScheduler
from sweeps.cluster.tune.tuner import run_tuner
from sweeps.config.checked import Config
from sweeps.errors import SweepError
from sweeps.protocol import Event, Job
from sweeps.results.folder import SweepFolder
from sweeps.scheduling.stage import Stage, StageTrial, Supervisor

RESTARTS = 5
"""Of the job queue and Tune's trainables, within one stage, before the sweep gives up."""


class RayPool:
    def __init__(
        self, config: Config, folder: SweepFolder, supervisor: Supervisor, runtime: Runtime, callbacks: UserCallbacks
    ) -> None:
        settings = self._settings = config.settings
        self._config, self._supervisor, self._runtime, self._callbacks = config, supervisor, runtime, callbacks
        self.slots, gpus = plan_slots(settings, runtime, supervisor.note)
        self.device = "GPU" if gpus else "CPU"
        transfer = None
        if not runtime.local:
            nodes = [node for node in ray.nodes() if node["Alive"]]
            able = [node for node in nodes if workers_on(node["Resources"], settings.cpus, gpus)]
            transfer, notes = prepare_transfer(config, folder.root, able)
            for text in notes:
                supervisor.note(text)
        logs = (folder / "logs").uri if folder.root.local else ""
        if logs:
            os.makedirs(logs, exist_ok=True)
        self._spec = SlotSpec(
            settings.workers,
            settings.cpus,
            gpus,
            local=runtime.local,
            timeout_s=settings.timeout_minutes * 60,
            idle_s=settings.cluster.idle_minutes * 60,
            directory=os.getcwd(),
            logs=logs,
            transfer=transfer,
        )
        # Tune's own folder is only worth keeping for what the user's loggers write into it.
        self._tune_storage = (folder / "tune").uri if callbacks.callbacks else runtime.scratch
        self._slots = self._start_slots(eager=supervisor.trials_ahead)
        self._deciding: StageScheduler | None = None

    def run(self, job: Job, on_event: Callable[[Event], None]) -> None:
        for restarts in itertools.count():
            try:
                return self._run_once(job, on_event)
            except ray.exceptions.RayActorError:
                self._restart(restarts)

    def tune(self, stage: Stage, named_scheduler: bool = False) -> None:
        unfinished: list[StageTrial] = []
        for restarts in itertools.count():
            live = LiveTrials(self._slots, self.slots)
            if named_scheduler:
                deciding: StageScheduler = NamedScheduler(stage, live, unfinished, self._config)
            else:
                deciding = StageScheduler(stage, live, unfinished)
            self._deciding = deciding
            try:
                return run_tuner(deciding, self._callbacks, self._tick, self._tune_storage)
            except ray.exceptions.RayActorError:
                unfinished = deciding.unfinished()
                self._restart(restarts)

    def ask_again(self) -> None:
        if self._deciding:
            self._deciding.waits = False

    def close(self) -> None:
        self._slots.close()

    def wait(self) -> None:
        self._slots.wait()

    def _run_once(self, job: Job, on_event: Callable[[Event], None]) -> None:
        address = uuid.uuid4().hex
        self._slots.post(address, job)
        while True:
            events: Any = ray.get(self._slots.queue.read.remote(address, 0.2))
            for event in events:
                on_event(event)
                if event.kind == "end":
                    return
            self._tick()

    def _tick(self) -> None:
        self._supervisor.tick()
        self._slots.check()

    def _start_slots(self, eager: int) -> Slots:
        settings, scratch = self._settings, self._runtime.scratch
        return Slots(self._spec, self.slots, eager, settings.retries, scratch, self._supervisor.note)

    def _restart(self, restarts: int) -> None:
        """Events may have been lost with the dead actor, so the slots start anew, and jobs from their checkpoints."""
        if restarts == RESTARTS:
            raise SweepError(f"Ray actors of the driver died {RESTARTS + 1} times. The same command carries on.")
        self._supervisor.note("A Ray actor between the driver and the slots died, so the slots were restarted.")
        self.close()
        self.wait()
        self._slots = self._start_slots(eager=0)
