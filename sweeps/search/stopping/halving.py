"""Successive halving, planned afresh at each decision around what is left to spend."""

import math
import operator
from collections.abc import Callable
from typing import Literal

import numpy as np

from sweeps.search.curves import BROKEN, ROUNDING, by_promise
from sweeps.search.stopping.cuts import PROBES, choose_cuts
from sweeps.search.stopping.rungs import RungTable
from sweeps.search.summary import TrialSummary

SHARE, FLAT_SHARE = 0.3, 0.5
"""Without a budget, the plan spends this share of the cost of training every trial fully: more if they start flat."""
STEEPEST = 16.0
WAVE = 100
"""Promotions catch up after at most this many trials, which bounds the number of paused ones."""
SMALLEST_WAVE = 25
"""They also catch up after each third of a sweep, so that the sampler sees longer curves in time. A smaller wave than
this would leave too few trials to choose from."""
BLIND_SHARE, FEWEST_BLIND = 0.08, 10
"""While all trials are flat, this share of the budget goes to starting more, and then the leaders train further."""


class Halving:
    """A plan: the `total` number of trials, and how many more `promotions` there will be from each rung."""

    def __init__(
        self, table: RungTable, budget: float | None, trial_limit: int | None, must_complete: int, slots: int
    ) -> None:
        self._table, self._capped, self._cuts = table, budget is not None, choose_cuts(table, budget)
        self._wave, self._smallest_wave = max(WAVE, 2 * slots), max(SMALLEST_WAVE, 2 * slots)
        self._must_complete = must_complete
        promised = sum(max(table.next_stop(trial) - trial.progress, 0) for trial in table.running)
        self._left = (math.inf if budget is None else budget) - table.spent - promised + ROUNDING
        self._first = min(table.stop_after(table.warm_up), table.longest)  # what starting a trial costs
        self._blind = max(FEWEST_BLIND, BLIND_SHARE * (budget or 0) / self._first)
        ends = [*table.rungs[1:], max(table.longest, table.rungs[-1])]
        self._prices = [end - rung for rung, end in zip(table.rungs, ends, strict=True)]
        self._started = table.started - table.protected
        self._unjudged = sum(not trial.protected for trial in table.unjudged)
        self._contested = self._contests()
        share = FLAT_SHARE if self._cuts.waits else SHARE
        self._planned = self._left if self._capped else share * (trial_limit or 0) - table.spent - promised
        self._steepness, self.total = self._cuts.steepness, self._started
        self.promotions = [0] * len(table.rungs)

    def plan(self, starts_left: float) -> None:
        """Start as many trials as the budget allows at the wanted steepness, and spend the rest on cutting less."""
        started, left = self._started, self._planned
        if self._capped:
            most = int(min(starts_left, max(left, 0) // self._first))
            while self._must_complete > 1 and self._price(self._fewest(most), STEEPEST) > left:
                self._must_complete -= 1
            extra = _largest(most, lambda more: self._price(started + more, self._cuts.steepness) <= left)
            self.total = started + extra
            if self._price(self._fewest(most), STEEPEST) <= left:
                self.total = max(self.total, self._fewest(most))
        else:
            self.total = started + int(starts_left)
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
        if probe := self._probe():
            return probe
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
        """Whether the plan takes every trial past this one's rung, so that pausing it would gain nothing."""
        rung = self._table.level(trial) - 1
        fits = not self._capped or self._price(self.total, self._steepness) <= self._left
        return fits and self._all_pass(rung) and self._affords(trial, self._table.next_stop(trial))

    def hopeless(self) -> list[int]:
        numbers: list[int] = []
        if self._cuts.probe_rung is not None:  # it is not yet known whether the early ranks mean anything
            return numbers
        for rung, waiting in enumerate(self._table.waiting):
            hopeful = {number for _, number, _ in self._hopeful(rung)}
            numbers += [number for _, number, _ in reversed(waiting) if number not in hopeful]
        return numbers

    def _probe(self) -> TrialSummary | None:
        """If all trials are flat so far, a leader to train further, which shows whether learning is only late."""
        table = self._table
        if self._cuts.probe_rung is None or self._started < min(self._blind, self.total):
            return None
        for rung in range(self._cuts.probe_rung):
            if table.alive[rung] < PROBES and table.waiting[rung] and self.promotions[rung]:
                leader = table.waiting[rung][0][2]
                if self._affords(leader, table.next_stop(leader)):
                    return leader
        return None

    def _contests(self) -> list[bool]:
        """For each rung, whether a trial that may be the best has yet to pass it, and so needs a promotion kept."""
        table, contested = self._table, []
        undecided = self._unjudged > 0
        for rung, waiting in enumerate(table.waiting):
            undecided = undecided or table.heading[rung] > 0
            if waiting and not undecided:
                best = waiting[0][:2]
                undecided = not any(row[:2] < best and row[2].state not in BROKEN for row in table.results[rung])
            contested.append(undecided)
        return contested

    def _fewest(self, starts_left: int) -> int:
        """The smallest total with which enough trials can complete."""
        table = self._table
        sound = table.alive[0] + table.heading[0] + len(table.waiting[0]) + self._unjudged
        return self._started + min(starts_left, max(self._must_complete - sound, 0))

    def _promotions(self, total: int, steepness: float) -> list[int]:
        table, promotions = self._table, []
        coming = total - self._started + self._unjudged
        for rung, share in enumerate(self._cuts.shares):
            wanted = max(
                int(total * share**steepness + 0.5) - table.beyond[rung],
                self._must_complete - table.alive[rung],
                # Whichever trial turns out best must be able to finish, so each rung keeps a promotion for it.
                int(coming > 0 or self._contested[rung]),
            )
            coming = min(wanted, coming + table.heading[rung] + len(table.waiting[rung]))
            promotions.append(coming)
        return promotions

    def _price(self, total: int, steepness: float) -> float:
        """What the rest of such a plan costs, in full trainings."""
        promotions = self._promotions(total, steepness)
        return (total - self._started) * self._first + sum(map(operator.mul, promotions, self._prices))

    def _coming(self, rung: int) -> int:
        """How many trials have yet to arrive at a rung."""
        return self._table.heading[rung] + (self.promotions[rung - 1] if rung else self.total - self._started)

    def _all_pass(self, rung: int) -> bool:
        return self.promotions[rung] >= self._coming(rung) + len(self._table.waiting[rung])

    def _due(self, rung: int) -> bool:
        """Promote in proportion to the trials that have reached this rung. Keep the last promotion until all have."""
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
        """The paused trials that may still be promoted, first in line first.

        A trial is out once enough trials of its own wave or a later one are ahead of it. Earlier waves do not count,
        since they have had their promotions.
        """
        table = self._table
        rows = sorted(row for row in table.results[rung] if row[2].state not in BROKEN)
        if rung:  # promise says little at the first rung, where a steep fall mostly means a bad start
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
