"""A trial's record, `trials/NNNN/trial.json`."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sweeps.results.records import Rerun, RunRecord
from trainables.training.history import Report, Updates

State = Literal["running", "paused", "complete", "stopped", "diverged", "failed"]


@dataclass
class Run:
    """One fold of a trial, or one pruning level. `result` is there once it has ended."""

    history: list[Report] = field(default_factory=list)
    result: RunRecord | None = None
    updates: list[Updates] = field(default_factory=list)

    def extend(self, reports: Sequence[Report]) -> None:
        """A resumed run tells its history again. What is recorded stays as it is, so every step appears once."""
        for report in reports:
            if not self.history or report["step"] > self.history[-1]["step"]:
                self.history.append(report)

    def log(self, updates: Updates) -> None:
        """Add a point to the training curve, unless a run that resumed has come by that step before."""
        if not self.updates or updates["step"] > self.updates[-1]["step"]:
            self.updates.append(updates)

    @property
    def complete(self) -> bool:
        return self.result is not None and self.result["state"] == "complete"

    @property
    def score(self) -> float | None:
        if self.result is not None:
            return self.result["score"]
        return self.history[-1]["score"] if self.history else None

    @property
    def weights(self) -> str:
        """The file name of a complete run's best checkpoint."""
        assert self.result is not None and self.result["weights"] is not None
        return self.result["weights"]

    def last(self, key: Literal["epoch", "seconds"]) -> float:
        return self.history[-1][key] if self.history else 0


@dataclass
class Trial:
    """`values` are the active searched settings. `reruns` holds scores by seed and fold; None is a failure.

    `readings` holds, in the same way, all that each rerun measured.
    An `interrupted` trial was cut off by the end of the command rather than by the stopping rule, and goes on first.
    A `final` one can never go on. `command` started it, unless its program is a task.
    """

    number: int
    values: dict[str, Any]
    state: State = "running"
    reason: str = ""
    interrupted: bool = False
    final: bool = False
    started: float = field(default_factory=time.time)
    ended: float | None = None
    runs: list[Run] = field(default_factory=list)
    reruns: dict[str, dict[str, float | None]] = field(default_factory=dict)
    readings: dict[str, dict[str, Rerun]] = field(default_factory=dict)
    traceback: str = ""
    command: str = ""

    @property
    def scores(self) -> list[float]:
        """Of the finished folds; before the first has finished, its best so far."""
        counted = [run for run in self.runs if run.complete] or self.runs[:1]
        return [run.score for run in counted if run.score is not None]

    @property
    def score(self) -> float | None:
        if self.state in ("diverged", "failed"):
            return None
        if len(self.runs) == 1:
            return self.runs[0].score
        return statistics.fmean(scores) if (scores := self.scores) else None

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    @property
    def epochs(self) -> float:
        return sum(run.last("epoch") for run in self.runs)

    @property
    def seconds(self) -> float:
        return sum(run.last("seconds") for run in self.runs)

    def metrics(self) -> dict[str, float]:
        """Those of the saved checkpoints, averaged over the finished folds. Costs are summed."""
        each = [run.result["metrics"] for run in self.runs if run.complete and run.result]
        names = [name for name in (each[0] if each else ()) if all(name in metrics for metrics in each)]
        return {
            name: (sum if name in ("seconds", "joules") else statistics.fmean)([metrics[name] for metrics in each])
            for name in names
        }

    def interrupt(self) -> None:
        """Leave it for the next command to go on with."""
        self.state = "paused"
        self.reason = "interrupted"
        self.traceback = ""
        self.interrupted = True
        self.final = False
        self.ended = time.time()

    def stop_for_good(self, reason: str) -> None:
        self.state = "stopped"
        self.reason = reason
        self.interrupted = False
        self.final = True
        self.ended = time.time()

    def to_json(self) -> dict[str, Any]:
        """A copy that another thread can write. It shares only the histories, which grow but never change."""
        reruns = {seed: dict(scores) for seed, scores in self.reruns.items()}
        readings = {seed: dict(folds) for seed, folds in self.readings.items()}
        return vars(self) | {"runs": [dict(vars(run)) for run in self.runs], "reruns": reruns, "readings": readings}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Trial":
        runs = [Run(**run) for run in stored["runs"]]
        return cls(**{name: value for name, value in stored.items() if name != "runs"}, runs=runs)
