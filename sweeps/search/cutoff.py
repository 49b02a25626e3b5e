"""Rules that judge a trial once, against those started before it: ASHA, median stopping and none."""

import math
from bisect import bisect_left, insort
from typing import Literal

from sweeps.search.curves import ROUNDING
from sweeps.search.entry import Entry
from sweeps.search.rungs import Field
from sweeps.search.stopping_settings import StoppingSettings

MEDIAN_NEEDS = 3
"""Earlier results without which a median means nothing."""


class Cutoff:
    """Any running trial may turn out to be worth finishing, so the budget is held for all of it."""

    def __init__(self, field: Field, settings: StoppingSettings, budget: float | None, must_complete: int) -> None:
        self._field, self._must_complete = field, must_complete
        promised = sum(max(entry.length - entry.progress, 0) for entry in field.running)
        self._left = (math.inf if budget is None else budget) - field.spent - promised + ROUNDING
        self._behind: set[int] = set()
        for results, waiting in zip(field.results, field.waiting, strict=True):
            self._behind |= _behind(results, {number for _, number, _ in waiting}, settings)
        self._paused = [entry for waiting in reversed(field.waiting) for _, _, entry in waiting]  # best first

    def next(self, room: float) -> Entry | Literal["new"] | None:
        field = self._field
        for entry in (*field.unjudged, *self._paused):
            if self.passes(entry):
                return entry
        missing = self._must_complete - field.complete - sum(not entry.protected for entry in field.running)
        if room > 0 and self._left >= field.longest * (1 + max(missing, 0)):
            return "new"
        if missing > 0 and (entry_ := next(filter(self._affords, self._paused), None)):
            return entry_
        return "new" if room > 0 and self._left >= field.longest else None

    def passes(self, entry: Entry) -> bool:
        return entry.number not in self._behind and self._affords(entry)

    def behind(self, entry: Entry) -> bool:
        return entry.number in self._behind

    def hopeless(self) -> list[int]:
        behind = [entry.number for entry in self._paused if entry.number in self._behind]
        return behind[self._must_complete + 2 :][::-1]

    def _affords(self, entry: Entry) -> bool:
        return entry.length - entry.progress <= self._left


def _behind(results: list[tuple[float, int, Entry]], asked: set[int], settings: StoppingSettings) -> set[int]:
    earlier: list[float] = []
    behind = set()
    for cost, number, _ in sorted(results, key=lambda row: row[1]) if asked else ():
        if number in asked:
            better, count = bisect_left(earlier, cost), len(earlier)
            if settings.rule == "asha":
                fails = better >= max(1, int((count + 1) / settings.factor))
            else:
                fails = count >= MEDIAN_NEEDS and cost > (earlier[(count - 1) // 2] + earlier[count // 2]) / 2
            if fails:
                behind.add(number)
        insort(earlier, cost)
    return behind
