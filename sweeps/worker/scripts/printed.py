"""Finding named numbers in what a script prints."""

import contextlib
import json
import re

from trainables.own_loop import numbers_in

LINE_CHARACTERS = 10_000
"""A longer line is a dump of data, and only its end is read."""
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_BAR = re.compile(r".*(?:\d%\|.*\||\d\s?\w*) ?\[\d\d:\d\d[<,:][^\]]*(?:/s|s/\w+)[^\]]*\]")
"""A progress bar of tqdm, up to its last bracket. A line that was printed meanwhile may follow it."""
_DIGITS = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_NUMBER = rf"(?P<number>[-+]?(?:{_DIGITS}|nan\b|inf(?:inity)?\b))(?:/(?P<whole>\d+))?(?![\d_]|[.,:-]\d)"
_VALUE = rf"""(?:['"]?\s{{0,3}}[=:]\s*(?:[\w.]{{1,20}}\(\[?)?['"]?|\s+(?=[-+]?\d*\.\d|nan\b)){_NUMBER}"""
"""After a name: `=0.9`, `: 0.9`, `': tensor(0.9)` or `: 90/100`. After a space alone, it needs a decimal point."""
_START = r"(?<![\w/@.-])"
_ANY_PAIR = re.compile(rf"{_START}(?P<name>[^\W\d][\w/@.-]{{0,80}}){_VALUE}", re.I)
_COUNTER = re.compile(rf"{_START}(?P<name>epoch|step)\s*[=:\[]?\s*(?P<number>\d+(?:\.\d+)?)", re.I)
_DATA_SET = re.compile(r"\b(train|val|eval|test|dev)(?:ing|id|idation)? $", re.I)


class Lines:
    """Turns a stream's pieces of text into the lines that a terminal would be left showing."""

    def __init__(self) -> None:
        self._open = ""

    def add(self, text: str) -> list[str]:
        *ended, rest = (self._open + text).split("\n")
        self._open = rest[-LINE_CHARACTERS:]
        return [_COLOUR.sub("", line[-LINE_CHARACTERS:].rstrip("\r").rpartition("\r")[2]) for line in ended]

    def close(self) -> list[str]:
        return self.add("\n") if self._open else []


def without_bar(line: str) -> str:
    """A bar repeats its last numbers at every update, so they are no report."""
    bar = _BAR.match(line) if "/s" in line or "s/" in line else None
    return line[bar.end() :] if bar else line


def named_numbers(line: str, wanted: list[str]) -> list[tuple[str, float, str]]:
    """Each name on the line, its number, and the data set that the word before it names, as in `train loss: 0.3`.

    The `wanted` names may hold spaces.
    """
    if line.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            return [(name, number, "") for name, number in numbers_in(json.loads(line)).items()]
    found = [(match["name"].lower(), float(match["number"]), "") for match in _COUNTER.finditer(line)]
    patterns = [re.compile(rf"{_START}(?P<name>{re.escape(name)})(?i:{_VALUE})") for name in wanted]
    ends = set()
    for match in (match for pattern in (*patterns, _ANY_PAIR) for match in pattern.finditer(line)):
        if match.end() not in ends and match["name"].lower() not in ("epoch", "step"):
            ends.add(match.end())
            data_set = _DATA_SET.search(line[max(0, match.start() - 12) : match.start()])
            number = float(match["number"]) / (float(match["whole"] or 1) or 1)
            found.append((match["name"], number, data_set[0] if data_set else ""))
    return found
