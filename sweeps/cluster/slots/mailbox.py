"""The actor between the driver, Tune's proxies and the slots. It holds messages as bytes, and imports nothing heavy."""

import asyncio
import contextlib
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import ray

from sweeps.protocol import Failure, Outcome


@dataclass
class _Thread:
    """One job's messages. They stay until the reader has seen them, so a proxy that dies loses none."""

    job: bytes
    events: list[bytes] = field(default_factory=list)
    dropped: int = 0
    ended: bool = False
    verdict: bool | None = None


@ray.remote(num_cpus=0, max_concurrency=100_000)  # type: ignore[call-overload]
class Mailbox:
    """A job is known by its token. Only the slot that holds a token can write under it."""

    def __init__(self) -> None:
        self._threads: dict[int, _Thread] = {}
        self._queue: deque[int] = deque()
        self._held: dict[int, int] = {}
        self._up: set[int] = set()
        self._closed = False
        self._waiters: dict[object, set[asyncio.Future[None]]] = {}

    async def _until(self, topic: object, ready: Callable[[], object], seconds: float | None = None) -> None:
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

    # The driver's side

    async def post(self, token: int, job: bytes, forget: list[int]) -> None:
        """A call costs a millisecond, so this one also drops the jobs whose ends the driver has heard."""
        for ended in forget:
            self._threads.pop(ended, None)
        self._threads[token] = _Thread(job)
        self._queue.append(token)
        self._wake("queue", "wanted")

    async def answer(self, token: int, verdict: bool) -> None:
        if token in self._threads:
            self._threads[token].verdict = verdict
            self._wake(token)

    async def read(self, token: int, seen: int, seconds: float) -> tuple[list[bytes], bool]:
        """The events after the first `seen`, and whether the last of them ends the job."""
        await self._until(token, lambda: self._unread(token, seen), seconds)
        if (thread := self._threads.get(token)) is None:
            return [], self._closed
        del thread.events[: seen - thread.dropped]
        thread.dropped = seen
        return thread.events, thread.ended or self._closed

    def _unread(self, token: int, seen: int) -> bool:
        thread = self._threads.get(token)
        return thread is not None and thread.dropped + len(thread.events) > seen

    async def wanted(self, slot: int) -> bool:
        """Wait until there are more jobs than the slots that are up can take. False once the mailbox is closed."""
        await self._until("wanted", lambda: len(self._queue) + len(self._held) > len(self._up))
        self._up.add(slot)
        return not self._closed

    async def down(self, slot: int, reason: str) -> None:
        await self.lost(slot, reason)
        self._up.discard(slot)
        self._wake("wanted")

    async def load(self) -> tuple[int, int]:
        """Jobs that wait, and jobs that run."""
        return len(self._queue), len(self._held)

    async def close(self) -> None:
        self._closed = True
        self._wake(*list(self._waiters))

    # A slot's side

    async def take(self, slot: int, seconds: float) -> tuple[int, bytes] | None:
        """The next job; None if the mailbox is closed or none has come in time."""
        await self.lost(slot, "its worker died")  # a slot that asks while it holds a job has been restarted
        await self._until("queue", lambda: self._queue, seconds)
        if self._closed or not self._queue:
            return None
        self._held[slot] = token = self._queue.popleft()
        return token, self._threads[token].job

    async def end_and_take(
        self, slot: int, token: int, events: list[bytes], seconds: float
    ) -> tuple[int, bytes] | None:
        await self.write(slot, token, events, ends=True)
        return await self.take(slot, seconds)

    async def write(self, slot: int, token: int, events: list[bytes], ends: bool = False) -> None:
        if self._held.get(slot) == token:
            self._threads[token].events += events
            self._threads[token].ended = ends
            if ends:
                del self._held[slot]
            self._wake(token)

    async def ask(self, slot: int, token: int, events: list[bytes]) -> bool:
        """Write events that end with a pause, and wait for the verdict."""
        if self._held.get(slot) != token:
            return False
        thread = self._threads[token]
        thread.verdict = None
        await self.write(slot, token, events)
        await self._until(token, lambda: thread.verdict is not None or thread.ended)
        return bool(thread.verdict) and not self._closed

    async def lost(self, slot: int, reason: str, stack: str = "") -> None:
        if (token := self._held.get(slot)) is not None:
            end = ("end", Outcome(failure=Failure("lost", reason, stack)))
            await self.write(slot, token, [pickle.dumps(end)], ends=True)

    async def closed(self) -> None:
        await self._until("closed", lambda: False)
