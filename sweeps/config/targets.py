"""Building an object that the settings describe as `{_target_: module.Class, argument: value, ...}`."""

import sys
from typing import Any

from sweeps.redaction import redact
from trainables.errors import SettingError


def instantiate(key: str, described: dict[str, Any], code: str) -> Any:
    """`key` is the setting, for an error's message. The class may also be one in the folder of the task's `code`."""
    import hydra.utils

    if code not in sys.path:
        sys.path.append(code)
    try:
        return hydra.utils.instantiate(described, _convert_="all")
    except Exception as error:
        cause = error.__cause__ or error
        reason = redact(f"{type(cause).__name__}: {cause}".splitlines()[0])
        raise SettingError(f"{key}: {described['_target_']} cannot be built ({reason}).") from error
