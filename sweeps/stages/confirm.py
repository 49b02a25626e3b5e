"""The confirmation stage: the leaders and the baseline, rerun on fresh seeds that they share."""

import statistics

from sweeps.config.checked import Config
from sweeps.protocol import Job, Outcome
from sweeps.results.records import Confirmation, Finalist
from sweeps.results.standings import Standings
from sweeps.results.trial import Trial
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.dispatch import deadline_of, has_passed
from sweeps.scheduling.runs import Runs
from sweeps.scheduling.stage import Decision, Pool, StageTrial
from sweeps.scheduling.status import Status
from sweeps.search.confirmation import Comparison, Rounds, Standing


class Confirm:
    """`left_out` holds the seeds on which a run was lost in this command. They count for no finalist."""

    def __init__(self, config: Config, writer: ResultsWriter, status: Status, standings: Standings, runs: Runs) -> None:
        self.config = config
        self.writer = writer
        self.status = status
        self.runs = runs
        self.folds = config.settings.folds.count
        self.candidates = {trial.number: trial for trial in standings.ranking()[: config.settings.finalists]}
        self._baseline = None
        if (baseline := standings.baseline) and baseline.state == "complete":
            self._baseline = baseline.number
            self.candidates[baseline.number] = baseline
        self.deadline = deadline_of(config, writer.seconds)
        self.left_out: set[int] = set()
        self._started: set[tuple[int, int]] = set()

    def run(self, pool: Pool) -> tuple[Confirmation | None, Comparison | None]:
        """The summary's `confirmation`, and how the baseline compares. Either is None without enough seeds."""
        settings = self.config.settings
        status = self.status
        # With nothing to compare, reruns are only made on request.
        if len(self.candidates) == 1 and not (settings.given("finalists") or settings.given("finalist_seeds")):
            return None, None
        count = settings.finalist_seeds or f"up to {settings.max_finalist_seeds}"
        status.begin(f"confirming {len(self.candidates)} trials on {count} fresh seeds", 0)
        if self._standing().pending:
            pool.tune(self)
        standing = self._standing()
        if not standing.estimates:
            all_broke = len(standing.broken) == len(self.candidates)
            cause = "every finalist broke on a fresh seed" if all_broke else "fewer than two fresh seeds were finished"
            status.note(f"The winner is not confirmed: {cause}.")
            return None, None
        advice = self.config.program.seed_advice()
        if advice and all(len(set(one.costs)) == 1 for one in standing.estimates):
            # Such reruns may only repeat the search's luck.
            status.note(f"The winner is not confirmed: every rerun gave the same score. {advice}")
            return None, None
        return self._record(standing), standing.comparison

    def promote(self) -> None:
        """Confirmation runs are never paused."""

    def suggest(self) -> StageTrial | None:
        """Seed by seed, so that whenever time runs out, all have had the same seeds. None while a round is out."""
        standing = self._standing()
        wanted = [(number, seed) for seed in self._seeds()[: standing.seeds_wanted] for number in standing.pending]
        missing = [run for run in wanted if not self._finished(*run)]
        self.status.done = 1 - len(missing) / len(wanted) if wanted else 1.0
        run = next((run for run in missing if run not in self._started), None)
        if run is None or has_passed(self.deadline):
            return None
        self._started.add(run)
        return ConfirmationRun(self, self.candidates[run[0]], run[1])

    def _seeds(self) -> list[int]:
        settings = self.config.settings
        count = settings.finalist_seeds or settings.max_finalist_seeds
        return [seed for seed in range(settings.seed + 1, settings.seed + 1 + count) if seed not in self.left_out]

    def _finished(self, number: int, seed: int) -> bool:
        return len(self.candidates[number].reruns.get(str(seed), ())) == self.folds

    def _costs(self, number: int) -> list[float | None]:
        """The mean over folds for each seed, up to the first that is unfinished. None stands for a run that broke."""
        costs: list[float | None] = []
        for seed in self._seeds():
            if not self._finished(number, seed):
                break
            scores = [score for score in self.candidates[number].reruns[str(seed)].values() if score is not None]
            costs.append(
                self.config.settings.objective[0].cost(statistics.fmean(scores)) if len(scores) == self.folds else None
            )
        return costs

    def _standing(self) -> Standing:
        settings = self.config.settings
        fixed = settings.finalist_seeds is not None
        rounds = Rounds(self._baseline, len(self._seeds()), fixed, settings.finalist_margin)
        return rounds.standing({number: self._costs(number) for number in self.candidates})

    def _record(self, standing: Standing) -> Confirmation:
        score = self.config.settings.objective[0].cost  # changing the sign again gives back the score
        finalists = []
        for one in standing.estimates:
            low, high = sorted((score(one.low) + 0.0, score(one.high) + 0.0))  # adding 0.0 makes -0.0 plain
            scores = list(map(score, one.costs))
            finalists.append(
                Finalist(trial=one.trial, mean=score(one.mean), low=low, high=high, behind=one.behind, scores=scores)
            )
        return {"seeds": self._seeds()[: standing.seeds], "finalists": finalists, "broken": list(standing.broken)}


class ConfirmationRun(StageTrial):
    """One finalist on one fresh seed. Each of its folds is a job."""

    def __init__(self, stage: Confirm, trial: Trial, seed: int) -> None:
        settings = {"stage": "confirm", "trial": trial.number, "seed": seed} | stage.config.settings_of(trial.values)
        super().__init__(stage.status, f"trial-{trial.number}-seed-{seed}", settings)
        self.stage = stage
        self.trial = trial
        self.seed = seed
        self._label = f"trial {trial.number} on seed {seed}"
        self._folds = [fold for fold in range(stage.folds) if str(fold) not in trial.reruns.get(str(seed), {})]

    def next_job(self) -> Job:
        return self.stage.runs.job(self._label, self.trial, self._folds[0], self.seed, deadline=self.stage.deadline)

    def on_end(self, outcome: Outcome) -> Decision:
        writer = self.stage.writer
        trial = self.trial
        seed = self.seed
        failure = outcome.failure
        state = "failed" if failure else outcome.result["state"]
        if state == "paused":  # budget.hours is spent
            return "STOP"
        if failure and failure.kind in ("lost", "killed", "memory"):
            # That says nothing about the configuration, so the next command tries it again.
            self.stage.left_out.add(seed)
            self.status.note(f"Seed {seed} is left out, as {self._label} failed: {failure.message}")
            return "STOP"
        fold = self._folds.pop(0)
        trial.reruns.setdefault(str(seed), {})[str(fold)] = outcome.result["score"] if state == "complete" else None
        writer.save_trial(trial)
        writer.after_trial(trial.number, writer.folder.run(trial.number, fold, seed).delete)
        if state != "complete":
            reason = failure.message if failure else outcome.result["reason"]
            self.status.note(f"Trial {trial.number} did not complete on seed {seed}: {reason}")
        return "CONTINUE" if self._folds and not has_passed(self.stage.deadline) else "STOP"
