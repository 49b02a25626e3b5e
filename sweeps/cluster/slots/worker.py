"""What each of a slot's workers runs: job after job, inside one `TorchTrainer.fit()`.

Its link takes jobs from the queue and sends their events back, its watchdog ends it if a job hangs, and its log keeps
what the job prints.
"""

import contextlib
import faulthandler
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import ray.train
import torch

from sweeps.cluster.shipping.transfer import receiving
from sweeps.cluster.slots.queue import SlotSpec
from sweeps.programs.failures import Cancelled
from sweeps.programs.runner import JobRunner
from sweeps.protocol import SLOT_FAULTS, Event, Job, Outcome
from sweeps.redaction import redact
from trainables.training.history import Report, Updates
from trainables.training.parallel import Ranks
from trainables.training.spec import Callbacks

SHORT_JOB_SECONDS = 1
"""The reports of a job that ends within this time travel with its end."""
GRACE_SECONDS = 5
LOG_BYTES = 5 * 2**20


def serve(spec: SlotSpec) -> None:
    """Run jobs until the queue closes or has had none for a while, or until this process should be replaced."""
    with receiving(spec.transfer) as localise:
        _serve(spec, localise)


def _serve(spec: SlotSpec, localise: Callable[[Job], Job]) -> None:
    """Set the worker up, and run the jobs. The leading rank takes each from the queue, and shares it."""
    rank = ray.train.get_context().get_world_rank() if spec.workers > 1 else 0  # asking imports all of Tune
    ranks = Ranks(rank, spec.workers, _device(spec))
    torch.set_num_threads(spec.cpus)
    with contextlib.suppress(OSError):
        os.chdir(spec.directory)
    host = "127.0.0.1" if spec.local else ray.util.get_node_ip_address()
    log = open_log(spec, ranks.rank)
    runner = JobRunner(ranks, localise, host)
    link = QueueLink(spec.queue, spec.number, _place(spec))
    group = None
    if ranks.size > 1:
        from sweeps.cluster.slots.group import Group  # its imports take a second

        group = Group(ranks, spec, host, give_up=link.end_now)
    watchdog = Watchdog(spec.queue, spec.number, spec.timeout_s, link.flush)

    def pulse() -> None:
        if link.is_cancelled:
            raise Cancelled("the trial was stopped")
        watchdog.pulse()

    callbacks = Callbacks(report=link.report, go_on=link.go_on, pulse=pulse, log=link.log)
    note = link.note if ranks.leads else lambda text: None
    while True:
        job = link.take(spec.idle_s) if ranks.leads else None
        if group:
            job = group.share(job)
        if job is None:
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
    """The device that Ray has given this worker. Only a job that computes in this process selects it."""
    if not spec.gpus:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} cannot use the GPU of {ray.util.get_node_ip_address()}.")
    from ray.train.torch import get_device

    return get_device()


def _place(spec: SlotSpec) -> str:
    """Name what a fault is held against: the GPUs if there are any, since a restarted slot may get others."""
    if not spec.gpus:
        return f"slot {spec.number}"
    gpus = ", ".join(map(str, ray.get_gpu_ids()))
    return f"the slot on GPU {gpus} of {ray.util.get_node_ip_address()}"


class QueueLink:
    """A slot's end of the job queue.

    Events go out in batches, every second or two. Only a rung waits for the driver.

    Each call is waited for before the next is made, because Ray may deliver calls to an async actor in any order.
    """

    def __init__(self, queue: Any, slot: int, place: str) -> None:
        self._queue = queue
        self._slot = slot
        self._place = place
        self._lock = threading.Lock()
        self._events: list[Event] = []
        self._taken = 0.0
        self._is_running = False
        self.is_cancelled = False

    def report(self, reports: Sequence[Report]) -> None:
        """Gather validations for the next batch."""
        self._gather(Event("reports", list(reports)))

    def log(self, updates: Updates) -> None:
        """Gather a point of the training curve."""
        self._gather(Event("updates", updates))

    def note(self, text: str) -> None:
        """Gather a note for the user."""
        self._gather(Event("note", text))

    def end(self, outcome: Outcome) -> None:
        """Gather the job's outcome."""
        self._is_running = False
        self._gather(Event("end", outcome))

    def end_now(self, outcome: Outcome) -> None:
        """Send the job's outcome at once, as this process is about to end."""
        self.end(outcome)
        self.flush(now=True)

    def flush(self, now: bool = False) -> None:
        """Send the gathered events, and learn whether the job is cancelled. The watchdog calls this each second."""
        with self._lock, contextlib.suppress(ray.exceptions.RayActorError):
            is_due = now or time.monotonic() - self._taken > SHORT_JOB_SECONDS
            if is_due and (self._events or self._is_running):
                self.is_cancelled = ray.get(self._queue.write.remote(self._slot, self._drain()))

    def go_on(self) -> bool:
        """Ask the driver whether the job, which has reached a rung, goes on."""
        with self._lock:
            answer = self._queue.ask.remote(self._slot, self._drain())
        return ray.get(answer)

    def take(self, seconds: float) -> Job | None:
        """Wait this long for the next job. Return None if none comes, or if the queue has gone."""
        with self._lock:
            answer = self._queue.take.remote(self._slot, self._place, self._drain(), seconds)
        try:
            job: Any = ray.get(answer)
        except ray.exceptions.RayActorError:
            return None
        self._taken = time.monotonic()
        self._is_running = job is not None
        self.is_cancelled = False
        return job and pickle.loads(job)

    def _gather(self, event: Event) -> None:
        with self._lock:
            self._events.append(event)

    def _drain(self) -> list[Event]:
        events = self._events
        self._events = []
        return events


class Watchdog:
    """Ends a worker whose trial hangs, or whose driver has left. The slot is then started again if it is needed.

    Training calls `pulse` at every update and validation batch. `each_second` runs on the watchdog's thread.
    """

    def __init__(self, queue: Any, slot: int, timeout_s: float, each_second: Callable[[], None]) -> None:
        self._queue = queue
        self._slot = slot
        self._timeout_s = timeout_s
        self._each_second = each_second
        self._trainer = threading.get_ident()
        self._pulsed: float | None = None
        self._closed_at: float | None = None
        threading.Thread(target=self._watch, daemon=True, name="watchdog").start()

    def pulse(self) -> None:
        """Note that the job is alive. Raise if the sweep is ending."""
        if self._closed_at is not None:
            raise Cancelled("the sweep is ending")
        self._pulsed = time.monotonic()
        self._trainer = threading.get_ident()  # a function trains on a thread of its own

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Expect pulses for the length of the block."""
        self._pulsed = time.monotonic()
        try:
            yield
        finally:
            self._pulsed = None

    def _watch(self) -> None:
        """Look for a hang each second. Once the queue closes, end a job that does not end by itself."""
        closed = self._queue.closed.remote()
        while not ray.wait([closed], timeout=1)[0]:
            # Code that hangs while it holds the interpreter's lock stops this thread too. This timer needs no lock.
            faulthandler.dump_traceback_later(self._timeout_s + 60, exit=True, file=sys.__stderr__ or 2)
            self._each_second()
            pulsed = self._pulsed
            if pulsed is not None and time.monotonic() - pulsed > self._timeout_s:
                self._report_hang()
        faulthandler.cancel_dump_traceback_later()
        self._closed_at = time.monotonic()
        time.sleep(GRACE_SECONDS)
        if self._pulsed is not None:
            os._exit(1)

    def _report_hang(self) -> None:
        """Tell the queue where the job hangs, and end this process."""
        stack = traceback.extract_stack(sys._current_frames().get(self._trainer))
        own = [
            frame for frame in stack if "site-packages" not in frame.filename and "/lib/python" not in frame.filename
        ]
        place = (own or stack)[-1]
        reason = (
            f"it hung for timeout_minutes={self._timeout_s / 60:g} in {stack[-1].name}, "
            f"at {os.path.basename(place.filename)} line {place.lineno}"
        )
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._queue.lost.remote(self._slot, reason, "".join(stack.format()[-12:])), timeout=10)
        os._exit(1)


class SlotLog:
    """A worker's file in the sweep's `logs/`, for what the task prints and the stack of a crash. It fails no trial."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "a", encoding="utf-8", errors="replace", buffering=1)  # noqa: SIM115
        self._heading = ""
        faulthandler.enable(self._file)

    @contextlib.contextmanager
    def capturing(self, job: Job) -> Iterator[None]:
        """Send what the block prints to the log, under the job's label."""
        self._heading = f"--- {job.label}\n"
        with contextlib.redirect_stdout(self), contextlib.redirect_stderr(self):
            yield

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            if self._file.tell() > LOG_BYTES:
                self._file.truncate(0)
            self._file.write(self._heading + redact(text[-LOG_BYTES:]))
            self._heading = ""
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._file.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def open_log(spec: SlotSpec, rank: int) -> SlotLog | None:
    """Open the worker's log. Without a folder on a disk there is none, and output stays in Ray's own logs."""
    if not spec.logs:
        return None
    try:
        return SlotLog(os.path.join(spec.logs, f"slot-{spec.number}-rank-{rank}.log"))
    except OSError:
        return None
