"""A trial's recipe: the space's settings with its searched values filled in, resolved and checked."""

import contextlib
import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic_core import to_jsonable_python

from sweeps.config import keys
from sweeps.config.compose import Composed, absolute_path
from sweeps.config.launch_values import pinned
from sweeps.config.settings import SweepSettings
from sweeps.config.tasks import plain_types
from sweeps.config.words import as_switch
from sweeps.uploads import located
from trainables.errors import SettingError, nearest
from trainables.settings import dotted_fields
from trainables.training.settings import TrainSettings

SECTIONS = ("task", "train", "pruning")
PATH_KEYS = {"results", "code", "warm_start", "train.init_from", "pruning.checkpoint"}
RANGE_FIELDS = ("choices", "low", "high", "step")
OPEN_KEYS = ("train.optimizer.", "pruning.train.optimizer.")


@dataclass(frozen=True)
class Recipe:
    """A trial's settings as plain JSON.

    `program` holds the program's own, such as a task's fields. `idle` maps each given key that has no effect to what
    it would need.
    """

    program: dict[str, Any]
    train: dict[str, Any] = field(default_factory=dict)
    pruning: dict[str, Any] = field(default_factory=dict)
    idle: dict[str, str] = field(default_factory=dict)

    def flat(self) -> dict[str, Any]:
        """The settings by dotted key."""
        sections = zip(SECTIONS, (self.program, self.train, self.pruning), strict=True)
        return keys.flatten({name: section for name, section in sections if section})


class Template:
    """The composed tree, with the types of its keys. A program adds its own with `learn_fields`.

    `launch` holds the values of `${now:...}` and `${hydra:...}`.
    """

    def __init__(self, composed: Composed, launch: dict[str, Any] | None = None) -> None:
        self.composed, self.launch = composed, launch or {}
        self.fields = dotted_fields(SweepSettings) | dotted_fields(TrainSettings, "pruning.train.")
        self._has_learnt_fields = False
        self._defaults = {
            key: field.default for key, field in self.fields.items() if not key.startswith("pruning.train.")
        }

    def learn_fields(self, fields: Mapping[str, Any]) -> None:
        """Take in pydantic's description of further settings, by dotted key."""
        self._has_learnt_fields = True
        self.fields |= fields
        self._defaults |= {key: field.default for key, field in fields.items() if not field.is_required()}
        self._convert_text()

    def changed(self, composed: Composed) -> Self:
        """The template of other settings for the same code, which is not read again."""
        other = copy.copy(self)
        other.composed = composed
        if self._has_learnt_fields:
            other._convert_text()
        return other

    def _convert_text(self) -> None:
        tree, search = self.composed.tree, self.composed.search
        for key, value in keys.flatten(tree).items():
            if self._types(key) == {bool}:  # a quoted number stays as written, since it is part of the sweep's name
                keys.put(tree, key, self.converted(key, value))
        for key, written in search.items():
            if not isinstance(written, dict):
                search[key] = self.converted(key, written)
                continue
            written |= {field: self.converted(key, written[field]) for field in RANGE_FIELDS if field in written}
            if isinstance(when := written.get("when"), dict):
                when |= {name: self.converted(name, wanted) for name, wanted in when.items()}

    def _types(self, key: str, items: bool = False) -> set[Any]:
        return plain_types(self.fields[key].annotation, items) if key in self.fields else set()

    def converted(self, key: str, value: Any) -> Any:
        """Text as the switch or number that pydantic will make of it, for ranges, conditions and constraints."""
        if isinstance(value, list):
            return [self.converted(key, item) for item in value]
        allowed = {float} if key.startswith(keys.NAMED_ENTRIES) else self._types(key, items=True)
        if self._types(key) == {bool}:
            return as_switch(value)
        if isinstance(value, str) and allowed & {int, float} and not allowed & {str, Any}:
            for number in (int, float):
                with contextlib.suppress(ValueError):
                    return number(value)
        return value

    def kind_of(self, key: str) -> Literal["int", "float", "other"] | None:
        if key.startswith(keys.NAMED_ENTRIES):
            return "float"
        if key not in self.fields:
            if self.is_open_key(key):
                return None
            raise SettingError(f"{key} is not a setting. {nearest(key, self.fields)}")
        allowed = self._types(key)
        return None if Any in allowed else "float" if float in allowed else "int" if int in allowed else "other"

    def is_open_key(self, key: str) -> bool:
        """Whether a key is allowed although no field declares it."""
        return key.startswith(OPEN_KEYS)

    def holds_paths(self, key: str) -> bool:
        return key in PATH_KEYS or Path in self._types(key, items=True)

    def default(self, key: str) -> Any:
        return _as_json(self._defaults.get(key, keys.MISSING))

    def value_of(self, key: str, values: Mapping[str, Any]) -> Any:
        if key in values:
            return values[key]
        value = keys.get(self.composed.tree, key)
        if _interpolates(value):
            value = keys.get(self.resolve(values), key)
        default = self.default(key)
        return self.converted(key, value) if value is not None or default is keys.MISSING else default

    def resolve(self, values: Mapping[str, Any], paths: bool = False) -> dict[str, Any]:
        """The whole tree for these searched values, with interpolations followed and, with `paths`, paths absolute."""
        composed = self.composed
        tree = copy.deepcopy(composed.tree)
        for key, text in composed.typed.items():
            if key in self.fields and self._types(key) <= {str, Path}:
                keys.put(tree, key, text)  # `name=1e3` is the text "1e3", not 1000.0
        for key, value in values.items():
            keys.put(tree, key, copy.deepcopy(value))
        if _interpolates(tree):
            tree = self._interpolate(tree)
        for key, value in keys.flatten(tree).items() if paths else ():
            if value is not None and self.holds_paths(key):
                searched = key in values and values[key] != keys.get(composed.tree, key)
                origin = (composed.search_origins if searched else composed.origins).get(key, Path.cwd())
                keys.put(tree, key, _absolute(value, origin, is_input=key != "results"))
        return tree

    def _interpolate(self, tree: dict[str, Any]) -> dict[str, Any]:
        flat, full = keys.flatten(tree), pinned(tree, self.launch)
        text = repr(tree)
        for key in self._defaults:
            is_unset = key in text and keys.get(tree, key, keys.MISSING) is keys.MISSING
            if is_unset and self.default(key) is not keys.MISSING:
                keys.put(full, key, self.default(key))
        try:
            config = OmegaConf.create(full)
            for key in (key for key, value in flat.items() if _interpolates(value)):
                node: Any = config
                for part in keys.path_of(key):
                    node = node[part]
                keys.put(tree, key, OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node)
        except (OmegaConfBaseException, RecursionError) as error:
            raise SettingError(f"An interpolation cannot be followed: {' '.join(str(error).split()[:16])}") from None
        return tree


def _interpolates(value: Any) -> bool:
    return "${" in repr(value)


def _absolute(value: Any, origin: Path, is_input: bool = True) -> Any:
    if isinstance(value, list):
        return [_absolute(item, origin) for item in value]
    if isinstance(value, dict | bool) or "://" in str(value):
        return value
    path = absolute_path(str(value), origin)
    return located(path) if is_input else path


def _as_json(value: Any) -> Any:
    return value if value is keys.MISSING else to_jsonable_python(value, fallback=repr)
