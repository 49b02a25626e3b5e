"""Ending a script with all its children, also if the slot that started it is killed.

Run as a program, this is the guard: it waits on a pipe from the slot, and acts if that closes without a word. A run's
processes are known by a variable that they inherit, so those that left their parent or their session are found too.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

RUN_VARIABLE = "TRAINABLES_RUN"
"""Its value is the run's scratch folder."""
DETACHED = ("/bin/sh", "-c", 'exec 3<&0; "$@" <&3 &', "sh")
"""Starts a program on the same input, and ends at once. Ray kills a dead worker's children, so the guard is none."""


@contextlib.contextmanager
def guarded(prefix: str = "sweep-run-") -> Iterator[str]:
    """A scratch folder that names a run. Whatever the run started is killed afterwards, or when this process dies."""
    with tempfile.TemporaryDirectory(prefix=prefix) as scratch:
        command = [*DETACHED, sys.executable, "-P", __file__, scratch]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True, bufsize=0
        ) as process:
            process.wait()  # nothing starts until the guard is out of Ray's reach
            try:
                yield scratch
            finally:
                kill_run(scratch)
                assert process.stdin is not None
                with contextlib.suppress(OSError):
                    process.stdin.write(b"\n")


def processes_of(scratch: str) -> set[Any]:
    import psutil  # here, since a guard that is dismissed should cost next to nothing

    found = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if pid != os.getpid() and (process := psutil.Process(pid)).environ().get(RUN_VARIABLE) == scratch:
                found |= {process, *process.children(recursive=True)}
    return found


def kill_run(scratch: str) -> None:
    """A process may start another before it is killed, so this looks again until none is left."""
    import psutil

    killed: set[Any] = set()
    while left := processes_of(scratch) - killed:
        for process in left:
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) == process.pid:
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
        killed |= left


if __name__ == "__main__" and not os.read(0, 1):
    kill_run(sys.argv[1])
    shutil.rmtree(sys.argv[1], ignore_errors=True)
