"""The rules that judge a trial against those started before it: `asha`, `median` and `none`."""

from abc import abstractmethod
from bisect import bisect_left, insort

from sweeps.search.curves import TrialSummary, is_flat_at
from sweeps.search.stopping.rule import Choice, StoppingRule, Summaries
from sweeps.search.stopping.rungs import RungTable

MEDIAN_NEEDS = 3
"""The median rule stops nobody until a rung has this many earlier results."""


class Cutoff(StoppingRule):
    """Stops a trial that `fails` at a rung. Any running trial may go to the end, so its full cost is set aside."""

    @abstractmethod
    def fails(self, cost: float, earlier: list[float]) -> bool:
        """Judge a cost against the sorted costs that earlier trials had at the same rung."""

    def choose(self, summaries: Summaries, budget: float | None, can_start: bool) -> Choice:
        """Prefer a paused trial that passes, then a new one, then one that is behind but is needed to complete."""
        table = self.table(self.resumable(summaries))
        left = self._left(table, budget)
        behind = self._behind(table)
        paused = _paused(table)
        for trial in (*table.unjudged, *paused):
            if trial.number not in behind and _rest(trial) <= left:
                return trial.number
        may_start = self.limits(table, budget, can_start).starts_left > 0
        running = sum(not trial.protected for trial in table.running)
        missing = max(self.must_complete - table.complete - running, 0)
        if may_start and left >= table.longest * (1 + missing):
            return "new"
        affordable = [trial for trial in paused if _rest(trial) <= left]
        if missing and affordable:
            return affordable[0].number
        return "new" if may_start and left >= table.longest else None

    def pauses(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> list[float]:
        """A trial that is behind is only resumed because more trials must complete, so it is judged no more."""
        ahead = super().pauses(summary, summaries, budget)
        if ahead and summary.curve and summary.number in self._behind(self.table(summaries, asking=summary)):
            return []
        return ahead

    def goes_on(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> bool:
        table = self.table(summaries, asking=summary)
        return summary.number not in self._behind(table) and _rest(summary) <= self._left(table, budget)

    def hopeless(self, summaries: Summaries, budget: float | None) -> list[int]:
        table = self.table(summaries)
        behind = self._behind(table)
        numbers = [trial.number for trial in _paused(table) if trial.number in behind]
        spares = self.must_complete + 2
        return numbers[spares:][::-1]

    def _left(self, table: RungTable, budget: float | None) -> float:
        """The part of the budget that is neither spent nor set aside for running trials."""
        promised = sum(max(_rest(trial), 0) for trial in table.running)
        return self.limits(table, budget).left_after(table.spent + promised)

    def _behind(self, table: RungTable) -> set[int]:
        """Find the paused trials that fail at their rung, against the trials that started before them.

        Nobody fails at a rung by which no trial has begun to learn, since the order there is noise. Nor does a trial
        on the rung's Pareto front.
        """
        behind = set()
        for rung, results, waiting, front in zip(table.rungs, table.results, table.waiting, table.fronts, strict=True):
            if not waiting or is_flat_at(table.trials, rung):
                continue
            judged = {row.number for row in waiting} - front
            earlier: list[float] = []
            for row in results:  # in the order of their numbers
                if row.number in judged and self.fails(row.cost, earlier):
                    behind.add(row.number)
                insort(earlier, row.cost)
        return behind


class Asha(Cutoff):
    """Stops a trial that is not in the best `1 / factor` of itself and the earlier ones."""

    def fails(self, cost: float, earlier: list[float]) -> bool:
        places = max(1, int((len(earlier) + 1) / self.factor))
        return bisect_left(earlier, cost) >= places


class Median(Cutoff):
    """Stops a trial that is worse than the median of the earlier ones."""

    def fails(self, cost: float, earlier: list[float]) -> bool:
        count = len(earlier)
        return count >= MEDIAN_NEEDS and cost > (earlier[(count - 1) // 2] + earlier[count // 2]) / 2


class NoStopping(Cutoff):
    """Stops no trial."""

    def fails(self, cost: float, earlier: list[float]) -> bool:
        return False


def _paused(table: RungTable) -> list[TrialSummary]:
    """The trials that wait at a rung, best first."""
    return [row.trial for waiting in reversed(table.waiting) for row in waiting]


def _rest(trial: TrialSummary) -> float:
    """What it costs to train a trial to its end."""
    return trial.length - trial.progress
