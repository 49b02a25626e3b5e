"""The search stage: the sampler starts trials, and a stopping rule pauses and promotes them.

If `pruning.*` keys are searched, a trial is a dense run and all its levels instead, and is scored at the last.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from sweeps.config.settings import StoppingSettings
from sweeps.errors import StartFailed, SweepError
from sweeps.protocol import Job, Outcome
from sweeps.results.experiments import write_experiment
from sweeps.results.records import RunRecord
from sweeps.results.retention import LevelUse, fold_path
from sweeps.results.ruler import ruler_of
from sweeps.results.standings import Standings
from sweeps.results.trial import Run, Trial
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.disk import DiskBound
from sweeps.scheduling.dispatch import deadline_of, has_passed
from sweeps.scheduling.journal import journal_bytes
from sweeps.scheduling.levels import ChainOrder, ChainOwner, Levels, keys_of
from sweeps.scheduling.runs import Runs
from sweeps.scheduling.stage import Decision, Pool, StageTrial
from sweeps.scheduling.status import Status
from sweeps.scheduling.stopping import Stopping, ToTheEnd
from sweeps.scheduling.trials import Trials
from sweeps.search.stopping import stopping_rule
from sweeps.search.stopping.rule import Choice, StoppingRule
from sweeps.stages.prune import LevelExport, open_experiment, planned_chains
from trainables.pruning.levels import Chain, Level
from trainables.storage import Location
from trainables.training.history import Report, Updates

SEARCH_SHARE = 0.75
"""The search's share of `budget.hours`, when finalists need the rest."""
PLANNED_SHARE = 0.9
"""Of the time that is left, this much is planned for, so that the last promoted trials can finish."""
RETENTION_SECONDS = 5
"""Surplus checkpoints are looked for this often at most, unless a trial takes longer."""


def search(
    trials: Trials, writer: ResultsWriter, status: Status, pool: Pool, runs: Runs, disk: DiskBound, confirms: bool
) -> None:
    """Search until the trials or the budget are used up. If finalists are confirmed, time is left for that."""
    settings = trials.config.settings
    share = SEARCH_SHARE if confirms else 1.0
    if has_passed(deadline_of(trials.config, writer.seconds, share)):
        status.note("Earlier commands have spent budget.hours. Raise it to search on.")

    def run_under(stopping: Stopping) -> None:
        Search(trials, stopping, writer, status, runs, disk, pool.slots, share).run(pool)

    with _searching(trials, writer, status):
        if settings.stopping.scheduler:
            name = settings.stopping.scheduler_name
            with pool.named_scheduler(trials.config, trials.scale) as scheduler:
                run_under(scheduler)
            leader = _unfinished_leader(trials)
            if leader is not None and not has_passed(deadline_of(trials.config, writer.seconds, share)):
                status.note(
                    f"{name} let no trial finish, so trial {leader}, its leader, is trained to the end. Its max_t "
                    "should be at least the number of validations in a run."
                )
                run_under(ToTheEnd(lambda trial: trial.number == leader))
            trials.stop_the_rest(f"left paused by {name}")
        else:
            rule = _own_rule(trials, writer, pool.slots, runs.can_pause)
            run_under(rule)
            trials.stop_the_rest(f"behind others under stopping={rule.name}")
        stopped = [summary for summary in trials.current() if summary.state == "stopped"]
        stopped.sort(key=lambda summary: (summary.progress, -summary.curve[-1][1] if summary.curve else 0))
        disk.delete_surplus([summary.number for summary in stopped])


def measure_run(
    open_trials: Callable[[], Trials],
    reports: int | None,
    writer: ResultsWriter,
    status: Status,
    pool: Pool,
    runs: Runs,
    disk: DiskBound,
) -> None:
    """Put the number of `reports` in a full run into the manifest. If it is None, the baseline first shows it.

    The baseline's epochs or steps then become the ruler by which the other trials' progress is measured.
    """
    facts = writer.manifest.setdefault("facts", {"total_examples": 1})
    ruler = None
    if reports is None:
        trials = open_trials()
        standings = trials.standings
        if not _has_ended(standings.baseline):
            status.begin(f"running the baseline, to learn the length of a run, on the {pool.device}")
            alone = ToTheEnd(lambda trial: trial is standings.baseline)
            Search(trials, alone, writer, status, runs, disk, pool.slots, 1.0).run(pool)
        history = _reports_of(standings, is_arm=trials.config.arm is not None)
        reports = len(history)
        ruler = ruler_of(history)
        status.say(f"A full run reports {reports} times. Each report counts as an epoch.")
    facts["total_examples"] = reports
    facts.setdefault("ruler", ruler)
    writer.save_manifest()


def choose_leader(standings: Standings) -> Trial:
    """The best trial of the search. With several objectives, the one on the Pareto front that is best on the first."""
    if ranking := standings.ranking():
        return standings.trials[standings.front()[0]] if len(standings.objectives) > 1 else ranking[0]
    trials = list(standings.trials.values())
    if not trials:
        raise SweepError("No trial completed (none started). budget.hours was spent before the first one.")
    counts = ", ".join(f"{count} {state}" for state, count in Counter(trial.state for trial in trials).items())
    first = trials[0]
    raise SweepError(f"No trial completed ({counts}). Trial {first.number}: {first.reason}.", first.traceback)


def _own_rule(trials: Trials, writer: ResultsWriter, slots: int, can_pause: bool) -> StoppingRule:
    """Build the rule of `stopping.rule`. A stored sweep that began by training every trial fully goes on so."""
    settings = trials.config.settings
    stopping = settings.stopping
    is_asked_for = any(map(stopping.given, ("rule", "grace_epochs", "factor")))
    if len(settings.objective) > 1 and not (writer.manifest["stops_for_front"] or is_asked_for):
        stopping = StoppingSettings(rule="none")
    return stopping_rule(
        stopping,
        marks=trials.scale.marks(),
        earliest=trials.scale.earliest(stopping.grace_epochs),
        trial_limit=settings.trial_limit,
        must_complete=max(1, settings.finalists),
        slots=slots,
        objectives=len(settings.objective),
        can_pause=can_pause,
    )


def _has_ended(baseline: Trial | None) -> bool:
    return baseline is not None and baseline.state in ("complete", "diverged")


def _reports_of(standings: Standings, is_arm: bool) -> list[Report]:
    """The baseline's reports. An arm can start elsewhere, so its first trial must not even diverge."""
    baseline = standings.baseline
    if baseline is None or baseline.interrupted:
        raise SweepError("budget.hours was spent before the baseline ended. Raise it, and the same command carries on.")
    error = SweepError(f"The baseline failed: {baseline.reason}", baseline.traceback)
    if is_arm and (baseline.state == "failed" or (baseline.state == "diverged" and not standings.ranking())):
        raise StartFailed(error)
    if not _has_ended(baseline):
        raise error
    return baseline.runs[0].history


def _unfinished_leader(trials: Trials) -> int | None:
    """The furthest trial, if a scheduler whose `max_t` is too low has let none complete, and so none can win."""
    others = [summary for summary in trials.current() if not summary.protected]
    halted = [summary for summary in others if summary.state in ("paused", "stopped") and summary.curve]
    if not halted or any(summary.state == "complete" for summary in others):
        return None
    return min(halted, key=lambda summary: (-summary.progress, summary.curve[-1][1])).number


@contextlib.contextmanager
def _searching(trials: Trials, writer: ResultsWriter, status: Status) -> Iterator[None]:
    """Announce the stage, and write the Optuna journal however it ends."""
    status.begin("searching")
    try:
        yield
        writer.changed("stage")
    finally:
        config = trials.config
        signs = [int(objective.cost(1)) for objective in config.settings.objective]
        summaries = sorted(trials.current(), key=lambda summary: summary.number)
        for summary in summaries:
            summary.state = writer.trials[summary.number].state
        content = journal_bytes(config.space, summaries, signs, writer.manifest["name"])
        (writer.folder / "optuna.journal").write(content, durable=False)


class Search:
    """Gives Tune the trials that `stopping` calls for, within a `share` of `budget.hours`."""

    def __init__(
        self,
        trials: Trials,
        stopping: Stopping,
        writer: ResultsWriter,
        status: Status,
        runs: Runs,
        disk: DiskBound,
        slots: int,
        share: float,
    ) -> None:
        self.trials = trials
        self.writer = writer
        self.status = status
        self.runs = runs
        self._stopping = stopping
        self._disk = disk
        self._slots = slots
        self._share = share
        self._deadline = deadline_of(trials.config, writer.seconds, share)
        self._unfinished: list[Trial] = []  # they go on without being chosen
        self._take_up_halted()
        self._has_room = False
        self._began = time.time()
        self._spent_before = self._spent()
        self._last_retention = 0.0

    @property
    def deadline(self) -> float | None:
        self._follow_steering()
        return self._deadline

    def run(self, pool: Pool) -> None:
        """Steering that arrives as Tune winds down gets another turn."""
        while True:
            revision = self.trials.steering.revision
            pool.tune(self)
            if self.trials.steering.revision == revision:
                return

    def promote(self) -> StageTrial | None:
        self._has_room = False
        if has_passed(self.deadline):
            return None
        self._show_progress()
        if self._unfinished:
            return self._resumed(self._unfinished.pop(0))
        if self._has_given_trial():
            choice: Choice = "new"
        else:
            choice = self._stopping.choose(self.trials.current(), self._budget(), not self.trials.used_up)
        if choice is None or choice == "new":
            self._has_room = choice == "new"
            return None
        return self._resumed(self.writer.trials[choice])

    def suggest(self) -> StageTrial | None:
        if not self._has_room or self.trials.costs.is_measuring:
            return None
        if measurement := self.trials.measurement():
            return measurement
        if trial := self.trials.start():
            return SearchTrial(self, trial)
        return self.promote()  # the space is used up, so the rule plans anew

    def pauses(self, trial: Trial) -> list[float]:
        """The progress values ahead of this trial at which it is judged."""
        budget = self._budget()
        return self._stopping.pauses(self.trials.summaries[trial.number], self.trials.current(), budget)

    def decide(self, trial: Trial) -> Decision:
        budget = self._budget()
        return self._stopping.decide(self.trials.summaries[trial.number], self.trials.current(), budget)

    def after_job(self, trial: Trial) -> None:
        if time.monotonic() - self._last_retention > RETENTION_SECONDS or trial.seconds > RETENTION_SECONDS:
            self._disk.delete_surplus(self._stopping.hopeless(self.trials.current(), self._budget()))
            self._last_retention = time.monotonic()

    def _follow_steering(self) -> None:
        if self.trials.follow_steering():
            config = self.trials.config
            self._deadline = deadline_of(config, self.writer.seconds, self._share)
            self._stopping.trial_limit = config.settings.trial_limit
            self._take_up_halted()

    def _take_up_halted(self) -> None:
        """Queue the halted trials that go on whatever the rule says, such as those that a command's end cut off."""
        self._unfinished = []
        for trial in self.writer.trials.values():
            if trial.state not in ("paused", "stopped") or trial.number in self.trials.standings.outdated:
                continue
            if self._stopping.takes_up(trial, self.trials.summaries[trial.number]):
                if not self.runs.can_pause:
                    trial.runs.clear()  # it starts again from nothing
                self.trials.refresh(trial).state = "running"
                self._unfinished.append(trial)

    def _has_given_trial(self) -> bool:
        """The baseline and the hand-picked trials come first, whatever the plan, and also if they are given later."""
        if self._stopping.starts_given:
            return self.trials.next_given() is not None
        return self.trials.standings.baseline is None

    def _resumed(self, trial: Trial) -> "SearchTrial":
        self._disk.expect_checkpoints([fold_path(trial.number, fold) for fold in range(self.trials.scale.folds)])
        return SearchTrial(self, trial)

    def _spent(self) -> float:
        return sum(summary.progress for summary in self.trials.current())

    def _budget(self) -> float | None:
        """The budget in the baseline's full trainings. Time is converted at the rate seen so far."""
        deadline = self.deadline
        settings = self.trials.config.settings
        limits = [settings.budget.epochs / self.trials.scale.epochs] if settings.budget.epochs else []
        if deadline is not None:
            now = time.time()
            spent = self._spent()
            rate = (spent - self._spent_before) / (now - self._began + 1e-9)
            is_known = spent - self._spent_before > 0.3 or now - self._began > 0.1 * (deadline - self._began)
            guess = spent + self._slots + settings.finalists + 2
            limits.append(spent + PLANNED_SHARE * rate * (deadline - now) if is_known and rate else guess)
        return min(limits, default=None)

    def _show_progress(self) -> None:
        """Set a rough share of the search that is done, unless a single trial is run to its end."""
        if not self._stopping.starts_given:
            return
        settings = self.trials.config.settings
        limits = [budget] if (budget := self._budget()) else []
        if count := settings.trial_limit:
            limits.append(max(count * self._stopping.expected_share, min(count, 2.5 + settings.finalists)))
        self.status.advance(min(0.99, self._spent() / max(1e-9, min(limits))))


class SearchTrial(StageTrial):
    """One configuration. Each of its folds is a job."""

    def __init__(self, search: Search, trial: Trial) -> None:
        settings = {"stage": "search", "trial": trial.number} | search.trials.config.settings_of(trial.values)
        super().__init__(search.status, f"trial-{trial.number}", settings)
        self.search = search
        self.trials = search.trials
        self.trial = trial
        self.stoppable = not self.trials.summaries[trial.number].protected
        self._marks: list[float] = []

    @property
    def is_cancelled(self) -> bool:
        return self.trial.final

    def next_job(self) -> Job:
        trial = self.trial
        scale = self.trials.scale
        if trial.state != "running" and not self.is_cancelled:
            self.trials.set_state(trial, "running")
        if not trial.runs or trial.runs[-1].complete:
            trial.runs.append(Run())
        fold = len(trial.runs) - 1
        self._marks = self.search.pauses(trial)
        # A run can only pause inside the first fold. The later marks are the ends of folds.
        inside = [mark for mark in self._marks if fold == 0 and (scale.folds == 1 or mark * scale.folds < 1 - 1e-9)]
        pauses = tuple(round(mark * scale.examples) for mark in inside)
        return self.search.runs.job(f"trial {trial.number}", trial, fold, pauses=pauses, deadline=self.search.deadline)

    def on_reports(self, reports: Sequence[Report]) -> None:
        self.trials.extend(self.trial, reports)

    def on_updates(self, updates: Updates) -> None:
        self.trials.log(self.trial, updates)

    def on_rung(self) -> Decision:
        progress = self.trials.refresh(self.trial).progress
        self._marks = [mark for mark in self._marks if mark > progress + 1e-9]
        decision = self.search.decide(self.trial)
        if decision != "CONTINUE":
            self.on_halt(decision)
        return decision

    def on_halt(self, decision: Decision) -> None:
        if self.is_cancelled:
            return
        if decision == "PAUSE" and self.search.runs.can_pause:
            self.trials.set_state(self.trial, "paused", "paused by the stopping rule")
        else:
            name = self.trials.config.settings.stopping.scheduler_name
            self.trials.set_state(self.trial, "stopped", f"stopped by {'asha' if name == 'halving' else name}")
        self.search.after_job(self.trial)

    def on_end(self, outcome: Outcome) -> Decision:
        trial = self.trial
        result = outcome.result
        if outcome.failure:
            self.trials.fail(trial, outcome.failure)
        elif result["state"] == "paused":  # by its deadline: a run that is paused at a rung sends no end
            if not has_passed(self.search.deadline):  # steering has moved it since the job began
                if not self.search.runs.can_pause:
                    trial.runs.clear()
                return "CONTINUE"
            self.trials.set_state(trial, "paused", result["reason"], interrupted=True)
        else:
            trial.runs[-1].result = result
            self._learn_from(result)
            if result["state"] == "complete" and len(trial.runs) < self.trials.scale.folds:
                return self._after_fold()
            self.trials.end(trial, result["state"], result["reason"])
        self.search.after_job(trial)
        return "STOP"

    def _learn_from(self, result: RunRecord) -> None:
        """Keep what the first run of the user's own loop has shown, so that later ones are heard in the same way."""
        writer = self.search.writer
        facts = writer.manifest["facts"]
        if result.get("source") and "source" not in facts:
            facts["source"] = result["source"]
            writer.save_manifest()
        # The rule is chosen once the baseline has shown the ruler, and stays.
        if not result.get("resumes_exactly", True) and "ruler" not in facts and self.search.runs.can_pause:
            facts["resumes_exactly"] = False
            writer.save_manifest()
            self.search.status.note("Trials are stopped and never paused, since this trainer would not resume exactly.")

    def _after_fold(self) -> Decision:
        progress = self.trials.refresh(self.trial).progress
        if any(mark <= progress + 1e-9 for mark in self._marks) and self.on_rung() == "PAUSE":
            return "PAUSE"
        self.search.writer.save_trial(self.trial)
        return "STOP" if has_passed(self.search.deadline) else "CONTINUE"


class JointSearch(ChainOwner):
    """A search in which each trial is a chain. Trials that differ only in their pruning share the dense run."""

    def __init__(
        self, trials: Trials, writer: ResultsWriter, status: Status, levels: Levels, disk: DiskBound, slots: int
    ) -> None:
        super().__init__()
        self._trials = trials
        self._writer = writer
        self._status = status
        self._levels = levels
        self._disk = disk
        self._slots = slots
        self._record = open_experiment(writer, "search", None, {})
        self._chains: dict[int, Chain] = {}
        self.deadline = deadline_of(trials.config, writer.seconds)

    def run(self) -> None:
        trials = self._trials
        with _searching(trials, self._writer, self._status):
            for trial in self._writer.trials.values():
                if not trial.final and trial.number not in trials.standings.outdated:
                    self._admit(trial)
            while True:
                revision = trials.steering.revision
                self._levels.train([self])
                if trials.steering.revision == revision:
                    break
            trials.stop_the_rest("budget.hours was spent")
            self._save()

    def add_order(self) -> bool:
        trials = self._trials
        if self._follow_steering():
            return True
        if has_passed(self.deadline) or len(self.orders) >= self._slots:
            return False
        limit = trials.config.settings.trial_limit
        is_full = limit and len(trials.summaries) >= limit and trials.next_given() is None
        if is_full or (trial := trials.start()) is None:
            return False
        self._admit(trial)
        return True

    def wanted(self, chain: Chain) -> list[Level]:
        """A chain ends at a level that did not complete."""
        for index, level in enumerate(chain.levels):
            run = self._levels.run(level)
            if run.result and not run.complete:
                return chain.levels[: index + 1]
        return chain.levels

    def level_use(self) -> LevelUse:
        numbers = self._writer.trials.keys() - self._trials.standings.outdated
        return LevelUse(by_trial={number: keys_of(self._chain(number).levels) for number in numbers})

    def on_start(self, order: ChainOrder, level: Level) -> None:
        if (trial := self._trial_of(order)).state != "running":
            self._trials.set_state(trial, "running")

    def on_end(self, order: ChainOrder, level: Level, outcome: Outcome) -> None:
        self._follow_steering()
        if outcome.failure:
            self.orders.remove(order)
            self._trials.fail(self._trial_of(order), outcome.failure)
        for waiting in list(self.orders):
            self._end_if_over(waiting)

    def final_weights(self, trial: Trial) -> Location:
        """The weights of a trial's last level. If they were freed, its levels train again."""
        last = self._chain(trial.number).levels[-1]
        if self._levels.ensure(last, self._trials.config.recipe(trial.values), self.level_use()):
            run = self._levels.run(last)
            trial.runs = [Run(run.history, run.result)]
            self._trials.end(trial, "complete", trial.reason)
            self._save()
        return self._levels.weights(last)

    def export(self, winner: Trial, export: LevelExport) -> None:
        """Hand out the winner's last level as the pruned model."""
        chain = self._chain(winner.number)
        self._record["chosen"] = {"trial": winner.number, "schedule": chain.schedule, "within_tolerance": None}
        recipe = self._trials.config.recipe(winner.values)
        export.export(self._record, recipe, chain.levels[-1], chain.levels, self.level_use())

    def _follow_steering(self) -> bool:
        if was_steered := self._trials.follow_steering():
            self.deadline = deadline_of(self._trials.config, self._writer.seconds)
        return was_steered

    def _trial_of(self, order: ChainOrder) -> Trial:
        assert order.trial is not None
        return self._writer.trials[order.trial]

    def _chain(self, number: int) -> Chain:
        if number not in self._chains:
            config = self._trials.config
            recipe = config.recipe(self._writer.trials[number].values)
            self._chains[number] = planned_chains(config, self._writer.manifest, recipe)[0]
        return self._chains[number]

    def _admit(self, trial: Trial) -> None:
        config = self._trials.config
        number = trial.number
        chain = self._chain(number)
        for level in chain.levels:
            self._levels.forget_if_lost(level)
        self._disk.expect_checkpoints([f"pruning/levels/{level.key}" for level in chain.levels])
        settings = {"stage": "search", "trial": number} | config.settings_of(trial.values)
        order = ChainOrder(
            f"trial-{number}", f" of trial {number}", settings, config.recipe(trial.values), chain, number
        )
        self.orders.append(order)
        self._end_if_over(order)

    def _end_if_over(self, order: ChainOrder) -> None:
        """Record a trial's end if its levels have ended. Other trials may have trained them."""
        runs = [self._levels.run(level) for level in self.wanted(order.chain)]
        last = runs[-1]
        if last.result is None or not all(run.result for run in runs):
            return
        self.orders.remove(order)
        trial = self._trial_of(order)
        trial.runs = [Run(last.history, last.result)]
        self._trials.end(trial, last.result["state"], last.result["reason"])
        if limit := self._trials.config.settings.trial_limit:
            self._status.advance((len(self._trials.summaries) - len(self.orders)) / limit)
        self._save()
        self._disk.delete_surplus(use=self.level_use())

    def _save(self) -> None:
        outdated = self._trials.standings.outdated
        ended = [one.number for one in self._writer.trials.values() if one.final and one.runs]
        self._record["rows"] = [
            self._levels.row(number, self._chain(number), level)
            for number in ended
            if number not in outdated
            for level in self._chain(number).levels
            if self._levels.run(level).result
        ]
        write_experiment(self._writer, self._record)
