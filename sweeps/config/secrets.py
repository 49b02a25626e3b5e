"""A task's secrets are not stored with its model. They come back from the environment, or cannot be read at all."""

import copy
import os
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from sweeps.config import keys
from sweeps.redaction import HIDDEN, is_redacted, redact
from trainables.errors import SettingError

_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)[^${}]*\}")


def without_secrets(values: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """A task's values, redacted. A secret that the space has `written` as `${oc.env:NAME}` keeps that form."""
    stored = redact(values)
    for key, value in keys.flatten(stored).items():
        text = keys.get(written, key)
        if is_redacted(value, key) and isinstance(text, str) and _VARIABLE.search(text):
            text = _VARIABLE.sub(r"${oc.env:\1}", text)  # a default would be a secret too
            if "${" not in _VARIABLE.sub("", text):
                keys.put(stored, key, text)
    return stored


def restore_secrets(stored: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, "Withheld"]]:
    """A task's values with the secrets that the environment has, and by key a stand-in for each that it lacks."""
    values, withheld = copy.deepcopy(dict(stored)), {}
    for key, text in keys.flatten(stored).items():
        if is_redacted(text, key):
            text = "${oc.env:TASK_" + re.sub(r"\W", "_", key).upper() + "}"
        names = _VARIABLE.findall(text) if isinstance(text, str) else []
        if missing := [name for name in names if name not in os.environ]:
            withheld[key] = Withheld(key, missing[0])
        elif names:
            keys.put(values, key, _VARIABLE.sub(lambda found: os.environ[found[1]], text))
    return values, withheld


class Withheld:
    """Stands for a secret that is not at hand. A model that does not use it loads, and any use of it raises."""

    def __init__(self, key: str, variable: str) -> None:
        self._message = (
            f"task.{key} was not stored, since it looks like a secret, but the model needs it. "
            f"Put its value in the environment variable {variable}."
        )

    def __repr__(self) -> str:
        return HIDDEN

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        raise SettingError(self._message)

    __eq__ = __hash__ = __str__ = __fspath__ = __len__ = __getitem__ = __add__ = __radd__ = _refuse
