"""Nested settings, addressed by dotted key."""

from collections.abc import Mapping
from typing import Any

from trainables.errors import SettingError

# The keys below these settings are names that users choose, which may hold dots.
NAMED_ENTRIES = ("train.lr_scales.", "train.loss_weights.", "pruning.train.lr_scales.", "pruning.train.loss_weights.")
MISSING: Any = object()


def path_of(key: str) -> list[str]:
    for prefix in NAMED_ENTRIES:
        if key.startswith(prefix):
            return [*prefix.split(".")[:-1], key.removeprefix(prefix)]
    return key.split(".")


def get(tree: Any, key: str, default: Any = None) -> Any:
    for part in path_of(key):
        if not isinstance(tree, Mapping) or part not in tree:
            return default
        tree = tree[part]
    return tree


def put(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = path_of(key)
    for depth, part in enumerate(parents):
        if isinstance(tree.get(part), list):
            raise SettingError(f"{key} cannot be set: {'.'.join(parents[: depth + 1])} is a list. Give the whole list.")
        if not isinstance(tree.get(part), dict):
            tree[part] = {}
        tree = tree[part]
    tree[last] = value


def drop(tree: dict[str, Any], key: str) -> None:
    *parents, last = path_of(key)
    holder = get(tree, ".".join(parents)) if parents else tree
    if isinstance(holder, dict):
        holder.pop(last, None)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in tree.items():
        nested = isinstance(value, Mapping) and value
        flat.update(flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value})
    return flat
