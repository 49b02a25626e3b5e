"""Keeping credentials out of everything that is written down."""

import os
import re
from collections.abc import Mapping
from typing import Any

from sweeps.uploads import as_submitted

HIDDEN = "***"
_NAMES = r"password|passwd|passphrase|secret|(?:api|access|secret|account)[_-]?key"
_NAMES += r"|(?:api|auth|access|bearer|hf|hub|refresh|session)[_-]?token"
_SECRET_NAME = re.compile(rf"(^|[._-])({_NAMES})$", re.I)
_SECRET_VARIABLE = re.compile(r"(PASSWORD|SECRET|TOKEN|(API|ACCESS|SECRET)_?KEY)$")
_RANDOM = r"(?:[\w.+/=%~-]{20,}|(?=[\w.+/=%~-]{0,20}\d)[\w.+/=%~-]{12,})"
"""Text that looks generated. A `token` may be a word of a vocabulary, such as `cls`, so it is a secret only then."""
_VALUE = r"""(?:(?<=')[^'\n]+|(?<=")[^"\n]+|[^\s'"&;,)]+)"""
_IN_TEXT = [
    re.compile(pattern, re.I)
    for pattern in (
        r"""(://[^/:\s]*:)(?:[^/\s]*|(?!\d+[/?])[^\s'"?]{0,200})(?=@)""",  # user:PASSWORD@host, but not host:80/a@b
        rf"(https?://){_RANDOM.replace('/', '')}(?=@[^@:/\s]*(?::\d+)?(?:[/\s]|$))",  # https://TOKEN@host
        r"""([?&][\w-]*(?:password|secret|token|signature|credential|(?<=[?&])sig)=)[^&\s'"]+""",
        rf"""((?:[?&][\w-]*key=|\btoken['"]?(?:=|: )['"]?|\bBearer |Authorization['"]?: ['"]?\w+ )){_RANDOM}""",
        rf"""((?<![a-z])(?:{_NAMES}|(?<=;)pwd)(?:=['"]?|['"]?(?: = |: ?)['"]))(?!\$\{{){_VALUE}""",
        r"\b()(?-i:hf_[A-Za-z0-9]{30,}|gh[pos]_[A-Za-z0-9]{30,}|sk-(?=[\w-]{0,40}[A-Z])[\w-]{30,})",
    )
]
"""In each pattern, the secret is what follows the first group."""


def redact(value: Any, key: str = "") -> Any:
    """The value with `***` for its secrets. It may be free text, or the settings under a dotted `key`.

    Everything that is written down passes through here, so a Ray job's temporary paths also become the submitter's.
    """
    if isinstance(value, Mapping):
        return {name: redact(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, key) for item in value]
    if not isinstance(value, str) or not value:
        return value
    is_token = key.rpartition(".")[2] == "token" and re.fullmatch(_RANDOM, value)
    if is_token or (_SECRET_NAME.search(key) and not value.startswith("${")):
        return HIDDEN
    text = as_submitted(value)
    for pattern in _IN_TEXT:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    if not key:
        # An error message may quote a variable's secret with nothing around it. A short one could be any word.
        for name in filter(_SECRET_VARIABLE.search, list(os.environ)):
            if re.fullmatch(_RANDOM, secret := os.environ.get(name, "")):
                text = text.replace(secret, HIDDEN)
    return text


def is_redacted(value: Any, key: str) -> bool:
    """Whether a stored setting has `***` where `redact` would have put it. Elsewhere, `***` is the user's own text."""
    if isinstance(value, Mapping):
        return any(is_redacted(item, str(name)) for name, item in value.items())
    if isinstance(value, list):
        return any(is_redacted(item, key) for item in value)
    return isinstance(value, str) and HIDDEN in value and redact(value.replace(HIDDEN, "x" * 20), key) == value


def may_equal(stored: Any, value: Any) -> bool:
    """Whether a stored setting could be this value. An earlier release may have hidden more of it, or less."""
    if redact(stored) == redact(value):
        return True
    if isinstance(stored, list) and isinstance(value, list):
        return len(stored) == len(value) and all(map(may_equal, stored, value))
    if isinstance(stored, str) and isinstance(value, str):
        return re.fullmatch(".*".join(map(re.escape, stored.split(HIDDEN))), value) is not None
    return False
