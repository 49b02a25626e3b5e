"""The error for bad input, and the pieces that its messages share."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class SettingError(ValueError):
    """Bad input, which commands show without a traceback.

    The message is the `problem` and then the `way_out`. `key` is the setting whose value is wrong by itself, if one is.
    """

    def __init__(self, problem: str, key: str | None = None, way_out: str = "") -> None:
        super().__init__(f"{problem} {way_out}" if way_out else problem)
        self.problem = problem
        self.key = key
        self.way_out = way_out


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
