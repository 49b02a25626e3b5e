"""Successive halving, planned afresh at each decision around what is left to spend."""

import math
import operator
from collections.abc import Callable
from typing import Literal

import numpy as np

from sweeps.search.curves import BROKEN, ROUNDING, by_promise
from sweeps.search.stopping.rungs import RungTable
from sweeps.search.summary import TrialSummary

SHARE = 0.3
"""Without a budget, the plan spends this share of what training every trial fully would cost."""
STEEPNESS = 1.0
"""The share of trials that reaches progress p is (first rung / p) ** steepness. At 1, all rounds cost alike."""
STEEPEST = 16.0
WAVE = 100
"""Promotions catch up after at most this many trials, which bounds the paused ones."""
SMALLEST_WAVE = 25
"""They also catch up after each third of a sweep, unless that is too few to choose from, so that the sampler sees
longer curves in time."""


class Halving:
    """A plan: how many trials there will be in all, and how many `seats` are still open beyond each rung."""

    def __init__(
        self, table: RungTable, budget: float | None, trial_limit: int | None, must_complete: int, slots: int
    ) -> None:
        self._table, self._capped = table, budget is not None
        self._wave, self._smallest_wave = max(WAVE, 2 * slots), max(SMALLEST_WAVE, 2 * slots)
        self._must_complete = must_complete
        promised = sum(max(table.next_stop(trial) - trial.progress, 0) for trial in table.running)
        self._left = (math.inf if budget is None else budget) - table.spent - promised + ROUNDING
        self._first = min(table.stop_after(table.warm_up), table.longest)
        ends = [*table.rungs[1:], max(table.longest, table.rungs[-1])]
        self._prices = [end - rung for rung, end in zip(table.rungs, ends, strict=True)]
        self._shares = [table.rungs[0] / end for end in (*table.rungs[1:], 1.0)]
        self._started = table.started - table.protected
        self._unjudged = sum(not trial.protected for trial in table.unjudged)
        self._contested = self._contests()
        self._planned = self._left if budget is not None else SHARE * (trial_limit or 0) - table.spent - promised
        self._steepness, self.total = STEEPNESS, self._started
        self.promotions = [0] * len(table.rungs)

    def plan(self, room: float) -> None:
        """Fit the plan to the budget, with at most `room` more trials."""
        started, left = self._started, self._planned
        if self._capped:
            room = min(room, max(left, 0) // self._first)
            while self._must_complete > 1 and self._price(self._fewest(room), STEEPEST) > left:
                self._must_complete -= 1
            extra = _largest(int(room), lambda more: self._price(started + more, STEEPNESS) <= left)
            self.total = max(
                started + extra, self._fewest(room) if self._price(self._fewest(room), STEEPEST) <= left else 0
            )
        else:
            self.total = started + int(room)
        steps = 256
        gentler = _largest(steps, lambda step: self._price(self.total, _steepness(step / steps)) <= left)
        self._steepness = _steepness(gentler / steps)
        self.promotions = self._promotions(self.total, self._steepness)

    def next(self) -> TrialSummary | Literal["new"] | None:
        table = self._table
        for trial in table.unjudged:
            if self._affords(trial, table.next_stop(trial)) and (trial.protected or any(self.promotions)):
                return trial
        if self._capped and self._price(self.total, self._steepness) > self._left:
            return self._salvage()
        for rung in range(len(table.rungs)):
            if table.waiting[rung] and self._due(rung):
                needed = table.alive[rung] < self._must_complete
                hopeful = self._hopeful(rung) or (table.waiting[rung] if needed else [])
                if hopeful and self._affords(hopeful[0][2], table.next_stop(hopeful[0][2])):
                    return hopeful[0][2]
        if self.total > self._started:
            return "new"
        return self._salvage() if self._capped and not table.running else None

    def sure_of(self, trial: TrialSummary) -> bool:
        """Whether the plan takes every trial past this entry's rung, so that pausing it would gain nothing."""
        rung = self._table.level(trial) - 1
        fits = not self._capped or self._price(self.total, self._steepness) <= self._left
        return fits and self._all_pass(rung) and self._affords(trial, self._table.next_stop(trial))

    def hopeless(self) -> list[int]:
        numbers = []
        for rung, waiting in enumerate(self._table.waiting):
            hopeful = {number for _, number, _ in self._hopeful(rung)}
            numbers += [number for _, number, _ in reversed(waiting) if number not in hopeful]
        return numbers

    def _contests(self) -> list[bool]:
        """For each rung, whether a trial that may be the best has yet to pass it. Such a trial is owed a seat."""
        table, contested = self._table, []
        open_ = self._unjudged > 0
        for rung, waiting in enumerate(table.waiting):
            open_ = open_ or table.heading[rung] > 0
            if waiting and not open_:
                best = waiting[0][:2]
                open_ = not any(row[:2] < best and row[2].state not in BROKEN for row in table.results[rung])
            contested.append(open_)
        return contested

    def _fewest(self, room: float) -> int:
        """The trials needed for enough of them to complete."""
        table = self._table
        sound = table.alive[0] + table.heading[0] + len(table.waiting[0]) + self._unjudged
        return self._started + int(min(room, max(self._must_complete - sound, 0)))

    def _promotions(self, total: int, steepness: float) -> list[int]:
        table, promotions = self._table, []
        coming = total - self._started + self._unjudged
        for rung, share in enumerate(self._shares):
            wanted = max(
                int(total * share**steepness + 0.5) - table.beyond[rung],
                self._must_complete - table.alive[rung],
                # No trial starts or moves up without the means to finish it, should it be the best.
                int(coming > 0 or self._contested[rung]),
            )
            coming = min(wanted, coming + table.heading[rung] + len(table.waiting[rung]))
            promotions.append(coming)
        return promotions

    def _price(self, total: int, steepness: float) -> float:
        promotions = self._promotions(total, steepness)
        return (total - self._started) * self._first + sum(map(operator.mul, promotions, self._prices))

    def _coming(self, rung: int) -> int:
        return self._table.heading[rung] + (self.promotions[rung - 1] if rung else self.total - self._started)

    def _all_pass(self, rung: int) -> bool:
        return self.promotions[rung] >= self._coming(rung) + len(self._table.waiting[rung])

    def _due(self, rung: int) -> bool:
        """Seats are given out in step with the arrivals, so the last one stays open until all are in."""
        table = self._table
        if not self.promotions[rung] or self._all_pass(rung):
            return self.promotions[rung] > 0
        arrived = table.beyond[rung] + len(table.waiting[rung])
        share = arrived / (arrived + self._coming(rung))
        if self.total > self._started:
            wave = min(max(math.ceil(self.total / 3), self._smallest_wave), self._wave)
            share = min(share, self._started // wave * wave / self.total)
        return table.beyond[rung] + 1 <= (table.beyond[rung] + self.promotions[rung]) * share + ROUNDING

    def _hopeful(self, rung: int) -> list[tuple[float, int, TrialSummary]]:
        """The paused trials that few of their own or a later wave have beaten, in the order in which they go on."""
        table = self._table
        rows = sorted(row for row in table.results[rung] if row[2].state not in BROKEN)
        if rung:  # at the first rung, a steep fall mostly means a bad start
            scores = by_promise([row[2].curve for row in rows], [row[0] for row in rows], table.rungs[rung])
            rows = [rows[index] for index in np.argsort(scores, kind="stable")]
        quota = table.beyond[rung] + self.promotions[rung]
        limit = math.ceil(quota * min(1, 1.2 * self._wave / max(self.total, 1))) + self._must_complete + 2
        waves, kept = np.array([row[1] for row in rows], int) // self._wave, np.zeros(len(rows), bool)
        for wave in range(waves.max(initial=0) + 1):
            best = np.flatnonzero(waves >= wave)[:limit]
            kept[best[waves[best] == wave]] = True
        paused = {row[1] for row in table.waiting[rung]}
        return [rows[index] for index in np.flatnonzero(kept) if rows[index][1] in paused]

    def _salvage(self) -> TrialSummary | None:
        """When no whole plan fits any more, finish the most advanced leader that can still be finished."""
        table = self._table
        owed = sum(trial.length - table.next_stop(trial) for trial in table.running)
        needed = table.complete < self._must_complete
        for rung in reversed(range(len(table.rungs))):
            for _, _, trial in table.waiting[rung] if needed else self._hopeful(rung)[:1]:
                if self._affords(trial, trial.length + owed):
                    return trial
        return None

    def _affords(self, trial: TrialSummary, until: float) -> bool:
        return until - trial.progress <= self._left


def _steepness(gentleness: float) -> float:
    """From STEEPEST at 0 down to 0 at 1, most finely where plans usually lie."""
    return STEEPEST * (1 - gentleness) ** 3


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """The largest of 0 to `most` that fits, or 0."""
    low = 0
    while low < most:
        middle = (low + most + 1) // 2
        low, most = (middle, most) if fits(middle) else (low, middle - 1)
    return low
