"""Starting the mirror's process, which then waits to be told its sweep. This imports nothing heavy.

A command starts it first of all, so that MLflow is imported on one core while the settings are read on another.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import TypeAlias

from sweeps.signals import sigterm_blocked

Process: TypeAlias = "subprocess.Popen[bytes]"
_waiting: list[Process] = []


@contextlib.contextmanager
def started_early() -> Iterator[None]:
    """Have a process ready for the first `mirror_process` in the block."""
    _waiting.append(_start())
    try:
        yield
    finally:
        dismiss_early_process()


def dismiss_early_process() -> None:
    while _waiting:
        with _waiting.pop() as process:
            process.kill()


@contextlib.contextmanager
def mirror_process(folder: str, uri: str, once: bool = False) -> Iterator[Process]:
    """Run the mirror of a folder. Its orders go through the pipe, where `ps` does not show the URI's password."""
    with _waiting.pop() if _waiting else _start() as process:
        assert process.stdin is not None
        orders = {"folder": folder, "uri": uri, "once": once, "environment": dict(os.environ), "directory": os.getcwd()}
        try:
            with contextlib.suppress(BrokenPipeError):  # its exit status tells
                process.stdin.write(f"{json.dumps(orders)}\n".encode())
            yield process
        finally:
            process.kill()


def _start() -> Process:
    """Ctrl-C and SIGTERM do not reach the process, so it closes an interrupted sweep's runs."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", "sweeps.tracking.process"]
    with sigterm_blocked():
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, process_group=0, bufsize=0)
