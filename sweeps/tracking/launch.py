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
from sweeps.results.comparisons import ComparisonFolder
from sweeps.results.folder import SweepFolder
from sweeps.results.writer import ResultsWriter
from sweeps.tracking.starting import dismiss_early_process, mirror_process
from sweeps.tracking.store import check_store, resolve_uri, results_of, tracking_uri

__all__ = ["check_store", "mirror_comparison", "rebuild_mirror", "tracking", "tracking_uri"]


@contextlib.contextmanager
def tracking(writer: ResultsWriter, uri: str | None) -> Iterator[None]:
    """Mirror what the writer saves inside the block, and wait at its end until MLflow has it all."""
    if uri is None:
        dismiss_early_process()
        yield
        return
    if writer.manifest["settings"].get("tracking.uri"):
        writer.manifest["settings"]["tracking.uri"] = redact(uri)  # absolute, for a rebuild from another directory
        writer.save_manifest()
    elif os.environ.get("MLFLOW_TRACKING_URI", uri) not in ("", uri):
        way_out = "To use that store, add 'tracking.uri=${oc.env:MLFLOW_TRACKING_URI}'."
        print(f"MLflow runs go to {uri}, not to MLFLOW_TRACKING_URI. {way_out}", flush=True)
    with mirror_process(writer.folder.root.uri, uri) as process:
        assert process.stdin is not None
        pipe = process.stdin
        os.set_blocking(pipe.fileno(), False)

        def changed(name: str) -> None:
            with contextlib.suppress(OSError):  # a lost name does no harm, since the last pass covers every record
                pipe.write(f"{name}\n".encode())

        writer.changed = changed
        try:
            yield
        finally:
            changed("end")
            pipe.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            if process.returncode is None:
                print("Waiting for MLflow. The folder is complete, so Ctrl-C (twice) loses nothing.", file=sys.stderr)
            if process.wait():  # the process limits its own time
                command = f"sweeps report {shlex.quote(redact(writer.folder.root.uri))}"
                print(f"To bring MLflow up to date later: {command}", file=sys.stderr)


def rebuild_mirror(folder: SweepFolder, uri: str | None) -> None:
    """Bring MLflow up to date from the folder, also while the sweep runs. Without a `uri`, in the sweep's own store.

    Does nothing if that is `none`. Raises `SettingError` for a store that can never work, `SweepError` if it failed.
    """
    used = folder.require_manifest()["settings"].get("tracking.uri")
    _write_once(folder, uri or used)


def mirror_comparison(folder: ComparisonFolder, uri: str | None) -> None:
    """Do the same for a comparison's own runs."""
    _write_once(SweepFolder(folder.root), uri or folder.require_manifest()["tracking_uri"])


def _write_once(folder: SweepFolder, uri: str | None) -> None:
    if (uri := resolve_uri(uri, results_of(folder))) is None:
        return
    check_store(uri)
    with mirror_process(folder.root.uri, uri, once=True) as process:
        process.communicate()
    if process.returncode:
        raise SweepError(f"MLflow at {redact(uri)} was not brought up to date.")
