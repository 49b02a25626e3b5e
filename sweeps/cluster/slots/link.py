"""A slot's end of the job queue."""

import contextlib
import pickle
import threading
import time
from collections.abc import Sequence
from typing import Any

import ray

from sweeps.protocol import Event, Job, Outcome
from trainables.training.history import Report

SHORT_JOB_SECONDS = 1
"""The reports of a job that ends within this time travel with its end."""


class QueueLink:
    """Events go out in batches, every second or two. Only a rung waits for the driver.

    Each call is waited for before the next is made, because Ray may deliver calls to an async actor in any order.
    """

    def __init__(self, queue: Any, slot: int, place: str) -> None:
        self._queue, self._slot, self._place = queue, slot, place
        self._lock = threading.Lock()
        self._events: list[Event] = []
        self._taken = 0.0
        self._is_running = self.is_cancelled = False

    def report(self, reports: Sequence[Report]) -> None:
        self._gather(Event("reports", list(reports)))

    def note(self, text: str) -> None:
        self._gather(Event("note", text))

    def end(self, outcome: Outcome) -> None:
        self._is_running = False
        self._gather(Event("end", outcome))

    def flush(self, now: bool = False) -> None:
        """The watchdog's thread calls this each second. It also notices a dead queue, so that is no error here."""
        with self._lock, contextlib.suppress(ray.exceptions.RayActorError):
            if (self._events or self._is_running) and (now or time.monotonic() - self._taken > SHORT_JOB_SECONDS):
                self.is_cancelled = ray.get(self._queue.write.remote(self._slot, self._drain()))

    def go_on(self) -> bool:
        with self._lock:
            answer = self._queue.ask.remote(self._slot, self._drain())
        return ray.get(answer)

    def take(self, seconds: float) -> Job | None:
        with self._lock:
            answer = self._queue.take.remote(self._slot, self._place, self._drain(), seconds)
        try:
            job: Any = ray.get(answer)
        except ray.exceptions.RayActorError:
            return None
        self._taken, self._is_running, self.is_cancelled = time.monotonic(), job is not None, False
        return job and pickle.loads(job)

    def _gather(self, event: Event) -> None:
        with self._lock:
            self._events.append(event)

    def _drain(self) -> list[Event]:
        events, self._events = self._events, []
        return events
