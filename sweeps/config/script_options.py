"""The options that a script declares with argparse or click, and the command line that they call for."""

import ast
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from sweeps.config import keys
from sweeps.config.words import as_switch, as_word
from trainables.errors import SettingError

CONSTANT_ACTIONS = ("store_true", "store_false", "store_const")


@dataclass(frozen=True)
class Option:
    """One `add_argument` call, or a function's parameter. `type` is a name, and `default` is MISSING if unknown."""

    flags: tuple[str, ...] = ()
    dest: str = ""
    action: str = ""
    type: str = ""
    default: Any = field(default_factory=lambda: keys.MISSING)
    takes_list: bool = False
    required: bool = False

    @property
    def flag(self) -> str:
        return next((flag for flag in self.flags if flag.startswith("--")), self.flags[0])


def plain_name(name: str) -> str:
    """`--batch-size`, `batch-size` and `batch_size` are one option."""
    return name.lstrip("-").replace("-", "_")


def read_options(files: Iterable[Path]) -> dict[str, Option]:
    """By each plain name that an option has. The first file is the script, whose own declarations come first."""
    found: dict[str, Option] = {}
    for index, file in enumerate(files):
        calls = [node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.Call)]
        calls = [call for call in calls if isinstance(call.func, ast.Attribute) and _declares_option(call.func)]
        options = [option for option in map(_option, sorted(calls, key=lambda call: call.lineno)) if option.flags]
        # An imported module's positional arguments are those of its own command.
        options = [option for option in options if index == 0 or option.flag.startswith("-")]
        for option in options:
            for flag in option.flags:
                found.setdefault(plain_name(flag), option)
        for option in options:
            found.setdefault(option.dest, option)
    return found


def _declares_option(function: ast.Attribute) -> bool:
    is_click = isinstance(function.value, ast.Name) and function.value.id == "click"
    return function.attr == "add_argument" or (is_click and function.attr == "option")


def _as_argparse(flags: tuple[str, ...], given: dict[Any, ast.expr]) -> tuple[tuple[str, ...], str]:
    """The flags of one of click's options, and the action that argparse has for it."""
    flags = tuple(flag for flag in flags if flag.startswith("-"))  # a bare word only names the parameter
    if pair := next((flag for flag in flags if "/--no-" in flag), None):
        return (pair.partition("/")[0],), "BooleanOptionalAction"
    actions = {"is_flag": "store_true", "multiple": "append", "count": "count"}
    return flags, next((action for key, action in actions.items() if _literal(given.get(key)) is True), "")


def _option(call: ast.Call) -> Option:
    flags = tuple(flag for flag in map(_literal, call.args) if isinstance(flag, str))
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    action, kind = (_name(given.get(key)) for key in ("action", "type"))
    if _name(call.func) == "option":
        flags, action = _as_argparse(flags, given)
        kind = kind.replace("bool", "")  # click reads the word False as it is meant
    if not flags:
        return Option()
    dest = _name(given.get("dest")) or plain_name(Option(flags).flag)
    implied = {"store_true": False, "store_false": True}.get(action, keys.MISSING)
    default = _literal(given["default"]) if "default" in given else implied
    takes_list = "nargs" in given and _literal(given["nargs"]) != "?"
    required = _literal(given.get("required")) is True or not flags[0].startswith("-")
    return Option(flags, dest, action, kind, default, takes_list, required)


def _literal(node: ast.expr | None) -> Any:
    try:
        return json.loads(json.dumps(ast.literal_eval(node), allow_nan=False)) if node else keys.MISSING
    except (ValueError, TypeError):
        return keys.MISSING


def _name(node: ast.expr | None) -> str:
    """`"store_true"`, `float` or `argparse.BooleanOptionalAction`, as its last word."""
    return ast.unparse(node).strip("'").rpartition(".")[2] if node else ""


def command_words(args: Mapping[str, Any], style: str, options: Mapping[str, Option]) -> list[str]:
    """A script's arguments. Positional ones come first, so that no list can take them for its own items."""
    flat = keys.flatten(args)
    if style == "hydra":
        return [as_word(name, value) for name, value in flat.items()]
    positional = [name for name, option in options.items() if not option.flag.startswith("-")]
    given = {plain_name(name): value for name, value in flat.items() if value is not None}
    words = [_text(item) for name in positional if name in given for item in _items(given[name])]
    for name, value in flat.items():
        if value is not None and plain_name(name) not in positional:
            words += _option_words(name, value, options)
    return words


def _option_words(name: str, value: Any, options: Mapping[str, Option]) -> list[str]:
    option = options.get(plain_name(name))
    if option is None:
        flag = name if name.startswith("-") else f"--{name}"
        if isinstance(value, bool):
            return [flag] if value else []
        return [flag, *map(_text, value)] if isinstance(value, list) else _pair(flag, value)
    if option.action in (*CONSTANT_ACTIONS, "BooleanOptionalAction"):
        return _switch(name, as_switch(value), option, options)
    if option.action == "count":
        return [option.flag for _ in range(int(value))]
    if option.action == "append" and not option.takes_list:
        return [word for item in _items(value) for word in _pair(option.flag, item)]
    if option.takes_list:
        return [option.flag, *map(_text, _items(value))]
    if option.type == "bool" and not as_switch(value):
        return [option.flag, ""]  # `bool("False")` is true
    if option.type == "int" and isinstance(value, float) and value.is_integer():
        return _pair(option.flag, int(value))
    return _pair(option.flag, value)


def _switch(name: str, value: Any, option: Option, options: Mapping[str, Option]) -> list[str]:
    if value not in (True, False):
        raise SettingError(f"args.{name}={value!r} is refused: {option.flag} is a switch. Use true or false.")
    if option.action == "BooleanOptionalAction":
        return [option.flag if value else f"--no-{option.flag[2:]}"]
    if plain_name(name) != option.dest:  # as `no_cuda` for `--no-cuda` with `dest="cuda"`
        return [option.flag] if value else []
    action = "store_true" if value else "store_false"
    setters = [one for one in options.values() if one.dest == option.dest and one.action == action]
    if setters:
        return [setters[0].flag]
    if option.action == "store_const":
        return [option.flag] if value else []
    if option.default == (not value):
        raise SettingError(f"args.{name}={value!r} is refused: the script has no option that sets it so.")
    return []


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
