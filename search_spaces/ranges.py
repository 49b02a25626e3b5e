"""The values that one setting may take, each with a position between 0 and 1."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def plain(value: Any) -> Any:
    """A copy as JSON would give it back, so that a tuple equals the list it was read from."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return value


@dataclass(frozen=True)
class Choices:
    """Listed values. Each takes an equal part of the positions from 0 to 1."""

    items: tuple[Any, ...]

    @property
    def ordered(self) -> bool:
        """Whether neighbours in the list are alike, as they are among sorted numbers."""
        items = list(self.items)
        return len(items) > 2 and all(map(is_number, items)) and sorted(items) in (items, items[::-1])

    def at(self, position: float) -> Any:
        return plain(self.items[min(int(position * len(self.items)), len(self.items) - 1)])

    def position(self, value: Any) -> float | None:
        """The middle of the value's part. An unlisted number on a scale takes its nearest, and anything else None."""
        value = plain(value)
        if value not in self.items and self.ordered and is_number(value):
            value = min(self.items, key=lambda item: abs(item - value))
        return (self.items.index(value) + 0.5) / len(self.items) if value in self.items else None

    def __iter__(self) -> Iterator[Any]:
        return map(plain, self.items)


@dataclass(frozen=True)
class Interval:
    """Numbers from `low` to `high`, both included. An integer interval always has a step."""

    low: float
    high: float
    log: bool = False
    step: float | None = None
    integer: bool = False

    @property
    def count(self) -> int | None:
        """How many values there are, or None if they cannot be counted."""
        if self.step is None:
            return 1 if self.low == self.high else None
        return int((Decimal(str(self.high)) - Decimal(str(self.low))) / Decimal(str(self.step))) + 1

    def at(self, position: float) -> float:
        start, end = self._edges()
        value = start + position * (end - start)
        value = math.exp(value) if self.log else value
        if self.step is not None:
            return self._nth(min(max(round((value - self.low) / self.step), 0), (self.count or 1) - 1))
        if not 0 < position < 1:
            value = self.low if position <= 0 else self.high
        return float(min(max(value, self.low), self.high))

    def position(self, value: Any) -> float | None:
        """Below 0 or above 1 for a number outside the interval, and None for anything else."""
        if not is_number(value):
            return None
        if self.log and value <= 0:
            return -math.inf
        start, end = self._edges()
        return ((math.log(value) if self.log else value) - start) / (end - start) if end > start else 0.5

    def __iter__(self) -> Iterator[float]:
        return map(self._nth, range(self.count or 0))

    def _nth(self, index: int) -> float:
        if self.integer:
            return int(self.low) + index * int(self.step or 1)
        # Decimal arithmetic makes three steps of 0.1 exactly 0.3.
        return float(Decimal(str(self.low)) + index * Decimal(str(self.step or 0)))

    def _edges(self) -> tuple[float, float]:
        # Half a step at each end gives the end values the same chance as their neighbours.
        margin = (self.step or 0) / 2
        start = self.low - margin
        end = (self._nth((self.count or 1) - 1) if margin else self.high) + margin
        return (math.log(start), math.log(end)) if self.log else (start, end)
