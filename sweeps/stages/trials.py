"""The trials of a sweep: starting them, and recording how they end."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sweeps.config.load import Config
from sweeps.config.scripts import relative_length
from sweeps.errors import SweepError
from sweeps.protocol import Failure
from sweeps.results.folder import SweepFolder
from sweeps.results.trial import Trial
from sweeps.search.samplers.sampler import sampler_for
from sweeps.search.summary import State, TrialSummary
from sweeps.stages.context import Context
from sweeps.stages.costs import MOST_MISSES, CostLimits, Measurement
from sweeps.stages.no_effect import keys_without_effect, unread_keys
from sweeps.stages.progress import ProgressScale
from sweeps.stages.retention import delete_unrecorded_trials
from trainables.errors import SettingError
from trainables.settings import Objective, parse
from trainables.storage import Location
from trainables.training.history import Report
from trainables.training.settings import TrainSettings

SAME_FAILURES = 3
"""This many trials failing alike, the baseline among them, while none has completed, are taken for a bug."""
SAME_FAILURES_WITHOUT_BASELINE = 10


class Trials:
    """Keeps each trial's record in step with its summary, which is what the sampler and the stopping rule see."""

    def __init__(self, context: Context) -> None:
        self.context, self.config = context, context.config
        settings = self.config.settings
        self.scale = ProgressScale(context.writer.manifest["facts"], settings.folds.count)
        self.costs = CostLimits(context)
        self.costs.check_known_points()
        self.sampler = sampler_for(self.config, self.costs.allows)
        self._suggested: dict[str, Any] | None = None  # a point that waits for its costs
        self.earlier = earlier_summaries(self.config)
        self.summaries: dict[int, TrialSummary] = {}
        self.used_up = False
        self.no_effect: list[str] = []
        self._note_no_effect(unread_keys(self.config), "nothing in the task's code reads it")
        self._grown: set[int] = set()
        self._failures: Counter[str] = Counter()
        self._baseline_failure: str | None = None
        delete_unrecorded_trials(context)
        for trial in context.writer.trials.values():
            if not (self.config.admits(trial.values) and self.costs.allows(trial.values)):
                context.outdated.add(trial.number)
            self.refresh(trial)
        if context.outdated:
            count = len(context.outdated)
            context.status.note(f"{count} earlier trials no longer fit the space's conditions, and cannot win.")
        context.on_steering.append(self._follow_steering)

    def _follow_steering(self) -> None:
        self.config, self.used_up = self.context.config, False
        self.sampler, self._suggested = sampler_for(self.config, self.costs.allows), None
        self.costs.misses = 0
        for trial in self.context.writer.trials.values():
            self.refresh(trial).protected = self._is_given(trial)

    def _is_given(self, trial: Trial) -> bool:
        return trial.values == self.config.baseline or trial.values in self.config.picks

    def next_given(self) -> dict[str, Any] | None:
        """The values of the baseline, or of a hand-picked trial, if it has not been started."""
        tried = [summary.values for summary in self.summaries.values() if summary.protected]
        given = (values for values in (self.config.baseline, *self.config.picks) if values not in tried)
        return next(filter(self.costs.allows, given), None)

    def extend(self, trial: Trial, reports: Sequence[Report]) -> None:
        """Reports come often, so the trial's summary is only brought up to date when it is next asked for."""
        trial.runs[-1].extend(reports)
        self._grown.add(trial.number)
        self.context.writer.save_trial(trial, now=False)

    def current(self) -> list[TrialSummary]:
        for number in list(self._grown):
            self.refresh(self.context.writer.trials[number])
        return list(self.summaries.values())

    def refresh(self, trial: Trial) -> TrialSummary:
        self._grown.discard(trial.number)
        outdated = trial.number in self.context.outdated
        if trial.number not in self.summaries:
            length = 1.0 if outdated else self._length(trial)
            protected = self._is_given(trial)
            self.summaries[trial.number] = TrialSummary(trial.number, trial.values, length=length, protected=protected)
        summary = self.summaries[trial.number]
        self.scale.update(summary, trial, self.config.settings.objective)
        if outdated:
            summary.state, summary.costs = "failed", None  # so that it is neither resumed nor counted as complete
        elif trial.state == "complete":
            status = self.context.status
            status.leader = min(trial, status.leader or trial, key=self.context.standing)
        return summary

    def _length(self, trial: Trial) -> float:
        """What the trial costs in full, in the baseline's full trainings."""
        config, recipe = self.config, self.config.recipe(trial.values)
        if config.settings.own_loop:
            return relative_length(recipe, config.recipe(config.baseline))
        return self.scale.length(parse(TrainSettings, recipe.train))

    def _next_values(self) -> dict[str, Any] | None:
        """The baseline and the hand-picked trials, and then the sampler's choice; None once the space is used up."""
        if (given := self.next_given()) is not None:
            return given
        if self.costs.misses >= MOST_MISSES:
            self.context.status.note(f"No more trials are started: {MOST_MISSES} points in a row cost too much.")
            return None
        if self._suggested is None or not self.costs.allows(self._suggested):
            number = max(self.summaries, default=-1) + 1
            self._suggested = self.sampler.suggest(number, [*self.earlier, *self.current()])
        return self._suggested

    def measurement(self) -> Measurement | None:
        """What must run before the next trial can start, if the constraints name a cost that is not yet known."""
        values = self._next_values() if self.costs.names else None
        return Measurement(self.costs, values) if values is not None and self.costs.needs_measuring(values) else None

    def start(self) -> Trial | None:
        values, self._suggested = self._next_values(), None
        if values is None:
            self.used_up = True
            if self.config.space.keys and self.costs.misses < MOST_MISSES:
                self.context.status.note(f"The space is used up: it has no point beyond these {len(self.summaries)}.")
            return None
        trial = Trial(max(self.summaries, default=-1) + 1, values)
        self.set_state(trial, "running")
        return trial

    def set_state(self, trial: Trial, state: State, reason: str = "", interrupted: bool = False) -> None:
        trial.state, trial.reason, trial.interrupted = state, reason, interrupted
        trial.ended = None if state == "running" else time.time()
        self.refresh(trial)
        self.context.writer.save_trial(trial)
        if state != "running":
            score = "" if trial.score is None else f", {self.context.objective.metric} {trial.score:.5g}"
            why = f": {reason}" if state in ("failed", "diverged") or (trial.final and state == "stopped") else ""
            self.context.status.lines.append(f"trial {trial.number} {state} at epoch {trial.epochs:.4g}{score}{why}")

    def end(self, trial: Trial, state: State, reason: str) -> None:
        trial.final = True
        self.set_state(trial, state, reason)

    def stop_the_rest(self, reason: str) -> None:
        """At the end of the search, what is still paused counts as stopped. Extending the sweep may promote it."""
        self.context.has_searched = True
        for trial in self.context.writer.trials.values():
            if trial.state not in ("running", "paused"):
                continue
            trial.interrupted = trial.interrupted or trial.state == "running"
            trial.state, trial.ended = "stopped", trial.ended or time.time()
            if trial.number in self.context.outdated:
                trial.reason = "it no longer fits the space's conditions and constraints"
            else:
                trial.reason = "budget.hours was spent" if trial.interrupted else reason
            self.refresh(trial)
            self.context.writer.save_trial(trial)
        self.context.writer.wait()
        found = keys_without_effect(self.context.writer.trials.values())
        self._note_no_effect(found, "trials that differ in it give identical curves")

    def _note_no_effect(self, keys: list[str], evidence: str) -> None:
        for key in (key for key in keys if key not in self.no_effect):
            self.no_effect.append(key)
            text = f"{key} has no effect: {evidence}. Make use of it, or stop searching it."
            if key.startswith("task.") and (name := key.removeprefix("task.")) in TrainSettings.model_fields:
                text += f" The loop reads train.{name}."
            self.context.status.note(text)

    def fail(self, trial: Trial, failure: Failure) -> None:
        trial.traceback = failure.traceback
        self.end(trial, "failed", ("out of memory: " if failure.kind == "memory" else "") + failure.message)
        if failure.kind == "memory":  # a large model is no bug
            return
        if failure.kind == "unreported" and not self.context.ranking():
            raise SettingError(failure.message)
        # The last frame says where it failed. The message may hold a trial's own numbers.
        frames = [line for line in failure.traceback.splitlines() if line.startswith("  File ")]
        cause = frames[-1] if frames else failure.message
        self._failures[cause] += 1
        if trial.values == self.config.baseline:
            self._baseline_failure = cause
        limit = SAME_FAILURES if cause == self._baseline_failure else SAME_FAILURES_WITHOUT_BASELINE
        # Quick failures come back first. While others are getting scores, they are only a bad region.
        hopeless = cause == self._baseline_failure or not any(
            one.curve or (one.protected and one.state == "running") for one in self.current()
        )
        if self._failures[cause] >= limit and hopeless and not self.context.ranking():
            if failure.kind == "setting":
                raise SettingError(failure.message)
            count = self._failures[cause]
            raise SweepError(f"{failure.traceback}\n{count} trials failed alike, and none completed: {failure.message}")


def earlier_summaries(config: Config) -> list[TrialSummary]:
    """The trials of the sweep that `warm_start` names, under negative numbers."""
    if config.settings.warm_start is None:
        return []
    folder = SweepFolder(Location(config.settings.warm_start))
    manifest = folder.require_manifest()
    if not set(manifest["search"]) & set(config.space.keys):
        raise SettingError(f"warm_start={folder.root} would have no effect: it searched none of this sweep's keys.")
    objectives = tuple(Objective(**objective) for objective in manifest["objective"])
    if len(objectives) != len(config.settings.objective):
        raise SettingError(f"warm_start={folder.root} has {len(objectives)} objectives, unlike this sweep.")
    summaries = []
    for trial in folder.read_trials() if "facts" in manifest else ():
        summary = TrialSummary(-1 - trial.number, config.baseline | trial.values)
        ProgressScale(manifest["facts"], manifest["folds"]).update(summary, trial, objectives)
        if trial.state != "running":
            summaries.append(summary)
    return summaries
