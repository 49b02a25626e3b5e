"""Training complete trials again on fresh seeds. Trials that share a seed are scored on the same rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from sweeps.config.checked import Config
from sweeps.protocol import Job, Outcome, RerunPlan
from sweeps.results.records import Rerun
from sweeps.results.trial import Trial
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.dispatch import has_passed
from sweeps.scheduling.runs import Runs, refit_plan
from sweeps.scheduling.stage import Decision, Pool, StageTrial
from sweeps.scheduling.status import Status
from trainables.intervals import Reading, bare, over_folds
from trainables.settings import Objective

COMPARISON_OFFSET = 1000
"""A confirmation takes at most this many seeds after the sweep's own."""


def comparison_seeds(seed: int, count: int) -> list[int]:
    """Seeds that neither a search with this `seed` nor its confirmation has used."""
    first = seed + COMPARISON_OFFSET + 1
    return list(range(first, first + count))


def starts_from_weights(config: Config) -> bool:
    """Whether a trial may start from weights, which may have trained on the rows that a rerun holds out."""
    return config.settings.train.init_from is not None or "train.init_from" in config.space.keys


def rerun_plan(config: Config, trial: Trial, keeps_validation: bool) -> RerunPlan:
    metrics = tuple(objective.metric for objective in config.settings.objective)
    return RerunPlan(refit_plan(trial.runs), metrics, keeps_validation)


def rerun_of(result: Mapping[str, Any], objectives: Sequence[Objective]) -> Rerun:
    """What a complete rerun measured. One that scored itself did so on rows that we know nothing of."""
    if "rerun" in result:
        return result["rerun"]
    metrics = {**result.get("metrics", {}), objectives[0].metric: result["score"]}
    readings = {one.metric: bare(metrics[one.metric]) for one in objectives if one.metric in metrics}
    return Rerun(new={}, searched=readings, learnt=None)


class Reruns:
    """The reruns of one sweep's trials, which their records keep.

    `left_out` holds the seeds on which a run was lost in this command. Without `on_new_rows`, a rerun is a run like
    those of the search. `keeps_validation` must be the same for all trials that are compared.
    """

    def __init__(
        self,
        config: Config,
        writer: ResultsWriter,
        status: Status,
        runs: Runs,
        deadline: float | None = None,
        on_new_rows: bool | None = None,
        keeps_validation: bool = False,
    ) -> None:
        self.config = config
        self.writer = writer
        self.status = status
        self.deadline = deadline
        self.folds = config.settings.folds.count
        self.left_out: set[int] = set()
        self._runs = runs
        self._on_new_rows = writer.manifest["judges_rows"] if on_new_rows is None else on_new_rows
        self._keeps_validation = keeps_validation or starts_from_weights(config)

    def train(self, pool: Pool, trials: Sequence[Trial], seeds: Sequence[int]) -> None:
        """Train each trial on each seed that it lacks, seed by seed."""
        missing = [(trial, seed) for seed in seeds for trial in trials if not self.is_finished(trial, seed)]
        if missing:
            pool.tune(_Queue(self, missing))

    def stage_trial(self, trial: Trial, seed: int) -> StageTrial:
        return _RerunTrial(self, trial, seed)

    def is_finished(self, trial: Trial, seed: int) -> bool:
        return len(trial.reruns.get(str(seed), ())) == self.folds

    def has_no_score(self, trial: Trial, seed: int) -> bool:
        """Whether the run trained well, but its objective is not defined on the seed's rows."""
        folds = trial.readings.get(str(seed), {}).values()
        return any(not (fold["new"] or fold["searched"]) for fold in folds)

    def results(self, trial: Trial, seeds: Sequence[int]) -> list[Rerun | None]:
        """The mean over folds for each seed, up to the first that is unfinished. None stands for a run that broke."""
        objectives = self.config.settings.objective
        found: list[Rerun | None] = []
        for seed in seeds:
            if not self.is_finished(trial, seed):
                break
            scores = trial.reruns[str(seed)]
            if None in scores.values():
                found.append(None)
                continue
            stored = trial.readings.get(str(seed), {})
            folds = [stored.get(fold) or rerun_of({"score": scores[fold]}, objectives) for fold in sorted(scores)]
            found.append(mean_over_folds(folds))
        return found

    def job(self, label: str, trial: Trial, fold: int, seed: int) -> Job:
        plan = rerun_plan(self.config, trial, self._keeps_validation) if self._on_new_rows else None
        return self._runs.job(label, trial, fold, seed, deadline=self.deadline, rerun=plan)

    def record(self, trial: Trial, fold: int, seed: int, result: Mapping[str, Any] | None) -> None:
        """Store how a run ended, and delete its files. `result` is None if it failed."""
        score = result["score"] if result and result["state"] == "complete" else None
        trial.reruns.setdefault(str(seed), {})[str(fold)] = score
        if result and ("rerun" in result or score is not None):
            rerun = rerun_of(result, self.config.settings.objective)
            trial.readings.setdefault(str(seed), {})[str(fold)] = rerun
        self.writer.save_trial(trial)
        self.writer.after_trial(trial.number, self.writer.folder.run(trial.number, fold, seed).delete)


def mean_over_folds(folds: Sequence[Rerun]) -> Rerun:
    def joined(each: list[dict[str, Reading]]) -> dict[str, Reading]:
        shared = [metric for metric in each[0] if all(metric in readings for readings in each)]
        return {metric: over_folds([readings[metric] for readings in each]) for metric in shared}

    gains = [gain for fold in folds if (gain := fold["learnt"])]
    return Rerun(
        new=joined([fold["new"] for fold in folds]),
        searched=joined([fold["searched"] for fold in folds]),
        learnt=over_folds(gains) if len(gains) == len(folds) else None,
    )


class _Queue:
    """The stage that trains a fixed list of reruns."""

    def __init__(self, reruns: Reruns, missing: list[tuple[Trial, int]]) -> None:
        self._reruns = reruns
        self._missing = missing
        self._count = len(missing)

    def promote(self) -> None:
        """Reruns are never paused."""

    def suggest(self) -> StageTrial | None:
        if not self._missing or has_passed(self._reruns.deadline):
            return None
        self._reruns.status.advance(1 - len(self._missing) / self._count)
        return self._reruns.stage_trial(*self._missing.pop(0))


class _RerunTrial(StageTrial):
    """One trial on one fresh seed. Each of its folds is a job."""

    def __init__(self, reruns: Reruns, trial: Trial, seed: int) -> None:
        settings = {"stage": "confirm", "trial": trial.number, "seed": seed} | reruns.config.settings_of(trial.values)
        super().__init__(reruns.status, f"trial-{trial.number}-seed-{seed}", settings)
        self.reruns = reruns
        self.trial = trial
        self.seed = seed
        self._label = f"trial {trial.number} on seed {seed}"
        self._folds = [fold for fold in range(reruns.folds) if str(fold) not in trial.reruns.get(str(seed), {})]

    def next_job(self) -> Job:
        return self.reruns.job(self._label, self.trial, self._folds[0], self.seed)

    def on_end(self, outcome: Outcome) -> Decision:
        seed = self.seed
        failure = outcome.failure
        state = "failed" if failure else outcome.result["state"]
        if state == "paused":  # budget.hours is spent
            return "STOP"
        if failure and failure.kind in ("lost", "killed", "memory"):
            # That says nothing about the configuration, so the next command tries it again.
            self.reruns.left_out.add(seed)
            self.status.note(f"Seed {seed} is left out, as {self._label} failed: {failure.message}")
            return "STOP"
        self.reruns.record(self.trial, self._folds.pop(0), seed, None if failure else outcome.result)
        if state != "complete":
            reason = failure.message if failure else outcome.result["reason"]
            self.status.note(f"Trial {self.trial.number} did not complete on seed {seed}: {reason}")
        return "CONTINUE" if self._folds and not has_passed(self.reruns.deadline) else "STOP"
