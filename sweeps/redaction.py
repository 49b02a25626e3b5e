"""Keeping credentials out of everything that is written down."""

import re
from collections.abc import Mapping
from typing import Any

from sweeps.uploads import as_submitted

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(^|[._-])(password|passwd|secret|api_?key|access_?key|(api|auth|access|hf|hub)_?token)$", re.I
)
_CREDENTIALS = re.compile(r"(://[^/:@\s]*:)[^/\s]*@")
_QUERY = re.compile(r"([?&][\w-]*(?:password|secret|token|signature|key)=)[^&\s]+", re.I)


def redact(value: Any, key: str = "") -> Any:
    """The value without passwords in URIs, and hidden whole if its key names a secret.

    Everything that is written down passes through here, so a Ray job's temporary paths also become the submitter's.
    """
    if isinstance(value, Mapping):
        return {name: redact(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, key) for item in value]
    if not isinstance(value, str):
        return value
    if (_SECRET_NAME.search(key) or key.rpartition(".")[2] == "token") and not value.startswith("${"):
        return HIDDEN
    return _QUERY.sub(rf"\1{HIDDEN}", _CREDENTIALS.sub(rf"\1{HIDDEN}@", as_submitted(value)))
