"""Writing `key=value` words, and reading those of commands that take only plain text. Neither needs Hydra."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from sweeps.redaction import redact
from trainables.errors import SettingError, nearest

SWITCH_WORDS = dict.fromkeys(("yes", "on", "true"), True) | dict.fromkeys(("no", "off", "false"), False)
OPTION = re.compile(r"--?(?P<name>[A-Za-z][\w.-]*)(?:=(?P<value>.*))?", re.S)
BARE_SWITCHES = ("debug", "delete", "detach", "refit", "accept-changes", "accept_changes")
"""After one of these as an option, the next word is not its value."""


def read_words(words: Sequence[str], keys: Sequence[str]) -> dict[str, str]:
    """Read `key=value` words as plain text, for a command that takes only these `keys`."""
    refuse_dashes(words)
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


def with_space_named(words: Sequence[str]) -> list[str]:
    """Take the first word without `=` for the space, as in `sweeps run sweep.yaml`, unless `space=` names one."""
    named = list(words)
    if not any(word.startswith("space=") for word in words):
        for index, word in enumerate(words):
            if not word.startswith("-") and not re.match(r"[+~]*[\w./-]*=|~[\w.]+$", word):
                named[index] = as_word("space", word)
                break
    return named


def without_dashes(words: Sequence[str]) -> list[str]:
    """Rewrite options such as `--trials 5` and `--debug` as `trials=5` and `debug=true`. Other words stay."""
    rewritten = []
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if not (option := OPTION.fullmatch(word)):
            rewritten.append(word)
            continue
        value = option["value"]
        if value is None:
            has_value = rest and not OPTION.fullmatch(rest[0]) and not re.match(r"[\w.]+=", rest[0])
            value = rest.pop(0) if has_value and option["name"] not in BARE_SWITCHES else "true"
        rewritten.append(f"{option['name'].replace('-', '_')}={value}")
    return rewritten


def refuse_dashes(words: Sequence[str]) -> None:
    """Answer options such as `--trials 5` with the words that they stand for."""
    if rewritten := [word for word in without_dashes(words) if word not in words]:
        raise SettingError("Settings are key=value, without dashes.", way_out=f"Write: {as_typed(rewritten)}")


def as_typed(words: Sequence[str]) -> str:
    """Write `key=value` words for a shell, without their secrets."""
    pairs = (word.partition("=") for word in words)
    return shlex.join(f"{key}={redact(value, key)}" for key, _, value in pairs)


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


def folders_and_settings(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split a command's words into folders and `key=value` settings. An existing folder may look like a setting."""
    refuse_dashes(words)
    folders = [word for word in words if not re.match(r"[\w.]+=", word) or os.path.isdir(word)]
    return folders, [word for word in words if word not in folders]
