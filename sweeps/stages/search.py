"""The search stage: the sampler starts trials, and the stopping rule pauses and promotes them."""

import time
from collections.abc import Sequence
from dataclasses import replace

from sweeps.config.stopping import StoppingSettings
from sweeps.protocol import Job, Outcome
from sweeps.results.trial import Run, Trial
from sweeps.search.stopping.rule import StoppingRule
from sweeps.stages.context import Context, has_passed
from sweeps.stages.retention import delete_surplus_checkpoints
from sweeps.stages.stage import Decision, StageTrial
from sweeps.stages.trials import Trials
from trainables.training.history import Report

SEARCH_SHARE = 0.75
"""The search's share of `budget.hours`, when finalists need the rest."""
PLANNED_SHARE = 0.9
"""Of the time that is left, this much is planned for, so that the last promoted trials can finish."""
RETENTION_SECONDS = 5
"""Surplus checkpoints are looked for this often at most, unless a trial takes longer."""


class Search:
    """A search under one of the built-in stopping rules."""

    def __init__(self, context: Context, trials: Trials, confirms: bool) -> None:
        self.context, self.trials, self.scale = context, trials, trials.scale
        self.settings = settings = context.config.settings
        built_in = len(settings.objective) == 1 and settings.stopping.scheduler is None
        stopping = settings.stopping if built_in else StoppingSettings(rule="none")
        self.rule = StoppingRule(
            stopping,
            marks=self.scale.marks(),
            earliest=self.scale.earliest(stopping.grace_epochs),
            trial_limit=settings.trial_limit,
            must_complete=max(1, settings.finalists),
            slots=context.pool.slots,
        )
        self._share = SEARCH_SHARE if confirms else 1.0
        self.deadline = context.deadline(self._share)
        if has_passed(self.deadline):
            context.status.note("Earlier commands have spent budget.hours. Raise it to search on.")
        # A trial that the end of an earlier command cut off goes on without being chosen again.
        self._unfinished: list[Trial] = []
        self._take_up([trial for trial in context.writer.trials.values() if self._is_unfinished(trial)])
        self._has_room = False
        self._cleared: set[int] = set()
        self._began = time.time(), self._spent()
        self._last_retention = 0.0
        context.on_steering.append(self._follow_steering)

    def run(self) -> None:
        self.context.search(self)
        self._finish(f"behind others under stopping={self.settings.stopping.rule}")

    def promote(self) -> StageTrial | None:
        self._has_room = False
        if has_passed(self.deadline):
            return None
        self._show_progress()
        if self._unfinished:
            return self._resumed(self._unfinished.pop(0))
        choice = "new" if self._has_given_trial() else self._choose()
        if choice is None or choice == "new":
            self._has_room = choice == "new"
            return None
        return self._resumed(self.context.writer.trials[int(choice)])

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
        return self.rule.pauses(self.trials.summaries[trial.number], self.trials.current(), self._budget())

    def goes_on(self, trial: Trial) -> bool:
        return self.rule.goes_on(self.trials.summaries[trial.number], self.trials.current(), self._budget())

    def after_job(self, trial: Trial) -> None:
        if time.monotonic() - self._last_retention > RETENTION_SECONDS or trial.seconds > RETENTION_SECONDS:
            delete_surplus_checkpoints(self.context, self._hopeless(), self._cleared)
            self._last_retention = time.monotonic()

    def _take_up(self, unfinished: list[Trial]) -> None:
        for trial in unfinished:
            if not self.settings.can_pause:
                trial.runs.clear()  # it starts again from nothing
            self.trials.refresh(trial).state = "running"
        self._unfinished += unfinished

    def _follow_steering(self) -> None:
        if self.context.has_searched:
            return
        self.settings, self.deadline = self.context.config.settings, self.context.deadline(self._share)
        self.rule.set_trial_limit(self.settings.trial_limit)
        halted = [trial for trial in self.context.writer.trials.values() if trial.state in ("paused", "stopped")]
        self._unfinished = []
        self._take_up([trial for trial in halted if self._is_unfinished(trial)])

    def _is_unfinished(self, trial: Trial) -> bool:
        """It was cut off, or it was hand-picked after the rule had halted it."""
        is_picked = self.trials.summaries[trial.number].protected and not trial.final
        return (trial.interrupted or is_picked) and trial.number not in self.context.outdated

    def _has_given_trial(self) -> bool:
        """The baseline and the hand-picked trials come first, whatever the plan, and also if they are given later."""
        return self.trials.next_given() is not None

    def _choose(self) -> int | str | None:
        summaries = self.trials.current()
        if not self.settings.can_pause:
            # The rule may resume a stopped trial, but never a failed one.
            summaries = [replace(one, state="failed") if one.state == "stopped" else one for one in summaries]
        return self.rule.next(summaries, self._budget(), not self.trials.used_up)

    def _hopeless(self) -> list[int]:
        return self.rule.hopeless(self.trials.current(), self._budget())

    def _resumed(self, trial: Trial) -> "SearchTrial":
        self._cleared.discard(trial.number)
        return SearchTrial(self, trial)

    def _spent(self) -> float:
        return sum(summary.progress for summary in self.trials.current())

    def _budget(self) -> float | None:
        """In the baseline's full trainings. Time is converted at the rate seen so far."""
        limits = [self.settings.budget.epochs / self.scale.epochs] if self.settings.budget.epochs else []
        if self.deadline is not None:
            now, spent, (began, spent_before) = time.time(), self._spent(), self._began
            rate = (spent - spent_before) / (now - began + 1e-9)
            known = spent - spent_before > 0.3 or now - began > 0.1 * (self.deadline - began)
            guess = spent + self.context.pool.slots + self.settings.finalists + 2
            limits.append(spent + PLANNED_SHARE * rate * (self.deadline - now) if known and rate else guess)
        return min(limits, default=None)

    def _show_progress(self) -> None:
        """A rough share: under a stopping rule, a trial costs about a third of a full training."""
        limits = [budget] if (budget := self._budget()) else []
        if count := self.settings.trial_limit:
            share = 0.3 if self.rule.rungs else 1.0
            limits.append(max(count * share, min(count, 2.5 + self.settings.finalists)))
        self.context.status.done = min(0.99, self._spent() / max(1e-9, min(limits)))

    def _finish(self, reason: str) -> None:
        self.trials.stop_the_rest(reason)
        stopped = [summary for summary in self.trials.current() if summary.state == "stopped"]
        stopped.sort(key=lambda summary: (summary.progress, -summary.curve[-1][1] if summary.curve else 0))
        delete_surplus_checkpoints(self.context, [summary.number for summary in stopped], self._cleared)


class SearchTrial(StageTrial):
    """One configuration. Each of its folds is a job."""

    def __init__(self, search: Search, trial: Trial) -> None:
        settings = {"stage": "search", "trial": trial.number} | search.context.settings_of(trial)
        super().__init__(search.context.status, f"trial-{trial.number}", settings)
        self.search, self.trials, self.trial = search, search.trials, trial
        self.stoppable = not self.trials.summaries[trial.number].protected
        self._marks: list[float] = []

    @property
    def is_cancelled(self) -> bool:
        return self.trial.final

    def next_job(self) -> Job:
        trial, scale = self.trial, self.search.scale
        if trial.state != "running" and not self.is_cancelled:
            self.trials.set_state(trial, "running")
        if not trial.runs or trial.runs[-1].complete:
            trial.runs.append(Run())
        fold = len(trial.runs) - 1
        self._marks = self.search.pauses(trial)
        # A run can only pause inside the first fold. The later marks are the ends of folds.
        inside = [mark for mark in self._marks if fold == 0 and (scale.folds == 1 or mark * scale.folds < 1 - 1e-9)]
        pauses = tuple(round(mark * scale.examples) for mark in inside)
        label, deadline = f"trial {trial.number}", self.search.deadline
        return self.search.context.train_job(label, trial, fold, pauses=pauses, deadline=deadline)

    def on_reports(self, reports: Sequence[Report]) -> None:
        self.trials.extend(self.trial, reports)

    def on_rung(self) -> Decision:
        progress = self.trials.refresh(self.trial).progress
        self._marks = [mark for mark in self._marks if mark > progress + 1e-9]
        if self.search.goes_on(self.trial):
            return "CONTINUE"
        self.on_halt("PAUSE")
        return "PAUSE"

    def on_halt(self, decision: Decision) -> None:
        if self.is_cancelled:
            return
        if decision == "PAUSE" and self.search.settings.can_pause:
            self.trials.set_state(self.trial, "paused", "paused by the stopping rule")
        else:
            self.trials.set_state(self.trial, "stopped", f"stopped by {self.search.settings.stopping.scheduler_name}")
        self.search.after_job(self.trial)

    def on_end(self, outcome: Outcome) -> Decision:
        trial, result = self.trial, outcome.result
        if outcome.failure:
            self.trials.fail(trial, outcome.failure)
        elif result["state"] == "paused":  # by its deadline: a run that is paused at a rung sends no end
            if not has_passed(self.search.deadline):  # steering has moved it since the job began
                if not self.search.settings.can_pause:
                    trial.runs.clear()
                return "CONTINUE"
            self.trials.set_state(trial, "paused", result["reason"], interrupted=True)
        else:
            trial.runs[-1].result = result
            if result["state"] == "complete" and len(trial.runs) < self.search.scale.folds:
                return self._after_fold()
            self.trials.end(trial, result["state"], result["reason"])
        self.search.after_job(trial)
        return "STOP"

    def _after_fold(self) -> Decision:
        progress = self.trials.refresh(self.trial).progress
        if any(mark <= progress + 1e-9 for mark in self._marks) and self.on_rung() == "PAUSE":
            return "PAUSE"
        self.search.context.writer.save_trial(self.trial)
        return "STOP" if has_passed(self.search.deadline) else "CONTINUE"
