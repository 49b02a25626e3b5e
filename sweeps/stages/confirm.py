"""The confirmation stage: the leaders and the baseline, rerun on fresh seeds and new rows that they share."""

import numpy as np

from sweeps.config.checked import Config
from sweeps.results.records import Confirmation, Finalist, ObjectiveDifference, Rerun, RowKind
from sweeps.results.standings import Standings
from sweeps.results.trial import Trial
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.dispatch import deadline_of, has_passed
from sweeps.scheduling.reruns import Reruns
from sweeps.scheduling.runs import Runs
from sweeps.scheduling.stage import Pool, StageTrial
from sweeps.scheduling.status import Status
from sweeps.search.confirmation import FORMAT_1_RULES, Rounds, Rules, Standing
from sweeps.search.differences import choose_rows, difference, has_reading, judged_on, may_be_untrained, reading_of
from sweeps.summary import Confirmed
from trainables.directions import known_range
from trainables.intervals import as_cost


def is_confirmed(config: Config, writer: ResultsWriter) -> bool:
    """Whether the sweep has a confirmation. With several objectives, one that began in format 1 has none."""
    settings = config.settings
    return settings.finalists > 0 and (len(settings.objective) == 1 or writer.manifest["judges_rows"])


def choose_finalists(standings: Standings, count: int) -> list[Trial]:
    """The leaders or, with several objectives, trials that are spread along the Pareto front."""
    ranking = standings.ranking()
    if len(standings.objectives) > 1 and (front := standings.front()):
        places = np.linspace(0, len(front) - 1, min(count, len(front))).round().astype(int)
        return [standings.trials[front[place]] for place in places]
    return ranking[:count]


class Confirm:
    def __init__(self, config: Config, writer: ResultsWriter, status: Status, standings: Standings, runs: Runs) -> None:
        self.config = config
        self.status = status
        self.reruns = Reruns(config, writer, status, runs, deadline_of(config, writer.seconds))
        self.candidates = {trial.number: trial for trial in choose_finalists(standings, config.settings.finalists)}
        self._baseline = None
        if (baseline := standings.baseline) and baseline.state == "complete":
            self._baseline = baseline.number
            self.candidates[baseline.number] = baseline
        self._objective = config.settings.objective[0]
        self._trials = len(standings.trials)
        self._rules = Rules() if writer.manifest["judges_rows"] else FORMAT_1_RULES
        self._started: set[tuple[int, int]] = set()

    def run(self, pool: Pool) -> Confirmed | None:
        """Add rounds until the verdict is settled or cannot be. Returns None without enough seeds."""
        settings = self.config.settings
        status = self.status
        # With nothing to compare, reruns are only made on request.
        if len(self.candidates) == 1 and not (settings.given("finalists") or settings.given("finalist_seeds")):
            return None
        count = settings.finalist_seeds or f"up to {settings.max_finalist_seeds}"
        status.begin(f"confirming {len(self.candidates)} trials on {count} fresh seeds", 0)
        if self._standing().pending:
            pool.tune(self)
        standing = self._standing()
        if not standing.estimates:
            all_broke = len(standing.broken) == len(self.candidates)
            cause = "every finalist broke on a fresh seed" if all_broke else "fewer than two fresh seeds were finished"
            status.note(f"The winner is not confirmed: {cause}.")
            return None
        advice = self.config.program.seed_advice()
        if advice and all(len(set(one.costs)) == 1 for one in standing.estimates):
            # Such reruns may only repeat the search's luck.
            status.note(f"The winner is not confirmed: every rerun gave the same score. {advice}")
            return None
        winner = standing.estimates[0]
        reruns = self._sound_reruns()[winner.trial][: len(winner.costs)]
        return Confirmed(
            self._record(standing), standing.comparison, may_be_untrained(reruns, self._objective, self._trials)
        )

    def promote(self) -> None:
        """Reruns are never paused."""

    def suggest(self) -> StageTrial | None:
        """Seed by seed, so that whenever time runs out, all have had the same seeds. None while a round is out."""
        standing = self._standing()
        wanted = [(number, seed) for seed in self._seeds()[: standing.seeds_wanted] for number in standing.pending]
        missing = [run for run in wanted if not self.reruns.is_finished(self.candidates[run[0]], run[1])]
        self.status.advance(1 - len(missing) / len(wanted) if wanted else 1.0)
        run = next((run for run in missing if run not in self._started), None)
        if run is None or has_passed(self.reruns.deadline):
            return None
        self._started.add(run)
        return self.reruns.stage_trial(self.candidates[run[0]], run[1])

    def _seeds(self) -> list[int]:
        settings = self.config.settings
        count = settings.finalist_seeds or settings.max_finalist_seeds
        return list(filter(self._counts, range(settings.seed + 1, settings.seed + 1 + count)))

    def _counts(self, seed: int) -> bool:
        """A seed counts for no finalist if a run was lost, or if its rows give none a score, as for lack of a class."""
        finished = [trial for trial in self.candidates.values() if self.reruns.is_finished(trial, seed)]
        is_unscored = len(finished) > 1 and all(self.reruns.has_no_score(trial, seed) for trial in finished)
        return seed not in self.reruns.left_out and not is_unscored

    def _results(self) -> dict[int, list[Rerun | None]]:
        seeds = self._seeds()
        return {number: self.reruns.results(trial, seeds) for number, trial in self.candidates.items()}

    def _sound_reruns(self) -> dict[int, list[Rerun]]:
        """Those of the finalists that have not broken."""
        return {number: list(filter(None, each)) for number, each in self._results().items() if None not in each}

    def _rows(self) -> RowKind:
        return choose_rows(list(self._sound_reruns().values()), self._objective.metric)

    def _standing(self) -> Standing:
        settings = self.config.settings
        objective = self._objective
        rows = self._rows()
        least, most = sorted(map(objective.cost, known_range(objective.metric)))
        rounds = Rounds(
            self._baseline,
            len(self._seeds()),
            fixed=settings.finalist_seeds is not None,
            margin=settings.finalist_margin,
            picked_from=self._trials if rows == "searched" else None,
            keeps_all=len(settings.objective) > 1,
            rules=self._rules,
            limits=(least, most),
        )
        costs = {
            number: [rerun and as_cost(reading_of(rerun, objective.metric, rows), objective) for rerun in each]
            for number, each in self._results().items()
        }
        return rounds.standing(costs)

    def _record(self, standing: Standing) -> Confirmation:
        score = self._objective.cost  # changing the sign again gives back the score
        rows = self._rows()
        finalists = []
        for one in standing.estimates:
            low, high = sorted((score(one.low) + 0.0, score(one.high) + 0.0))  # adding 0.0 makes -0.0 plain
            scores = list(map(score, one.costs))
            finalist = Finalist(
                trial=one.trial, mean=score(one.mean), low=low, high=high, behind=one.behind, scores=scores
            )
            if len(self.config.settings.objective) > 1 and one.trial != self._baseline:
                finalist["objectives"] = self._on_each_objective(one.trial, len(scores), rows)
            finalists.append(finalist)
        return Confirmation(
            seeds=self._seeds()[: standing.seeds],
            finalists=finalists,
            broken=list(standing.broken),
            judged_on=judged_on(rows),
            rows=rows,
        )

    def _on_each_objective(self, number: int, seeds: int, rows: RowKind) -> list[ObjectiveDifference]:
        """Compare a finalist with the baseline on each objective that the reruns measured."""
        reruns = self._sound_reruns()
        if self._baseline not in reruns:
            return []
        ours = reruns[number][:seeds]
        theirs = reruns[self._baseline][:seeds]
        scored = [
            objective
            for objective in self.config.settings.objective
            if all(has_reading(one, objective.metric) for one in ours + theirs)
        ]
        comparisons = len(scored) * (len(self.candidates) - 1)
        found = []
        for objective in scored:
            one = difference(ours, theirs, objective, None, comparisons, self._trials, rows)
            found.append(
                ObjectiveDifference(
                    metric=objective.metric, outcome=one.outcome, difference=one.difference, low=one.low, high=one.high
                )
            )
        return found
