"""A trial's recipe: the space's settings with its searched values filled in, resolved and checked."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic_core import to_jsonable_python

from sweeps.config import keys
from sweeps.config.code import code_fingerprints, import_root, is_installed
from sweeps.config.compose import Composed, absolute_path
from sweeps.config.launch_values import pinned
from sweeps.config.secrets import without_secrets
from sweeps.config.settings import SweepSettings
from sweeps.config.tasks import build_task, import_task, plain_types, task_fields
from sweeps.config.words import as_switch
from sweeps.uploads import located
from trainables.errors import SettingError, nearest
from trainables.pruning.levels import level_training
from trainables.pruning.settings import PruningSettings
from trainables.settings import dotted_fields, idle_message, parse
from trainables.task import Task
from trainables.training.settings import TrainSettings

SECTIONS = ("task", "train", "pruning")
PATH_KEYS = {"results", "code", "warm_start", "train.init_from", "pruning.checkpoint"}
RANGE_FIELDS = ("choices", "low", "high", "step")
OPEN_KEYS = ("train.optimizer.", "pruning.train.optimizer.", "args.")


@dataclass(frozen=True)
class Recipe:
    """A trial's settings as plain JSON. `idle` maps each given key that has no effect to what it would need."""

    task: dict[str, Any]
    train: dict[str, Any]
    pruning: dict[str, Any]
    idle: dict[str, str] = field(default_factory=dict)

    def flat(self) -> dict[str, Any]:
        sections = {name: getattr(self, name) for name in SECTIONS}
        return keys.flatten({name: section for name, section in sections.items() if section})


class Template:
    """The composed tree, with the types of its keys. It knows the task's keys after `load_code`.

    `launch` holds the values of `${now:...}` and `${hydra:...}`.
    """

    sections: tuple[str, ...] = ("task", "train")
    """Those that say what is trained, and how."""

    def __init__(self, composed: Composed, launch: dict[str, Any] | None = None) -> None:
        self.composed, self.launch = composed, launch or {}
        self.fields = dotted_fields(SweepSettings) | dotted_fields(TrainSettings, "pruning.train.")
        self.task_class: type[Task] | None = None
        self._defaults = {
            key: field.default for key, field in self.fields.items() if not key.startswith("pruning.train.")
        }

    def load_code(self, code: str, fresh: bool) -> dict[str, str]:
        """Import the training code, and learn its settings. Returns its fingerprints."""
        kind = import_task(keys.get(self.composed.tree, "task._target_"), code, fresh)
        self._know_task(kind)
        return code_fingerprints(kind)

    def code_root(self) -> str | None:
        """Where the code was imported from, unless it is installed."""
        kind = self.task_class
        assert kind is not None
        root = import_root(kind)
        return None if root is None or is_installed(root) or kind.__module__.startswith("trainables.") else str(root)

    def _know_task(self, kind: type[Task]) -> None:
        self.task_class = kind
        self.fields |= task_fields(kind)
        self._defaults |= {key: field.default for key, field in task_fields(kind).items() if not field.is_required()}
        self._convert_text()

    def changed(self, composed: Composed) -> "Template":
        """The template of other settings for the same code, which is not read again."""
        other = copy.copy(self)
        other.composed = composed
        if self.task_class:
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
            nested = key.startswith("task.") and ".".join(key.split(".")[:2]) in self.fields
            if nested or key.startswith(OPEN_KEYS) or (key.startswith("task.") and self.task_class is None):
                return None
            raise SettingError(f"{key} is not a setting. {nearest(key, self.fields)}")
        allowed = self._types(key)
        return None if Any in allowed else "float" if float in allowed else "int" if int in allowed else "other"

    def holds_paths(self, key: str) -> bool:
        return key in PATH_KEYS or Path in self._types(key, items=True)

    def may_hold_path(self, key: str) -> bool:
        return self.holds_paths(key)

    def input_paths(self, recipe: Recipe) -> Iterator[tuple[str, str]]:
        """Each path that the recipe names, with its key."""
        for key, value in recipe.flat().items():
            if self.holds_paths(key) and value is not None:
                yield from ((key, path) for path in (value if isinstance(value, list) else [value]))

    def is_fingerprinted(self, key: str, path: str) -> bool:
        return key != "pruning.checkpoint"

    def stored(self, recipe: Recipe) -> dict[str, Any]:
        """The part of a space that says what this recipe trains, as it may be written to a file."""
        return {"task": without_secrets(recipe.task, self.composed.tree["task"]), "train": recipe.train}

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

    def _takes_none(self, key: str) -> bool:
        return key not in self.fields or self.fields[key].annotation not in (int, float, str, bool)

    def recipe(self, values: Mapping[str, Any], searched: tuple[str, ...] = ()) -> Recipe:
        """The recipe for `values`. A `searched` key that is not among them is inactive, and takes its default."""
        assert self.task_class is not None
        tree = self.resolve(values, paths=True)
        for key in searched:
            if key not in values and self.default(key) is not keys.MISSING:
                keys.drop(tree, key)
        task, train, pruning = (
            {k: v for k, v in (tree.get(name) or {}).items() if v is not None or name == "task"} for name in SECTIONS
        )
        # `null` restores a field's default, unless the field can itself be None.
        task = {name: value for name, value in task.items() if value is not None or self._takes_none(f"task.{name}")}
        build_task(self.task_class, task)
        idle = {f"train.{name}": need for name, need in parse(TrainSettings, train, "train.").idle().items()}
        train = {name: value for name, value in train.items() if f"train.{name}" not in idle}
        settings = parse(PruningSettings, pruning, "pruning.")
        idle |= {f"pruning.{name}": need for name, need in settings.idle().items()}
        pruning = {name: value for name, value in pruning.items() if f"pruning.{name}" not in idle}
        if settings.on:
            level_training(train, settings)
        for key, need in idle.items():
            if key in values and values[key] != self.default(key):
                raise SettingError(idle_message(key, need).partition(" Change")[0] + " Give its range a `when`.")
        return Recipe(task, train, pruning, idle)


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
