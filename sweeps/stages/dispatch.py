"""Handing a sweep's work to whatever runs it. The same logic serves Ray Tune and a single process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sweeps.errors import SweepError
from sweeps.protocol import Event, Job, Outcome
from trainables.errors import SettingError


@dataclass
class PendingJob:
    """A job, and what to do with its events."""

    job: Job
    ended: Callable[[Outcome], None]
    reported: Callable[[Sequence[dict[str, Any]]], None] = lambda reports: None
    goes_on: Callable[[], bool] = lambda: True
    losses: int = 0
    examples: int = -1


Stage = Callable[[], PendingJob | None]
"""Asked whenever a slot is free. It is over when it has no order to give and none is out."""


def each(orders: Iterable[PendingJob]) -> Stage:
    waiting = iter(orders)
    return lambda: next(waiting, None)


def result_of(job: Job, outcome: Outcome) -> Any:
    """The result of a job that the sweep cannot do without."""
    if (failure := outcome.failure) is None:
        return outcome.result
    if failure.kind == "setting":
        raise SettingError(failure.message)
    raise SweepError(f"{failure.traceback}\n{job.label.capitalize()} failed: {failure.message}".lstrip())


class Dispatcher:
    """Keeps up to `slots` jobs out, under tokens that are never used twice, so a stale message finds no order."""

    def __init__(
        self, stages: Iterator[Stage], slots: int, retries: int, note: Callable[[str], None], tick: Callable[[], None]
    ) -> None:
        self.slots, self.tick = slots, tick
        self._stages, self._retries, self.note = stages, retries, note
        self._stage: Stage | None = each([])
        self._out: dict[int, PendingJob] = {}
        self._again: list[PendingJob] = []
        self.next_token = 0
        self._worth_asking = True

    @property
    def finished(self) -> bool:
        return self._stage is None

    def take(self) -> list[tuple[int, Job]]:
        """Jobs for the free slots."""
        jobs = []
        while self._worth_asking and self._stage is not None and len(self._out) < self.slots:
            if order := self._again.pop(0) if self._again else self._stage():
                self._out[self.next_token] = order
                jobs.append((self.next_token, order.job))
                self.next_token += 1
            elif self._out:
                self._worth_asking = False
            else:
                self._stage = next(self._stages, None)
        return jobs

    def handle(self, token: int, event: Event) -> bool | None:
        """Returns the verdict on a pause."""
        kind, content = event
        if (order := self._out.get(token)) is None:
            return False if kind == "pause" else None
        if kind == "reports":
            if content and content[-1]["examples"] > order.examples:
                order.examples, order.losses = content[-1]["examples"], 0
            order.reported(content)
            return None
        self._worth_asking = True
        if kind == "pause":
            return order.goes_on()
        self._end(self._out.pop(token), content)
        return None

    def _end(self, order: PendingJob, outcome: Outcome) -> None:
        for text in outcome.notes:
            self.note(text)
        failure = outcome.failure
        if failure and failure.kind == "storage":
            raise SweepError(f"{failure.message} Nothing is lost: make room, then run the same command again.")
        if failure and failure.kind == "edited":
            raise SweepError(f"{failure.message} Undo the edit or add accept_changes=true, and run the command again.")
        if failure and failure.kind in ("lost", "cancelled"):
            # A hang costs the whole timeout each time, so it gets one more try at most.
            order.losses += max(1, self._retries) if failure.traceback else 1
            if order.losses <= self._retries:
                self.note(f"{order.job.label.capitalize()} goes on from its checkpoint: {failure.message}.")
                self._again.append(order)
                return
        order.ended(outcome)

    def recall(self, reason: str) -> None:
        """Every job that is out is lost, through no fault of its own."""
        self.note(reason)
        self._again += self._out.values()
        self._out.clear()
        self._worth_asking = True
