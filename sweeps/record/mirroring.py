"""Running the MLflow mirror in a process of its own, so that a slow or absent server never holds up training.

The driver sends the name of each record that it writes. When the pipe closes, because the driver has finished or was
killed, the mirror writes what is left, closes every run and ends.
"""

import contextlib
import fcntl
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from sweeps.record.folder import SweepFolder
from sweeps.record.secrets import hide
from trainables.errors import SettingError
from trainables.storage import Location

if TYPE_CHECKING:
    from sweeps.config.settings import SweepSettings
    from sweeps.record.ledger import Ledger

PATIENCE_SECONDS = 60
"""How long the mirror keeps trying a store that fails, once the sweep has ended."""
GATHER_SECONDS = 2.0
"""Changes are gathered for this long, so that a short trial is written once, whole."""
SCHEMES = ("sqlite", "http", "https", "postgresql", "mysql", "mssql", "databricks")


def tracking_uri(settings: "SweepSettings") -> str | None:
    uri = settings.tracking.uri
    if uri == "none":
        return None
    if uri is None:
        # SQLite cannot live in an object store, so remote results are mirrored in the working directory.
        results = settings.results if Location(settings.results).local else "results"
        uri = f"sqlite:///{os.path.join(results, 'mlflow.db')}"
    if uri.partition(":")[0].partition("+")[0] not in SCHEMES:
        raise SettingError(
            f"tracking.uri={hide(uri)} must be a database, like sqlite:///FILE, an http(s) server, or none."
        )
    return f"sqlite:///{os.path.abspath(uri.removeprefix('sqlite:///'))}" if uri.startswith("sqlite:///") else uri


@contextlib.contextmanager
def mirroring(ledger: "Ledger", uri: str | None) -> Iterator[None]:
    if uri is None:
        yield
        return
    # In the environment, a password is not shown by `ps`. In its own process group, Ctrl-C does not reach it.
    environment = os.environ | {"SWEEP_FOLDER": ledger.folder.root.uri, "SWEEP_TRACKING_URI": uri}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    command = [sys.executable, "-P", "-m", "sweeps.record.mirroring"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, process_group=0, bufsize=0)
    assert process.stdin is not None
    pipe = process.stdin
    os.set_blocking(pipe.fileno(), False)

    def changed(name: str) -> None:
        with contextlib.suppress(OSError):  # the last pass covers every record anyway
            pipe.write(f"{name}\n".encode())

    ledger.changed = changed
    try:
        yield
    finally:
        changed("end")
        pipe.close()
        if process.wait():
            print(
                f"To bring MLflow up to date later: python -m sweeps.report {hide(ledger.folder.root.uri)}",
                file=sys.stderr,
            )


@contextlib.contextmanager
def one_mirror(folder: SweepFolder) -> Iterator[None]:
    """The mirror of a driver that was killed may still be closing runs when the next command starts."""
    place = folder.root.uri if folder.root.local else tempfile.gettempdir()
    name = "mirror.lock" if folder.root.local else f"sweep-{folder.require_manifest()['id']}.lock"
    with open(os.path.join(place, name), "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class _Follower:
    """The mirror's process."""

    def __init__(self, folder: SweepFolder, uri: str) -> None:
        self.folder, self.uri = folder, uri
        self.mirror: Any = None
        self.waiting: dict[str, None] = {}
        self.heard: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.over = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        # A process that the driver forked may hold the pipe open, so the driver also says when it is done.
        for line in iter(sys.stdin.buffer.raw.readline, b""):  # type: ignore[attr-defined]
            if line == b"end\n":
                break
            self.heard.put(line.decode().strip())
        self.over.set()

    def follow(self) -> int:
        failing_since, told, closing = None, False, False
        while True:
            try:
                if self.over.is_set() and not closing:
                    self._connect()
                    self.waiting, closing = dict.fromkeys(self.mirror.names()), True
                self._write(closing)
                failing_since = None
                if closing:
                    return 0
            except Exception as error:
                failing_since = failing_since or time.monotonic()
                waited = time.monotonic() - failing_since
                gives_up = self.over.is_set() and waited > PATIENCE_SECONDS
                if gives_up or (waited > 10 and not told):
                    then = "It was not brought up to date." if gives_up else "Training goes on, and it will catch up."
                    print(
                        f"Note: MLflow cannot be written ({hide(str(error).splitlines()[0][:200])}). {then}",
                        file=sys.stderr,
                    )
                    told = True
                if gives_up:
                    return 1
                self.mirror = None
                time.sleep(1)
            self.over.wait(GATHER_SECONDS)

    def _connect(self) -> None:
        from sweeps.record.mirror import Mirror

        if self.mirror is None:
            self.mirror = Mirror(self.folder, self.uri)
            self.waiting = dict.fromkeys(self.mirror.names())

    def _write(self, closing: bool) -> None:
        self._connect()
        while not self.heard.empty():
            name = self.heard.get()
            names = (
                [f"pruning/{one}" for one in self.folder.experiment_names()] if name.startswith("levels/") else [name]
            )
            self.waiting |= dict.fromkeys(names)
        while self.waiting and (closing or not self.over.is_set()):
            name = next(iter(self.waiting))
            self.mirror.sync(name, "interrupted" if closing else None)
            del self.waiting[name]


if __name__ == "__main__":
    os.nice(10)
    folder = SweepFolder(Location(os.environ["SWEEP_FOLDER"]))
    follower = _Follower(folder, os.environ["SWEEP_TRACKING_URI"])
    with one_mirror(folder):
        status = follower.follow()
    sys.stderr.flush()
    os._exit(status)  # everything is written, and tearing MLflow down takes another second
