"""Deciding which of a run's printed lines and `trainables.log` calls are reports, and keeping its output."""

import contextlib
import time
from collections import defaultdict, deque
from pathlib import Path

from sweeps.programs.failures import Unreported
from sweeps.programs.own_loop.curve import Curve
from sweeps.programs.own_loop.printed import (
    REDRAWN,
    Lines,
    PrintedScore,
    is_source,
    may_echo,
    named_numbers,
    shows_progress,
    without_bar,
)
from sweeps.redaction import redact
from trainables.errors import close_name, nearest

LAST_LINES = 40
LOG_BYTES = 5 * 2**20
MOST_NAMES = 40
MOST_UNCLEAR_LINES = 3
"""An ambiguous objective is refused after this many lines, unless a `trainables.log` call has settled it by then."""
MOST_HELD_PROGRESS_LINES = 3
HOLD_SECONDS = 1.0
"""The first printed report waits this long, since a `trainables.log` call with the same numbers may follow it."""


class Listener:
    """Once `trainables.log` has given the objective, printed lines no longer count. `metrics` are the objectives."""

    def __init__(self, curve: Curve, metrics: list[str], log: Path) -> None:
        self.curve, self._metrics, self._log = curve, metrics, log
        self._streams: dict[object, Lines] = defaultdict(Lines)
        self._last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self._names: dict[str, None] = {}
        self._data_sets: set[str] = set()
        self._unclear_lines = 0
        self._held: tuple[dict[str, float], float] | None = None
        self._before: dict[object, str] = defaultdict(str)  # each stream's last line
        self._printed: dict[float, PrintedScore] = {}
        self._last: PrintedScore | None = None
        self._progress_lines: list[str] = []
        self._has_plain_line = False
        self._is_exact = self._is_in_bar = False

    def printed(self, stream: object, text: str) -> None:
        self._read(stream, self._streams[stream].add(text))

    def logged(self, numbers: dict[str, float]) -> None:
        self._note_names(list(numbers))
        if self._metrics[0] in numbers:
            self._is_exact, self._held = True, None
            self._add(numbers)

    def returned(self, numbers: dict[str, float]) -> None:
        """A function's result is one more report, unless it repeats one."""
        self._note_names(list(numbers))
        metric = self._metrics[0]
        known = [report["metrics"].get(metric) for report in self.curve.reports]
        if metric in numbers and numbers[metric] not in known:
            self._add(numbers)

    def release(self, now: bool = False) -> None:
        """Let the first printed report through, once it has waited."""
        if self._held and (now or time.monotonic() - self._held[1] > HOLD_SECONDS):
            numbers, self._held = self._held[0], None
            self._add(numbers)

    def close(self) -> None:
        for stream, lines in self._streams.items():
            self._read(stream, lines.close())
        self._release_progress()
        self._refuse_ambiguity()
        self.release(now=True)

    @property
    def last_lines(self) -> str:
        return "\n".join(self._last_lines)

    def unreported(self) -> Unreported:
        metric, names = self._metrics[0], list(self._names)
        text = f"objective.metric={metric} was never reported. "
        if self._is_in_bar:
            text += "It only appeared in a progress bar, which is not read. "
        if names:
            text += f"The run gave numbers for: {', '.join(names)}. "
            text += f"{nearest(metric, names)} " if close_name(metric, names) else ""
        else:
            text += "The run gave no named number. "
        return Unreported(redact(f"{text}Print a line such as `{metric}=0.93`, or call trainables.log."))

    def _read(self, stream: object, lines: list[str]) -> None:
        shown = [redact(line.removeprefix(REDRAWN)) for line in lines]
        self._last_lines.extend(line[-500:] for line in shown if line.strip())
        self._keep(shown)
        metric = self._metrics[0]
        for line in () if self._is_exact else lines:
            before, self._before[stream] = self._before[stream], line
            if is_source(line, before):
                continue
            text = without_bar(line)
            self._is_in_bar = self._is_in_bar or (metric in line and metric not in text)
            may_report = metric.rpartition(" ")[2] in text
            if may_report and shows_progress(text):
                self._take_progress(text)
            elif may_report or (not self._printed and len(self._names) < MOST_NAMES):
                self._take(text)

    def _take_progress(self, text: str) -> None:
        """Such lines count only if no ordinary line holds the objective, so the first few wait to see."""
        self._progress_lines.append(text)
        if self._printed or len(self._progress_lines) > MOST_HELD_PROGRESS_LINES:
            self._release_progress()

    def _release_progress(self) -> None:
        lines, self._progress_lines = self._progress_lines, []
        for text in () if self._has_plain_line or self._is_exact else lines:
            self._take(text)

    def _take(self, text: str) -> None:
        metric, found = self._metrics[0], named_numbers(text, self._metrics)
        self._note_names([data_set + name for name, _, data_set in found])
        numbers = {data_set + name: number for name, number, data_set in reversed(found)}
        numbers |= {name: number for name, number, _ in reversed(found) if name in self._metrics}
        if metric not in numbers:
            return
        line = PrintedScore(numbers[metric], numbers.get("epoch"), numbers.get("step"), may_echo(text))
        if self._is_echo(line):
            return
        if not shows_progress(text):
            if self._printed and not self._has_plain_line:
                raise Unreported(
                    f"objective.metric={metric} is ambiguous: the run shows it in a line of progress, and also prints "
                    "it by itself. Give it a name of its own, or call trainables.log."
                )
            self._has_plain_line = True
        self._data_sets |= {data_set for name, _, data_set in found if name == metric}
        if len(self._data_sets) > 1:
            self._held = None
            self._unclear_lines += 1
            if self._unclear_lines > MOST_UNCLEAR_LINES:
                self._refuse_ambiguity()
            return
        if self._printed:
            self.release(now=True)
            self._add(numbers)
        else:
            self._held = numbers, time.monotonic()
        self._last = self._printed[line.score] = line

    def _is_echo(self, line: PrintedScore) -> bool:
        """If echoes counted, a trial that improves more often would seem to be further on.

        `Saving, acc=0.9` may come after the report that it repeats, or just before it.
        """
        earlier, last = self._printed.get(line.score), self._last
        self._last = None
        if line.may_echo:
            return earlier is not None and line.repeats(earlier)
        return last is not None and last.may_echo and line.repeats(last)

    def _refuse_ambiguity(self) -> None:
        if len(self._data_sets) > 1 and not self._is_exact:
            metric = self._metrics[0]
            names = " and ".join(sorted(repr(data_set + metric) for data_set in self._data_sets))
            raise Unreported(
                f"objective.metric={metric} is ambiguous: the run prints {names}. Name one in full, or call "
                "trainables.log."
            )

    def _add(self, numbers: dict[str, float]) -> None:
        for metric in self._metrics:
            if metric not in numbers and metric != "seconds":
                raise Unreported(
                    f"The objective {metric} must be in the same line or call as {self._metrics[0]}. "
                    f"{nearest(metric, numbers)}"
                )
        self.curve.add(numbers)

    def _note_names(self, names: list[str]) -> None:
        self._names |= dict.fromkeys(names[: max(0, MOST_NAMES - len(self._names))])

    def _keep(self, lines: list[str]) -> None:
        """The log never fails a trial."""
        if lines:
            with contextlib.suppress(OSError), open(self._log, "a", encoding="utf-8", errors="replace") as file:
                if file.tell() > LOG_BYTES:
                    file.truncate(0)
                print("\n".join(lines), file=file)
