"""What our stopping rules share. Every answer follows from the trials, so a sweep can always resume."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sweeps.results.trial import Trial
from sweeps.search.curves import ROUNDING, TrialSummary
from sweeps.search.stopping.rungs import Limits, RungTable

Summaries = Sequence[TrialSummary]
Choice = int | Literal["new"] | None
"""The work for a free slot: the number of a trial to resume, a new trial, or nothing for now."""

SHARE = 0.3
FRONT_SHARE = 0.5
"""Without a budget, a search trains about this share of trials x epochs: more if it must find a whole Pareto front."""


def was_cut_off_or_picked(trial: Trial, summary: TrialSummary) -> bool:
    """Whether the end of a command halted a trial, or the user hand-picked it after a rule had halted it."""
    return trial.interrupted or (summary.protected and not trial.final)


@dataclass
class StoppingRule(ABC):
    """A `Stopping` that judges trials at the `rungs`. A rule adds `choose`, `goes_on` and `hopeless`.

    `must_complete` unprotected trials complete, where `trials` and the budget allow. A budget is the total that the
    sweep may spend, in full trainings. Steering may change `trial_limit`, but not the rungs, since running trials are
    on their way to them.
    """

    name: str
    rungs: list[float]
    factor: float
    trial_limit: int | None
    must_complete: int
    slots: int
    objectives: int
    can_pause: bool

    starts_given = True

    @abstractmethod
    def choose(self, summaries: Summaries, budget: float | None, can_start: bool) -> Choice:
        """Pick the work for a free slot."""

    @abstractmethod
    def goes_on(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> bool:
        """Whether an unprotected trial that waits at a rung trains on at once. If not, `choose` may resume it."""

    @abstractmethod
    def hopeless(self, summaries: Summaries, budget: float | None) -> list[int]:
        """List the paused trials that will not be resumed, worst first. A few are left off, in case leaders break."""

    @property
    def expected_share(self) -> float:
        if not self.rungs:
            return 1.0
        return SHARE if self.objectives == 1 else FRONT_SHARE

    def takes_up(self, trial: Trial, summary: TrialSummary) -> bool:
        return was_cut_off_or_picked(trial, summary)

    def pauses(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> list[float]:
        if summary.protected:
            return []
        return [rung for rung in self.rungs if summary.progress + ROUNDING < rung < summary.length - ROUNDING]

    def decide(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> Literal["CONTINUE", "PAUSE"]:
        return "CONTINUE" if summary.protected or self.goes_on(summary, summaries, budget) else "PAUSE"

    def table(self, summaries: Summaries, asking: TrialSummary | None = None) -> RungTable:
        """Find where the trials stand. `asking` is a running trial that waits for a decision, and counts as paused."""
        if asking is None:
            return RungTable(self.rungs, summaries, self.objectives)
        others = [other for other in summaries if other.number != asking.number]
        return RungTable(self.rungs, [*others, asking], self.objectives, asking.number)

    def resumable(self, summaries: Summaries) -> Summaries:
        """Show a stopped trial as failed if it cannot go on, since a rule may resume any other."""
        if self.can_pause:
            return summaries
        return [replace(one, state="failed") if one.state == "stopped" else one for one in summaries]

    def limits(self, table: RungTable, budget: float | None, can_start: bool = True) -> Limits:
        """Gather what bounds one decision."""
        if not can_start:
            starts_left = 0.0
        elif self.trial_limit is None:
            starts_left = math.inf
        else:
            starts_left = max(self.trial_limit - table.started, 0)
        return Limits(budget, self.trial_limit, starts_left, self.must_complete, self.slots)
