"""Successive halving, planned afresh at each decision around what is left to spend."""

import math
import operator
from collections.abc import Callable
from typing import Literal

import numpy as np

from sweeps.search.curves import BROKEN, ROUNDING, by_promise
from sweeps.search.entry import Entry
from sweeps.search.rungs import Field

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

    def __init__(self, field: Field, budget: float | None, trials: int | None, must_complete: int, slots: int) -> None:
        self._field, self._capped = field, budget is not None
        self._wave, self._smallest_wave = max(WAVE, 2 * slots), max(SMALLEST_WAVE, 2 * slots)
        self._must_complete = must_complete
        promised = sum(max(field.next_stop(entry) - entry.progress, 0) for entry in field.running)
        self._left = (math.inf if budget is None else budget) - field.spent - promised + ROUNDING
        self._first = min(field.stop_after(field.warm_up), field.longest)
        ends = [*field.rungs[1:], max(field.longest, field.rungs[-1])]
        self._prices = [end - rung for rung, end in zip(field.rungs, ends, strict=True)]
        self._shares = [field.rungs[0] / end for end in (*field.rungs[1:], 1.0)]
        self._started = field.started - field.protected
        self._unjudged = sum(not entry.protected for entry in field.unjudged)
        self._contested = self._contests()
        self._planned = self._left if budget is not None else SHARE * (trials or 0) - field.spent - promised
        self._steepness, self.total = STEEPNESS, self._started
        self.seats = [0] * len(field.rungs)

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
        self.seats = self._seats(self.total, self._steepness)

    def next(self) -> Entry | Literal["new"] | None:
        field = self._field
        for entry in field.unjudged:
            if self._affords(entry, field.next_stop(entry)) and (entry.protected or any(self.seats)):
                return entry
        if self._capped and self._price(self.total, self._steepness) > self._left:
            return self._salvage()
        for rung in range(len(field.rungs)):
            if field.waiting[rung] and self._due(rung):
                needed = field.alive[rung] < self._must_complete
                hopeful = self._hopeful(rung) or (field.waiting[rung] if needed else [])
                if hopeful and self._affords(hopeful[0][2], field.next_stop(hopeful[0][2])):
                    return hopeful[0][2]
        if self.total > self._started:
            return "new"
        return self._salvage() if self._capped and not field.running else None

    def sure_of(self, entry: Entry) -> bool:
        """Whether the plan takes every trial past this entry's rung, so that pausing it would gain nothing."""
        rung = self._field.level(entry) - 1
        fits = not self._capped or self._price(self.total, self._steepness) <= self._left
        return fits and self._all_pass(rung) and self._affords(entry, self._field.next_stop(entry))

    def hopeless(self) -> list[int]:
        numbers = []
        for rung, waiting in enumerate(self._field.waiting):
            hopeful = {number for _, number, _ in self._hopeful(rung)}
            numbers += [number for _, number, _ in reversed(waiting) if number not in hopeful]
        return numbers

    def _contests(self) -> list[bool]:
        """For each rung, whether a trial that may be the best has yet to pass it. Such a trial is owed a seat."""
        field, contested = self._field, []
        open_ = self._unjudged > 0
        for rung, waiting in enumerate(field.waiting):
            open_ = open_ or field.heading[rung] > 0
            if waiting and not open_:
                best = waiting[0][:2]
                open_ = not any(row[:2] < best and row[2].state not in BROKEN for row in field.results[rung])
            contested.append(open_)
        return contested

    def _fewest(self, room: float) -> int:
        """The trials needed for enough of them to complete."""
        field = self._field
        sound = field.alive[0] + field.heading[0] + len(field.waiting[0]) + self._unjudged
        return self._started + int(min(room, max(self._must_complete - sound, 0)))

    def _seats(self, total: int, steepness: float) -> list[int]:
        field, seats = self._field, []
        coming = total - self._started + self._unjudged
        for rung, share in enumerate(self._shares):
            wanted = max(
                int(total * share**steepness + 0.5) - field.beyond[rung],
                self._must_complete - field.alive[rung],
                # No trial starts or moves up without the means to finish it, should it be the best.
                int(coming > 0 or self._contested[rung]),
            )
            coming = min(wanted, coming + field.heading[rung] + len(field.waiting[rung]))
            seats.append(coming)
        return seats

    def _price(self, total: int, steepness: float) -> float:
        seats = self._seats(total, steepness)
        return (total - self._started) * self._first + sum(map(operator.mul, seats, self._prices))

    def _coming(self, rung: int) -> int:
        return self._field.heading[rung] + (self.seats[rung - 1] if rung else self.total - self._started)

    def _all_pass(self, rung: int) -> bool:
        return self.seats[rung] >= self._coming(rung) + len(self._field.waiting[rung])

    def _due(self, rung: int) -> bool:
        """Seats are given out in step with the arrivals, so the last one stays open until all are in."""
        field = self._field
        if not self.seats[rung] or self._all_pass(rung):
            return self.seats[rung] > 0
        arrived = field.beyond[rung] + len(field.waiting[rung])
        share = arrived / (arrived + self._coming(rung))
        if self.total > self._started:
            wave = min(max(math.ceil(self.total / 3), self._smallest_wave), self._wave)
            share = min(share, self._started // wave * wave / self.total)
        return field.beyond[rung] + 1 <= (field.beyond[rung] + self.seats[rung]) * share + ROUNDING

    def _hopeful(self, rung: int) -> list[tuple[float, int, Entry]]:
        """The paused trials that few of their own or a later wave have beaten, in the order in which they go on."""
        field = self._field
        rows = sorted(row for row in field.results[rung] if row[2].state not in BROKEN)
        if rung:  # at the first rung, a steep fall mostly means a bad start
            scores = by_promise([row[2].curve for row in rows], [row[0] for row in rows], field.rungs[rung])
            rows = [rows[index] for index in np.argsort(scores, kind="stable")]
        quota = field.beyond[rung] + self.seats[rung]
        limit = math.ceil(quota * min(1, 1.2 * self._wave / max(self.total, 1))) + self._must_complete + 2
        waves, kept = np.array([row[1] for row in rows], int) // self._wave, np.zeros(len(rows), bool)
        for wave in range(waves.max(initial=0) + 1):
            best = np.flatnonzero(waves >= wave)[:limit]
            kept[best[waves[best] == wave]] = True
        paused = {row[1] for row in field.waiting[rung]}
        return [rows[index] for index in np.flatnonzero(kept) if rows[index][1] in paused]

    def _salvage(self) -> Entry | None:
        """When no whole plan fits any more, finish the most advanced leader that can still be finished."""
        field = self._field
        owed = sum(entry.length - field.next_stop(entry) for entry in field.running)
        needed = field.complete < self._must_complete
        for rung in reversed(range(len(field.rungs))):
            for _, _, entry in field.waiting[rung] if needed else self._hopeful(rung)[:1]:
                if self._affords(entry, entry.length + owed):
                    return entry
        return None

    def _affords(self, entry: Entry, until: float) -> bool:
        return until - entry.progress <= self._left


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
