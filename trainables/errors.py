"""The error for bad input, and the pieces that its messages share."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class SettingError(ValueError):
    """Bad input. The message names the cause and the way out, and commands show it without a traceback."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or lists the names when none is close."""
    names = sorted(known)
    if close := get_close_matches(name, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Known: {', '.join(names[:40]) or 'none'}{', ...' if len(names) > 40 else ''}."


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise SettingError(
            f"{purpose} needs the {extra!r} extra. In the sweep-and-prune checkout: pip install '.[{extra}]'"
        ) from None
