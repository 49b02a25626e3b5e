"""The actor that hands jobs to the slots, and passes their events on. It imports nothing heavy, so jobs stay bytes.

The driver posts a job under an address, which is the id of its Tune trial, and that trial's trainable reads the events
at that address. A job that may have failed through its slot goes back into the queue, and Tune hears only a note.
"""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sweeps.protocol import SLOT_FAULTS, Event, Failure, Outcome

LOOK_SECONDS = 5
"""Whether a job may return to the slot that failed it depends on the time, so idle slots look this often."""
STRIKES = 2
"""A place is retired once it has failed this many jobs in a row that then ran elsewhere."""
MOST_TRIES = 4
PATIENCE_SECONDS = 120
"""How long a job waits for another slot to start, before it is tried again where it failed."""


@dataclass(frozen=True)
class SlotSpec:
    """What a slot is told when it starts.

    `cpus` and `gpus` are for each worker. If `local`, all of Ray is on this machine, and ranks meet on loopback. A rank
    that has failed waits `peers_fail_s` for the others. Workers import the modules in `preload` before their first job,
    and start with the `variables` in their environment.
    """

    workers: int
    cpus: int
    gpus: float
    local: bool
    timeout_s: float
    idle_s: float
    directory: str
    logs: str
    peers_fail_s: float
    preload: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    transfer: Any = None
    number: int = 0
    queue: Any = None


@dataclass
class Attempts:
    """Where a job has failed since it last made progress, and when it did so last."""

    places: list[str] = field(default_factory=list)
    since: float = 0.0


class Blame:
    """Tells the fault of a slot from that of a trial, by trying the job somewhere else.

    A place is what stays broken when a slot's process is replaced: its GPUs, or for a slot without any, the slot
    itself. `serving` maps the slots whose workers are up to their places.
    """

    def __init__(self, slots: int) -> None:
        self.serving: dict[int, str] = {}
        self.retired: set[str] = set()
        self._slots = slots
        self._strikes: Counter[str] = Counter()
        self._proven: set[str] = set()  # places whose latest job got somewhere

    def may_run(self, place: str, attempts: Attempts) -> bool:
        """Whether a job with these attempts may run at this place now."""
        if place in self.retired:
            return False
        return place not in attempts.places or not self._can_go_elsewhere(attempts)

    def failed(self, place: str, attempts: Attempts) -> bool:
        """Records a failure that the place may have caused. Returns whether the job gets another try."""
        was_sound = place in self._proven and place not in attempts.places
        self._proven.discard(place)
        attempts.places.append(place)
        attempts.since = time.monotonic()
        if len(attempts.places) == 1:
            return True
        return not was_sound and len(attempts.places) < MOST_TRIES and len(set(attempts.places)) < self._slots

    def progressed(self, place: str, attempts: Attempts) -> list[str]:
        """Records that a job got further here. Returns the places that are retired because of it."""
        self._proven.add(place)
        del self._strikes[place]
        blamed = set(attempts.places) - {place} - self.retired
        attempts.places.clear()
        self._strikes.update(blamed)
        retired = sorted(other for other in blamed if self._strikes[other] >= STRIKES)
        self.retired.update(retired)
        return retired

    def _can_go_elsewhere(self, attempts: Attempts) -> bool:
        """Whether a place that the job has not tried is up, or may still come up."""
        if any(place not in attempts.places and place not in self.retired for place in self.serving.values()):
            return True
        return len(self.serving) < self._slots and time.monotonic() - attempts.since < PATIENCE_SECONDS


@dataclass
class _Posted:
    """A job in the queue, and what has become of it so far."""

    token: int
    address: str
    label: str
    job: bytes
    examples: int = -1  # as of its furthest report
    losses: int = 0  # since it last made progress
    kills: int = 0
    attempts: Attempts = field(default_factory=Attempts)
    at_rung: bool = False
    dismissed: bool = False
    cancelled: bool = False


class JobQueue:
    """The queue's actor. Every method is async, so that Ray runs them all on one event loop."""

    def __init__(self, slots: int, retries: int) -> None:
        self._retries = retries
        self._blame = Blame(slots)
        self._addresses: dict[int, tuple[str, int]] = {}
        self._posted: dict[int, _Posted] = {}
        self._waiting: deque[_Posted] = deque()
        self._held: dict[int, _Posted] = {}  # by slot
        self._takers: dict[int, object] = {}  # by slot: the one call of `take` that may still get a job
        self._unread: dict[str, list[Event]] = defaultdict(list)
        self._up: set[int] = set()
        self._closed = False
        self._waiters: dict[object, set[asyncio.Future[None]]] = {}

    # The driver's and Tune's side

    async def post(self, token: int, address: str, label: str, job: bytes) -> None:
        """Add a job, whose events can then be read at `address`."""
        self._posted[token] = posted = _Posted(token, address, label, job)
        self._waiting.append(posted)
        self._wake("waiting", "wanted")

    async def read(self, address: str, seconds: float) -> list[Event]:
        """The events since the last call, as soon as there are any."""
        await self._until(address, lambda: address in self._unread, seconds)
        return self._unread.pop(address, [])

    async def go_on(self, token: int) -> None:
        """Let a job that waits at a rung continue."""
        if posted := self._posted.get(token):
            posted.at_rung = False
            self._wake(token)

    async def dismiss(self, token: int) -> None:
        """End a job at its rung. It has saved itself there, and nothing more is heard of it."""
        if posted := self._posted.pop(token, None):
            posted.dismissed = True
            if posted in self._waiting:
                self._waiting.remove(posted)
            self._wake(token)

    async def cancel(self, token: int) -> None:
        """End a job wherever it is. Its slot hears that when it next writes."""
        if posted := self._posted.get(token):
            posted.cancelled = True
        await self.dismiss(token)

    async def wanted(self, slot: int, now: bool) -> bool:
        """Unless `now`, wait until the slots that are up cannot take all jobs. False once the queue is closed."""

        def is_needed() -> bool:
            idle = sum(place in self._blame.retired for place in self._blame.serving.values())
            return now or len(self._posted) > len(self._up) - idle or self._set_aside() > 0

        await self._until("wanted", is_needed)
        self._up.add(slot)
        return not self._closed

    async def down(self, slot: int, reason: str) -> bool:
        """Note that the slot's trainer has ended. Return whether its workers had got as far as asking for a job."""
        self._takers.pop(slot, None)
        await self.lost(slot, reason)
        self._up.discard(slot)
        self._addresses.pop(slot, None)
        self._wake("wanted")
        return self._blame.serving.pop(slot, None) is not None

    async def load(self) -> tuple[int, int, int]:
        """Jobs that wait, jobs that run, and waiting jobs that must avoid a slot."""
        return len(self._waiting), len(self._held), self._set_aside()

    async def close(self) -> None:
        """End every wait. The slots get no more jobs."""
        self._closed = True
        self._wake(*self._waiters)

    # A slot's side. Each call carries the events that the slot has gathered, since a call costs a millisecond.

    async def meet(self, slot: int, address: tuple[str, int] | None) -> tuple[str, int] | None:
        """The leading rank gives the address of its process group's store. The other ranks wait to get it."""
        if address:
            self._addresses[slot] = address
            self._wake("meet")
        await self._until("meet", lambda: slot in self._addresses)
        return self._addresses.get(slot)

    async def take(self, slot: int, place: str, events: list[Event], seconds: float) -> bytes | None:
        """The next job; None if the queue is closed, or if none has come in time.

        A retired slot waits to the end, since its broken GPU would go to another slot if it let go.
        A call goes on waiting here after its worker has been killed, and must get no job then.
        """
        self._blame.serving[slot] = place
        self._takers[slot] = taker = object()
        await self.write(slot, events)
        await self.lost(slot, "its worker died")  # a slot that asks for a job holds none

        def first() -> _Posted | None:
            return next((one for one in self._waiting if self._blame.may_run(place, one.attempts)), None)

        deadline = time.monotonic() + seconds
        while not self._closed and (posted := first()) is None:
            if time.monotonic() >= deadline and place not in self._blame.retired and not self._waiting:
                return None
            await self._until("waiting", first, min(seconds, LOOK_SECONDS))
            if self._takers.get(slot) is not taker:
                return None
        if self._closed or posted is None:
            return None
        self._waiting.remove(posted)
        self._held[slot] = posted
        return posted.job

    async def write(self, slot: int, events: list[Event]) -> bool:
        """Pass on a slot's events. Return whether its job has been cancelled."""
        for event in events:
            if (posted := self._held.get(slot)) is None:
                return False
            if event.kind == "end":
                self._end(slot, self._held.pop(slot), event.content)
                continue
            if event.kind == "reports" and event.content[-1]["examples"] > posted.examples:
                posted.examples = event.content[-1]["examples"]
                self._progressed(slot, posted)
            self._deliver(posted, event)
        return slot in self._held and self._held[slot].cancelled

    async def ask(self, slot: int, events: list[Event]) -> bool:
        """Whether the slot's job, which has reached a rung, goes on."""
        await self.write(slot, events)
        if (posted := self._held.get(slot)) is None:
            return False
        posted.at_rung = True
        self._deliver(posted, Event("rung"))
        await self._until(posted.token, lambda: posted.dismissed or not posted.at_rung)
        return not (posted.dismissed or self._closed)

    async def lost(self, slot: int, reason: str, stack: str = "") -> None:
        """Retry or fail the job of a slot whose worker has died or, if there is a `stack`, has hung."""
        if (posted := self._held.pop(slot, None)) is None:
            return
        place = self._blame.serving[slot]
        # A question that is still open is answered first, or the answer might be taken for that of the next rung.
        await self._until(posted.token, lambda: posted.dismissed or not posted.at_rung)
        if posted.dismissed:
            return
        # A hang costs the whole timeout each time, so it gets one more try at most.
        posted.losses += max(1, self._retries) if stack else 1
        if posted.losses > self._retries:
            self._finish(posted, Outcome(failure=Failure("lost", reason, stack)))
            return
        if posted.losses > 1:  # one death is usually a kill from outside, and says nothing about the slot
            self._blame.failed(place, posted.attempts)
        self._retry(posted, f"{posted.label.capitalize()} goes on from its checkpoint: {reason}, in slot {slot}.")

    async def closed(self) -> None:
        """Wait until the queue is closed."""
        await self._until("closed", lambda: False)

    def _end(self, slot: int, posted: _Posted, outcome: Outcome) -> None:
        """Pass a job's outcome on, or retry the job if its slot may be to blame."""
        failure = outcome.failure
        if posted.dismissed:
            return
        if failure is None:
            self._progressed(slot, posted)
        elif failure.kind == "killed" and posted.kills < self._retries:
            posted.kills += 1
            self._retry(posted, f"{posted.label.capitalize()} is tried again: {failure.message}, in slot {slot}.")
            return
        elif failure.kind in SLOT_FAULTS and self._blame.failed(self._blame.serving[slot], posted.attempts):
            label = posted.label.capitalize()
            self._retry(
                posted, f"{label} is tried again in a fresh process. It failed in slot {slot}: {failure.message}"
            )
            return
        self._finish(posted, outcome)

    def _progressed(self, slot: int, posted: _Posted) -> None:
        """Note that the job got further, which counts against the places where it failed."""
        posted.losses = 0
        for place in self._blame.progressed(self._blame.serving[slot], posted.attempts):
            text = f"No more jobs go to {place}, which failed jobs that then ran elsewhere."
            self._deliver(posted, Event("note", text))

    def _retry(self, posted: _Posted, note: str) -> None:
        """Put a job back at the head of the queue, and tell the user."""
        self._deliver(posted, Event("note", note))
        self._waiting.appendleft(posted)
        self._wake("waiting", "wanted")

    def _finish(self, posted: _Posted, outcome: Outcome) -> None:
        """Deliver a job's outcome, and forget the job."""
        del self._posted[posted.token]
        self._deliver(posted, Event("end", outcome))

    def _set_aside(self) -> int:
        """Count the waiting jobs that must avoid a place."""
        return sum(bool(posted.attempts.places) for posted in self._waiting)

    def _deliver(self, posted: _Posted, event: Event) -> None:
        """Leave an event at the job's address."""
        if not posted.dismissed:
            self._unread[posted.address].append(event)
            self._wake(posted.address)

    async def _until(self, topic: object, ready: Callable[[], object], seconds: float | None = None) -> None:
        """Wait until `ready`, looking again whenever `topic` is woken."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (self._closed or ready()):
                    waiter = asyncio.get_running_loop().create_future()
                    self._waiters.setdefault(topic, set()).add(waiter)
                    try:
                        await waiter
                    finally:
                        self._waiters.get(topic, set()).discard(waiter)

    def _wake(self, *topics: object) -> None:
        """Have those who wait on these topics look again."""
        for topic in topics:
            for waiter in self._waiters.pop(topic, ()):
                if not waiter.done():
                    waiter.set_result(None)
