"""The actor that hands jobs to the slots, and passes their events on. It imports nothing heavy, so jobs stay bytes.

The driver posts a job under an address, which is the id of its Tune trial, and that trial's trainable reads the events
at that address. A job whose worker dies goes back into the queue, and Tune hears only a note of it.
"""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from sweeps.protocol import Event, Failure, Outcome


@dataclass
class _Posted:
    token: int
    address: str
    label: str
    job: bytes
    examples: int = -1  # as of its furthest report
    losses: int = 0  # since it last made progress
    at_rung: bool = False
    dismissed: bool = False


class JobQueue:
    """Every method is async, so that Ray runs them all on one event loop."""

    def __init__(self, retries: int) -> None:
        self._retries = retries
        self._posted: dict[int, _Posted] = {}
        self._waiting: deque[_Posted] = deque()
        self._held: dict[int, _Posted] = {}  # by slot
        self._unread: dict[str, list[Event]] = defaultdict(list)
        self._up: set[int] = set()
        self._closed = False
        self._waiters: dict[object, set[asyncio.Future[None]]] = {}

    # The driver's and Tune's side

    async def post(self, token: int, address: str, label: str, job: bytes) -> None:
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

    async def wanted(self, slot: int, now: bool) -> bool:
        """Unless `now`, wait until there are more jobs than slots that are up. False once the queue is closed."""
        await self._until("wanted", lambda: now or len(self._posted) > len(self._up))
        self._up.add(slot)
        return not self._closed

    async def down(self, slot: int, reason: str) -> None:
        await self.lost(slot, reason)
        self._up.discard(slot)
        self._wake("wanted")

    async def load(self) -> tuple[int, int]:
        """Jobs that wait, and jobs that run."""
        return len(self._waiting), len(self._held)

    async def close(self) -> None:
        self._closed = True
        self._wake(*list(self._waiters))

    # A slot's side. Each call carries the events that the slot has gathered, since a call costs a millisecond.

    async def take(self, slot: int, events: list[Event], seconds: float) -> bytes | None:
        """The next job; None if the queue is closed, or if none has come in time."""
        await self.write(slot, events)
        await self.lost(slot, "its worker died")  # a slot that asks while it holds a job has been restarted
        await self._until("waiting", lambda: self._waiting, seconds)
        if self._closed or not self._waiting:
            return None
        self._held[slot] = posted = self._waiting.popleft()
        return posted.job

    async def write(self, slot: int, events: list[Event]) -> None:
        if (posted := self._held.get(slot)) is None:
            return
        for event in events:
            if event.kind == "reports" and event.content[-1]["examples"] > posted.examples:
                posted.examples, posted.losses = event.content[-1]["examples"], 0
            elif event.kind == "end":
                del self._held[slot]
                self._posted.pop(posted.token, None)
            self._deliver(posted, event)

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
        """The slot's worker has died or, if there is a `stack`, has hung."""
        if (posted := self._held.pop(slot, None)) is None:
            return
        # A question that is still open is answered first, or the answer might be taken for that of the next rung.
        await self._until(posted.token, lambda: posted.dismissed or not posted.at_rung)
        if posted.dismissed:
            return
        # A hang costs the whole timeout each time, so it gets one more try at most.
        posted.losses += max(1, self._retries) if stack else 1
        if posted.losses > self._retries:
            del self._posted[posted.token]
            self._deliver(posted, Event("end", Outcome(failure=Failure("lost", reason, stack))))
        else:
            self._deliver(posted, Event("note", f"{posted.label.capitalize()} goes on from its checkpoint: {reason}."))
            self._waiting.appendleft(posted)
            self._wake("waiting", "wanted")

    async def closed(self) -> None:
        await self._until("closed", lambda: False)

    def _deliver(self, posted: _Posted, event: Event) -> None:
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
        for topic in topics:
            for waiter in self._waiters.pop(topic, ()):
                if not waiter.done():
                    waiter.set_result(None)
