"""The search stage under a Tune scheduler that the user names, such as Tune's own ASHA or HyperBand.

That scheduler decides which trials stop, pause and go on. This stage only starts new ones, within the budget.
"""

import math

from sweeps.results.trial import Trial
from sweeps.stages.context import has_passed
from sweeps.stages.search import Search


class ScheduledSearch(Search):
    _finishing: Trial | None = None

    def run(self) -> None:
        stopping = self.settings.stopping
        self.context.search(self, named_scheduler=True)
        self._finish_the_leader()
        self._finish(f"left paused by {stopping.scheduler_name}")

    def pauses(self, trial: Trial) -> list[float]:
        """The scheduler is asked at each of the baseline's validations, and at that spacing beyond its length."""
        summary, marks = self.trials.summaries[trial.number], self.scale.marks()
        if summary.protected or trial is self._finishing:
            return []
        repeated = [whole + mark for whole in range(math.ceil(summary.length)) for mark in (*marks, 1.0)]
        return [mark for mark in repeated if summary.progress + 1e-9 < mark < summary.length - 1e-9]

    def goes_on(self, trial: Trial) -> bool:
        return True

    def _is_unfinished(self, trial: Trial) -> bool:
        """A new scheduler does not know whom the last one had paused, so those trials enter it again."""
        return super()._is_unfinished(trial) or (trial.state == "paused" and trial.number not in self.context.outdated)

    def _choose(self) -> str | None:
        summaries, limit, budget = self.trials.current(), self.settings.trial_limit, self._budget()
        if self.trials.used_up or self._finishing or (limit and len(summaries) >= limit):
            return None
        # The scheduler may take any running or paused trial to its end, so the budget is held for that.
        held = sum(one.length if one.state in ("running", "paused") else one.progress for one in summaries)
        return "new" if budget is None or held + 1 <= budget + 1e-9 else None

    def _hopeless(self) -> list[int]:
        return [summary.number for summary in self.trials.current() if summary.state == "stopped"]

    def _finish_the_leader(self) -> None:
        """Only a complete trial can win, and a scheduler whose `max_t` is too low lets none complete."""
        others = [summary for summary in self.trials.current() if not summary.protected]
        halted = [summary for summary in others if summary.state in ("paused", "stopped") and summary.curve]
        if not halted or any(summary.state == "complete" for summary in others) or has_passed(self.deadline):
            return
        leader = min(halted, key=lambda summary: (-summary.progress, summary.curve[-1][1]))
        self.context.status.note(
            f"{self.settings.stopping.scheduler_name} let no trial finish, so trial {leader.number}, its leader, is "
            "trained to the end. Its max_t should be at least the number of validations in a run."
        )
        self._finishing = self.context.writer.trials[leader.number]
        self._unfinished.append(self._finishing)
        self.context.pool.tune(self)
