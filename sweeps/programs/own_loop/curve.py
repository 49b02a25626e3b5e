"""One run's reports: keeping them, passing them to the driver, and asking at each rung whether to go on."""

import itertools
import json
import math
import time
from pathlib import Path
from typing import Any

from sweeps.results.ruler import COUNTERS, Ruler, position
from trainables.settings import Objective
from trainables.training.history import Report
from trainables.training.spec import Callbacks

REPORTS_FILE = "reports.jsonl"
ENDED = "ended"
"""The file's last line once the run has reached its end."""
HELD_FILE = "reports.held"
"""It exists while reports have been heard that are not yet in the file."""
LOST = ("lost", "a report was lost as the run was cut off")


class Curve:
    """`halted` is the state and reason, once the run should go no further. If it is `LOST`, it must start afresh.

    Progress is in the baseline's reports, of which a full run has `length`. The `ruler` converts epochs or steps.

    A script may get a little past its rung before it ends. Those reports are kept in the file, since its checkpoint
    holds that progress, and the driver hears them when the trial resumes.
    """

    def __init__(
        self,
        folder: Path,
        objective: Objective,
        callbacks: Callbacks,
        ruler: Ruler | None = None,
        length: int | None = None,
    ) -> None:
        self._file = folder / REPORTS_FILE
        self._held_file = folder / HELD_FILE
        self._objective = objective
        self._callbacks = callbacks
        self._ruler = ruler
        self._length = length
        self.reports, self.has_ended = read_reports(folder)
        self.halted: tuple[str, str] | None = LOST if self._held_file.exists() else None
        self.source: str | None = None
        self.resumes_exactly = True
        self._resumed_after = self.reports[-1]["metrics"] if self.reports else None
        self._started = time.time() - (self.reports[-1]["seconds"] if self.reports else 0)
        self._sent = 0
        self._file.write_text("".join(f"{json.dumps(report)}\n" for report in self.reports), encoding="utf-8")
        if self.has_ended:
            self._append(ENDED)

    def hold(self) -> None:
        """Note that reports are waiting for their source to be chosen. A run that is cut off now has lost them."""
        self._held_file.touch()

    def begin(self, source: str) -> None:
        """Note where the reports come from."""
        self.source = source
        self._held_file.unlink(missing_ok=True)

    def add(self, numbers: dict[str, float], heard_at: float) -> None:
        """Take in numbers that hold the objective, and that were heard at this Unix time."""
        if self.halted == LOST or self._is_repeated(numbers):
            return
        if self._resumed_after is not None and self._skips_a_report(numbers):
            self.halted = LOST
            return
        self._resumed_after = None
        metrics = {name: value for name, value in numbers.items() if math.isfinite(value)}
        scores = [self.reports[-1]["score"] if self.reports else None, metrics.get(self._objective.metric)]
        score = min((one for one in scores if one is not None), key=self._objective.cost, default=None)
        place = position(self._ruler, metrics, self.reports[-1] if self.reports else None)
        report = Report(
            step=len(self.reports) + 1,
            epoch=place,
            examples=place,
            seconds=heard_at - self._started,
            time=heard_at,
            metrics=metrics,
            score=score,
            warm=True,
        )
        self.reports.append(report)
        self._append(report)

    def _is_repeated(self, numbers: dict[str, float]) -> bool:
        """A script whose checkpoint is older than its last report makes that report again. Its counter shows that."""
        if (last := self._resumed_after) is None:
            return False
        counters = [name for name in COUNTERS if name in last and name in numbers]
        return bool(counters) and [numbers[name] for name in counters] <= [last[name] for name in counters]

    def _skips_a_report(self, numbers: dict[str, float]) -> bool:
        """Whether a resumed run's counter has leapt further than ever before. It was cut off after it had saved."""
        for name in COUNTERS:
            counts = [report["metrics"].get(name, math.nan) for report in self.reports]
            # After a single report, the only leap known is that from the start. An epoch may count from 0.
            leaps = [later - earlier for earlier, later in itertools.pairwise(counts)] or [counts[0] or 1]
            if min(leaps) > 0 and numbers.get(name, math.nan) - counts[-1] > 1.5 * max(leaps):
                return True
        return False

    def _reaches_rung(self, start: int, end: int) -> bool:
        """Whether a rung lies after the first `start` reports, and within the first `end`."""
        before, after = (self.reports[count - 1]["examples"] if count else 0 for count in (start, end))
        return any(before < pause <= after for pause in self._callbacks.pauses)

    @property
    def is_at_rung(self) -> bool:
        """Whether `send` will wait for the driver."""
        return self._reaches_rung(self._sent, len(self.reports))

    def send(self) -> bool:
        """Pass the new reports on. Returns whether the run goes on."""
        callbacks = self._callbacks
        while self._sent < len(self.reports) and not self.halted:
            report = self.reports[self._sent]
            self._sent += 1
            callbacks.report([report])
            if self._reaches_rung(self._sent - 1, self._sent):
                if self._objective.metric not in report["metrics"]:
                    self.halted = self._diverged()
                elif not callbacks.go_on():
                    self.halted = "paused", "paused by the stopping rule"
        if not (self.halted or self.has_ended) and callbacks.deadline and time.time() >= callbacks.deadline:
            self.halted = "paused", "budget.hours was spent"
        return not self.halted

    def end(self) -> None:
        """Note that the run has reached its end. One that resumed only to end early has lost its last report."""
        if self._resumed_after is not None and self.reports[-1]["examples"] != self._length:
            self.halted = LOST
        if self.halted == LOST:
            return
        self.has_ended = True
        self._append(ENDED)

    def result(self) -> dict[str, Any]:
        """A run's record. Its score and metrics are those of its best report."""
        metric = self._objective.metric
        sent = self.reports[: self._sent]
        state, reason = self.halted or ("complete", "ran to its end")
        if state == "complete" and metric not in sent[-1]["metrics"]:
            state, reason = self._diverged()
        record: dict[str, Any] = {"state": state, "reason": reason, "weights": None}
        record |= {"source": self.source, "resumes_exactly": self.resumes_exactly}
        record |= {"score": None, "metrics": {}, "best_epoch": None}
        if sent and (score := sent[-1]["score"]) is not None:
            best = next(report for report in sent if report["score"] == score)
            metrics = {"seconds": sent[-1]["seconds"]} | best["metrics"]
            record |= {"score": score, "metrics": metrics, "best_epoch": best["epoch"]}
        return record

    def _diverged(self) -> tuple[str, str]:
        return "diverged", f"{self._objective.metric} was not finite in report {self._sent}"

    def _append(self, line: Report | str) -> None:
        with open(self._file, "a", encoding="utf-8") as file:
            print(json.dumps(line), file=file)


def read_reports(folder: Path) -> tuple[list[Report], bool]:
    """The reports of earlier jobs of this run, and whether it reached its end. A kill may have cut the last line."""
    file = folder / REPORTS_FILE
    lines = list(map(json.loads, file.read_text(encoding="utf-8").split("\n")[:-1])) if file.exists() else []
    return [line for line in lines if line != ENDED], ENDED in lines
