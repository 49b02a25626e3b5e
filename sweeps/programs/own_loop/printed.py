"""Finding the reports in what a script prints. Where a line could mean two things, it is not read."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from trainables.probe.sweeps_probe import numbers_in

LINE_CHARACTERS = 10_000
"""A longer line that is not JSON is a dump of data, and only its two ends are read."""
JSON_CHARACTERS = 20 * 2**20
MOST_NAMES = 40
MOST_UNCLEAR_LINES = 3
"""An ambiguous objective is refused after this many lines, so that a `trainables.log` call may still settle it."""
MOST_HELD_PROGRESS_LINES = 3
_CONTROL = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P^_X][^\x07\x1b]*(?:\x07|\x1b\\))|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)
"""What a terminal would obey: an escape sequence, or a control character other than a tab or a line's end."""
_BAR = re.compile(r".*(?:\d%\|.*\||\d\s?\w*) ?\[\d\d:\d\d[<,:][^\]]*(?:/s|s/\w+)[^\]]*\]")
"""A progress bar of tqdm, up to its last bracket. A line that was printed meanwhile may follow it."""
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+\.\d+|\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_NUMBER = rf"(?P<number>[-+]?(?:{_DIGITS}|nan\b|inf(?:inity)?\b))(?:/(?P<whole>\d+))?(?![\d_]|[.,:-]\d)"
_ONE_ITEM = r"(?:\[+\s*(?=[^\s,\]]+\s*\]))?"
"""The opening of an array that holds a single number."""
_VALUE = rf"""(?:['"]?\s{{0,80}}[=:]\s*(?:[\w.]{{1,20}}\()?{_ONE_ITEM}['"]?|\s+(?=[-+]?\d*\.\d|nan\b)){_NUMBER}"""
"""After a name: `=0.9`, `: 0.9`, `': tensor(0.9)`, `=[0.9]` or `: 90/100`. After a space, it needs a decimal point."""
_START = r"(?<![\w/@.-])"
_ANY_PAIR = re.compile(rf"{_START}(?P<name>[^\W\d][\w/@.-]{{0,80}}){_VALUE}", re.I)
_COUNTER = re.compile(rf"{_START}(?P<name>epoch|step)\s*[=:\[]?\s*(?P<number>\d+(?:\.\d+)?)", re.I)
_DATA_SET = re.compile(
    r"(?<![\w/.-])(?:train(?:ing)?|val(?:id|idation)?|eval(?:uation)?|test(?:ing)?|dev)(?![\w/.-])", re.I
)
_NAMES_DATA_SET = re.compile(r"(?:.*[_/ ])?(?:train|val|eval|test|dev)", re.I)
_ECHO = re.compile(r"\b(?:best|sav(?:ed|ing)|improv(?:ed|ement)|checkpoint|final)\b(?![\s=:]+-?\d*\.\d)", re.I)
_BEFORE_SOURCE = re.compile(r'.*\.py:\d+: \w*Warning: |\s+File ".*", line \d+')
_MEAN = r"\s*\(\s*(?:(?P<label>[A-Za-z]{1,8})[\s:=]+)?"
"""What stands between a batch's value and its running mean, in `0.7 (0.8)` or `0.7 (avg: 0.8)`."""
_PLACE = re.compile(r"(?<![\w./])(\d+)\s*/\s*(\d+)(?![\d./])")

REDRAWN = "\r"
"""It stays at the start of a line that only replaced others like it, as one that shows progress does."""


class Lines:
    """Turns a stream's pieces of text into the lines that a terminal would be left showing."""

    def __init__(self) -> None:
        self._open = ""

    def add(self, text: str) -> list[str]:
        *ended, rest = (self._open + text).split("\n")
        self._open = _shortened(rest)
        return [_as_shown(_shortened(line)) for line in ended]

    def close(self) -> list[str]:
        return self.add("\n") if self._open else []


def _shortened(line: str) -> str:
    limit = JSON_CHARACTERS if line.lstrip().startswith('{"') else LINE_CHARACTERS
    if len(line) <= limit:
        return line
    # The cuts fall between words, so that no number loses digits.
    head = line[: LINE_CHARACTERS // 4].rpartition(" ")[0]
    tail = line[-LINE_CHARACTERS // 2 :].partition(" ")[2]
    return f"{head} [...] {tail}"


def without_controls(text: str) -> str:
    return _CONTROL.sub("", text)


def _as_shown(line: str) -> str:
    *earlier, last = without_controls(line).rstrip("\r").split("\r")
    return REDRAWN + last if earlier and _words(earlier[-1]) == _words(last) else last


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d]{3,}", text)


def shows_progress(text: str) -> bool:
    """For a line of the script's own making, or a bar of tqdm that was cut short or has another format."""
    return text.startswith(REDRAWN) or "%|" in text


@dataclass(frozen=True)
class PrintedScore:
    """The objective on one line, with the line's counters."""

    score: float
    epoch: float | None
    step: float | None
    may_echo: bool

    def repeats(self, other: "PrintedScore") -> bool:
        counters = (self.epoch, other.epoch), (self.step, other.step)
        return self.score == other.score and all(None in pair or pair[0] == pair[1] for pair in counters)


def without_bar(line: str) -> str:
    """A bar repeats its last numbers at every update, so they are no report."""
    bar = _BAR.match(line) if "/s" in line or "s/" in line else None
    return line[bar.end() :] if bar else line


def is_source(line: str, before: str) -> bool:
    """A warning or a traceback quotes a line of code, which may read `loss = 0.5 * error`."""
    return line.startswith("  ") and bool(_BEFORE_SOURCE.match(before))


def may_echo(line: str) -> bool:
    """Whether the line is one like `New best val_acc: 0.93`, which often only repeats a report."""
    return bool(_ECHO.search(line))


def _data_set(name: str, before: str) -> str:
    """The last such word earlier on the line, as in `[train] loss: 0.3 acc: 0.9`, unless the name has its own."""
    words = [] if _NAMES_DATA_SET.match(name) else _DATA_SET.findall(before)
    return f"{words[-1]} " if words else ""


def _is_single(value: object) -> bool:
    return isinstance(value, list) and len(value) == 1


def named_numbers(line: str, wanted: list[str]) -> list[tuple[str, float, str]]:
    """Each name on the line, its number, and the data set that it is of, with a space after it.

    The `wanted` names may hold spaces.
    """
    if line.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            record = json.loads(line)
            texts = " ".join(value for value in record.values() if isinstance(value, str))
            record = {name: value[0] if _is_single(value) else value for name, value in record.items()}
            return [(name, number, _data_set(name, texts)) for name, number in numbers_in(record).items()]
    line = line[:LINE_CHARACTERS]
    found = [(match["name"].lower(), float(match["number"]), "") for match in _COUNTER.finditer(line)]
    patterns = [re.compile(rf"{_START}(?P<name>{re.escape(name)})(?i:{_VALUE})") for name in wanted]
    ends = set()
    for match in (match for pattern in (*patterns, _ANY_PAIR) for match in pattern.finditer(line)):
        if match.end() not in ends and match["name"].lower() not in ("epoch", "step"):
            ends.add(match.end())
            number = float(match["number"].replace(",", "")) / (float(match["whole"] or 1) or 1)
            found.append((match["name"], number, _data_set(match["name"], line[: match.start()])))
    return found


class _Counts:
    """Follows counts such as `[3/40]` from line to line. `by_one` has the totals whose count has risen by one."""

    def __init__(self) -> None:
        self._last: dict[int, int] = {}
        self.by_one: set[int] = set()

    def restarted(self, text: str) -> list[int]:
        """Take in a line. Returns the totals whose count began again."""
        counts = {int(place[2]): int(place[1]) for place in _PLACE.finditer(text) if _counts_batches(place)}
        restarted = [total for total, count in counts.items() if count < self._last.get(total, 0)]
        self.by_one |= {total for total, count in counts.items() if count - 1 == self._last.get(total)}
        self._last |= counts
        return restarted


class PrintedReports:
    """Turns a run's lines into reports. `patterns` has, by metric, the user's own way to find it on a line.

    `doubt` says why the lines cannot be trusted, and `is_hopeless` that later ones will not change that.
    """

    def __init__(self, metrics: list[str], patterns: Mapping[str, str]) -> None:
        self._metrics = metrics
        self._metric = metrics[0]
        self._patterns = {metric: re.compile(pattern) for metric, pattern in patterns.items()}
        self.names: dict[str, None] = {}
        self.is_in_bar = False
        self.doubt: str | None = None
        self.is_hopeless = False
        self._before: dict[object, str] = defaultdict(str)  # each stream's last line
        self._data_sets: set[str] = set()
        self._unclear_lines = 0
        self._scores: dict[float, PrintedScore] = {}
        self._last: PrintedScore | None = None
        self._progress_lines: list[str] = []
        self._has_plain_line = False
        self._meter_line: str | None = None
        self._counts = _Counts()
        self._meter_counts = _Counts()
        self._meter_passes = 0

    def read(self, stream: object, line: str) -> list[dict[str, float]]:
        """Return the reports that this line makes."""
        before = self._before[stream]
        self._before[stream] = line
        if is_source(line, before):
            return []
        if self._metric in self._patterns:
            return self._by_pattern(line.removeprefix(REDRAWN))
        text = without_bar(line)
        self.is_in_bar = self.is_in_bar or (self._metric in line and self._metric not in text)
        may_report = self._metric.rpartition(" ")[2] in text
        if may_report and shows_progress(text):
            # Such lines count only if no ordinary line holds the objective, so the first few wait to see.
            self._progress_lines.append(text)
            is_due = self._scores or len(self._progress_lines) > MOST_HELD_PROGRESS_LINES
            return self._release_progress() if is_due else []
        return self._take(text) if may_report or (not self._scores and len(self.names) < MOST_NAMES) else []

    def close(self) -> list[dict[str, float]]:
        reports = self._release_progress()
        if self._meter_line and not self._scores:
            self._doubt_meter(self._meter_line)
        return reports

    def _release_progress(self) -> list[dict[str, float]]:
        lines = self._progress_lines
        self._progress_lines = []
        return [] if self._has_plain_line else [report for text in lines for report in self._take(text)]

    def _matched(self, text: str) -> dict[str, float]:
        """The number that each pattern finds: that in its last group."""
        matches = {metric: pattern.search(text) for metric, pattern in self._patterns.items()}
        return numbers_in({metric: match.groups()[-1] for metric, match in matches.items() if match})

    def _by_pattern(self, text: str) -> list[dict[str, float]]:
        matched = self._matched(text)
        if self._metric not in matched:
            return []
        found = named_numbers(text, self._metrics)
        # A name that is followed by two numbers, or stands twice, has no clear value.
        names = [name for name, _, _ in found]
        return [{name: number for name, number, _ in found if self._is_clear(name, names, text)} | matched]

    @staticmethod
    def _is_clear(name: str, names: list[str], text: str) -> bool:
        return names.count(name) == 1 and not _meter_of(name, text)

    def _take(self, text: str) -> list[dict[str, float]]:
        metric = self._metric
        found = named_numbers(text, self._metrics)
        self.names |= dict.fromkeys(data_set + name for name, _, data_set in found[: MOST_NAMES - len(self.names)])
        numbers = {data_set + name: number for name, number, data_set in reversed(found)}
        numbers |= {name: number for name, number, _ in reversed(found) if name in self._metrics}
        if metric not in numbers:
            return []
        if _meter_of(metric if metric in text else metric.rpartition(" ")[2], text):
            self._note_meter(text)
            return []
        line = PrintedScore(numbers[metric], numbers.get("epoch"), numbers.get("step"), may_echo(text))
        if self._is_echo(line):
            return []
        if not shows_progress(text):
            self._check_plain(text)
        self._data_sets |= {data_set for name, _, data_set in found if name == metric}
        if len(self._data_sets) > 1:
            names = " and ".join(sorted(repr(data_set + metric) for data_set in self._data_sets))
            self.doubt = f"the run prints {names}. Name one in full, or call trainables.log."
            self._unclear_lines += 1
            self.is_hopeless = self.is_hopeless or self._unclear_lines > MOST_UNCLEAR_LINES
        self._last = self._scores[line.score] = line
        return [numbers | self._matched(text)]

    def _check_plain(self, text: str) -> None:
        """Doubt an ordinary line if lines of progress were read before it, or if it is one of a pass over batches."""
        if self._scores and not self._has_plain_line:
            self.doubt = (
                "the run shows it in a line of progress, and also prints it by itself. Give it a name of its own, or "
                "set objective.pattern."
            )
            self.is_hopeless = True
        self._has_plain_line = True
        # A validation may come every 100 batches of an epoch, but not after each one.
        is_validation = _NAMES_DATA_SET.match(self._metric) and not self._metric.lower().startswith("train")
        for total in self._counts.restarted(self._before_metric(text)):
            if total in self._counts.by_one or not is_validation:
                self._doubt_batches(text, "")

    def _before_metric(self, text: str) -> str:
        return text.partition(self._metric.rpartition(" ")[2])[0]

    def _note_meter(self, text: str) -> None:
        """A meter's lines are passed over, since a line that sums them up may follow. After a few passes, none will."""
        self._meter_line = text
        self._meter_passes += bool(self._meter_counts.restarted(self._before_metric(text)))
        if self._meter_passes > MOST_UNCLEAR_LINES and not self._scores:
            self._doubt_meter(text)

    def _doubt_meter(self, text: str) -> None:
        self._doubt_batches(text, r"[\d.]+%?\s*\([a-z:= ]*")

    def _doubt_batches(self, text: str, skipped: str) -> None:
        """Offer a pattern for the last line of each pass. `skipped` matches what stands before the running mean."""
        name = re.escape(self._metric.rpartition(" ")[2])
        data_set = next(iter(_DATA_SET.findall(text)), "")
        place = r"\b(\d+)/ *\1\b.*" if skipped and _PLACE.search(text) else ""
        pattern = rf"{data_set}.*{place}{name}[\s:=]+{skipped}([\d.]+)".removeprefix(".*")
        self.doubt = (
            f"its lines seem to be of single batches, as in `{text.strip()[:200]}`. Set objective.pattern to a regular "
            f"expression that matches only the lines with a whole score, which is its last group, such as '{pattern}'."
        )
        self.is_hopeless = True

    def _is_echo(self, line: PrintedScore) -> bool:
        """Whether a line only repeats a report. `Saving, acc=0.9` may come after that report, or just before it."""
        earlier = self._scores.get(line.score)
        last = self._last
        self._last = None
        if line.may_echo:
            return earlier is not None and line.repeats(earlier)
        return last is not None and last.may_echo and line.repeats(last)


def _meter_of(name: str, text: str) -> bool:
    """Whether the name is followed by two numbers, as in `acc: 0.7 (0.8)`. In `7/10 (70%)`, they are one."""
    second = rf"{_MEAN}[-+]?{_DIGITS}(?P<unit>%?)\s*\)"
    match = re.search(rf"{_START}{re.escape(name)}(?i:{_VALUE})(?P<percent>%?){second}", text)
    if match is None or match["whole"] or match["percent"] != match["unit"]:
        return False
    return match["label"] is None or match["label"].lower() in ("avg", "average", "mean", "running")


def _counts_batches(place: re.Match[str]) -> bool:
    """Whether a count is not one of epochs, nor a value such as `correct=93/100`."""
    before = place.string[: place.start()].lower()
    if re.search(r"epoch[\s:=\[]*$", before):
        return False
    return bool(re.search(r"(^|[\[(]|(step|batch|iter|iteration|it)[\s:=]*)\s*$", before))
