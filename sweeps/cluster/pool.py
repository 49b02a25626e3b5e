"""Running a sweep's stages on Ray, where Tune decides and the slots train, and how many slots it gets."""

import contextlib
import itertools
import math
import os
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ray

from sweeps.cluster.connection import Runtime
from sweeps.cluster.machine import available_bytes
from sweeps.cluster.private import autoscaler_limits
from sweeps.cluster.shipping.transfer import prepare_transfer
from sweeps.cluster.slots.queue import SlotSpec
from sweeps.cluster.slots.slots import PEERS_FAIL_SECONDS, Slots
from sweeps.cluster.tune.live import LiveTrials
from sweeps.cluster.tune.named import NamedScheduler
from sweeps.cluster.tune.schedulers import StageScheduler
from sweeps.cluster.tune.tuner import UserCallbacks, run_tuner
from sweeps.config.checked import Config
from sweeps.config.settings import SweepSettings
from sweeps.errors import SweepError
from sweeps.protocol import Event, Job
from sweeps.results.folder import SweepFolder
from sweeps.scheduling.progress import ProgressScale
from sweeps.scheduling.stage import Stage, StageTrial, Supervisor
from trainables.errors import SettingError
from trainables.training.settings import SHARDED_ON_CPU

RESTARTS = 5
"""Of the job queue and Tune's trainables, within one stage, before the sweep gives up."""
DRIVER_BYTES_PER_SLOT = 250 * 2**20
"""Tune keeps one trainable actor on the driver's node for each slot."""
PROBE_SECONDS = 60


class RayPool:
    """The `Pool` of a sweep on Ray. If the queue or one of Tune's actors dies, it restarts the slots and goes on."""

    def __init__(
        self, config: Config, folder: SweepFolder, supervisor: Supervisor, runtime: Runtime, callbacks: UserCallbacks
    ) -> None:
        settings = config.settings
        self._settings = settings
        self._supervisor = supervisor
        self._runtime = runtime
        self._callbacks = callbacks
        self.slots, gpus = plan_slots(settings, runtime, supervisor.note)
        self.device = "GPU" if gpus else "CPU"
        transfer = None
        if not runtime.local:
            nodes = [node for node in ray.nodes() if node["Alive"]]
            able = [node for node in nodes if workers_on(node["Resources"], settings.cpus, gpus)]
            transfer = prepare_transfer(config, folder.root, able, supervisor.note)
        logs = (folder / "logs").uri if folder.root.local else ""
        if logs:
            os.makedirs(logs, exist_ok=True)
        is_sharded = settings.workers > 1 and config.recipe(config.baseline).train.get("shard")
        self._spec = SlotSpec(
            settings.workers,
            settings.cpus,
            gpus,
            local=runtime.local,
            timeout_s=settings.timeout_minutes * 60,
            idle_s=settings.cluster.idle_minutes * 60,
            directory=os.getcwd(),
            logs=logs,
            peers_fail_s=PEERS_FAIL_SECONDS,
            preload=config.program.preload,
            variables=SHARDED_ON_CPU if is_sharded and not gpus else {},
            transfer=transfer,
        )
        # Tune's own folder is only worth keeping for what the user's loggers write into it.
        self._tune_storage = (folder / "tune").uri if callbacks.callbacks else runtime.scratch
        self._slots = self._start_slots(eager=supervisor.trials_ahead)
        self._live: LiveTrials | None = None
        self._named: NamedScheduler | None = None

    def run(self, job: Job, on_event: Callable[[Event], None]) -> None:
        """Run a job that involves no decision."""
        for restarts in itertools.count():
            try:
                return self._run_once(job, on_event)
            except ray.exceptions.RayActorError:
                self._restart(restarts)

    @contextlib.contextmanager
    def named_scheduler(self, config: Config, scale: ProgressScale) -> Iterator[NamedScheduler]:
        """Yield the scheduler of `stopping._target_`. It hears of the stages that run meanwhile."""
        self._named = NamedScheduler(config, scale)
        try:
            yield self._named
        finally:
            self._named = None

    def tune(self, stage: Stage) -> None:
        """Run a stage as a Tune experiment."""
        unfinished: list[StageTrial] = []
        for restarts in itertools.count():
            live = LiveTrials(self._slots, self.slots)
            if self._named:
                self._named.begin(live)
            scheduler = StageScheduler(stage, live, self._named, unfinished)
            self._live = live
            try:
                return run_tuner(scheduler, self._callbacks, self._tick, self._tune_storage)
            except ray.exceptions.RayActorError:
                unfinished = scheduler.unfinished()
                self._restart(restarts)

    def ask_again(self) -> None:
        """Have Tune ask the running stage for work again."""
        if self._live:
            self._live.stage_is_idle = False

    def close(self) -> None:
        """Tell the slots to end."""
        self._slots.close()

    def wait(self) -> None:
        """Wait until the slots are gone."""
        self._slots.wait()

    def _run_once(self, job: Job, on_event: Callable[[Event], None]) -> None:
        """Post a job, and pass on its events until it ends."""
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
        """Give the driver its turn, and raise if the slots cannot work."""
        self._supervisor.tick()
        self._slots.check()

    def _start_slots(self, eager: int) -> Slots:
        """Start the queue, and this many slots at once."""
        settings = self._settings
        scratch = self._runtime.scratch
        return Slots(self._spec, self.slots, eager, settings.retries, scratch, self._supervisor.note)

    def _restart(self, restarts: int) -> None:
        """Start the slots anew, since events may have been lost with a dead actor. Jobs go on from checkpoints."""
        if restarts == RESTARTS:
            raise SweepError(f"Ray actors of the driver died {RESTARTS + 1} times. The same command carries on.")
        self._supervisor.note("A Ray actor between the driver and the slots died, so the slots were restarted.")
        self.close()
        self.wait()
        self._slots = self._start_slots(eager=0)


def plan_slots(settings: SweepSettings, runtime: Runtime, note: Callable[[str], None]) -> tuple[int, float]:
    """Decide how many slots to run, and how many GPUs each worker gets."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = _usable_gpus(settings, nodes, runtime, note)
    fitting = sum(workers_on(node, settings.cpus, gpus) for node in nodes) // settings.workers
    if settings.slots and settings.slots > fitting and not runtime.embedded:
        note(f"The cluster has room for {fitting} of slots={settings.slots} now. The others start as nodes join.")
    elif (settings.slots or 1) > fitting:
        raise _too_few(settings, gpus, nodes, runtime)
    by_gpu = sum(workers_on({**node, "CPU": sys.maxsize}, settings.cpus, gpus) for node in nodes) // settings.workers
    if gpus and not settings.slots and fitting < by_gpu:
        note(f"The GPUs have room for {by_gpu} slots, but at cpus={settings.cpus} the cores only for {fitting}.")
    affordable = max(1, available_bytes() // 2 // DRIVER_BYTES_PER_SLOT)
    if not settings.slots and affordable < fitting:
        note(f"{fitting} slots would fit, but this node's memory allows for {affordable}. slots= overrides that.")
    return settings.slots or min(fitting, affordable), gpus


def workers_on(node: Mapping[str, float], cpus: int, gpus: float) -> int:
    """Count the workers that fit on a node with these resources."""
    by_gpu = int(node.get("GPU", 0)) * int(1 / gpus + 1e-9) if gpus else math.inf
    return int(min(node.get("CPU", 0) // cpus, by_gpu))


def _usable_gpus(
    settings: SweepSettings, nodes: Sequence[Mapping[str, float]], runtime: Runtime, note: Callable[[str], None]
) -> float:
    """Return each worker's GPUs: as asked, or one if the cluster has any that torch can use."""
    present = any(node.get("GPU") for node in nodes)
    gpus = settings.gpus
    if gpus is None:
        gpus = float(present or autoscaler_limits().get("GPU", 0) > 0)
    if not gpus or not present or _probe(gpus, runtime):
        return gpus
    cause = "Ray sees a GPU, but torch cannot use it: its build may be for CPUs only, or not fit the driver."
    if settings.gpus:
        raise SettingError(f"gpus={settings.gpus:g} cannot be met. {cause} Mend that, or set gpus=0.")
    note(f"{cause} The sweep trains on all CPU cores.")
    return 0.0


def _probe(gpus: float, runtime: Runtime) -> bool:
    """Whether torch can use a GPU. If none is free to try, it is taken to work: each worker checks its own too."""
    if runtime.embedded:
        return _cuda_works()
    answer = ray.remote(num_cpus=0, num_gpus=gpus, max_retries=0)(_cuda_works).remote()
    try:
        return ray.get(answer, timeout=PROBE_SECONDS)
    except ray.exceptions.RayError:
        ray.cancel(answer, force=True)
        return True


def _cuda_works() -> bool:
    import torch

    return torch.cuda.is_available()


def _too_few(
    settings: SweepSettings, gpus: float, nodes: Sequence[Mapping[str, float]], runtime: Runtime
) -> SettingError:
    """Build the error for workers and slots that do not fit."""
    total = {name: sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU")}
    workers = (settings.slots or 1) * settings.workers
    asked = f"workers={settings.workers}"
    need = f"{workers * settings.cpus} CPUs"
    if settings.slots:
        asked += f" in slots={settings.slots}"
    if gpus:
        need += f" and {workers * gpus:g} GPUs"
    where = "this machine has" if len(nodes) == 1 else f"the cluster's {len(nodes)} nodes have"
    growing = "" if runtime.embedded else " If more nodes will join, say how many slots to ask for, with slots=."
    return SettingError(
        f"{asked} needs {need}, but {where} {total['CPU']:g} CPUs and {total['GPU']:g} GPUs. "
        f"Lower workers, slots, cpus or gpus.{growing}"
    )
