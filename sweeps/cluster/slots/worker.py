"""What each of a slot's workers runs: job after job, inside one `TorchTrainer.fit()`."""

import contextlib
import faulthandler
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import ray.train
import torch

from sweeps.cluster.shipping.transfer import receiving
from sweeps.cluster.slots.trainer import SlotSpec
from sweeps.cluster.slots.watchdog import Watchdog
from sweeps.protocol import Event, Job, Outcome
from sweeps.redaction import redact
from sweeps.worker.job_runner import JobRunner
from trainables.training.ranks import Ranks
from trainables.training.spec import Callbacks, Report

LOG_BYTES = 5 * 2**20


class _Outbox:
    """Reports go out in batches, every second or two. Only a pause waits for the driver.

    Each write is waited for, because Ray may deliver calls to an async actor in any order.
    """

    def __init__(self, mailbox: Any, slot: int) -> None:
        self._mailbox, self._slot = mailbox, slot
        self._lock = threading.Lock()
        self._reports: list[Report] = []
        self.token, self._taken = -1, 0.0
        self.sent_any = False

    def report(self, reports: Sequence[Report]) -> None:
        with self._lock:
            self._reports += reports
        if not self.sent_any:
            self.flush()

    def _events(self, *last: Event) -> list[bytes]:
        reports, self._reports = self._reports, []
        return [pickle.dumps(event) for event in (*[("reports", reports)] * bool(reports), *last)]

    def flush(self) -> None:
        with self._lock:
            # A short job's reports go with its end.
            if self._reports and not (self.sent_any and time.monotonic() - self._taken < 1):
                self.sent_any = True
                self._write(self._events(), ends=False)

    def go_on(self) -> bool:
        with self._lock:
            verdict = self._mailbox.ask.remote(self._slot, self.token, self._events(("pause", None)))
        return ray.get(verdict)

    def end(self, outcome: Outcome) -> None:
        with self._lock:
            self._write(self._events(("end", outcome)), ends=True)

    def take(self, last: Outcome | None, seconds: float) -> tuple[int, bytes] | None:
        """The next job, in the same call that ends the last one."""
        with self._lock:
            if last is None:
                answer = self._mailbox.take.remote(self._slot, seconds)
            else:
                answer = self._mailbox.end_and_take.remote(self._slot, self.token, self._events(("end", last)), seconds)
        with contextlib.suppress(ray.exceptions.RayActorError):
            taken, self._taken = ray.get(answer), time.monotonic()
            return taken
        return None

    def _write(self, events: list[bytes], ends: bool) -> None:
        with contextlib.suppress(ray.exceptions.RayActorError):  # the watchdog notices a dead mailbox
            ray.get(self._mailbox.write.remote(self._slot, self.token, events, ends))


def serve(spec: SlotSpec) -> None:
    """Returns when the mailbox is closed or dead, or has had no job for a while."""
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
    log = _open_log(spec, ranks.rank)
    runner, outbox = JobRunner(ranks, localise), _Outbox(spec.mailbox, spec.number)
    watchdog = Watchdog(spec.mailbox, spec.number, spec.timeout_s, outbox.flush)
    callbacks = Callbacks(report=outbox.report, go_on=outbox.go_on, pulse=watchdog.pulse)
    outcome = None
    while True:
        taken = outbox.take(outcome, spec.idle_s) if ranks.leads else None
        if (taken := group.share(taken) if group else taken) is None:
            return
        outbox.token, job = taken[0], pickle.loads(taken[1])
        with log.capturing(job) if log else contextlib.nullcontext(), watchdog.watching():
            outcome = runner.run(job, callbacks)
        if group:
            outcome = _settle(group, outcome, outbox)


def _device(spec: SlotSpec) -> torch.device:
    if not spec.gpus:
        return torch.device("cpu")
    from ray.train.torch import get_device

    # Ray also schedules on logical GPUs, where torch has none to use.
    if (device := get_device() if torch.cuda.is_available() else torch.device("cpu")).type == "cuda":
        torch.cuda.set_device(device)
    return device


def _settle(group: Any, outcome: Outcome, outbox: _Outbox) -> Outcome:
    try:
        return group.settle(outcome)
    except RuntimeError:
        # A failure that the peers never confirmed is either this rank's own, or just the echo of a peer's death.
        if outcome.failure and not any(
            word in outcome.failure.message.lower() for word in ("gloo", "nccl", "connection")
        ):
            outbox.end(outcome)
        raise


class _Log:
    """What the task prints, and the stack of a crash, go to `logs/` in the sweep's folder. It never fails a trial."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "a", encoding="utf-8", errors="replace", buffering=1)  # noqa: SIM115
        self._heading = ""
        faulthandler.enable(self._file)

    @contextlib.contextmanager
    def capturing(self, job: Job) -> Iterator[None]:
        self._heading = f"--- {job.label}\n"
        with contextlib.redirect_stdout(self), contextlib.redirect_stderr(self):
            yield

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            if self._heading and self._file.tell() > LOG_BYTES:
                self._file.truncate(0)
            self._file.write(self._heading + redact(text))
            self._heading = ""
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._file.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def _open_log(spec: SlotSpec, rank: int) -> _Log | None:
    """Without a folder on a disk, output stays in Ray's own logs."""
    with contextlib.suppress(OSError):
        return _Log(os.path.join(spec.logs, f"slot-{spec.number}-rank-{rank}.log")) if spec.logs else None
    return None
