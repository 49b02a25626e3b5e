"""One run's reports: keeping them, passing them to the driver, and asking at each rung whether to go on."""

import json
import math
import time
from pathlib import Path
from typing import Any

from trainables.settings import Objective
from trainables.training.history import Report
from trainables.training.spec import Callbacks

REPORTS_FILE = "reports.jsonl"
ENDED = "ended"
"""The file's last line once the run has reached its end."""
COUNTERS = ("step", "epoch")


class Curve:
    """Progress is counted in reports. `halted` is the state and reason, once the run should go no further.

    A script may get a little past its rung before it ends. Those reports are kept in the file, since its checkpoint
    holds that progress, and the driver hears them when the trial resumes.
    """

    def __init__(self, folder: Path, objective: Objective, callbacks: Callbacks) -> None:
        self._file, self._objective, self._callbacks = folder / REPORTS_FILE, objective, callbacks
        self.reports, self.has_ended = read_reports(folder)
        self.halted: tuple[str, str] | None = None
        self._resumed_after = self.reports[-1]["metrics"] if self.reports else None
        self._started = time.monotonic() - (self.reports[-1]["seconds"] if self.reports else 0)
        self._sent = 0
        self._file.write_text("".join(f"{json.dumps(report)}\n" for report in self.reports), encoding="utf-8")
        if self.has_ended:
            self.end()

    def add(self, numbers: dict[str, float]) -> None:
        """Take in numbers that hold the objective."""
        if self._is_repeated(numbers):
            return
        metrics = {name: value for name, value in numbers.items() if math.isfinite(value)}
        scores = [self.reports[-1]["score"] if self.reports else None, metrics.get(self._objective.metric)]
        score = min((one for one in scores if one is not None), key=self._objective.cost, default=None)
        count, seconds = len(self.reports) + 1, time.monotonic() - self._started
        report = Report(
            step=count, epoch=count, examples=count, seconds=seconds, time=time.time(), metrics=metrics, score=score,
            warm=True,
        )  # fmt: skip
        self.reports.append(report)
        self._append(report)

    def _is_repeated(self, numbers: dict[str, float]) -> bool:
        """A script whose checkpoint is older than its last report makes that report again. Its counter shows that."""
        if (last := self._resumed_after) is None:
            return False
        counters = [name for name in reversed(COUNTERS) if name in last and name in numbers]
        if counters and [numbers[name] for name in counters] <= [last[name] for name in counters]:
            return True
        self._resumed_after = None
        return False

    @property
    def is_at_rung(self) -> bool:
        """Whether `send` will wait for the driver."""
        return any(self._sent < pause <= len(self.reports) for pause in self._callbacks.pauses)

    def send(self) -> bool:
        """Pass the new reports on. Returns whether the run goes on."""
        callbacks = self._callbacks
        while self._sent < len(self.reports) and not self.halted:
            report = self.reports[self._sent]
            self._sent += 1
            callbacks.report([report])
            if self._sent in callbacks.pauses:
                if self._objective.metric not in report["metrics"]:
                    self.halted = self._diverged()
                elif not callbacks.go_on():
                    self.halted = "paused", "paused by the stopping rule"
        if not (self.halted or self.has_ended) and callbacks.deadline and time.time() >= callbacks.deadline:
            self.halted = "paused", "budget.hours was spent"
        return not self.halted

    def end(self) -> None:
        self.has_ended = True
        self._append(ENDED)

    def result(self) -> dict[str, Any]:
        """A run's record. Its score and metrics are those of its best report."""
        metric, sent = self._objective.metric, self.reports[: self._sent]
        state, reason = self.halted or ("complete", "ran to its end")
        if state == "complete" and metric not in sent[-1]["metrics"]:
            state, reason = self._diverged()
        record: dict[str, Any] = {"state": state, "reason": reason, "weights": None}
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
