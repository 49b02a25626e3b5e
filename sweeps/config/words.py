"""Writing `key=value` words, and reading those of commands that take only plain text. Neither needs Hydra."""

import re
from collections.abc import Sequence
from typing import Any

from trainables.errors import SettingError, nearest

SWITCH_WORDS = dict.fromkeys(("yes", "on", "true"), True) | dict.fromkeys(("no", "off", "false"), False)


def read_words(words: Sequence[str], keys: Sequence[str]) -> dict[str, str]:
    """Read `key=value` words as plain text, for a command that takes only these `keys`."""
    given = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise SettingError(f"A word is not of the form key=value, with one of: {', '.join(keys)}. See --help.")
        if key not in keys:
            raise SettingError(f"{key} is not a setting of this command. {nearest(key, keys)}")
        if not value:
            raise SettingError(f"{key}= has no value. Give one, or leave it out.")
        given[key] = value[1:-1] if len(value) > 2 and value[0] == value[-1] in "'\"" else value
    return given


def as_word(key: str, value: Any) -> str:
    """The override that sets a key to this value."""

    def text(value: Any) -> str:
        if isinstance(value, str):
            bare = re.fullmatch(r"[A-Za-z_/][\w./-]*", value, re.ASCII)
            if bare and value.lower() not in ("null", "true", "false", "inf", "nan"):
                return value
            return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), value) + "'"
        if isinstance(value, list | tuple):
            return f"[{','.join(map(text, value))}]"
        if isinstance(value, dict):
            return "{" + ",".join(f"{name}:{text(item)}" for name, item in value.items()) + "}"
        return "null" if value is None else str(value).lower()

    return f"{key}={text(value)}"


def as_switch(value: Any) -> Any:
    """What `yes`, `no`, `on` and `off` mean to a setting that is a switch."""
    return SWITCH_WORDS.get(value.lower(), value) if isinstance(value, str) else value
