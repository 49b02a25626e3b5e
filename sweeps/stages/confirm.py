"""The confirmation stage: the leaders and the baseline, rerun on fresh seeds that they share."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

from sweeps.protocol import Outcome
from sweeps.results.trial import Trial
from sweeps.search.statistics import compare
from sweeps.stages.context import Context
from sweeps.stages.dispatch import PendingJob

COST_SHARE = 0.3
"""Confirmation costs about this share of the search, but has at least two seeds."""


class Finalists:
    def __init__(self, context: Context, search_cost: float) -> None:
        self.context, settings = context, context.config.settings
        self.folds = settings.folds.count
        self.candidates = context.ranking()[: settings.finalists]
        baseline = context.baseline()
        if baseline and baseline.state == "complete" and baseline not in self.candidates:
            self.candidates.append(baseline)
        count = settings.finalist_seeds or min(10, max(2, round(COST_SHARE * search_cost / len(self.candidates))))
        # With nothing to compare, reruns are only made on request.
        count *= len(self.candidates) > 1 or settings.given("finalists") or settings.given("finalist_seeds")
        self.seeds = range(settings.seed + 1, settings.seed + 1 + count)
        self._total = len(self.candidates) * count * self.folds

    def orders(self) -> Iterator[PendingJob]:
        """Seed by seed, so that whenever time runs out, all have had the same seeds."""
        for seed in self.seeds:
            for trial in self.candidates:
                for fold in range(self.folds):
                    if (deadline := self.context.deadline()) is not None and time.time() >= deadline:
                        return
                    if str(fold) not in trial.reruns.get(str(seed), {}):
                        yield self._order(trial, seed, fold, deadline)

    def _order(self, trial: Trial, seed: int, fold: int, deadline: float | None) -> PendingJob:
        def ended(outcome: Outcome) -> None:
            state = "failed" if outcome.failure else outcome.result["state"]
            if state == "paused":
                return
            if outcome.failure and outcome.failure.kind in ("lost", "memory"):
                # That says nothing about the configuration, so the next command tries it again.
                self.context.status.note(f"Seed {seed} is left out, as {label} failed: {outcome.failure.message}")
                return
            trial.reruns.setdefault(str(seed), {})[str(fold)] = outcome.result["score"] if state == "complete" else None
            self.context.writer.save_trial(trial)
            self.context.folder.run(trial.number, fold, seed).delete()
            done = sum(len(one.reruns.get(str(seed), ())) for one in self.candidates for seed in self.seeds)
            self.context.status.done = done / self._total
            if state != "complete":
                reason = outcome.failure.message if outcome.failure else outcome.result["reason"]
                self.context.status.note(f"Trial {trial.number} did not complete on seed {seed}: {reason}")

        label = f"trial {trial.number} on seed {seed}"
        return PendingJob(self.context.train_job(label, trial, fold, seed, deadline=deadline), ended)

    def verdict(self) -> dict[str, Any] | None:
        """The summary's `confirmation`, or None if there is too little to go on. The winner comes first."""
        objective = self.context.objective
        seeds = [
            str(seed)
            for seed in self.seeds
            if all(len(trial.reruns.get(str(seed), ())) == self.folds for trial in self.candidates)
        ]
        scores = {trial.number: [list(trial.reruns[seed].values()) for seed in seeds] for trial in self.candidates}
        # A configuration that breaks on a fresh seed cannot be recommended.
        broken = [number for number, each in scores.items() if any(None in folds for folds in each)]
        means = {n: [statistics.fmean(folds) for folds in each] for n, each in scores.items() if n not in broken}  # type: ignore[arg-type]
        if len(seeds) < 2 or not means:
            if self.seeds:
                cause = "fewer than two fresh seeds were finished" if means else "every finalist broke on a fresh seed"
                self.context.status.note(f"The winner is not confirmed: {cause}.")
            return None
        finalists = []
        for estimate in compare({number: list(map(objective.cost, each)) for number, each in means.items()}):
            low, high = sorted(map(objective.cost, (estimate.low, estimate.high)))
            figures = {"mean": objective.cost(estimate.mean), "low": low, "high": high, "behind": estimate.behind}
            finalists.append({"trial": estimate.trial, **figures, "scores": means[estimate.trial]})
        return {"seeds": list(map(int, seeds)), "finalists": finalists, "broken": broken}
