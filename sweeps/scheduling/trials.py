"""The trials of a sweep: starting them, and recording how they end."""

import itertools
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from search_spaces import SpaceError
from sweeps.config.checked import Config
from sweeps.errors import SweepError
from sweeps.protocol import Failure
from sweeps.results.folder import SweepFolder
from sweeps.results.standings import Standings
from sweeps.results.trial import State, Trial
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.costs import MOST_MISSES, CostLimits, Measurement
from sweeps.scheduling.progress import ProgressScale
from sweeps.scheduling.status import Line, Status
from sweeps.scheduling.steering import Steering
from sweeps.search.curves import TrialSummary
from sweeps.search.samplers.sampler import sampler_for
from trainables.errors import SettingError
from trainables.settings import Objective
from trainables.storage import Location
from trainables.training.history import Report, Updates
from trainables.training.settings import TrainSettings

SAME_FAILURES = 3
"""This many trials failing alike, the baseline among them, while none has completed, are taken for a bug."""
SAME_FAILURES_WITHOUT_BASELINE = 10
COMPARED = 60
"""Only the first trials are compared, since the pairs grow with the square of their number."""


def read_standings(config: Config, writer: ResultsWriter, costs: CostLimits) -> Standings:
    """The standings of a sweep's trials, in which those that no longer fit the space cannot win."""
    trials = writer.trials.values()
    outdated = frozenset(one.number for one in trials if not (config.admits(one.values) and costs.allows(one.values)))
    return Standings(writer.trials, config.settings.objective, config.baseline, outdated)


class Trials:
    """Keeps each trial's record in step with its summary, which is what the sampler and the stopping rule see."""

    def __init__(
        self, steering: Steering, writer: ResultsWriter, status: Status, standings: Standings, costs: CostLimits
    ) -> None:
        self.steering = steering
        self.config = steering.config
        self.standings = standings
        self.costs = costs
        self.scale = ProgressScale.of(writer.manifest["facts"], self.config.settings.folds.count)
        self.sampler = sampler_for(self.config, costs.allows)
        self.earlier = earlier_summaries(self.config)
        self.summaries: dict[int, TrialSummary] = {}
        self.used_up = False
        self.no_effect: list[str] = []
        self._writer = writer
        self._status = status
        self._revision = steering.revision
        self._suggested: dict[str, Any] | None = None  # a point that waits for its costs
        self._grown: set[int] = set()
        self._failures: Counter[str] = Counter()
        self._baseline_failure: str | None = None

        unread = self.config.program.unread_keys(self.config.space.keys)
        self._note_no_effect(unread, "nothing in the task's code reads it")
        self._delete_unrecorded()
        for trial in writer.trials.values():
            self.refresh(trial)
        if count := len(standings.outdated):
            status.note(f"{count} earlier trials no longer fit the space's conditions, and cannot win.")

    def _delete_unrecorded(self) -> None:
        """A kill can come between a trial's start and its first record. The next trial of that number starts clean."""
        folder = self._writer.folder
        last = max(self._writer.trials, default=-1)
        for number in folder.trial_numbers():
            if number > last:
                folder.trial(number).delete()

    def follow_steering(self) -> bool:
        """Take up what the user has steered since the last call. Returns whether there was anything."""
        if self._revision == self.steering.revision:
            return False
        self._revision = self.steering.revision
        self.config = self.steering.config
        self.sampler = sampler_for(self.config, self.costs.allows)
        self.used_up = False
        self.costs.misses = 0
        self._suggested = None
        for trial in self._writer.trials.values():
            self.refresh(trial).protected = self._is_given(trial)
        return True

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
        self._writer.save_trial(trial, now=False)

    def log(self, trial: Trial, updates: Updates) -> None:
        trial.runs[-1].log(updates)
        self._writer.save_trial(trial, now=False)

    def current(self) -> list[TrialSummary]:
        for number in list(self._grown):
            self.refresh(self._writer.trials[number])
        return list(self.summaries.values())

    def refresh(self, trial: Trial) -> TrialSummary:
        self._grown.discard(trial.number)
        outdated = trial.number in self.standings.outdated
        if trial.number not in self.summaries:
            length = 1.0 if outdated else self._length(trial)
            protected = self._is_given(trial)
            self.summaries[trial.number] = TrialSummary(trial.number, trial.values, length=length, protected=protected)
        summary = self.summaries[trial.number]
        self.scale.update(summary, trial, self.config.settings.objective)
        if outdated:
            # so that it is neither resumed nor counted as complete
            summary.state = "failed"
            summary.costs = None
        elif trial.state == "complete":
            status = self._status
            status.leader = min(trial, status.leader or trial, key=self.standings.rank)
        return summary

    def _length(self, trial: Trial) -> float:
        """What the trial costs in full, in the baseline's full trainings."""
        if self.scale.folds > 1:
            return 1.0  # each fold counts as one of the baseline's
        config = self.config
        facts = self._writer.manifest["facts"]
        return config.program.relative_length(config.recipe(trial.values), config.recipe(config.baseline), facts)

    def _next_values(self) -> dict[str, Any] | None:
        """The baseline and the hand-picked trials, and then the sampler's choice; None once the space is used up."""
        if (given := self.next_given()) is not None:
            return given
        if self.costs.misses >= MOST_MISSES:
            self._refuse_if_nothing_fits()
            self._status.note(f"No more trials are started: {MOST_MISSES} points in a row cost too much.")
            return None
        if self._suggested is None or not self.costs.allows(self._suggested):
            number = max(self.summaries, default=-1) + 1
            try:
                self._suggested = self.sampler.suggest(number, [*self.earlier, *self.current()])
            except SpaceError:
                self._refuse_if_nothing_fits()
                raise
            if self._suggested is None:
                self._refuse_if_nothing_fits()
        return self._suggested

    def _refuse_if_nothing_fits(self) -> None:
        """End a search that has no point left, if the limits on costs have ruled out all so far."""
        if self.costs.names and self.summaries.keys() <= self.standings.outdated:
            raise self.costs.nothing_fits() from None

    def measurement(self) -> Measurement | None:
        """What must run before the next trial can start, if the constraints name a cost that is not yet known."""
        values = self._next_values() if self.costs.names else None
        if values is None or not self.costs.needs_measuring(values):
            return None
        return Measurement(self.costs, values, is_picked=values in self.config.picks)

    def start(self) -> Trial | None:
        values = self._next_values()
        self._suggested = None
        if values is None:
            self.used_up = True
            if self.config.space.keys and self.costs.misses < MOST_MISSES:
                self._status.note(f"The space is used up: it has no point beyond these {len(self.summaries)}.")
            return None
        trial = Trial(max(self.summaries, default=-1) + 1, values)
        self.set_state(trial, "running")
        return trial

    def set_state(self, trial: Trial, state: State, reason: str = "", interrupted: bool = False) -> None:
        trial.state = state
        trial.reason = reason
        trial.interrupted = interrupted
        trial.ended = None if state == "running" else time.time()
        self.refresh(trial)
        self._writer.save_trial(trial)
        if state != "running":
            score = "" if trial.score is None else f", {self.standings.objectives[0].metric} {trial.score:.5g}"
            why = f": {reason}" if state in ("failed", "diverged") or (trial.final and state == "stopped") else ""
            text = f"trial {trial.number} {state} at epoch {trial.epochs:.4g}{score}{why}"
            self._status.lines.append(Line(text, "failure" if state == "failed" else "trial"))

    def end(self, trial: Trial, state: State, reason: str) -> None:
        trial.final = True
        self.set_state(trial, state, reason)

    def stop_the_rest(self, reason: str) -> None:
        """At the end of the search, what is still paused counts as stopped. Extending the sweep may promote it."""
        self.follow_steering()
        self.steering.is_search_over = True
        for trial in self._writer.trials.values():
            if trial.state not in ("running", "paused"):
                continue
            trial.interrupted = trial.interrupted or trial.state == "running"
            trial.state = "stopped"
            trial.ended = trial.ended or time.time()
            if trial.number in self.standings.outdated:
                trial.reason = "it no longer fits the space's conditions and constraints"
            else:
                trial.reason = "budget.hours was spent" if trial.interrupted else reason
            self.refresh(trial)
            self._writer.save_trial(trial)
        self._writer.wait()
        # Among the numbers of a loop of the user's own, any but the objectives may be a timing.
        metrics = None if self.config.program.holds_model else [one.metric for one in self.config.settings.objective]
        found = keys_without_effect(self._writer.trials.values(), metrics)
        self._note_no_effect(found, "trials that differ in it give identical curves")

    def _note_no_effect(self, keys: list[str], evidence: str) -> None:
        for key in keys:
            if key in self.no_effect:
                continue
            self.no_effect.append(key)
            text = f"{key} has no effect: {evidence}. Make use of it, or stop searching it."
            if key.startswith("task.") and (name := key.removeprefix("task.")) in TrainSettings.model_fields:
                text += f" The loop reads train.{name}."
            self._status.note(text)

    def fail(self, trial: Trial, failure: Failure) -> None:
        trial.traceback = failure.traceback
        self.end(trial, "failed", ("out of memory: " if failure.kind == "memory" else "") + failure.message)
        if failure.kind == "memory":  # a large model is no bug
            return
        if failure.kind == "unreported" and not self.standings.ranking():
            raise SettingError(failure.message)
        # The last frame says where it failed. The message may hold a trial's own numbers.
        frames = [line for line in failure.traceback.splitlines() if line.startswith("  File ")]
        cause = frames[-1] if frames else failure.message
        self._failures[cause] += 1
        if trial.values == self.config.baseline and not self.config.arm:  # an arm's may lie in a bad region
            self._baseline_failure = cause
        limit = SAME_FAILURES if cause == self._baseline_failure else SAME_FAILURES_WITHOUT_BASELINE
        # Quick failures come back first. While others are getting scores, they are only a bad region.
        hopeless = cause == self._baseline_failure or not any(
            one.curve or (one.protected and one.state == "running") for one in self.current()
        )
        if self._failures[cause] >= limit and hopeless and not self.standings.ranking():
            if failure.kind == "setting":
                raise SettingError(failure.message)
            count = self._failures[cause]
            raise SweepError(f"{count} trials failed alike, and none completed: {failure.message}", failure.traceback)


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
    if "facts" not in manifest:
        return []
    summaries = []
    for trial in folder.read_trials():
        summary = TrialSummary(-1 - trial.number, config.baseline | trial.values)
        ProgressScale.of(manifest["facts"], manifest["folds"]).update(summary, trial, objectives)
        if trial.state != "running":
            summaries.append(summary)
    return summaries


def keys_without_effect(trials: Iterable[Trial], metrics: list[str] | None = None) -> list[str]:
    """The keys in which two complete trials with identical curves differ. With `metrics`, only those are compared.

    All trials share one seed, so equal settings give equal curves. A key is cleared by any two trials that differ in
    it alone and do give different curves, since it then matters in a part of its range.
    """
    measured = [(trial, _curve(trial, metrics)) for trial in itertools.islice(trials, COMPARED) if trial.runs]
    complete = [curve for trial, curve in measured if trial.state == "complete"]
    are_all_alike = all(curve == complete[0] for curve in complete)
    suspected: set[str] = set()
    cleared: set[str] = set()
    for (first, first_curve), (second, second_curve) in itertools.combinations(measured, 2):
        differing = {key for key, value in first.values.items() if second.values.get(key, value) != value}
        both_complete = first.state == second.state == "complete"
        if both_complete and first_curve == second_curve:
            # Two flat curves of a coarse score, such as an accuracy at chance, are equal by accident.
            is_telling = are_all_alike or any(point != first_curve[0] for point in first_curve)
            if is_telling or _curve(first) == _curve(second):
                suspected |= differing
        elif len(differing) == 1 and first.values.keys() == second.values.keys():
            shared = min(len(first_curve), len(second_curve))
            if both_complete or first_curve[:shared] != second_curve[:shared]:
                cleared |= differing
    return sorted(suspected - cleared)


def _curve(trial: Trial, only: list[str] | None = None) -> list[dict[str, float]]:
    """Every loss and score of every validation, and the model's size. Timings differ between any two runs."""
    curve = [
        {name: value for name, value in report["metrics"].items() if not name.startswith("speed/")}
        for run in trial.runs
        for report in run.history
    ]
    if only is not None:
        return [{name: point[name] for name in only if name in point and name != "seconds"} for point in curve]
    if trial.state == "complete":
        metrics = trial.metrics()
        curve.append({name: metrics[name] for name in ("parameters", "nonzeros") if name in metrics})
    return curve
