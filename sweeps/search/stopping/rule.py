"""Which trial trains next, and for how long. Every answer follows from the trials, so a sweep can always resume.

`StoppingRule` is what the search asks. For each decision it builds a `Plan` of the rule that the user chose.
To add a rule, write a `Plan`, enter it in `PLANS`, and allow its name in the setting `stopping.rule`.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from sweeps.config.settings import StoppingSettings
from sweeps.search.curves import ROUNDING, TrialSummary, is_flat_at
from sweeps.search.stopping.halving import Halving
from sweeps.search.stopping.rungs import Limits, RungTable, choose_rungs

MEDIAN_NEEDS = 3
"""The median rule stops nobody until a rung has this many earlier results."""


class Plan(Protocol):
    """One rule's answers, for the trials as they stand now."""

    def next(self) -> TrialSummary | Literal["new"] | None:
        """Pick the work for a free slot: a paused trial, a new one, or nothing for now."""

    def goes_on(self, trial: TrialSummary) -> bool:
        """Whether a trial that waits at a rung trains on at once."""

    def runs_to_end(self, trial: TrialSummary) -> bool:
        """Whether a trial that resumes is judged no more."""

    def hopeless(self) -> list[int]:
        """List the paused trials that will not be resumed, worst first."""


class Cutoff:
    """The plan of a rule that judges a trial against those started before it.

    `fails(cost, earlier)` gets the sorted costs of those at the same rung. Any running trial may go to the end, so its
    full cost is set aside.
    """

    def __init__(self, table: RungTable, limits: Limits, fails: Callable[[float, list[float]], bool]) -> None:
        self._table = table
        self._limits = limits
        promised = sum(max(trial.length - trial.progress, 0) for trial in table.running)
        self._left = limits.left_after(table.spent + promised)
        self._behind = _behind(table, fails)
        self._paused = [row.trial for waiting in reversed(table.waiting) for row in waiting]  # best first

    def next(self) -> TrialSummary | Literal["new"] | None:
        """Prefer a paused trial that passes, then a new one, then one that is behind but is needed to complete."""
        table = self._table
        for trial in (*table.unjudged, *self._paused):
            if self.goes_on(trial):
                return trial
        may_start = self._limits.starts_left > 0
        running = sum(not trial.protected for trial in table.running)
        missing = max(self._limits.must_complete - table.complete - running, 0)
        if may_start and self._left >= table.longest * (1 + missing):
            return "new"
        affordable = [trial for trial in self._paused if self._affords(trial)]
        if missing and affordable:
            return affordable[0]
        return "new" if may_start and self._left >= table.longest else None

    def goes_on(self, trial: TrialSummary) -> bool:
        return trial.number not in self._behind and self._affords(trial)

    def runs_to_end(self, trial: TrialSummary) -> bool:
        """A trial that is behind is only resumed because more trials must complete."""
        return trial.number in self._behind

    def hopeless(self) -> list[int]:
        behind = [trial.number for trial in self._paused if trial.number in self._behind]
        spares = self._limits.must_complete + 2
        return behind[spares:][::-1]

    def _affords(self, trial: TrialSummary) -> bool:
        return trial.length - trial.progress <= self._left


def _behind(table: RungTable, fails: Callable[[float, list[float]], bool]) -> set[int]:
    """Find the paused trials that fail at their rung, against the trials that started before them.

    Nobody fails at a rung by which no trial has begun to learn, since the order there is noise.
    """
    behind = set()
    for rung, results, waiting in zip(table.rungs, table.results, table.waiting, strict=True):
        if not waiting or is_flat_at(table.trials, rung):
            continue
        paused = {row.number for row in waiting}
        earlier: list[float] = []
        for row in results:  # in the order of their numbers
            if row.number in paused and fails(row.cost, earlier):
                behind.add(row.number)
            insort(earlier, row.cost)
    return behind


def _halving(table: RungTable, limits: Limits, settings: StoppingSettings) -> Plan:
    """Pause trials at each rung, and promote the best as the budget allows."""
    return Halving(table, limits)


def _asha(table: RungTable, limits: Limits, settings: StoppingSettings) -> Plan:
    """Stop a trial that is not in the best `1 / factor` of itself and the earlier ones."""

    def fails(cost: float, earlier: list[float]) -> bool:
        places = max(1, int((len(earlier) + 1) / settings.factor))
        return bisect_left(earlier, cost) >= places

    return Cutoff(table, limits, fails)


def _median(table: RungTable, limits: Limits, settings: StoppingSettings) -> Plan:
    """Stop a trial that is worse than the median of the earlier ones."""

    def fails(cost: float, earlier: list[float]) -> bool:
        count = len(earlier)
        return count >= MEDIAN_NEEDS and cost > (earlier[(count - 1) // 2] + earlier[count // 2]) / 2

    return Cutoff(table, limits, fails)


def _none(table: RungTable, limits: Limits, settings: StoppingSettings) -> Plan:
    """Stop no trial."""
    return Cutoff(table, limits, lambda cost, earlier: False)


PLANS = {"halving": _halving, "asha": _asha, "median": _median, "none": _none}


class StoppingRule:
    """Decides which trials of a search train on.

    `marks` are the progress values at which a trial can be paused, and none is before `earliest`. `must_complete`
    unprotected trials complete, where `trials` and the budget allow. A `budget` is the total that the sweep may spend,
    in full trainings.
    """

    def __init__(
        self,
        settings: StoppingSettings,
        *,
        marks: Sequence[float],
        earliest: float,
        trial_limit: int | None,
        must_complete: int,
        slots: int,
    ) -> None:
        self._settings = settings
        self._slots = slots
        self._trial_limit = trial_limit
        self._must_complete = must_complete
        self.rungs = choose_rungs(settings, marks, earliest, trial_limit)

    def set_trial_limit(self, trial_limit: int | None) -> None:
        """Change the number of trials. The rungs stay, since running trials are on their way to them."""
        self._trial_limit = trial_limit

    def next(
        self, trials: Sequence[TrialSummary], budget: float | None, can_start: bool
    ) -> int | Literal["new"] | None:
        """Pick the work for a free slot: the number of a trial to resume, "new", or None for nothing now."""
        choice = self._plan(RungTable(self.rungs, trials), budget, can_start).next()
        return choice.number if isinstance(choice, TrialSummary) else choice

    def pauses(self, trial: TrialSummary, trials: Sequence[TrialSummary], budget: float | None) -> list[float]:
        """List the marks ahead at which a trial that starts or resumes must wait for a decision."""
        ahead = [rung for rung in self.rungs if trial.progress + ROUNDING < rung < trial.length - ROUNDING]
        if trial.protected or not ahead:
            return []
        if trial.curve and self._plan(self._asking(trial, trials), budget).runs_to_end(trial):
            return []
        return ahead

    def goes_on(self, trial: TrialSummary, trials: Sequence[TrialSummary], budget: float | None) -> bool:
        """Decide on a trial that waits at a rung. False pauses it, and `next` may resume it later."""
        return trial.protected or self._plan(self._asking(trial, trials), budget).goes_on(trial)

    def hopeless(self, trials: Sequence[TrialSummary], budget: float | None) -> list[int]:
        """List the paused trials that will not be resumed, worst first. A few are left off, in case leaders break."""
        return self._plan(RungTable(self.rungs, trials), budget).hopeless()

    def _asking(self, trial: TrialSummary, trials: Sequence[TrialSummary]) -> RungTable:
        """Build the table in which this running trial counts as paused."""
        others = [other for other in trials if other.number != trial.number]
        return RungTable(self.rungs, [*others, trial], asking=trial.number)

    def _plan(self, table: RungTable, budget: float | None, can_start: bool = True) -> Plan:
        """Build the chosen rule's plan. A run too short for any rung leaves nothing to decide."""
        if not can_start:
            starts_left = 0.0
        elif self._trial_limit is None:
            starts_left = math.inf
        else:
            starts_left = max(self._trial_limit - table.started, 0)
        limits = Limits(budget, self._trial_limit, starts_left, self._must_complete, self._slots)
        build = PLANS[self._settings.rule if self.rungs else "none"]
        return build(table, limits, self._settings)
