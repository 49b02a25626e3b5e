"""Finding named numbers in what a script prints."""

import contextlib
import json
import re
from dataclasses import dataclass

from trainables.own_loop import numbers_in

LINE_CHARACTERS = 10_000
"""A longer line is a dump of data, and only its end is read."""
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_BAR = re.compile(r".*(?:\d%\|.*\||\d\s?\w*) ?\[\d\d:\d\d[<,:][^\]]*(?:/s|s/\w+)[^\]]*\]")
"""A progress bar of tqdm, up to its last bracket. A line that was printed meanwhile may follow it."""
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+\.\d+|\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_NUMBER = rf"(?P<number>[-+]?(?:{_DIGITS}|nan\b|inf(?:inity)?\b))(?:/(?P<whole>\d+))?(?![\d_]|[.,:-]\d)"
_VALUE = rf"""(?:['"]?\s{{0,3}}[=:]\s*(?:[\w.]{{1,20}}\(\[?)?['"]?|\s+(?=[-+]?\d*\.\d|nan\b)){_NUMBER}"""
"""After a name: `=0.9`, `: 0.9`, `': tensor(0.9)` or `: 90/100`. After a space alone, it needs a decimal point."""
_START = r"(?<![\w/@.-])"
_ANY_PAIR = re.compile(rf"{_START}(?P<name>[^\W\d][\w/@.-]{{0,80}}){_VALUE}", re.I)
_COUNTER = re.compile(rf"{_START}(?P<name>epoch|step)\s*[=:\[]?\s*(?P<number>\d+(?:\.\d+)?)", re.I)
_DATA_SET = re.compile(
    r"(?<![\w/.-])(?:train(?:ing)?|val(?:id|idation)?|eval(?:uation)?|test(?:ing)?|dev)(?![\w/.-])", re.I
)
_NAMES_DATA_SET = re.compile(r"(?:.*[_/ ])?(?:train|val|eval|test|dev)", re.I)
_ECHO = re.compile(r"\b(?:best|sav(?:ed|ing)|improv(?:ed|ement)|checkpoint|final)\b(?![\s=:]+-?\d*\.\d)", re.I)
_BEFORE_SOURCE = re.compile(r'.*\.py:\d+: \w*Warning: |\s+File ".*", line \d+')


REDRAWN = "\r"
"""It stays at the start of a line that only replaced others like it, as one that shows progress does."""


class Lines:
    """Turns a stream's pieces of text into the lines that a terminal would be left showing."""

    def __init__(self) -> None:
        self._open = ""

    def add(self, text: str) -> list[str]:
        *ended, rest = (self._open + text).split("\n")
        self._open = rest[-LINE_CHARACTERS:]
        return [_as_shown(line[-LINE_CHARACTERS:]) for line in ended]

    def close(self) -> list[str]:
        return self.add("\n") if self._open else []


def _as_shown(line: str) -> str:
    *earlier, last = _COLOUR.sub("", line).rstrip("\r").split("\r")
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


def named_numbers(line: str, wanted: list[str]) -> list[tuple[str, float, str]]:
    """Each name on the line, its number, and the data set that it is of, with a space after it.

    The `wanted` names may hold spaces.
    """
    if line.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            record = json.loads(line)
            texts = " ".join(value for value in record.values() if isinstance(value, str))
            return [(name, number, _data_set(name, texts)) for name, number in numbers_in(record).items()]
    found = [(match["name"].lower(), float(match["number"]), "") for match in _COUNTER.finditer(line)]
    patterns = [re.compile(rf"{_START}(?P<name>{re.escape(name)})(?i:{_VALUE})") for name in wanted]
    ends = set()
    for match in (match for pattern in (*patterns, _ANY_PAIR) for match in pattern.finditer(line)):
        if match.end() not in ends and match["name"].lower() not in ("epoch", "step"):
            ends.add(match.end())
            number = float(match["number"].replace(",", "")) / (float(match["whole"] or 1) or 1)
            found.append((match["name"], number, _data_set(match["name"], line[: match.start()])))
    return found
