"""Choosing parameters by name."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from trainables.errors import SettingError


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern, with shell wildcards, equals a run of the name's dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def select(names: Iterable[str], patterns: Sequence[str], setting: str) -> list[str]:
    """The names that any pattern matches. A pattern that matches none is refused."""
    names = list(names)
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            modules = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
            shown = ", ".join(modules[:12]) + (", ..." if len(modules) > 12 else "")
            raise SettingError(f"{setting} pattern {pattern!r} selects nothing. It can choose from: {shown}.")
    return [name for name in names if any(matches(name, pattern) for pattern in patterns)]


def inside(name: str, modules: Iterable[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)
