"""`key=value` words, in Hydra's override grammar."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, IntervalSweep, QuotedString, RangeSweep
from hydra.errors import HydraException

from sweeps.config.words import refuse_dashes
from trainables.errors import SettingError

RANGE_WORDS = ("choice", "interval", "range", "uniform", "loguniform", "randint", "categorical", "grid_search")
"""Our functions for ranges, and those of other tools."""


@dataclass(frozen=True)
class Override:
    """A plain `value`, or a range in the language of `search:`. `text` is the value as typed, if it was unquoted."""

    key: str
    value: Any
    is_range: bool = False
    text: str | None = None


def parse_overrides(words: Sequence[str]) -> list[Override]:
    """Read a command's words. A range such as `choice(a,b)` becomes what `search:` would hold."""
    refuse_dashes(words)
    parser = OverridesParser.create()
    return [_parse(parser, word) for word in words]


def _parse(parser: OverridesParser, word: str) -> Override:
    key, equals, text = word.partition("=")
    if key.startswith("~"):
        return Override(key[1:], None)
    key = key.lstrip("+").strip()
    if not equals or not key or key.startswith("-"):
        raise SettingError(f"{word!r} is not of the form key=value, with no spaces, as in trials=5.")
    try:
        value: Any = parser.parse_overrides([f"key={text}"])[0].value()
    except (HydraException, RecursionError) as error:
        if re.match(r"[\[{]|(choice|interval|range|tag)\(", text):
            raise SettingError(f"{word[:200]} cannot be read: {str(error).splitlines()[0][-200:]}") from None
        _refuse_unknown_range(word, text)
        return Override(key, text, text=text)  # a path or name with accents, brackets or `=`
    if isinstance(value, ChoiceSweep):
        if value.simple_form:
            raise SettingError(
                f"{word} is ambiguous. Write {key}='choice({text})' to search, {key}='[{text}]' for a list, "
                f"or {key}=\"'{text}'\" for text."
            )
        return Override(key, _plain(list(value.list)), is_range=True)
    if isinstance(value, IntervalSweep):
        if value.tags - {"log"}:
            raise SettingError(f"{word}: the only tag of an interval is log.")
        # Hydra makes floats of both ends, but their spelling decides whether the range holds whole numbers.
        number = float if re.search(r"\.|\d[eE]|inf", text) else int
        low, high = number(value.start or 0), number(value.end or 0)
        return Override(key, {"low": low, "high": high} | ({"log": True} if "log" in value.tags else {}), is_range=True)
    if isinstance(value, RangeSweep):
        if not value.step or abs((value.stop - value.start) / value.step) > 10_000:  # type: ignore[operator]
            raise SettingError(f"{word} has too many values. Use interval(low, high).")
        return Override(key, list(value.range()), is_range=True)
    return Override(key, _plain(value), text=text if isinstance(value, bool | int | float) else None)


def _refuse_unknown_range(word: str, text: str) -> None:
    """Refuse what was meant as a range, and would fix the setting to that text."""
    call = re.fullmatch(r"(?:tune\.)?([a-z_]+)\(.*,.*\)", text)
    if call and difflib.get_close_matches(call[1], RANGE_WORDS, cutoff=0.8):
        key = word.partition("=")[0]
        raise SettingError(
            f"{word[:200]} is no range.",
            way_out=f"Write choice(A,B), interval(LOW,HIGH) or tag(log,interval(LOW,HIGH)). For text: {key}=\"'...'\".",
        )


def _plain(value: Any) -> Any:
    if isinstance(value, QuotedString):
        return value.text
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, dict) else value
