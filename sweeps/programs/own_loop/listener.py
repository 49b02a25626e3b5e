"""Hearing a run: choosing the one source whose numbers are its reports, and keeping its output.

A number often reaches several sources, as when a script prints it and gives it to two loggers. The most exact source
that has the objective is the run's voice, and the others are passed over.
"""

import contextlib
import itertools
import math
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sweeps.programs.failures import Unreported
from sweeps.programs.own_loop.arrival import Arrival
from sweeps.programs.own_loop.curve import Curve
from sweeps.programs.own_loop.invocation import WANDB_FILE
from sweeps.programs.own_loop.logged import Heard, LoggedReports
from sweeps.programs.own_loop.printed import MOST_NAMES, REDRAWN, Lines, PrintedReports, without_controls
from sweeps.programs.own_loop.validations import Scores, Validations
from sweeps.redaction import redact
from trainables.errors import nearest
from trainables.own_loop import CANNOT_RESUME

LAST_LINES = 40
LOG_BYTES = 5 * 2**20
HOLD_SECONDS = 1.0
"""A report waits this long for the other numbers of its step, and the first one for a more exact source."""
LOG = "trainables.log"
PRINTED = "printed"
EXACTNESS = {LOG: 3, "trainer": 2, "wandb": 1, "tensorboard": 1, "mlflow": 1, PRINTED: 0}


class Listener:
    """`metrics` are the objectives, and `patterns` has the `pattern` of those that have one.

    `source` is the voice that an earlier run has shown. Until one has, reports wait for as long as a more exact source
    is in use that may yet give the objective. `trainables.log` takes over whenever it gives it.
    """

    def __init__(
        self,
        curve: Curve,
        metrics: list[str],
        log: Path,
        patterns: Mapping[str, str] | None = None,
        source: str | None = None,
    ) -> None:
        self.curve = curve
        self.arrival = Arrival({})
        self.validations: Validations | None = None
        self._metrics = metrics
        self._metric = metrics[0]
        self._log = log
        self._pattern = (patterns or {}).get(self._metric)
        self._only = PRINTED if self._pattern and source != LOG else source
        self._voice: str | None = None
        self._present: set[str] = set()
        self._waiting: dict[str, list[Heard]] = defaultdict(list)
        self._printed = PrintedReports(metrics, patterns or {})
        self._loggers: dict[str, LoggedReports] = defaultdict(lambda: LoggedReports(metrics))
        self._streams: dict[object, Lines] = defaultdict(Lines)
        self._other_ranks = Lines()
        self._last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self._names: dict[str, None] = {}

    def printed(self, stream: object, text: str) -> None:
        self._read(stream, self._streams[stream].add(text))

    def printed_by_others(self, text: str) -> None:
        """Keep what the ranks other than 0 print. It may say why the run crashed."""
        self._keep(self._other_ranks.add(text))

    def told(self, message: dict[str, Any]) -> None:
        """Take in a message of the probe."""
        if message["kind"] == "log":
            self.logged(message["numbers"])
        elif message["kind"] == "present":
            self._present.add(message["source"])
        elif message["kind"] == "numbers":
            self._note_names(list(message["numbers"]))
            source = message["source"]
            logger = self._loggers[source]
            self._offer(source, logger.add(message["numbers"], message["step"], message["writer"]))
            if source == "trainer":  # its reports come whole
                self._offer(source, logger.close())
        else:
            self.arrival.told(message)
            if "file" in message:  # the recorded command names it
                self._log.with_name(WANDB_FILE).write_text(redact(message["file"]), encoding="utf-8")

    def asked(self, message: dict[str, Any]) -> bool:
        """Answer a question of `attach`. All that the run has said before it has been heard."""
        if message["kind"] == "validation" and self.validations:
            return self.validations.told(message, self.scores_since)
        if message["kind"] == "reported":
            return any(self.scores_since(0).values())
        return True

    def scores_since(self, start: float) -> Scores:
        """Return the objective's values from this Unix time on, also those whose source may yet be chosen."""
        made = itertools.takewhile(lambda report: report["time"] >= start, reversed(self.curve.reports))
        heard = defaultdict(list, {source: list(reports) for source, reports in self._waiting.items()})
        heard[self._voice or ""] += [Heard(one["metrics"], one["time"]) for one in made][::-1]
        for source, logger in self._loggers.items():
            if logger.open_report and self._voice in (None, source) and self._only in (None, source):
                heard[source].append(logger.open_report)
        return {
            source: [(one.time, one.numbers.get(self._metric, math.nan)) for one in reports if one.time >= start]
            for source, reports in heard.items()
        }

    def logged(self, numbers: dict[str, float]) -> None:
        """Take in a call of `trainables.log`."""
        if numbers.pop(CANNOT_RESUME, None):
            self.curve.resumes_exactly = False
        self._note_names(list(numbers))
        if self._metric not in numbers:
            return
        heard = Heard(numbers)
        earlier = [Heard(report["metrics"]) for report in self.curve.reports]
        is_first_again = self._voice not in (None, LOG) and len(earlier) == 1 and self._echoes(heard, earlier)
        self._choose(LOG)
        if not is_first_again:
            self._add(heard)

    def returned(self, numbers: dict[str, float]) -> None:
        """Take a function's result as one more report, unless it repeats one."""
        self._note_names(list(numbers))
        known = [report["metrics"].get(self._metric) for report in self.curve.reports]
        if self._metric in numbers and numbers[self._metric] not in known:
            self._add(Heard(numbers))

    def release(self) -> None:
        """Let through the reports that have waited long enough."""
        for source, logger in self._loggers.items():
            self._offer(source, logger.close(older_than_s=HOLD_SECONDS))
        self._settle(is_over=False)

    def close(self) -> None:
        """Take in what is left, once the run has ended."""
        self._keep(self._other_ranks.close())
        for stream, lines in self._streams.items():
            self._read(stream, lines.close())
        self._offer(PRINTED, [Heard(numbers) for numbers in self._printed.close()])
        for source, logger in self._loggers.items():
            self._offer(source, logger.close())
        self._settle(is_over=True)
        if self._voice or self._only in (None, PRINTED):
            self._refuse_doubt(self._voice or PRINTED)

    @property
    def last_lines(self) -> str:
        return redact("\n".join(self._last_lines))

    @property
    def heard_count(self) -> int:
        """How many reports have been made, or wait for their source to be chosen."""
        return max([len(self.curve.reports), *map(len, self._waiting.values())])

    @property
    def names(self) -> list[str]:
        """The names of the numbers that the run has given, the logged ones first."""
        return list(map(_clean, self._names | self._printed.names))

    def unreported(self) -> Unreported:
        metric = self._metric
        if self._pattern:
            return Unreported(f"objective.pattern={self._pattern!r} matched no line with a number in its last group.")
        text = f"objective.metric={metric} was never reported. "
        if self._printed.is_in_bar:
            text += "It only appeared in a progress bar, which is not read. "
        if names := self.names:
            text += f"The run gave numbers for: {', '.join(names)}. "
            text += f"{hint} " if (hint := nearest(metric, names)).startswith("Did") else ""
        else:
            text += "The run gave no named number. "
        return Unreported(redact(f"{text}Log it, print a line such as `{metric}=0.93`, or set objective.pattern."))

    def _read(self, stream: object, lines: list[str]) -> None:
        self._keep(lines)
        if self._voice not in (None, PRINTED) or self._only not in (None, PRINTED):
            return
        for line in lines:
            self._offer(PRINTED, [Heard(numbers) for numbers in self._printed.read(stream, line)])
            if self._printed.is_hopeless and (self._voice == PRINTED or not self._expects_better_than(PRINTED)):
                self._refuse_doubt(PRINTED)

    def _offer(self, source: str, reports: list[Heard]) -> None:
        if not reports or self._only not in (None, source):
            return
        if self._voice is None:
            if not self._waiting:
                self.arrival.check()
                self.curve.hold()
            self._waiting[source] += reports
            self._settle(is_over=False)
        elif self._voice == source and not (source == PRINTED and self._printed.doubt):
            self._refuse_doubt(source)
            for report in reports:
                self._add(report)

    def _settle(self, is_over: bool) -> None:
        """Choose the voice, if the reports that wait now show it."""
        if not self._waiting:
            return
        source = max(self._waiting, key=EXACTNESS.__getitem__)
        first, *later = self._waiting[source]
        # A script may print each epoch's score, and only log the last or the best.
        curves = [name for name, heard in self._waiting.items() if len(heard) > 1 and self._echoes(first, heard)]
        fuller = None if later or source == "trainer" else next(iter(curves), None)
        if not is_over:
            is_new = not later and time.time() - first.time < HOLD_SECONDS
            is_doubted = source == PRINTED and self._printed.doubt
            if fuller or is_new or is_doubted or self._expects_better_than(source):
                return
        if fuller and not (fuller == PRINTED and self._printed.doubt):
            source = fuller
        reports = self._waiting[source]
        self._choose(source)
        self._refuse_doubt(source)
        for report in reports:
            self._add(report)

    def _choose(self, source: str) -> None:
        if source != self._voice:
            self.arrival.check()
            self._voice = source
            self._waiting.clear()
            self.curve.begin(source)

    def _expects_better_than(self, source: str) -> bool:
        return self._only is None and any(EXACTNESS[other] > EXACTNESS[source] for other in self._present)

    def _echoes(self, report: Heard, others: list[Heard]) -> bool:
        """Whether one of the others has this report's score, rounded as it may have been for printing."""
        score = report.numbers[self._metric]
        theirs = [one.numbers.get(self._metric, math.nan) for one in others]
        return any(other in (score, *(round(score, digits) for digits in range(1, 9))) for other in theirs)

    def _refuse_doubt(self, source: str) -> None:
        doubt = self._printed.doubt if source == PRINTED else None
        if source in self._loggers and len(writers := self._loggers[source].writers) > 1:
            names = " and ".join(sorted(repr(f"{writer} {self._metric}") for writer in writers))
            doubt = f"the run gives it to several writers. Name one by its folder: {names}."
        if doubt:
            raise Unreported(redact(f"objective.metric={self._metric} is ambiguous: {doubt}"))

    def _add(self, report: Heard) -> None:
        for metric in self._metrics:
            if metric not in report.numbers and metric != "seconds":
                raise Unreported(
                    f"The objective {metric} must be in the same line, call or step as {self._metric}. "
                    f"{nearest(metric, report.numbers)}"
                )
        self.curve.add({_clean(name): number for name, number in report.numbers.items()}, report.time)

    def _note_names(self, names: list[str]) -> None:
        self._names |= dict.fromkeys(names[: max(0, MOST_NAMES - len(self._names))])

    def _keep(self, lines: list[str]) -> None:
        """Add lines to the run's log. The log never fails a trial."""
        shown = [line.removeprefix(REDRAWN) for line in lines]
        self._last_lines.extend(line[-500:] for line in shown if line.strip())
        if shown:
            with contextlib.suppress(OSError), open(self._log, "a", encoding="utf-8", errors="replace") as file:
                if file.tell() > LOG_BYTES:
                    file.truncate(0)
                print(redact("\n".join(shown)), file=file)


def _clean(name: str) -> str:
    """A metric's name as it may be shown and stored. A script can make one of any text."""
    return redact(without_controls(name).replace("\r", " ").replace("\n", " "))
