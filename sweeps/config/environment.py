"""Settings that come from the environment.

Such a setting is stored as its reference, `${oc.env:NAME}`, and never as its value. A *mark* beside the reference
tells a later command, or a model that is loaded, whether the value is still the same. It is a slow, salted hash, and
leaves out credentials: they can be neither guessed from it nor make a difference when they are replaced.

A served model imports this module, so it needs OmegaConf only for references that another resolver wraps.
"""

import copy
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NoReturn

from sweeps.config import keys
from sweeps.redaction import (
    HIDDEN,
    Secrets,
    environment_credentials,
    is_credential,
    is_redacted,
    is_replaceable,
    looks_generated,
    redact,
    secrets_in,
    without_passwords,
)
from sweeps.uploads import as_submitted
from trainables.errors import SettingError

CALL = re.compile(r"(?<!\\)\$\{\s*oc\.env\s*:")
_VARIABLE = re.compile(CALL.pattern + r"""\s*['"]?([\w.-]+)""")
_REFERENCE = re.compile(r"\$\{oc\.env:([\w.-]+)\}")
_NUMBER_OR_WORD = re.compile(r"[-+.\d_eE]*|[A-Za-z_-]{,8}|.{,5}")


def reference(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def variables_in(value: Any) -> list[str]:
    """The names of the variables that a setting refers to."""
    return [name for text in keys.texts(value) for name in _VARIABLE.findall(text)]


def filled_in(value: Any) -> Any:
    """Replace each plain reference in a setting with its variable's value, if that is set."""
    return keys.map_texts(value, lambda text: _REFERENCE.sub(lambda one: os.environ.get(one[1], one[0]), text))


def with_references(value: Any, variables: Mapping[str, str]) -> Any:
    """Replace the values of these variables with their references, wherever they stand in a setting."""
    names = {secret: name for name, secret in sorted(variables.items(), reverse=True)}
    if not names:
        return value
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
    return keys.map_texts(value, lambda text: pattern.sub(lambda one: reference(names[one[0]]), text))


class Origins:
    """Tells which variable a live Python text came from, as after `KEY = os.environ["NAME"]`, if it may be a secret."""

    def __init__(self) -> None:
        self._credentials = environment_credentials()
        self._generated = {value: name for name, value in sorted(os.environ.items()) if looks_generated(value)}

    def written(self, text: str) -> str:
        """The text with references for its secrets. It is unchanged if it has none."""
        if any(secret in text for secret in self._credentials.values()):
            return with_references(text, self._credentials)
        return reference(self._generated[text]) if text in self._generated else text


# What a space must not show


def secrets_of(settings: Mapping[str, Any], is_shown: Callable[[str], bool]) -> Secrets:
    """The secrets among settings as they were written, by dotted key, and in the variables that they refer to.

    `is_shown(key)` says that a setting's value is public by its nature, as the name of the sweep's folder is.
    """
    credentials: set[str] = set()
    private: dict[str, str] = {}
    public = [os.getcwd(), os.path.expanduser("~"), os.environ.get("USER", "")]
    for key, written in settings.items():
        credentials.update(secrets_in(written, key), secrets_in(filled_in(written), key))
        public += keys.texts(filled_in(written) if is_shown(key) else written)
        for name in variables_in(written):
            value = os.environ.get(name, "")
            if is_credential(name, value):
                credentials.add(value)
            elif not _is_ordinary(value):
                private[value] = name
                credentials.update(secrets_in(value))
    private = {value: name for value, name in private.items() if not any(value in text for text in public)}
    credentials.update(filter(looks_generated, private))
    return Secrets(frozenset(credentials), frozenset(item for item in private.items() if item[0] not in credentials))


def _is_ordinary(value: str) -> bool:
    """Whether a log may well hold this text for other reasons: a number, a short word or a path."""
    is_path = os.path.exists(value) or (os.path.isabs(value) and os.path.exists(os.path.dirname(value)))
    return is_path or bool(_NUMBER_OR_WORD.fullmatch(value))


# Storing a setting


def stand_in_variable(key: str) -> str:
    """The variable that gives a setting whose value was not stored: `TASK_API_KEY` for `task.api_key`."""
    return re.sub(r"\W", "_", key).upper()


def with_written(settings: Mapping[str, Any], references: Mapping[str, Any]) -> dict[str, Any]:
    """Settings by dotted key, with these `references` in place of their values. One may stand for a whole group."""
    found = {}
    for key, value in settings.items():
        holder = next((one for one in references if f"{key}.".startswith(f"{one}.")), key)
        found[holder] = references.get(holder, value)
    return found


def storable(tree: Mapping[str, Any], references: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A tree of settings as it may be written to a file: with these `references`, by dotted key, and no secret."""
    stored = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key not in references and isinstance(value, Mapping):
            stored[name] = storable(value, references, f"{key}.")
        else:
            stored[name] = _without_secrets(key, references.get(key, value))
    return stored


def _without_secrets(key: str, value: Any) -> Any:
    """A reader would take `***` under an ordinary name for the user's text, so such a setting becomes a reference."""
    hidden = redact(value, key)
    has_lost_text = str(hidden).count(HIDDEN) > str(value).count(HIDDEN)
    if has_lost_text and "." in key and not key.startswith("search.") and not is_redacted(hidden, key):
        return reference(stand_in_variable(key))
    return hidden


def mark(key: str, written: Any, value: Any) -> str:
    """A hash of the `value` of a setting that was `written` with references, apart from its credentials."""
    variables = {name: os.environ.get(name, "") for name in variables_in(written)}
    credentials = {name: text for name, text in variables.items() if text and is_replaceable(name, text)}
    rest = without_passwords(with_references(keys.map_texts(value, as_submitted), credentials), key)
    return _slow_hash(key, json.dumps(rest, sort_keys=True))


@lru_cache(maxsize=256)
def _slow_hash(salt: str, text: str) -> str:
    """Takes about a tenth of a second and 32 MB, which is what each guess then costs."""
    return hashlib.scrypt(text.encode(), salt=f"sweeps {salt}".encode(), n=2**15, r=8, p=1, maxmem=2**26)[:6].hex()


def marked(key: str, written: Any, value: Any) -> str:
    """What stands for a setting in a sweep's identity: its reference and its mark."""
    return f"{redact(written, key)} (mark {mark(key, written, value)})"


# Reading it again


def restored(
    section: str, stored: Mapping[str, Any], marks: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, "Withheld"]]:
    """Fill in a stored section of settings from the environment.

    Returns the values, and by key a stand-in for each one that is missing there, or is not what its mark says.
    """
    values = copy.deepcopy(dict(stored))
    withheld = {}
    for name, written in keys.flatten(stored).items():
        key = f"{section}.{name}"
        own_variable = stand_in_variable(key)
        if is_redacted(written, key) or (variables_in(written) and own_variable in os.environ):
            value = read(key, reference(own_variable), None)
        elif variables_in(written):
            way_out = f" To use another value deliberately, put it in {own_variable}."
            value = read(key, written, marks.get(key), way_out)
        else:
            continue
        if isinstance(value, Withheld):
            withheld[name] = value
        else:
            keys.put(values, name, value)
    return values, withheld


def read(key: str, written: Any, expected_mark: str | None, way_out: str = "") -> Any:
    """The value of a stored reference, or a `Withheld` that says why it cannot be had."""
    names = variables_in(written)
    is_text = _is_plain(written)
    if missing := [name for name in names if name not in os.environ]:
        problem = f"{key} was not stored, since it may be a secret, but it is needed now."
        return Withheld(f"{problem} Put its value in the environment variable {missing[0]}.", is_text)
    try:
        value = _interpolated(written)
    except ValueError as error:
        return Withheld(f"{key}={written} cannot be worked out here ({error}).{way_out}", is_text)
    if expected_mark not in (None, mark(key, written, value)):
        problem = f"{key} comes from {' and '.join(names)}, which had another value in training."
        return Withheld(problem + way_out, is_text)
    return value


def _is_plain(written: Any) -> bool:
    """Whether all its interpolations are plain references."""
    return not any("${" in _REFERENCE.sub("", text) for text in keys.texts(written))


def _interpolated(written: Any) -> Any:
    if _is_plain(written):
        return filled_in(written)
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        return OmegaConf.to_container(OmegaConf.create([written]), resolve=True)[0]  # type: ignore[index]
    except OmegaConfBaseException as error:
        raise ValueError(str(error).splitlines()[0]) from None


class Withheld:
    """Stands for a value that is not at hand. A model that does not use it loads, and any use of it raises.

    Only a test whether it is set passes, and only for text, which is not withheld when it is empty.
    """

    def __init__(self, message: str, is_text: bool = True) -> None:
        self.refusal = message
        self._is_text = is_text

    def of_other_type(self) -> "Withheld":
        """The same for a switch or a number, whose truth is part of its value."""
        return Withheld(self.refusal, is_text=False)

    def __repr__(self) -> str:
        return HIDDEN

    def __bool__(self) -> bool:
        return self._is_text or self._refuse()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        raise SettingError(self.refusal)

    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse
    __str__ = __fspath__ = __len__ = __getitem__ = __int__ = __index__ = __float__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse
