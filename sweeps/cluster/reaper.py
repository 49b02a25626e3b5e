"""Ending what an embedded Ray leaves behind, also after its driver was killed.

A worker that is already leaving can deadlock in Ray's destructors, and the raylet no longer ends it. And when the
driver is killed, Ray's agents spend over a minute trying to say so, and its scratch folder stays. So a small process
keeps a list of the raylet's descendants, and outlives the driver by a moment.
"""

import contextlib
import os
import select
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator

import psutil

LOOK_SECONDS = 3


@contextlib.contextmanager
def reaping(raylet: int, scratch: str, stop_ray: Callable[[], None]) -> Iterator[None]:
    """Run the reaper beside the block. At its end, call `stop_ray`, and have the reaper end whatever is left."""
    command = [sys.executable, "-P", __file__, str(os.getpid()), str(raylet), scratch]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    pipe = subprocess.PIPE
    # In its own process group, Ctrl-C does not reach it.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, process_group=0, bufsize=0) as process:

        def say(word: bytes) -> None:
            assert process.stdin and process.stdout
            with contextlib.suppress(OSError):
                process.stdin.write(word)
                process.stdout.readline()

        try:
            yield
        finally:
            say(b"look")  # while the raylet still lives
            stop_ray()
            say(b"end")  # a process that the driver forked may hold the pipe open


def _watch(driver: int, raylet: psutil.Process, scratch: str) -> None:
    """Keep a list of the raylet's descendants until the driver ends, then kill them and delete the scratch folder."""
    family: set[psutil.Process] = set()
    word = None
    while word not in (b"end", b"") and os.getppid() == driver:
        with contextlib.suppress(psutil.Error):
            family = {one for one in family if one.is_running()} | set(raylet.children(recursive=True))
        if word:
            with contextlib.suppress(OSError):
                os.write(1, b"\n")
        word = os.read(0, 64) if select.select([0], [], [], LOOK_SECONDS)[0] else None
    for process in family:
        with contextlib.suppress(psutil.Error):  # psutil does not signal another process that has taken the id
            process.kill()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    with contextlib.suppress(psutil.NoSuchProcess):
        _watch(int(sys.argv[1]), psutil.Process(int(sys.argv[2])), sys.argv[3])
