"""The tracking process: which records it writes to MLflow when, and how long it keeps trying."""

import contextlib
import fcntl
import gc
import importlib
import itertools
import json
import logging
import os
import queue
import sys
import tempfile
import threading
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import NoReturn

from sweeps.identity import digest
from sweeps.redaction import redact
from sweeps.results.folder import SweepFolder
from sweeps.tracking.comparison import ComparisonMirror
from sweeps.tracking.mirror import Mirror, RunWriter
from sweeps.tracking.registry import register_models, warm_registry
from sweeps.tracking.store import ENVIRONMENT, database_file
from trainables.storage import Location

PATIENCE_SECONDS = 60
"""How long a server may fail before the mirror gives up, once the sweep has ended."""
SHORT_PATIENCE_SECONDS = 10
"""The same for a database file, whose faults seldom pass, and for a rebuild."""
STALL_SECONDS = 300
"""How long one write may take, once the sweep has ended. It may be the upload of a large model."""
GATHER_SECONDS = 2.0
"""Changes are gathered for this long, or until the search ends, so that a short trial is written in one go."""
TRIES = 3
"""A record that fails this often, although the store answers in between, is skipped."""
NICENESS = 5
"""Training comes first. A still lower priority would keep the command waiting for MLflow on a busy machine."""
MODELS = "models"


def note(text: str) -> None:
    """Print a note on the driver's terminal."""
    with contextlib.suppress(OSError):  # the terminal may have gone with the driver
        print(f"Note: {redact(text)}", file=sys.stderr, flush=True)


def _reason(error: Exception) -> str:
    """Return the first line of an error, without secrets."""
    return redact(str(error).strip().partition("\n")[0])[:200] or type(error).__name__


class Tracker:
    """Writes the records that the driver names, and all of them at the end. With `once`, there is no driver."""

    def __init__(self, folder: SweepFolder, uri: str, once: bool) -> None:
        self.folder = folder
        self.uri = uri
        self.once = once
        self.mirror: RunWriter | None = None
        self.changed: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.waiting: dict[str, None] = {}  # an ordered set of records to write
        self.failures: Counter[str] = Counter()
        self.due = threading.Event()  # write now, without gathering more changes
        self.over = threading.Event()  # the driver has ended
        self.closing = False  # the last pass has begun
        self.token = uuid.uuid4().hex
        self.run_ids: set[str] = set()  # the runs written so far, to notice a store that has lost them
        self.progressed = time.monotonic()
        self.failing_since: float | None = None

    def listen(self) -> None:
        """Read record names until the driver closes the pipe. Exit if MLflow then stalls."""
        # A process that the driver forked may hold the pipe open, so the driver also says when it is done.
        for line in itertools.takewhile(lambda line: line != b"end\n", sys.stdin.buffer):
            if line == b"stage\n":
                self.due.set()
            else:
                self.changed.put(line.decode().strip())
        self.progressed = time.monotonic()
        self.over.set()
        self.due.set()
        while time.monotonic() - self.progressed < STALL_SECONDS:
            time.sleep(1)
        note(f"MLflow has not answered for {STALL_SECONDS} s. It was not brought up to date.")
        os._exit(1)

    def run(self) -> int:
        """Write until the last pass is done, or the store has failed for too long. Returns the exit status."""
        told = False
        patience = SHORT_PATIENCE_SECONDS if self.once or database_file(self.uri) else PATIENCE_SECONDS
        while True:
            try:
                with self._turn():
                    self._write()
                if self.closing:
                    return int(any(count >= TRIES for count in self.failures.values()))
                self.failing_since = None
                if not self.over.is_set():
                    self.due.wait(GATHER_SECONDS)
                self.due.clear()
            except Exception as error:
                self.mirror = None
                self.failing_since = self.failing_since or time.monotonic()
                waited = time.monotonic() - self.failing_since
                refused = getattr(error, "error_code", "") in ("UNAUTHENTICATED", "PERMISSION_DENIED")
                if self.over.is_set() and (refused or waited > patience):
                    note(f"MLflow cannot be written ({_reason(error)}). It was not brought up to date.")
                    return 1
                if waited > 10 and not told:
                    note(f"MLflow cannot be written ({_reason(error)}). The sweep goes on, and it will catch up.")
                    told = True
                time.sleep(min(0.1 + waited / 4, 3))

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Lock out other processes that write this sweep's runs. If one has written since, read the runs again."""
        if self.folder.root.local:
            path = (self.folder / "mirror.lock").uri
        else:
            path = os.path.join(tempfile.gettempdir(), f"sweep-{digest(self.folder.root.uri)}.lock")
        with open(path, "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            if file.read() != self.token:
                self.mirror = None
                self.run_ids = set()
                file.truncate(0)
                file.write(self.token)
                file.flush()
            yield

    def _connect(self) -> RunWriter:
        """Return the mirror, opened anew if need be. If the store has lost runs, every record waits again."""
        if (path := database_file(self.uri)) and not path.exists():
            self.mirror = None
        if self.mirror is None:
            self.mirror = (ComparisonMirror if self.folder.is_comparison else Mirror)(self.folder, self.uri)
            if not self.run_ids or self.run_ids - {run.id for run in self.mirror.runs.values()}:
                self.run_ids = set()
                names = self.mirror.names()
                self.waiting = dict.fromkeys([*names, MODELS] if self.closing else names)
            if not gc.isenabled():
                if isinstance(self.mirror, Mirror):
                    warm_registry(self.mirror)
                gc.freeze()
                gc.enable()
        return self.mirror

    def _write(self) -> None:
        """Write the records that wait. Once the driver has ended, those are all of them, and the models."""
        mirror = self._connect()
        if self.over.is_set() and not self.closing:
            self.waiting = dict.fromkeys([*mirror.names(), MODELS])
            self.closing = True
            self.failures.clear()
        changed = [self.changed.get() for _ in range(self.changed.qsize())]
        if not self.closing:
            self.waiting |= {name: None for name in changed if not name.startswith("levels/")}
            if any(name.startswith("levels/") for name in changed):
                self.waiting |= {f"pruning/{name}": None for name in self.folder.experiment_names()}
        abandoned = self.closing and not (self.once and _driver_lives(self.folder))
        while self.waiting and (self.closing or not self.over.is_set()):
            # A database file takes many records at once. After a failure they go singly, to find the bad one.
            size = 100 if database_file(self.uri) and not self.failures else 1
            names = [name for name in itertools.islice(self.waiting, size) if name != MODELS] or [MODELS]
            if self.failures[names[0]] < TRIES:
                self._write_records(mirror, names, abandoned)
            for name in names:
                del self.waiting[name]

    def _write_records(self, mirror: RunWriter, names: list[str], abandoned: bool) -> None:
        """Write these records, or the models, and count a failure against the first."""
        try:
            if names != [MODELS]:
                mirror.sync(names, abandoned)
            elif isinstance(mirror, Mirror):  # a comparison has no model: each arm's sweep registers its own
                register_models(mirror, note)
        except Exception as error:
            self.failures[names[0]] += 1
            if self.failures[names[0]] == TRIES and self.closing:
                what = "The model" if names == [MODELS] else f"The record {names[0]}"
                note(f"{what} did not reach MLflow ({_reason(error)}). It is safe in the folder.")
            raise
        self.failures.pop(names[0], None)
        self.run_ids |= {mirror.runs[name].id for name in names if name in mirror.runs}
        self.progressed = time.monotonic()
        self.failing_since = None


def _driver_lives(folder: SweepFolder) -> bool:
    """Whether a driver holds the folder's lock. An object store has none, so there a driver is assumed to live."""
    if not folder.root.local:
        return True
    with contextlib.suppress(FileNotFoundError), open((folder / "driver.lock").uri) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def main() -> NoReturn:
    """Import MLflow, and then mirror the folder and the store that the first line of input names."""
    warnings.simplefilter("ignore")
    logging.disable()  # MLflow's migrations set up their own logging, on the driver's terminal
    gc.disable()  # until MLflow is imported: collecting meanwhile finds nothing, and takes a quarter of the time
    os.environ.update(ENVIRONMENT)
    importlib.import_module("mlflow")
    if not (line := sys.stdin.buffer.readline()):
        os._exit(0)
    orders = json.loads(line)
    os.environ.update(orders["environment"] | ENVIRONMENT)  # the user's code may have set credentials
    os.chdir(orders["directory"])
    if not orders["once"]:
        os.nice(NICENESS)
    tracker = Tracker(SweepFolder(Location(orders["folder"])), orders["uri"], orders["once"])
    threading.Thread(target=tracker.listen, daemon=True).start()
    os._exit(tracker.run())  # everything is written, and tearing MLflow down would take another second


if __name__ == "__main__":
    main()
