"""Successive halving, planned afresh at each decision around what is left to spend.

How hard it cuts at each rung follows from how much the trials so far show early scores to be worth.
"""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sweeps.search.curves import BROKEN, EARLY, ROUNDING, TrialSummary, by_promise, starts_flat
from sweeps.search.stopping.rule import FRONT_SHARE, SHARE, Choice, StoppingRule, Summaries
from sweeps.search.stopping.rungs import Limits, Result, RungTable

CORRELATIONS = (0.0, 0.7)
STEEPNESSES = (0.8, 1.3)
"""The steepness rises with the rank correlation between rungs, from the first of these to the second."""
UNMEASURED_STEEPNESS = 1.1
FLAT_STEEPNESS = 1.3
FRONT_STEEPNESS = 0.55
"""With several objectives, a whole front of trials must finish, and not one."""
BUDGETS = (5, 10)
FLAT_CUTS = (0.5, 0.08)
"""An early rung at which all trials are flat cuts with a share of the steepness. The last of these drops only the
worst. A budget of a few full trainings could then start too few trials, so it cuts harder."""
PROBES = 3
"""Flat trials are only waited for once this many of their leaders have stayed flat up to the last early rung."""


@dataclass(frozen=True)
class Cuts:
    """How hard each rung cuts.

    Of all trials, `shares[rung] ** steepness` go on from a rung. At a steepness of 1, all rounds cost alike.

    `waits` says that the trials learn late, so that few are cut early. `probe_rung` is set while they are flat at the
    first rung, and it is not yet known whether they stay so up to that rung.
    """

    shares: list[float]
    steepness: float
    waits: bool = False
    probe_rung: int | None = None


def choose_cuts(table: RungTable, budget: float | None = None) -> Cuts:
    """Cut harder the better ranks hold from rung to rung, and hardly at all while every trial is flat."""
    ratios = [rung / end for rung, end in itertools.pairwise([*table.rungs, 1.0])]
    early = sum(rung < EARLY for rung in table.rungs)
    flat = starts_flat(table.trials, table.rungs[0])
    if flat and (early == 1 or len(table.results[early - 1]) >= PROBES):
        flat_cut = float(np.interp(budget or BUDGETS[-1], BUDGETS, FLAT_CUTS))
        ratios[:early] = [ratio**flat_cut for ratio in ratios[:early]]
        return Cuts(list(itertools.accumulate(ratios, operator.mul)), FLAT_STEEPNESS, waits=True)
    correlation = table.rank_correlation()
    steepness = UNMEASURED_STEEPNESS if correlation is None else np.interp(correlation, CORRELATIONS, STEEPNESSES)
    shares = list(itertools.accumulate(ratios, operator.mul))
    return Cuts(shares, float(steepness), probe_rung=early - 1 if flat else None)


FLAT_SHARE = 0.5
"""Without a budget, the plan spends this share of the cost of training every trial fully, if they start flat."""
STEEPEST = 16.0
WAVE = 100
"""Promotions catch up after at most this many trials, which bounds the number of paused ones."""
SMALLEST_WAVE = 25
"""They also catch up after each third of a sweep, so that the sampler sees longer curves in time. A smaller wave than
this would leave too few trials to choose from."""
BLIND_SHARE = 0.16
FEWEST_BLIND = 10
"""While all trials are flat, this share of the budget goes to starting more, and then the leaders train further.

A task on which few settings learn at all looks just as flat, until one of those is drawn. A smaller share would often
take it for one that learns late, and then start too few trials to find them."""


class Halving(StoppingRule):
    """Pauses trials at each rung, and promotes the best as the budget allows."""

    def choose(self, summaries: Summaries, budget: float | None, can_start: bool) -> Choice:
        table = self.table(summaries)
        choice = Bracket(table, self.limits(table, budget, can_start)).next()
        return choice.number if isinstance(choice, TrialSummary) else choice

    def goes_on(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> bool:
        table = self.table(summaries, asking=summary)
        return Bracket(table, self.limits(table, budget)).goes_on(summary)

    def hopeless(self, summaries: Summaries, budget: float | None) -> list[int]:
        table = self.table(summaries)
        return Bracket(table, self.limits(table, budget)).hopeless()


class Bracket:
    """The plan as the trials stand now: the `total` number of trials, and the `promotions` to come from each rung."""

    def __init__(self, table: RungTable, limits: Limits) -> None:
        self._table = table
        self._capped = limits.budget is not None
        self._cuts = choose_cuts(table, limits.budget)
        self._wave = max(WAVE, 2 * limits.slots)
        self._smallest_wave = max(SMALLEST_WAVE, 2 * limits.slots)
        self._must_complete = limits.must_complete

        # Prices are in full trainings.
        promised = sum(max(table.next_stop(trial) - trial.progress, 0) for trial in table.running)
        self._left = limits.left_after(table.spent + promised)
        self._start_price = min(table.stop_after(table.warm_up), table.longest)
        ends = [*table.rungs[1:], max(table.longest, table.rungs[-1])]
        self._promotion_prices = [end - rung for rung, end in zip(table.rungs, ends, strict=True)]

        self._blind_starts = max(FEWEST_BLIND, BLIND_SHARE * (limits.budget or 0) / self._start_price)
        self._started = table.started - table.protected
        self._unjudged = sum(not trial.protected for trial in table.unjudged)
        self._contested = self._contests()
        # Only a budget keeps a trial on a rung's Pareto front from going on.
        self._on_front = [
            0 if self._capped else sum(row.number in front for row in waiting)
            for waiting, front in zip(table.waiting, table.fronts, strict=True)
        ]

        # Start as many trials as the budget allows at the wanted steepness, and spend the rest on cutting less.
        if self._capped:
            to_spend = self._left
            self.total = self._affordable_total(limits.starts_left)
        else:
            share = max(SHARE if table.objectives == 1 else FRONT_SHARE, FLAT_SHARE if self._cuts.waits else 0)
            to_spend = share * (limits.trial_limit or 0) - table.spent - promised
            self.total = self._started + int(limits.starts_left)
        self._steepness = self._gentlest_steepness(to_spend)
        self.promotions = self._promotions(self.total, self._steepness)

    def next(self) -> TrialSummary | Literal["new"] | None:
        """Pick the work for a free slot: a trial that is due for promotion, or else a new one."""
        table = self._table
        for trial in table.unjudged:
            if self._affords(trial, table.next_stop(trial)) and (trial.protected or any(self.promotions)):
                return trial
        if not self._fits():
            return self._salvage()
        if probe := self._probe():
            return probe
        for rung in range(len(table.rungs)):
            if table.waiting[rung] and self._due(rung):
                needed = table.alive[rung] < self._must_complete
                hopeful = self._hopeful(rung) or (table.waiting[rung] if needed else [])
                if hopeful and self._affords(hopeful[0].trial, table.next_stop(hopeful[0].trial)):
                    return hopeful[0].trial
        if self.total > self._started:
            return "new"
        return self._salvage() if self._capped and not table.running else None

    def goes_on(self, trial: TrialSummary) -> bool:
        """Whether the trial is next in line anyway, or every trial passes its rung, so that a pause gains nothing."""
        rung = self._table.level(trial) - 1
        all_pass = rung >= 0 and self._fits() and self._all_pass(rung)
        if all_pass and self._affords(trial, self._table.next_stop(trial)):
            return True
        return self.next() is trial

    def hopeless(self) -> list[int]:
        """List the paused trials that no promotion can reach any more, worst first at each rung."""
        numbers: list[int] = []
        if self._cuts.probe_rung is not None:  # it is not yet known whether the early ranks mean anything
            return numbers
        for rung, waiting in enumerate(self._table.waiting):
            hopeful = {row.number for row in self._hopeful(rung)}
            numbers += [row.number for row in reversed(waiting) if row.number not in hopeful]
        return numbers

    def _affordable_total(self, starts_left: float) -> int:
        """Count the trials that the budget allows. If it cannot complete as many as were asked for, fewer must."""
        most = int(min(starts_left, max(self._left, 0) // self._start_price))
        while self._must_complete > 1 and self._price(self._fewest(most), STEEPEST) > self._left:
            self._must_complete -= 1
        steepness = self._cuts.steepness if self._table.objectives == 1 else FRONT_STEEPNESS
        extra = _largest(most, lambda more: self._price(self._started + more, steepness) <= self._left)
        if self._price(self._fewest(most), STEEPEST) <= self._left:
            return max(self._started + extra, self._fewest(most))
        return self._started + extra

    def _gentlest_steepness(self, to_spend: float) -> float:
        """Find the lowest steepness at which the rest of the plan costs at most this much."""
        steps = 256
        step = _largest(steps, lambda step: self._price(self.total, _steepness(step / steps)) <= to_spend)
        return _steepness(step / steps)

    def _fits(self) -> bool:
        """Whether the budget covers the whole plan."""
        return not self._capped or self._price(self.total, self._steepness) <= self._left

    def _probe(self) -> TrialSummary | None:
        """If all trials are flat so far, a leader to train further, which shows whether learning is only late."""
        table = self._table
        if self._cuts.probe_rung is None or self._started < min(self._blind_starts, self.total):
            return None
        for rung in range(self._cuts.probe_rung):
            if table.alive[rung] < PROBES and table.waiting[rung] and self.promotions[rung]:
                leader = table.waiting[rung][0].trial
                if self._affords(leader, table.next_stop(leader)):
                    return leader
        return None

    def _contests(self) -> list[bool]:
        """For each rung, whether a trial that may be the best has yet to pass it, and so needs a promotion kept."""
        table = self._table
        contested = []
        undecided = self._unjudged > 0
        for rung, waiting in enumerate(table.waiting):
            undecided = undecided or table.heading[rung] > 0
            if waiting and not undecided:
                best = waiting[0]
                undecided = not any(row < best and row.trial.state not in BROKEN for row in table.results[rung])
            contested.append(undecided)
        return contested

    def _fewest(self, starts_left: int) -> int:
        """The smallest total with which enough trials can complete."""
        table = self._table
        sound = table.alive[0] + table.heading[0] + len(table.waiting[0]) + self._unjudged
        return self._started + min(starts_left, max(self._must_complete - sound, 0))

    def _promotions(self, total: int, steepness: float) -> list[int]:
        """Count the promotions still to come from each rung, in a plan of this size and steepness."""
        table = self._table
        promotions = []
        coming = total - self._started + self._unjudged
        for rung, share in enumerate(self._cuts.shares):
            wanted = max(
                int(total * share**steepness + 0.5) - table.beyond[rung],
                self._must_complete - table.alive[rung],
                self._on_front[rung],
                # Whichever trial turns out best must be able to finish, so each rung keeps a promotion for it.
                int(coming > 0 or self._contested[rung]),
            )
            coming = min(wanted, coming + table.heading[rung] + len(table.waiting[rung]))
            promotions.append(coming)
        return promotions

    def _price(self, total: int, steepness: float) -> float:
        """What the rest of such a plan costs, in full trainings."""
        promotions = self._promotions(total, steepness)
        starts = (total - self._started) * self._start_price
        return starts + sum(map(operator.mul, promotions, self._promotion_prices))

    def _coming(self, rung: int) -> int:
        """How many trials have yet to arrive at a rung."""
        return self._table.heading[rung] + (self.promotions[rung - 1] if rung else self.total - self._started)

    def _all_pass(self, rung: int) -> bool:
        """Whether the plan promotes every trial that waits at this rung or has yet to reach it."""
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

    def _hopeful(self, rung: int) -> list[Result]:
        """The paused trials that may still be promoted, first in line first.

        A trial is out once enough trials of its own wave or a later one are ahead of it. Earlier waves do not count,
        since they have had their promotions.
        """
        table = self._table
        rows = sorted(row for row in table.results[rung] if row.trial.state not in BROKEN)
        # Promise says little at the first rung, where a steep fall mostly means a bad start.
        if rung and table.objectives == 1:
            scores = by_promise([row.trial.curve for row in rows], [row.cost for row in rows], table.rungs[rung])
            rows = [rows[index] for index in np.argsort(scores, kind="stable")]
        quota = table.beyond[rung] + self.promotions[rung]
        limit = math.ceil(quota * min(1, 1.2 * self._wave / max(self.total, 1))) + self._must_complete + 2
        waves = np.array([row.number for row in rows], int) // self._wave
        kept = np.zeros(len(rows), bool)
        for wave in range(waves.max(initial=0) + 1):
            best = np.flatnonzero(waves >= wave)[:limit]
            kept[best[waves[best] == wave]] = True
        paused = {row.number for row in table.waiting[rung]}
        front = table.fronts[rung]
        return [
            row for row, keep in zip(rows, kept, strict=True) if row.number in paused and (keep or row.number in front)
        ]

    def _salvage(self) -> TrialSummary | None:
        """When no whole plan fits any more, finish the most advanced leader that can still be finished."""
        table = self._table
        owed = sum(trial.length - table.next_stop(trial) for trial in table.running)
        needed = table.complete < self._must_complete
        for rung in reversed(range(len(table.rungs))):
            leaders = table.waiting[rung] if needed else self._hopeful(rung)[:1]
            for leader in leaders:
                if self._affords(leader.trial, leader.trial.length + owed):
                    return leader.trial
        return None

    def _affords(self, trial: TrialSummary, until: float) -> bool:
        """Whether the budget lets the trial train up to this progress."""
        return until - trial.progress <= self._left


def _steepness(gentleness: float) -> float:
    """From STEEPEST at 0 down to 0 at 1, most finely where plans usually lie."""
    return STEEPEST * (1 - gentleness) ** 3


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """The largest of 0 to `most` that fits, or 0."""
    low = 0
    while low < most:
        middle = (low + most + 1) // 2
        if fits(middle):
            low = middle
        else:
            most = middle - 1
    return low
