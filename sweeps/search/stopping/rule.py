"""Which trial trains next, and for how long. Every answer follows from the trials, so a sweep can always resume."""

import math
from collections.abc import Sequence
from typing import Literal

from sweeps.config.stopping import StoppingSettings
from sweeps.search.curves import ROUNDING
from sweeps.search.stopping.cutoff import Cutoff
from sweeps.search.stopping.halving import Halving
from sweeps.search.stopping.rungs import RungTable, choose_rungs
from sweeps.search.summary import TrialSummary


class StoppingRule:
    """`marks` are the progress values at which a trial can be paused, and none is before `earliest`.

    `must_complete` unprotected trials complete, where `trials` and the budget allow. A `budget` is the total that the
    sweep may spend, in full trainings.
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
        self._settings, self._slots = settings, slots
        self._trial_limit, self._must_complete = trial_limit, must_complete
        self.rungs = choose_rungs(settings, marks, earliest, trial_limit)
        self._halves = settings.rule == "halving" and bool(self.rungs)

    def set_trial_limit(self, trial_limit: int | None) -> None:
        """The rungs stay, since running trials are on their way to them."""
        self._trial_limit = trial_limit

    def next(
        self, trials: Sequence[TrialSummary], budget: float | None, can_start: bool
    ) -> int | Literal["new"] | None:
        """For a free slot: the number of a trial to resume, "new", or None if there is nothing to do now."""
        table = RungTable(self.rungs, trials)
        if self._halves:
            choice = self._halving(table, budget, can_start).next()
        else:
            choice = self._cutoff(table, budget).next(self._starts_left(table, can_start))
        return choice.number if isinstance(choice, TrialSummary) else choice

    def pauses(self, trial: TrialSummary, trials: Sequence[TrialSummary], budget: float | None) -> list[float]:
        """The marks ahead at which a trial that starts or resumes must wait for a decision."""
        ahead = [rung for rung in self.rungs if trial.progress + ROUNDING < rung < trial.length - ROUNDING]
        if trial.protected or not ahead:
            return []
        # A trial that is behind was only resumed because more trials must complete, so it runs to its end.
        if not self._halves and trial.curve and self._cutoff(self._asking(trial, trials), budget).behind(trial):
            return []
        return ahead

    def goes_on(self, trial: TrialSummary, trials: Sequence[TrialSummary], budget: float | None) -> bool:
        """The decision at a rung. False pauses the trial, and `next` may resume it later."""
        if trial.protected:
            return True
        table = self._asking(trial, trials)
        if not self._halves:
            return self._cutoff(table, budget).passes(trial)
        plan = self._halving(table, budget, can_start=True)
        return (table.level(trial) > 0 and plan.sure_of(trial)) or plan.next() is trial

    def hopeless(self, trials: Sequence[TrialSummary], budget: float | None) -> list[int]:
        """Paused trials that will not be resumed, worst first. A few are left off, in case the leaders break."""
        table = RungTable(self.rungs, trials)
        return (self._halving(table, budget, True) if self._halves else self._cutoff(table, budget)).hopeless()

    def _asking(self, trial: TrialSummary, trials: Sequence[TrialSummary]) -> RungTable:
        return RungTable(
            self.rungs, [*(other for other in trials if other.number != trial.number), trial], trial.number
        )

    def _starts_left(self, table: RungTable, can_start: bool) -> float:
        if not can_start:
            return 0
        return math.inf if self._trial_limit is None else max(self._trial_limit - table.started, 0)

    def _halving(self, table: RungTable, budget: float | None, can_start: bool) -> Halving:
        plan = Halving(table, budget, self._trial_limit, self._must_complete, self._slots)
        plan.plan(self._starts_left(table, can_start))
        return plan

    def _cutoff(self, table: RungTable, budget: float | None) -> Cutoff:
        return Cutoff(table, self._settings, budget, self._must_complete)
