"""Ctrl-C, SIGTERM and a closed terminal."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Interrupted(Exception):
    """A signal has asked the command to end."""


@contextlib.contextmanager
def signals_interrupt() -> Iterator[Callable[[], None]]:
    """Catch signals in the block, and yield a check that raises `Interrupted` once one has come.

    The driver calls it between two writes. A second Ctrl-C does not wait.
    """
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    wanted = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if in_main_thread else ()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in wanted if number != signal.SIGHUP or not under_nohup]

    def handle(number: int, _: Any) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    def check() -> None:
        if received:
            raise Interrupted
        if signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) is not handle:
            signal.signal(signal.SIGTERM, handle)  # ray.init installs its own

    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield check
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def sigterm_blocked() -> Iterator[None]:
    """Block SIGTERM. Processes started in here inherit that, and live on when a job's processes are all signalled."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
