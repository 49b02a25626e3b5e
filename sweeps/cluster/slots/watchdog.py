"""Ending a worker whose trial hangs, or whose driver has left. Ray Train then restarts the slot."""

import contextlib
import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import ray

from sweeps.programs.failures import Cancelled

GRACE_SECONDS = 5


class Watchdog:
    """Training calls `pulse` at every update and validation batch. `each_second` runs on the watchdog's thread."""

    def __init__(self, queue: Any, slot: int, timeout_s: float, each_second: Callable[[], None]) -> None:
        self._queue, self._slot, self._timeout_s, self._each_second = queue, slot, timeout_s, each_second
        self._trainer = threading.get_ident()
        self._pulsed: float | None = None
        self._closed_at: float | None = None
        threading.Thread(target=self._watch, daemon=True, name="watchdog").start()

    def pulse(self) -> None:
        if self._closed_at is not None:
            raise Cancelled("the sweep is ending")
        self._pulsed = time.monotonic()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._pulsed = time.monotonic()
        try:
            yield
        finally:
            self._pulsed = None

    def _watch(self) -> None:
        closed = self._queue.closed.remote()
        while not ray.wait([closed], timeout=1)[0]:
            # Code that hangs while it holds the interpreter's lock stops this thread too. This timer needs no lock.
            faulthandler.dump_traceback_later(self._timeout_s + 60, exit=True, file=sys.__stderr__ or 2)
            self._each_second()
            if (pulsed := self._pulsed) is not None and time.monotonic() - pulsed > self._timeout_s:
                self._report_hang()
        faulthandler.cancel_dump_traceback_later()
        self._closed_at = time.monotonic()
        time.sleep(GRACE_SECONDS)
        if self._pulsed is not None:
            os._exit(1)

    def _report_hang(self) -> None:
        stack = traceback.extract_stack(sys._current_frames()[self._trainer])
        own = [
            frame for frame in stack if "site-packages" not in frame.filename and "/lib/python" not in frame.filename
        ]
        place = (own or stack)[-1]
        reason = (
            f"it hung for timeout_minutes={self._timeout_s / 60:g} in {stack[-1].name}, "
            f"at {os.path.basename(place.filename)} line {place.lineno}"
        )
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._queue.lost.remote(self._slot, reason, "".join(stack.format()[-12:])), timeout=10)
        os._exit(1)
