"""Who decides which trials go on: one of our rules, a Tune scheduler that the user names, or nobody."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from sweeps.config.settings import StoppingSettings, SweepSettings
from sweeps.results.trial import Trial
from sweeps.scheduling.progress import ProgressScale
from sweeps.search.curves import TrialSummary
from sweeps.search.stopping.rule import StoppingRule

Summaries = Sequence[TrialSummary]


class Stopping(Protocol):
    """What the search asks. Progress and the `budget` are in the baseline's full trainings."""

    by_tune: bool
    """Whether a scheduler of Tune's halts the trials, and not `goes_on`."""
    starts_given: bool
    """Whether hand-picked trials start, beside the baseline."""
    expected_share: float
    """Roughly how much of a full training a trial costs."""

    def takes_up(self, trial: Trial, summary: TrialSummary) -> bool:
        """Whether a halted trial goes on without being chosen."""

    def choose(self, summaries: Summaries, budget: float | None, can_start: bool) -> int | str | None:
        """The number of a trial to resume, "new" for a new one, or None to leave the slot idle."""

    def pauses(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> list[float]:
        """The progress values ahead of a trial at which it is judged."""

    def goes_on(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> bool:
        """Whether a trial that has reached a pause trains on."""

    def hopeless(self, summaries: Summaries, budget: float | None) -> list[int]:
        """The halted trials that will not be resumed, worst first."""

    def set_trial_limit(self, limit: int | None) -> None:
        """Steering has changed `trials`."""


def _was_cut_off_or_picked(trial: Trial, summary: TrialSummary) -> bool:
    """Whether the end of a command halted a trial, or the user hand-picked it after a rule had halted it."""
    return trial.interrupted or (summary.protected and not trial.final)


class OwnRule:
    """`stopping.rule`. Trials that cannot be paused are only ever stopped."""

    by_tune = False
    starts_given = True

    def __init__(self, settings: SweepSettings, scale: ProgressScale, slots: int, can_pause: bool) -> None:
        stopping = settings.stopping if len(settings.objective) == 1 else StoppingSettings(rule="none")
        if stopping.rule == "halving" and not can_pause:
            stopping = stopping.model_copy(update={"rule": "asha"})
        self.name = stopping.rule
        self._can_pause = can_pause
        self._rule = StoppingRule(
            stopping,
            marks=scale.marks(),
            earliest=scale.earliest(stopping.grace_epochs),
            trial_limit=settings.trial_limit,
            must_complete=max(1, settings.finalists),
            slots=slots,
        )
        self.expected_share = 0.3 if self._rule.rungs else 1.0

    def takes_up(self, trial: Trial, summary: TrialSummary) -> bool:
        return _was_cut_off_or_picked(trial, summary)

    def choose(self, summaries: Summaries, budget: float | None, can_start: bool) -> int | str | None:
        if not self._can_pause:
            # The rule may resume a stopped trial, but never a failed one.
            summaries = [replace(one, state="failed") if one.state == "stopped" else one for one in summaries]
        return self._rule.next(summaries, budget, can_start)

    def pauses(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> list[float]:
        return self._rule.pauses(summary, summaries, budget)

    def goes_on(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> bool:
        return self._rule.goes_on(summary, summaries, budget)

    def hopeless(self, summaries: Summaries, budget: float | None) -> list[int]:
        return self._rule.hopeless(summaries, budget)

    def set_trial_limit(self, limit: int | None) -> None:
        self._rule.set_trial_limit(limit)


class TuneScheduler:
    """`stopping._target_`. The scheduler halts and resumes trials, so this only starts new ones, within the budget."""

    by_tune = True
    starts_given = True
    expected_share = 1.0

    def __init__(self, settings: SweepSettings, scale: ProgressScale) -> None:
        self._marks = scale.marks()
        self._limit = settings.trial_limit

    def takes_up(self, trial: Trial, summary: TrialSummary) -> bool:
        """A new scheduler does not know whom the last one had paused, so those trials enter it again."""
        return _was_cut_off_or_picked(trial, summary) or trial.state == "paused"

    def choose(self, summaries: Summaries, budget: float | None, can_start: bool) -> str | None:
        if not can_start or (self._limit and len(summaries) >= self._limit):
            return None
        # The scheduler may take any running or paused trial to its end, so the budget is held for that.
        held = sum(one.length if one.state in ("running", "paused") else one.progress for one in summaries)
        return "new" if budget is None or held + 1 <= budget + 1e-9 else None

    def pauses(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> list[float]:
        """The scheduler is asked at each of the baseline's validations, and at that spacing beyond its length."""
        if summary.protected:
            return []
        repeated = [whole + mark for whole in range(math.ceil(summary.length)) for mark in (*self._marks, 1.0)]
        return [mark for mark in repeated if summary.progress + 1e-9 < mark < summary.length - 1e-9]

    def goes_on(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> bool:
        return True

    def hopeless(self, summaries: Summaries, budget: float | None) -> list[int]:
        return [summary.number for summary in summaries if summary.state == "stopped"]

    def set_trial_limit(self, limit: int | None) -> None:
        self._limit = limit


class ToTheEnd:
    """Trains the trial for which `is_wanted` holds to its end, and no other."""

    by_tune = False
    starts_given = False
    expected_share = 1.0

    def __init__(self, is_wanted: Callable[[Trial], bool]) -> None:
        self._is_wanted = is_wanted

    def takes_up(self, trial: Trial, summary: TrialSummary) -> bool:
        return self._is_wanted(trial)

    def choose(self, summaries: Summaries, budget: float | None, can_start: bool) -> None:
        return None

    def pauses(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> list[float]:
        return []

    def goes_on(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> bool:
        return True

    def hopeless(self, summaries: Summaries, budget: float | None) -> list[int]:
        return []

    def set_trial_limit(self, limit: int | None) -> None:
        pass
