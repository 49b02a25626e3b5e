"""The confirmation stage: the leaders and the baseline, rerun on fresh seeds that they share."""

import statistics

from sweeps.protocol import Job, Outcome
from sweeps.results.records import Confirmation, Finalist
from sweeps.results.trial import Trial
from sweeps.search.statistics import compare
from sweeps.stages.context import Context, has_passed
from sweeps.stages.stage import Decision, StageTrial

COST_SHARE = 0.3
"""Confirmation costs about this share of the search, but has at least two seeds."""


class Confirm:
    def __init__(self, context: Context, search_cost: float) -> None:
        self.context, settings = context, context.config.settings
        self.folds = settings.folds.count
        self.candidates = context.ranking()[: settings.finalists]
        baseline = context.baseline()
        if baseline and baseline.state == "complete" and baseline not in self.candidates:
            self.candidates.append(baseline)
        count = settings.finalist_seeds or min(10, max(2, round(COST_SHARE * search_cost / len(self.candidates))))
        # With nothing to compare, reruns are only made on request.
        if len(self.candidates) == 1 and not (settings.given("finalists") or settings.given("finalist_seeds")):
            count = 0
        self.seeds = range(settings.seed + 1, settings.seed + 1 + count)
        self.deadline = context.deadline()
        # Seed by seed, so that whenever time runs out, all have had the same seeds.
        self._waiting = [(trial, seed) for seed in self.seeds for trial in self.candidates]

    def run(self) -> Confirmation | None:
        if self.seeds:
            self.context.status.begin(f"confirming {len(self.candidates)} trials on {len(self.seeds)} fresh seeds", 0)
            self.context.pool.tune(self)
        return self._verdict()

    def promote(self) -> None:
        """Confirmation runs are never paused."""

    def suggest(self) -> StageTrial | None:
        while self._waiting and not has_passed(self.deadline):
            trial, seed = self._waiting.pop(0)
            if len(trial.reruns.get(str(seed), ())) < self.folds:
                return ConfirmationRun(self, trial, seed)
        return None

    def show_progress(self) -> None:
        done = sum(len(trial.reruns.get(str(seed), ())) for trial in self.candidates for seed in self.seeds)
        self.context.status.done = done / (len(self.candidates) * len(self.seeds) * self.folds)

    def _verdict(self) -> Confirmation | None:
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
        finalists: list[Finalist] = []
        for estimate in compare({number: list(map(objective.cost, each)) for number, each in means.items()}):
            low, high = sorted(map(objective.cost, (estimate.low, estimate.high)))
            number, mean = estimate.trial, objective.cost(estimate.mean)
            finalists.append(
                Finalist(trial=number, mean=mean, low=low, high=high, behind=estimate.behind, scores=means[number])
            )
        return {"seeds": list(map(int, seeds)), "finalists": finalists, "broken": broken}


class ConfirmationRun(StageTrial):
    """One finalist on one fresh seed. Each of its folds is a job."""

    def __init__(self, stage: Confirm, trial: Trial, seed: int) -> None:
        settings = {"stage": "confirm", "trial": trial.number, "seed": seed} | stage.context.settings_of(trial)
        super().__init__(stage.context.status, f"trial-{trial.number}-seed-{seed}", settings)
        self.stage, self.trial, self.seed = stage, trial, seed
        self._label = f"trial {trial.number} on seed {seed}"
        self._folds = [fold for fold in range(stage.folds) if str(fold) not in trial.reruns.get(str(seed), {})]

    def next_job(self) -> Job:
        context, deadline = self.stage.context, self.stage.deadline
        return context.train_job(self._label, self.trial, self._folds[0], self.seed, deadline=deadline)

    def on_end(self, outcome: Outcome) -> Decision:
        context, trial, seed, failure = self.stage.context, self.trial, self.seed, outcome.failure
        state = "failed" if failure else outcome.result["state"]
        if state == "paused":  # budget.hours is spent
            return "STOP"
        if failure and failure.kind in ("lost", "memory"):
            # That says nothing about the configuration, so the next command tries it again.
            self.status.note(f"Seed {seed} is left out, as {self._label} failed: {failure.message}")
            return "STOP"
        fold = self._folds.pop(0)
        trial.reruns.setdefault(str(seed), {})[str(fold)] = outcome.result["score"] if state == "complete" else None
        context.writer.save_trial(trial)
        context.folder.run(trial.number, fold, seed).delete()
        self.stage.show_progress()
        if state != "complete":
            reason = failure.message if failure else outcome.result["reason"]
            self.status.note(f"Trial {trial.number} did not complete on seed {seed}: {reason}")
        return "CONTINUE" if self._folds and not has_passed(self.stage.deadline) else "STOP"
