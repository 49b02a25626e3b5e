"""Checking that a trial's values arrived: comparing them with what the script's own parsers returned."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from sweeps.config import keys
from sweeps.config.words import as_switch
from sweeps.programs.failures import Unreported
from sweeps.programs.own_loop.options import Option, by_name, plain_name
from sweeps.redaction import redact
from trainables.errors import nearest


@dataclass(frozen=True)
class Parsed:
    """One call of a parser: the `words` that it got, and the `values` that it made of them."""

    parser: str
    options: dict[str, Option]
    words: list[str]
    values: dict[str, Any]


class Arrival:
    """A run's `args`, and its parsers' results. Where no parser was seen, nothing is known and nothing is refused."""

    def __init__(self, args: Mapping[str, Any]) -> None:
        self.given = {name: value for name, value in keys.flatten(args).items() if value is not None}
        self._parsed: list[Parsed] = []
        self._handed_on: set[str] = set()

    def told(self, message: dict[str, Any]) -> None:
        if message["kind"] == "parsed":
            options = by_name(message["options"], message["parser"])
            self._parsed.append(Parsed(message["parser"], options, message["words"], message["values"]))
        elif message["kind"] == "handed_on":
            self._handed_on.update(message["words"])

    def check(self) -> None:
        """Raise if a value is known not to have arrived."""
        for name, value in self.given.items():
            if problem := self._problem(name, value):
                raise Unreported(redact(f"args.{name}={redact(value, name)!r} did not arrive: {problem}"))

    def found(self, name: str) -> list[tuple[Parsed, Option]]:
        """Each parser's result that has this argument, with its option."""
        pairs = [(parsed, parsed.options.get(plain_name(name))) for parsed in self._parsed]
        return [(parsed, option) for parsed, option in pairs if option and option.dest in parsed.values]

    def _problem(self, name: str, value: Any) -> str | None:
        found = self.found(name)
        # A script that has a parser may only copy its results into W&B's config, so the parser decides.
        found = [(parsed, option) for parsed, option in found if parsed.parser != "wandb"] or found
        if found:
            if any(_has_arrived(name, value, option, parsed.values[option.dest]) for parsed, option in found):
                return None
            parsed, option = found[-1]
            return (
                f"the script's {parsed.parser} gave it {option.dest}={redact(parsed.values[option.dest], name)!r}. "
                "Give the value in the form that the script takes, and see that the command passes its arguments on."
            )
        for parsed in self._parsed:
            words = [word for word in parsed.words if word.startswith("-") and _names(word, name)]
            takes_rest = any(option.action == "rest" for option in parsed.options.values())
            if words and parsed.parser != "extended" and not takes_rest and self._handed_on.isdisjoint(words):
                return f"the script's {parsed.parser} has no such option. {nearest(plain_name(name), parsed.options)}"
        return None


def _names(word: str, name: str) -> bool:
    return plain_name(word.partition("=")[0]) == plain_name(name)


def _has_arrived(name: str, value: Any, option: Option, arrived: Any) -> bool:
    if option.action == "const" and not option.is_named_for_its_value(name, value):
        return (arrived == option.const) == bool(as_switch(value))
    if option.action == "flag":  # its action is the script's own, and may do anything
        return True
    is_switch = isinstance(arrived, bool) or isinstance(option.default, bool)
    if is_switch and isinstance(as_switch(value), bool):
        return bool(arrived) == as_switch(value) if arrived is not None else not as_switch(value)
    # The script's own type may make anything of a word.
    return option.type == "other" or _is_same(value, arrived)


def _is_same(value: Any, arrived: Any) -> bool:
    """Whether two values are equal, or one is the other's text. An option without a type returns text."""
    if isinstance(arrived, list):
        items = value if isinstance(value, list) else [value]
        return len(items) == len(arrived) and all(map(_is_same, items, arrived))
    if isinstance(value, list | dict):
        return isinstance(arrived, str | None) or value == arrived  # Hydra keeps one choice of a group, at most
    try:
        return float(value) == float(arrived) or (math.isnan(float(value)) and math.isnan(float(arrived)))
    except (TypeError, ValueError):
        return PurePath(str(value)) == PurePath(str(arrived))  # a path loses its `./`
