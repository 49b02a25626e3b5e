"""Running the MLflow mirror in a process of its own, so that a slow or absent server never holds up training.

The driver sends the name of each record that it writes. When the pipe closes, because the driver has finished or was
killed, the mirror writes what is left, closes every run and ends.
"""

import contextlib
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator

from sweeps.errors import SweepError
from sweeps.redaction import redact
from sweeps.results.folder import SweepFolder
from sweeps.results.writer import ResultsWriter
from sweeps.tracking.store import check_store, resolve_uri, results_of, tracking_uri

__all__ = ["check_store", "mirroring", "rebuild_mirror", "tracking_uri"]


def _start(folder: SweepFolder, uri: str, *words: str) -> "subprocess.Popen[bytes]":
    # In the environment, a password is not shown by `ps`. In its own process group, Ctrl-C does not reach it.
    environment = os.environ | {"SWEEP_FOLDER": folder.root.uri, "SWEEP_TRACKING_URI": uri}
    environment |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", "sweeps.tracking.process", *words]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, process_group=0, bufsize=0)


@contextlib.contextmanager
def mirroring(writer: ResultsWriter, uri: str | None) -> Iterator[None]:
    if uri is None:
        yield
        return
    if writer.manifest["settings"].get("tracking.uri"):
        writer.manifest["settings"]["tracking.uri"] = redact(uri)  # in full, for a rebuild from another directory
        writer.save_manifest()
    process = _start(writer.folder, uri)
    assert process.stdin is not None
    pipe = process.stdin
    os.set_blocking(pipe.fileno(), False)

    def changed(name: str) -> None:
        with contextlib.suppress(OSError):  # the last pass covers every record anyway
            pipe.write(f"{name}\n".encode())

    writer.changed = changed
    try:
        yield
    finally:
        changed("end")
        pipe.close()
        if _wait(process):
            command = f"python -m sweeps.report {shlex.quote(redact(writer.folder.root.uri))}"
            print(f"To bring MLflow up to date later: {command}", file=sys.stderr)


def _wait(process: "subprocess.Popen[bytes]") -> int:
    """The process limits its own time."""
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(20)
        print("Waiting for MLflow. The folder is complete, so Ctrl-C (twice) loses nothing.", file=sys.stderr)
        return process.wait()
    finally:
        process.kill()
        process.wait()


def rebuild_mirror(folder: SweepFolder, uri: str | None) -> None:
    """Bring MLflow up to date from the folder, also while the sweep runs. Without a `uri`, in the sweep's own store.

    Does nothing if that is `none`. Raises `SettingError` for a store that can never work, `SweepError` if it failed.
    """
    used = folder.require_manifest()["settings"].get("tracking.uri")
    if (uri := resolve_uri(uri or used, results_of(folder))) is None:
        return
    check_store(uri)
    process = _start(folder, uri, "once")
    assert process.stdin is not None
    process.stdin.close()
    try:
        if process.wait():
            raise SweepError(f"MLflow at {redact(uri)} was not brought up to date.")
    finally:
        process.kill()
        process.wait()
