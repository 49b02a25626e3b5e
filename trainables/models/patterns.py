"""Choosing parameters by name."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from trainables.errors import SettingError


class UncutPattern(str):
    """A pattern for a model that has since lost blocks. It goes by the earlier names, and what it chose may be gone."""

    earlier_name: Callable[[str], str]

    def __new__(cls, pattern: str, earlier_name: Callable[[str], str]) -> "UncutPattern":
        self = super().__new__(cls, pattern)
        self.earlier_name = earlier_name
        return self


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern, with shell wildcards, equals a run of the name's dotted parts."""
    if isinstance(pattern, UncutPattern):
        name = pattern.earlier_name(name)
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def select(names: Iterable[str], patterns: Sequence[str], setting: str) -> list[str]:
    """The names that any pattern matches. A pattern that matches none is refused."""
    names = list(names)
    for pattern in patterns:
        if not isinstance(pattern, UncutPattern) and not any(matches(name, pattern) for name in names):
            modules = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
            shown = ", ".join(modules[:12]) + (", ..." if len(modules) > 12 else "")
            raise SettingError(f"{setting} pattern {pattern!r} selects nothing. It can choose from: {shown}.")
    return [name for name in names if any(matches(name, pattern) for pattern in patterns)]


def select_blocks(model: nn.Module, patterns: Sequence[str], setting: str) -> dict[str, nn.Module]:
    """The outermost modules that the patterns match, by path. A list of blocks stands for its items."""
    modules = dict(model.named_modules())
    called = [path for path, module in modules.items() if path and not _only_lists_blocks(module)]
    found: dict[str, nn.Module] = {}
    for path in select(called, patterns, setting):
        if not inside(path, found):
            found[path] = modules[path]
    return found


def _only_lists_blocks(module: nn.Module) -> bool:
    """Tell whether this is a container that is never called, or a `Sequential` of blocks of one class."""
    if type(module).forward is not nn.Sequential.forward:
        return type(module).forward is nn.Module.forward
    blocks = list(module.children())
    return len(blocks) > 1 and len(set(map(type, blocks))) == 1 and all(block._modules for block in blocks)


def inside(name: str, modules: Iterable[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)
