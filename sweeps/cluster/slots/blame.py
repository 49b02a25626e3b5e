"""Telling the fault of a slot from that of a trial, by trying the job somewhere else.

A place is what stays broken when a slot's process is replaced: its GPUs, or for a slot without any, the slot itself.
"""

import time
from collections import Counter
from dataclasses import dataclass, field

STRIKES = 2
"""A place is retired once it has failed this many jobs in a row that then ran elsewhere."""
MOST_TRIES = 4
PATIENCE_SECONDS = 120
"""How long a job waits for another slot to start, before it is tried again where it failed."""


@dataclass
class Attempts:
    """Where a job has failed since it last made progress, and when it did so last."""

    places: list[str] = field(default_factory=list)
    since: float = 0.0


class Blame:
    """`serving` maps the slots whose workers are up to their places."""

    def __init__(self, slots: int) -> None:
        self.serving: dict[int, str] = {}
        self.retired: set[str] = set()
        self._slots = slots
        self._strikes: Counter[str] = Counter()
        self._proven: set[str] = set()  # places whose latest job got somewhere

    def may_run(self, place: str, attempts: Attempts) -> bool:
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
        if any(place not in attempts.places and place not in self.retired for place in self.serving.values()):
            return True
        return len(self.serving) < self._slots and time.monotonic() - attempts.since < PATIENCE_SECONDS
