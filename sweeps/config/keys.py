"""Nested settings, addressed by dotted key."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trainables.errors import SettingError

# The keys below these settings are names that users choose, which may hold dots.
NAMED_ENTRIES = ("train.lr_scales.", "train.loss_weights.", "pruning.train.lr_scales.", "pruning.train.loss_weights.")
MISSING: Any = object()


def path_of(key: str) -> list[str]:
    """Split a dotted key into the names of its levels."""
    for prefix in NAMED_ENTRIES:
        if key.startswith(prefix):
            return [*prefix.split(".")[:-1], key.removeprefix(prefix)]
    return key.split(".")


def get(tree: Any, key: str, default: Any = None) -> Any:
    for part in _path_in(tree, key):
        if not isinstance(tree, Mapping) or part not in tree:
            return default
        tree = tree[part]
    return tree


def _path_in(tree: Any, key: str) -> list[str]:
    """The path of a key in this tree. An argument within a chosen group lies beside it, as `opt.lr` beside `opt`."""
    path = path_of(key)
    if not _has_groups(key):
        return path
    for depth, part in enumerate(path[:-1]):
        tree = tree.get(part) if isinstance(tree, Mapping) else None
        if isinstance(tree, str):
            return [*path[:depth], ".".join(path[depth:])]
    return path


def _has_groups(key: str) -> bool:
    """A command line can hold both `opt=adam` and `opt.lr=0.1`, as Hydra's does."""
    return key.startswith("args.")


def put(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a value, and make the levels above it."""
    *parents, last = _path_in(tree, key)
    is_group = isinstance(value, str) and _has_groups(key)
    for depth, part in enumerate(parents):
        if isinstance(tree.get(part), list):
            raise SettingError(f"{key} cannot be set: {'.'.join(parents[: depth + 1])} is a list. Give the whole list.")
        if not isinstance(tree.get(part), dict):
            tree[part] = {}
        tree = tree[part]
    within = tree.get(last)
    tree[last] = value
    if is_group and isinstance(within, dict):
        tree |= flatten(within, f"{last}.")


def drop(tree: dict[str, Any], key: str) -> None:
    *parents, last = _path_in(tree, key)
    holder = get(tree, ".".join(parents)) if parents else tree
    if isinstance(holder, dict):
        holder.pop(last, None)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The tree's values by dotted key. A list, and an empty mapping, count as one value."""
    flat = {}
    for name, value in tree.items():
        nested = isinstance(value, Mapping) and value
        flat.update(flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value})
    return flat


def texts(value: Any) -> Iterator[str]:
    """Each text within a value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from texts(item)


def map_texts(value: Any, change: Callable[[str], Any]) -> Any:
    """A copy of a value, with `change` applied to each text within it."""
    if isinstance(value, Mapping):
        return {name: map_texts(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
