"""A slot's log file."""

import contextlib
import faulthandler
import os
from collections.abc import Iterator
from typing import Any

from sweeps.cluster.slots.spec import SlotSpec
from sweeps.protocol import Job
from sweeps.redaction import redact

LOG_BYTES = 5 * 2**20


class SlotLog:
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
    """Without a folder on a disk, output stays in Ray's own logs."""
    with contextlib.suppress(OSError):
        return SlotLog(os.path.join(spec.logs, f"slot-{spec.number}-rank-{rank}.log")) if spec.logs else None
    return None
