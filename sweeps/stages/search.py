"""The search stage: the sampler starts trials, and the stopping rule pauses and promotes them."""

import time
from collections.abc import Sequence
from typing import Any

from sweeps.config.stopping import StoppingSettings
from sweeps.protocol import Outcome
from sweeps.results.trial import Run, Trial
from sweeps.search.stopping.rule import StoppingRule
from sweeps.search.summary import TrialSummary
from sweeps.stages.context import Context
from sweeps.stages.dispatch import PendingJob
from sweeps.stages.retention import delete_surplus_checkpoints
from sweeps.stages.trials import Trials

SEARCH_SHARE = 0.75
"""The search's share of `budget.hours`, when finalists need the rest."""
PLANNED_SHARE = 0.9
"""Of the time that is left, this much is planned for, so that the last promoted trials can finish."""


class Search:
    def __init__(self, context: Context, trials: Trials, confirms: bool) -> None:
        self.context, self.trials, self.scale = context, trials, trials.scale
        self.settings = settings = context.config.settings
        stopping = settings.stopping if len(settings.objective) == 1 else StoppingSettings(rule="none")
        self.rule = StoppingRule(
            stopping,
            marks=self.scale.marks(),
            earliest=self.scale.earliest(stopping.grace_epochs),
            trial_limit=settings.trial_limit,
            must_complete=max(1, settings.finalists),
            slots=context.slots,
        )
        self.deadline = context.deadline(SEARCH_SHARE if confirms else 1.0)
        if self.deadline is not None and time.time() >= self.deadline:
            context.status.note("Earlier commands have spent budget.hours. Raise it to search on.")
        # Between two folds, and after an interruption, a trial goes on without being chosen again.
        waiting = [trial for trial in context.writer.trials.values() if trial.interrupted]
        self._going_on = [trial for trial in waiting if trial.number not in context.outdated]
        for trial in self._going_on:
            trials.summaries[trial.number].state = "running"
        self._pauses: dict[int, list[float]] = {}
        self._cleared: set[int] = set()
        self._began = time.time(), self._spent()
        self._tidied = 0.0

    @property
    def _summaries(self) -> list[TrialSummary]:
        return list(self.trials.summaries.values())

    def _spent(self) -> float:
        return sum([summary.progress for summary in self.trials.summaries.values()])

    def _budget(self) -> float | None:
        """In the baseline's full trainings. Time is converted at the rate seen so far."""
        limits = [self.settings.budget.epochs / self.scale.epochs] if self.settings.budget.epochs else []
        if self.deadline is not None:
            now, spent, (began, spent_before) = time.time(), self._spent(), self._began
            rate = (spent - spent_before) / (now - began + 1e-9)
            known = spent - spent_before > 0.3 or now - began > 0.1 * (self.deadline - began)
            guess = spent + self.context.slots + self.settings.finalists + 2
            limits.append(spent + PLANNED_SHARE * rate * (self.deadline - now) if known and rate else guess)
        return min(limits, default=None)

    def next_order(self) -> PendingJob | None:
        if self.deadline is not None and time.time() >= self.deadline:
            return None
        self._show_progress()
        if self._going_on:
            return self._order(self._going_on.pop(0))
        # The baseline comes first, whatever the plan, and also if its values were changed later.
        choice = "new" if self.context.baseline() is None else self._choose()
        if choice == "new":
            trial = self.trials.start()
            return self._order(trial) if trial else self.next_order()
        return None if choice is None else self._order(self.context.writer.trials[int(choice)])

    def _choose(self) -> int | str | None:
        return self.rule.next(self._summaries, self._budget(), not self.trials.used_up)

    def _order(self, trial: Trial) -> PendingJob:
        if trial.state != "running":
            self.trials.set_state(trial, "running")
        self._cleared.discard(trial.number)
        if not trial.runs or trial.runs[-1].complete:
            trial.runs.append(Run())
        summary, fold = self.trials.summaries[trial.number], len(trial.runs) - 1
        self._pauses[trial.number] = marks = self.rule.pauses(summary, self._summaries, self._budget())
        # A run can only pause inside the first fold. The later marks are the ends of folds.
        inside = [mark for mark in marks if fold == 0 and (self.scale.folds == 1 or mark * self.scale.folds < 1 - 1e-9)]
        pauses = tuple(round(mark * self.scale.examples) for mark in inside)
        job = self.context.train_job(f"trial {trial.number}", trial, fold, pauses=pauses, deadline=self.deadline)
        return PendingJob(
            job,
            ended=lambda outcome: self._ended(trial, outcome),
            reported=lambda reports: self._reported(trial, reports),
            goes_on=lambda: self._goes_on(trial),
        )

    def _reported(self, trial: Trial, reports: Sequence[dict[str, Any]]) -> None:
        trial.runs[-1].extend(reports)
        self.trials.refresh(trial)
        self.context.writer.save_trial(trial, now=False)

    def _goes_on(self, trial: Trial) -> bool:
        summary = self.trials.summaries[trial.number]
        self._pauses[trial.number] = [mark for mark in self._pauses[trial.number] if mark > summary.progress + 1e-9]
        return self.rule.goes_on(summary, self._summaries, self._budget())

    def _ended(self, trial: Trial, outcome: Outcome) -> None:
        if outcome.failure:
            self.trials.fail(trial, outcome.failure)
        elif (result := outcome.result)["state"] == "paused":
            late = self.deadline is not None and time.time() >= self.deadline
            self.trials.set_state(trial, "paused", result["reason"], interrupted=late)
        else:
            trial.runs[-1].result = result
            if result["state"] != "complete" or len(trial.runs) == self.scale.folds:
                self.trials.end(trial, result["state"], result["reason"])
            else:
                self._between_folds(trial)
        if time.monotonic() - self._tidied > 5 or trial.seconds > 5:
            self._tidy(self.rule.hopeless(self._summaries, self._budget()))

    def _between_folds(self, trial: Trial) -> None:
        summary = self.trials.refresh(trial)
        judged = any(mark <= summary.progress + 1e-9 for mark in self._pauses[trial.number])
        if judged and not self._goes_on(trial):
            self.trials.set_state(trial, "paused", "paused by the stopping rule")
        else:
            self.context.writer.save_trial(trial)
            self._going_on.append(trial)

    def _tidy(self, hopeless: list[int]) -> None:
        delete_surplus_checkpoints(self.context, hopeless, self._cleared)
        self._tidied = time.monotonic()

    def _show_progress(self) -> None:
        """A rough share: under a stopping rule, a trial costs about a third of a full training."""
        count, budget = self.settings.trial_limit, self._budget()
        share = 1.0 if not self.rule.rungs else 0.3
        planned = [max(count * share, min(count, 2.5 + self.settings.finalists))] if count else []
        self.context.status.done = min(0.99, self._spent() / max(1e-9, min([*planned, *([budget] if budget else [])])))

    def finish(self) -> None:
        """What is still paused is now stopped. Extending the sweep may promote it."""
        for trial in self.context.writer.trials.values():
            if trial.state in ("running", "paused"):
                cut_off = trial.interrupted or trial.state == "running"
                reason = (
                    "budget.hours was spent"
                    if cut_off
                    else f"behind others under stopping={self.settings.stopping.rule}"
                )
                trial.state, trial.reason, trial.interrupted = "stopped", reason, cut_off
                trial.ended = trial.ended or time.time()
                self.trials.refresh(trial)
                self.context.writer.save_trial(trial)
        stopped = [summary for summary in self._summaries if summary.state == "stopped"]
        stopped.sort(key=lambda summary: (summary.progress, -summary.curve[-1][1] if summary.curve else 0))
        self._tidy([summary.number for summary in stopped])
