"""Who decides which trials go on: one of our rules, a Tune scheduler that the user names, or nobody."""

from collections.abc import Callable
from typing import Literal, Protocol

from sweeps.results.trial import Trial
from sweeps.search.curves import TrialSummary
from sweeps.search.stopping.rule import Choice, Summaries

Decision = Literal["CONTINUE", "PAUSE", "STOP"]
"""These are the values of Tune's own decisions."""


class Stopping(Protocol):
    """All that the search asks about stopping. Progress and the `budget` are in the baseline's full trainings.

    Our rules are in `sweeps.search.stopping`, and the adapter for Tune's in `sweeps.cluster.tune.named`.
    """

    starts_given: bool
    """Whether hand-picked trials start, beside the baseline."""
    trial_limit: int | None
    """The setting `trials`, which steering may change."""

    @property
    def expected_share(self) -> float:
        """Roughly how much of a full training a trial costs."""

    def takes_up(self, trial: Trial, summary: TrialSummary) -> bool:
        """Whether a halted trial goes on without being chosen."""

    def choose(self, summaries: Summaries, budget: float | None, can_start: bool) -> Choice:
        """Pick the work for a free slot."""

    def pauses(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> list[float]:
        """List the progress values ahead of a trial at which it must wait for a decision."""

    def decide(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> Decision:
        """Decide on a trial that has saved itself and waits."""

    def hopeless(self, summaries: Summaries, budget: float | None) -> list[int]:
        """List the halted trials that will not be resumed, worst first."""


class ToTheEnd:
    """Trains the trial for which `is_wanted` holds to its end, and no other."""

    starts_given = False
    trial_limit: int | None = None
    expected_share = 1.0

    def __init__(self, is_wanted: Callable[[Trial], bool]) -> None:
        self._is_wanted = is_wanted

    def takes_up(self, trial: Trial, summary: TrialSummary) -> bool:
        return self._is_wanted(trial)

    def choose(self, summaries: Summaries, budget: float | None, can_start: bool) -> None:
        return None

    def pauses(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> list[float]:
        return []

    def decide(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> Decision:
        return "CONTINUE"

    def hopeless(self, summaries: Summaries, budget: float | None) -> list[int]:
        return []
