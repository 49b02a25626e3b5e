"""The options that a script's parser has, as the probe saw them, and the command line that they call for."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from sweeps.config import keys
from sweeps.config.words import as_switch, as_word
from trainables.errors import SettingError


@dataclass(frozen=True)
class Option:
    """One option of a parser, or a function's parameter. It sets `dest`, and a positional one has no `flags`.

    `type` is a built-in type's name, or "other". `default` is MISSING if unknown. `ahead_of` is the subcommand that it
    must precede. `action` is empty for an option that takes its value as a word, or else one of these:

        const   the flag sets `const`          append  the flag is repeated for each item
        flag    the flag does something else   count   the flag is repeated so many times
        rest    it takes all remaining words   config  it is a key of Hydra's or W&B's settings
    """

    flags: tuple[str, ...] = ()
    dest: str = ""
    action: str = ""
    type: str = ""
    default: Any = field(default_factory=lambda: keys.MISSING)
    const: Any = None
    takes_list: bool = False
    required: bool = False
    ahead_of: str = ""
    parser: str = ""

    @property
    def flag(self) -> str:
        return next((flag for flag in self.flags if flag.startswith("--")), self.flags[0])

    @property
    def is_positional(self) -> bool:
        return not self.flags and self.action != "config"

    def is_named_for_its_value(self, name: str, value: Any) -> bool:
        """Whether an argument gives the value of a switch's `dest`, or else only says whether its flag is passed."""
        is_bool = isinstance(as_switch(value), bool)
        return plain_name(name) == self.dest and (isinstance(self.const, bool) or not is_bool)


def plain_name(name: str) -> str:
    """`--batch-size`, `batch-size` and `batch_size` are one option. So are Hydra's `+lr` and `lr`."""
    return name.lstrip("-+").replace("-", "_")


def by_name(described: Iterable[Mapping[str, Any]], parser: str) -> dict[str, Option]:
    """The options that the probe has described, by each plain name that they have. The first keeps a name."""
    options = [Option(**{**one, "flags": tuple(one.get("flags", ())), "parser": parser}) for one in described]
    found: dict[str, Option] = {}
    for option in options:
        for flag in option.flags:
            found.setdefault(plain_name(flag), option)
    for option in options:
        found.setdefault(plain_name(option.dest), option)
    return found


def command_words(
    args: Mapping[str, Any], style: str, options: Mapping[str, Option], fixed: Sequence[str] = ()
) -> list[str]:
    """The `fixed` words with the script's arguments. Positional ones come first, so that no list can take them."""
    flat = keys.flatten(args)
    if style == "hydra":
        return [*fixed, *(as_word(name, value) for name, value in flat.items())]
    order = [name for name, option in options.items() if option.is_positional]
    given = [(name, value) for name, value in flat.items() if value is not None]
    given.sort(key=lambda pair: order.index(plain_name(pair[0])) if plain_name(pair[0]) in order else len(order))
    words = list(fixed)
    for name, value in given:
        option = options.get(plain_name(name))
        is_ahead = option is not None and option.ahead_of in fixed and bool(option.ahead_of)
        place = words.index(option.ahead_of) if option and is_ahead else len(words)
        words[place:place] = _option_words(name, value, options)
    return words


def _option_words(name: str, value: Any, options: Mapping[str, Option]) -> list[str]:
    option = options.get(plain_name(name))
    if option is None or option.action == "config":
        flag = name if name.startswith("-") else f"--{name}"
        if isinstance(value, bool):
            return [flag] if value else []
        return [flag, *map(_text, value)] if isinstance(value, list) else _pair(flag, value)
    if option.is_positional:
        return list(map(_text, _items(value)))
    if option.action in ("const", "flag"):
        return _switch(name, value, option, options)
    if option.action == "count":
        return [option.flag for _ in range(int(value) - (option.default if isinstance(option.default, int) else 0))]
    if option.action == "append":
        if value == option.default:
            return []  # argparse would append to its default
        if not option.takes_list:
            return [word for item in _items(value) for word in _pair(option.flag, item)]
    if option.takes_list:
        return [option.flag, *map(_text, _items(value))]
    is_untyped_switch = option.type in ("", "str") and isinstance(option.default, bool) and isinstance(value, bool)
    if is_untyped_switch and value == option.default:
        return []  # it would arrive as text, and the text "False" is true
    if option.type == "bool" and not as_switch(value):
        return [option.flag, ""]  # `bool("False")` is true
    if option.type == "int" and isinstance(value, float) and value.is_integer():
        return _pair(option.flag, int(value))
    return _pair(option.flag, value)


def _switch(name: str, value: Any, option: Option, options: Mapping[str, Option]) -> list[str]:
    """The flag that gives a switch this value, or nothing if the script's default does."""
    setters = [one for one in options.values() if one.dest == option.dest and one.action == "const"]
    if option.action == "const" and option.is_named_for_its_value(name, value):
        wanted = as_switch(value) if isinstance(option.const, bool) else value
        if setter := next((one for one in setters if one.const == wanted), None):
            return [setter.flag]
        if wanted == option.default or (wanted is False and option.default in (None, keys.MISSING)):
            return []
        if isinstance(wanted, bool) or not isinstance(option.const, bool):
            raise SettingError(f"args.{name}={value!r} is refused: the script has no option that sets it so.")
    if as_switch(value) not in (True, False):
        raise SettingError(f"args.{name}={value!r} is refused: {option.flag} is a switch. Use true or false.")
    if as_switch(value):
        return [option.flag]
    if option.action == "flag" or option.default != option.const:
        return []
    if opposite := next((one for one in setters if one.const != option.const), None):
        return [opposite.flag]
    raise SettingError(f"args.{name}={value!r} is refused: the script has no option that turns {option.flag} off.")


def _pair(flag: str, value: Any) -> list[str]:
    """Text that starts with a dash would be taken for the next option."""
    text = _text(value)
    return [f"{flag}={text}"] if isinstance(value, str) and text.startswith("-") else [flag, text]


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    if isinstance(value, float) and value < 0:
        return format(Decimal(repr(value)), "f")  # argparse takes `-1e-05` for an option
    return json.dumps(value) if isinstance(value, list | dict) else str(value)
