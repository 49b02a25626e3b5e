"""The rungs, where trials are compared, and where every trial stands among them."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sweeps.config.settings import StoppingSettings
from sweeps.search.curves import BROKEN, HALTED, ROUNDING, TrialSummary, cost_at, other_costs_at
from sweeps.search.stopping.pareto import pareto_places

SHORT_RUN = 20
"""A run with fewer validations than this is not judged on its first one."""
FIRST_RUNG = (0.02, 0.1)
"""The first rung lies in this part of a training: the fewer the trials, the longer each trains before it."""
LAST_FRONT_RUNG = 0.5
"""With several objectives, halving makes its last cut this late. Which trials end on the front shows later than which
is best on one objective."""
MEDIAN_SPACING = 1.5


def choose_rungs(
    settings: StoppingSettings, marks: Sequence[float], earliest: float, trial_limit: int | None, objectives: int = 1
) -> list[float]:
    """Pick the rungs among the `marks` at which a trial can pause, in geometric steps up to a full training.

    They do not depend on the budget, whose estimate may change.
    """
    if settings.grace_epochs is None:
        if len(marks) + 1 < SHORT_RUN:
            marks = marks[1:]
        wanted = min(max(2 / trial_limit, FIRST_RUNG[0]), FIRST_RUNG[1]) if trial_limit else FIRST_RUNG[0]
        earliest = max(earliest, wanted)
    marks = [mark for mark in marks if mark >= earliest - ROUNDING]
    if settings.rule == "none" or not marks:
        return []
    spacing = MEDIAN_SPACING if settings.rule == "median" else settings.factor
    count = max(1, round(math.log(1 / marks[0], spacing)))
    ideals = [marks[0] ** (1 - index / count) for index in range(count)]
    if objectives > 1 and settings.rule == "halving":
        ideals = np.geomspace(ideals[0], max(ideals[-1], LAST_FRONT_RUNG), count).tolist()
    return sorted({min(marks, key=lambda mark: abs(math.log(mark / ideal))) for ideal in ideals})


@dataclass(frozen=True)
class Limits:
    """What bounds one decision. `budget` is the sweep's total, in full trainings, and `starts_left` may be infinite."""

    budget: float | None
    trial_limit: int | None
    starts_left: float
    must_complete: int
    slots: int

    def left_after(self, spent: float) -> float:
        """The part of the budget that remains once this much is spent."""
        return math.inf if self.budget is None else self.budget - spent + ROUNDING


class Result(NamedTuple):
    """A trial's cost at one rung, or its Pareto place. Results sort best first, and the earlier trial wins a tie."""

    cost: float
    number: int
    trial: TrialSummary


class RungTable:
    """Where the trials stand. `asking` is a running trial that waits for a decision, and counts as paused.

    Lists with one item per rung: `results` holds those of the unprotected trials that were measured there, and
    `waiting` those of them that are paused there, best first. `heading` counts the trials on their way to it; its
    extra last item counts those on their way to the end. `beyond` counts the trials that went on from it, and `alive`
    those of them that did not break. With several `objectives`, `fronts` holds the numbers of the trials that none
    beats there on all of them.
    """

    def __init__(
        self, rungs: Sequence[float], trials: Sequence[TrialSummary], objectives: int = 1, asking: int | None = None
    ) -> None:
        self.rungs = rungs
        self.objectives = objectives
        self.trials = sorted((trial for trial in trials if trial.number >= 0), key=lambda trial: trial.number)
        self._lowered = [rung - ROUNDING for rung in rungs]
        self.results: list[list[Result]] = [[] for _ in rungs]
        self.waiting: list[list[Result]] = [[] for _ in rungs]
        self.fronts: list[set[int]] = [set() for _ in rungs]
        self.heading = [0] * (len(rungs) + 1)
        self.running: list[TrialSummary] = []
        self.unjudged: list[TrialSummary] = []  # paused, but protected or not measured at its rung
        self.started = 0
        self.protected = 0
        self.spent = 0.0  # in full trainings
        self.longest = 0.0  # the length of the dearest trial
        self.warm_up = 0.0  # the last rung that a trial passed before its first validation
        # How many trials have reached, or are heading for, no rung, one rung, and so on up to the end.
        self._sound = [0] * (len(rungs) + 2)
        self._broken = [0] * (len(rungs) + 2)
        for trial in self.trials:
            self._add(trial, "paused" if trial.number == asking else trial.state)
        for index, waiting in enumerate(self.waiting):
            if objectives > 1 and self.results[index]:
                self._place_on_all_objectives(index)
            waiting.sort()
        self.longest = self.longest or 1.0
        self.alive = [sum(self._sound[index + 2 :]) for index in range(len(rungs))]
        self.beyond = [alive + sum(self._broken[index + 2 :]) for index, alive in enumerate(self.alive)]
        self.complete = self._sound[-1] - self.heading[-1]

    def rank_correlation(self) -> float | None:
        """How well ranks at a rung foretell those at the next (Spearman), or None while too few trials have both."""
        total = count = 0.0
        for results, later in itertools.pairwise(self.results):
            before = {number: cost for cost, number, _ in results}
            pairs = [(before[number], cost) for cost, number, _ in later if number in before]
            if len(pairs) >= 4:
                ranks = np.array([np.searchsorted(np.sort(costs), costs) for costs in np.array(pairs).T])
                if ranks.any(axis=1).all():
                    total += len(pairs) * np.corrcoef(ranks)[0, 1]
                    count += len(pairs)
        return total / count if count else None

    def level(self, trial: TrialSummary) -> int:
        """How many rungs the trial has reached."""
        return bisect_right(self._lowered, trial.progress)

    def next_stop(self, trial: TrialSummary) -> float:
        """The progress at which the trial, once running, is next judged or ends."""
        if trial.protected:
            return trial.length
        # A trial that is still warming up is expected to pass the rungs that earlier ones passed unjudged.
        reach = trial.progress if trial.curve else max(trial.progress, self.warm_up)
        return min(self.stop_after(reach), trial.length)

    def stop_after(self, progress: float) -> float:
        """The first rung after this progress, or infinity."""
        level = bisect_right(self._lowered, progress)
        return self.rungs[level] if level < len(self.rungs) else math.inf

    def _place_on_all_objectives(self, index: int) -> None:
        """Replace the first objective's costs at a rung by Pareto places. A trial that broke beats no other."""
        results = self.results[index]
        costs = np.full((len(results), self.objectives), math.inf)
        for position, row in enumerate(results):
            if row.trial.state not in BROKEN:
                costs[position, 0] = row.cost
                costs[position, 1:] = other_costs_at(row.trial, self.rungs[index]) or math.nan
        places = pareto_places(costs).tolist()
        placed = {row.number: row._replace(cost=place) for row, place in zip(results, places, strict=True)}
        results[:] = placed.values()
        self.waiting[index][:] = [placed[row.number] for row in self.waiting[index]]
        self.fronts[index] = {row.number for row in results if row.cost < 1}

    def _add(self, trial: TrialSummary, state: str) -> None:
        """Enter one trial in the lists and counts."""
        self.spent += trial.progress
        self.started += 1
        self.longest = max(self.longest, trial.length)
        if state == "running":
            self.running.append(trial)
        if trial.protected:
            self.protected += 1
            if state in HALTED:
                self.unjudged.append(trial)
            return
        level = self.level(trial)
        cost = None
        for index in range(level):
            if (cost := cost_at(trial.curve, self.rungs[index])) is not None:
                self.results[index].append(Result(cost, trial.number, trial))
            elif trial.curve and trial.curve[0][0] > self.rungs[index] > self.warm_up:
                self.warm_up = self.rungs[index]
        if state in HALTED:
            if cost is None:
                self.unjudged.append(trial)
            else:
                self.waiting[level - 1].append(Result(cost, trial.number, trial))
            self._sound[level] += 1
        elif state == "running":
            self.heading[level] += 1
            self._sound[level + 1] += 1
        elif state in BROKEN or trial.costs is None:
            self._broken[level] += 1
        else:
            self._sound[-1] += 1
