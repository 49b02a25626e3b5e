"""What reruns on shared seeds say: on which rows they are judged, and how one configuration differs from another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from sweeps.results.records import JudgedOn, Rerun, RowKind
from sweeps.search.confirmation import TAIL, default_margin
from trainables.intervals import Gap, Reading, as_cost, critical_t, gap, mean_of
from trainables.settings import Objective

UNLIKE_ERRORS = 2.5
"""Two sets of rows are unlike if a score, or a difference of scores, is this many standard errors apart on them."""
LEARNT_ALPHA = 0.01


@dataclass(frozen=True)
class Difference:
    """One configuration's score less another's, which is truly from `low` to `high`."""

    outcome: Literal["better", "worse", "same", "undecided"]
    difference: float
    low: float
    high: float
    margin: float
    seeds: int
    rows: RowKind

    @property
    def judged_on(self) -> JudgedOn:
        return judged_on(self.rows)


def judged_on(rows: RowKind) -> JudgedOn:
    return "new_rows" if rows == "new" else "seeds"


def choose_rows(trials: Sequence[Sequence[Rerun]], metric: str) -> RowKind:
    """Say on which rows these trials' reruns are judged.

    New rows that were cut from the training rows stand in for the user's own validation set only while they score like
    it. They do not if that set is from another source, or if the training rows overlap, as windows of a series do.
    """
    reruns = [rerun for each in trials for rerun in each]
    if all(metric in rerun["new"] for rerun in reruns):
        has_both = all(metric in rerun["searched"] for rerun in reruns)
        if not has_both or _score_alike([each for each in trials if each], metric):
            return "new"
    return "searched" if all(reading_of(rerun, metric, "searched")["effects"] for rerun in reruns) else "unknown"


def _score_alike(trials: Sequence[Sequence[Rerun]], metric: str) -> bool:
    """Whether each trial's score, and its difference from the first trial, is the same on both kinds of rows."""

    def figures(rows: RowKind) -> list[Gap]:
        readings = [[reading_of(rerun, metric, rows) for rerun in each] for each in trials]
        return [*map(mean_of, readings), *(gap(each, readings[0]) for each in readings[1:])]

    return all(
        abs(new.mean - searched.mean) <= UNLIKE_ERRORS * math.hypot(new.row_error, searched.row_error)
        for new, searched in zip(figures("new"), figures("searched"), strict=True)
    )


def has_reading(rerun: Rerun, metric: str) -> bool:
    return metric in rerun["new"] or metric in rerun["searched"]


def reading_of(rerun: Rerun, metric: str, rows: RowKind) -> Reading:
    """The rerun's reading on these rows or, if it has none there, on the others."""
    if rows == "new":
        return rerun["new"].get(metric) or rerun["searched"][metric]
    return rerun["searched"].get(metric) or rerun["new"][metric]


def difference(
    arm: Sequence[Rerun],
    control: Sequence[Rerun],
    objective: Objective,
    margin: float | None = None,
    comparisons: int = 1,
    trials: int = 1,
    rows: RowKind | None = None,
) -> Difference:
    """Compare two configurations by one two-sided test, on the seeds that both ran, which must be two or more.

    Equal ones are called different in at most 5% of cases, over all `comparisons` together. `trials` is the number of
    configurations that they were picked from. That widens the interval only if they are judged on the rows that picked
    them. A certain difference counts, however small. `same` means that the whole interval is within the `margin`.
    """
    metric = objective.metric
    seeds = min(len(arm), len(control))
    rows = rows or choose_rows([control[:seeds], arm[:seeds]], metric)
    ours, theirs = ([reading_of(rerun, metric, rows) for rerun in side[:seeds]] for side in (arm, control))
    found = gap(ours, theirs)
    alpha = TAIL / comparisons
    reach = found.reach(alpha, row_alpha=alpha if rows == "new" else min(alpha, TAIL / trials))
    if margin is None:
        margin = default_margin(objective.cost(fmean(reading["score"] for reading in theirs)))
    outcome: Literal["better", "worse", "same", "undecided"]
    if abs(found.mean) > reach:
        outcome = "better" if objective.cost(found.mean) < 0 else "worse"
    else:
        outcome = "same" if abs(found.mean) + reach <= margin else "undecided"
    return Difference(outcome, found.mean, found.mean - reach, found.mean + reach, margin, seeds, rows)


def may_be_untrained(reruns: Sequence[Rerun], objective: Objective, trials: int) -> bool:
    """Whether the noise of the rows could explain all that training gained. False if that gain was not measured."""
    gains = [as_cost(rerun["learnt"], objective) for rerun in reruns if rerun["learnt"]]
    if not gains:
        return False
    found = mean_of(gains)
    alpha = LEARNT_ALPHA if all(rerun["new"] for rerun in reruns) else LEARNT_ALPHA / trials
    return -found.mean <= critical_t(alpha, found.row_freedom) * found.row_error
