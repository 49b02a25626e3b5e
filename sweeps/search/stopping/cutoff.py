"""Rules that judge a trial once, against those started before it: ASHA, median stopping and none."""

import math
from bisect import bisect_left, insort
from typing import Literal

from sweeps.config.stopping import StoppingSettings
from sweeps.search.curves import ROUNDING
from sweeps.search.stopping.rungs import RungTable
from sweeps.search.summary import TrialSummary

MEDIAN_NEEDS = 3
"""The median rule stops nobody until a rung has this many earlier results."""


class Cutoff:
    """One decision's view of the trials. Any running trial may go to the end, so its full cost is set aside."""

    def __init__(self, table: RungTable, settings: StoppingSettings, budget: float | None, must_complete: int) -> None:
        self._table, self._must_complete = table, must_complete
        promised = sum(max(trial.length - trial.progress, 0) for trial in table.running)
        self._left = (math.inf if budget is None else budget) - table.spent - promised + ROUNDING
        self._behind: set[int] = set()
        for results, waiting in zip(table.results, table.waiting, strict=True):
            self._behind |= _behind(results, {number for _, number, _ in waiting}, settings)
        self._paused = [trial for waiting in reversed(table.waiting) for _, _, trial in waiting]  # best first

    def next(self, starts_left: float) -> TrialSummary | Literal["new"] | None:
        table = self._table
        for trial in (*table.unjudged, *self._paused):
            if self.passes(trial):
                return trial
        missing = self._must_complete - table.complete - sum(not trial.protected for trial in table.running)
        if starts_left > 0 and self._left >= table.longest * (1 + max(missing, 0)):
            return "new"
        if missing > 0 and (affordable := next(filter(self._affords, self._paused), None)):
            return affordable
        return "new" if starts_left > 0 and self._left >= table.longest else None

    def passes(self, trial: TrialSummary) -> bool:
        return trial.number not in self._behind and self._affords(trial)

    def behind(self, trial: TrialSummary) -> bool:
        return trial.number in self._behind

    def hopeless(self) -> list[int]:
        behind = [trial.number for trial in self._paused if trial.number in self._behind]
        return behind[self._must_complete + 2 :][::-1]

    def _affords(self, trial: TrialSummary) -> bool:
        return trial.length - trial.progress <= self._left


def _behind(results: list[tuple[float, int, TrialSummary]], asked: set[int], settings: StoppingSettings) -> set[int]:
    """Those of the `asked` trials that fail the rule at a rung, against the trials that started before them."""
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
