"""Grouping the numbers that a script gives to a logger, often one at a time, into reports."""

import time
from dataclasses import dataclass, field

MOST_METRICS = 200
"""A report keeps this many numbers. Some scripts log one for each layer."""


@dataclass
class Heard:
    """The numbers of one report, and the Unix time at which its objective was heard."""

    numbers: dict[str, float]
    time: float = field(default_factory=time.time)


class LoggedReports:
    """One logger's reports. Each has the objective, the numbers of its step, and the latest of those logged before.

    A report stays open for more numbers until one of its names comes again, or the step changes. `writers` names
    those of the logger's writers that were given the objective.
    """

    def __init__(self, metrics: list[str]) -> None:
        self._metrics = metrics
        self.writers: set[str] = set()
        self._open: Heard | None = None
        self._step: float | None = None
        self._earlier: dict[str, tuple[float, float | None]] = {}  # by name: the number, and its step
        self._leading: set[str] | None = None  # the names that came before the first report

    @property
    def open_report(self) -> Heard | None:
        return self._open

    def add(self, numbers: dict[str, float], step: float | None, writer: str) -> list[Heard]:
        """Take in one call of the logger. Returns the report that this call has closed, if any."""
        numbers = {self._full_name(name, writer): number for name, number in numbers.items()}
        has_objective = self._metrics[0] in numbers
        closed = []
        if self._open and (has_objective or step != self._step or self._repeats(numbers)):
            closed = self.close()
        if self._open:
            self._open.numbers |= self._fitting(numbers, len(self._open.numbers))
        elif has_objective:
            self.writers.add(writer)
            self._begin(numbers, step)
        else:
            self._earlier |= {name: (number, step) for name, number in numbers.items()}
        return closed

    def close(self, older_than_s: float | None = None) -> list[Heard]:
        """Close the open report. With a time, only one that is so old and has all the objectives."""
        report = self._open
        if report is None:
            return []
        is_whole = all(metric in report.numbers or metric == "seconds" for metric in self._metrics)
        if older_than_s is not None and not (is_whole and time.time() - report.time > older_than_s):
            return []
        self._open = None
        return [report]

    def _full_name(self, name: str, writer: str) -> str:
        """`val loss` picks the `loss` of the writer whose folder is `val`."""
        return f"{writer} {name}" if f"{writer} {name}" in self._metrics else name

    def _repeats(self, numbers: dict[str, float]) -> bool:
        assert self._open is not None
        return any(name in self._open.numbers for name in numbers.keys() - {"epoch", "step"}) or any(
            self._open.numbers.get(name, numbers[name]) != numbers[name] for name in numbers.keys() & {"epoch", "step"}
        )

    def _begin(self, numbers: dict[str, float], step: float | None) -> None:
        # Any other name may be one that came too late for the last report, and is not of this one.
        if self._leading is None:
            self._leading = set(self._earlier)
        earlier = {
            name: number
            for name, (number, its_step) in self._earlier.items()
            if name in self._leading or (step is not None and its_step == step)
        }
        self._earlier = {}
        self._step = step
        counter = {} if step is None else {"step": step}
        self._open = Heard(self._fitting(earlier, len(numbers)) | counter | self._fitting(numbers, 0))

    def _fitting(self, numbers: dict[str, float], taken: int) -> dict[str, float]:
        return {
            name: number
            for index, (name, number) in enumerate(numbers.items(), taken)
            if index < MOST_METRICS or name in self._metrics or name in ("epoch", "step")
        }
