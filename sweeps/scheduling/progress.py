"""Measuring trials in one unit, so that the stopping rule compares equal numbers of examples on the same folds.

The unit is the baseline's full training, over all its folds. Within the first fold, progress counts examples; after
that, only the ends of folds can be compared.
"""

import math
import statistics
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from sweeps.results.records import Facts
from sweeps.results.standings import costs_of
from sweeps.results.trial import Trial
from sweeps.search.curves import TrialSummary
from trainables.settings import Objective
from trainables.training.history import Report

MAX_MARKS = 500


@dataclass(frozen=True)
class ProgressScale:
    """The numbers of examples describe the baseline's first fold. For a loop of the user's own, each report is one."""

    folds: int
    total_examples: int
    epoch_examples: int = 1
    validation_examples: int = 1
    warmup_examples: int = 0

    @classmethod
    def of(cls, facts: Facts, folds: int) -> "ProgressScale":
        known: dict[str, Any] = {name: value for name, value in facts.items() if name in cls.__dataclass_fields__}
        return cls(folds, **known)

    @property
    def examples(self) -> int:
        return self.total_examples * self.folds

    @property
    def epochs(self) -> float:
        return self.examples / self.epoch_examples

    def marks(self) -> list[float]:
        """Where a trial can be paused: at the baseline's validations, or at ninths of a run that has hardly any."""
        total = self.total_examples
        interval = self.validation_examples
        interval *= -(-total // (interval * MAX_MARKS))
        within = range(interval, total, interval) if interval < total else sorted({total * n // 9 for n in range(1, 9)})
        ends = [total * fold for fold in range(1, self.folds)]
        return [examples / self.examples for examples in (*within, *ends) if examples]

    def earliest(self, grace_epochs: float | None) -> float:
        examples = max(self.warmup_examples, (grace_epochs or 0) * self.epoch_examples)
        return examples / self.examples

    def update(self, summary: TrialSummary, trial: Trial, objectives: tuple[Objective, ...]) -> None:
        """Bring a summary up to date with its trial."""
        cost = objectives[0].cost
        first_end = 1 / self.folds
        first = trial.runs[0].history if trial.runs else []
        summary.progress = self._progress(first[-1]) if first else 0.0
        # The first fold's known points stay, so that a long run costs no more than a short one.
        curve = summary.curve
        end = first_end - 1e-9 if self.folds > 1 else math.inf
        while curve and curve[-1][0] >= end:
            curve.pop()
        known = bisect_right(first, curve[-1][0], key=self._progress) if curve else 0
        last = first[known - 1] if known else None
        if last is None or last["score"] is None or (self._progress(last), cost(last["score"])) != curve[-1]:
            curve.clear()  # the run has started again from nothing
            known = 0
        points = [(self._progress(report), report["score"]) for report in first[known:] if report["warm"]]
        if self.folds > 1:
            scores = [run.score or 0.0 for run in trial.runs if run.complete]
            points = [point for point in points if point[0] < end]
            points += [((fold + 1) / self.folds, statistics.fmean(scores[: fold + 1])) for fold in range(len(scores))]
            within = trial.runs[-1].last("epoch") / self.epochs if trial.runs and not trial.runs[-1].complete else 0
            summary.progress = len(scores) / self.folds + min(within, 0.999 * first_end)
        curve += [(progress, cost(score)) for progress, score in points if score is not None]
        # A stopping rule may resume a stopped trial, so one that ended itself early is shown to it as failed.
        summary.state = "failed" if trial.final and trial.state == "stopped" else trial.state
        summary.costs = costs_of(trial, objectives)
        if len(objectives) > 1:
            summary.other_costs = [
                (progress, _other_costs(metrics, objectives, summary.length / progress))
                for progress, metrics in self._metrics_so_far(trial)
                if progress
            ]

    def _metrics_so_far(self, trial: Trial) -> Iterator[tuple[float, dict[str, float]]]:
        """Yield each point of a trial's curve, with the metrics that the trial would have if it ended there."""
        model_costs: dict[str, float] = {}
        best: dict[float | None, Report] = {}  # by score: the first report that had it
        for report in trial.runs[0].history if trial.runs else []:
            model_costs = model_costs or report.get("costs", {})
            metrics = best.setdefault(report["score"], report)["metrics"]
            progress = self._progress(report)
            if self.folds == 1 or progress < 1 / self.folds - 1e-9:
                yield progress, model_costs | metrics | {"seconds": report["seconds"]}
        if self.folds > 1:
            for done in range(1, sum(run.complete for run in trial.runs) + 1):
                yield done / self.folds, replace(trial, runs=trial.runs[:done]).metrics()

    def _progress(self, report: Report) -> float:
        return report["examples"] / self.examples


def _other_costs(metrics: dict[str, float], objectives: tuple[Objective, ...], to_end: float) -> tuple[float, ...]:
    """The costs on all objectives but the first. The trial's whole run is `to_end` times as long as its part so far.

    Time is scaled up to the whole run. Energy is only reported at the end, so until then it is taken to follow time.
    """
    seconds = metrics.get("seconds", math.nan) * to_end
    values = metrics | {"seconds": seconds, "joules": seconds}
    return tuple(objective.cost(values.get(objective.metric, math.nan)) for objective in objectives[1:])
