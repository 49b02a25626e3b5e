"""A trial's recipe: the space's settings with its searched values filled in, resolved and checked."""

import contextlib
import copy
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic_core import to_jsonable_python

from sweeps.config import environment, keys
from sweeps.config.compose import Composed, absolute_path
from sweeps.config.launch_values import pinned
from sweeps.config.settings import SweepSettings
from sweeps.config.tasks import plain_types
from sweeps.config.words import as_switch
from sweeps.uploads import located
from trainables.errors import SettingError, nearest_setting
from trainables.settings import dotted_fields
from trainables.training.settings import TrainSettings

PATH_KEYS = {"results", "code", "warm_start", "train.init_from", "pruning.checkpoint"}
RANGE_FIELDS = ("choices", "low", "high", "step")
OPEN_KEYS = ("train.optimizer.", "pruning.train.optimizer.", "train.schedule.", "pruning.train.schedule.")
TOKEN = re.compile("\ue001(.*?)\ue002")
"""Stands for a variable of the environment while a tree is interpolated, to show where its value goes."""
OTHER_KEY = re.compile(r"(?<!\\)\$\{([A-Za-z_][\w.]*)\}")


@dataclass(frozen=True)
class Recipe:
    """A trial's settings as plain JSON.

    `program` holds the program's own, whose keys begin with `section`. `idle` maps each given key that has no effect to
    what it would need. `references` has the form that may be stored of each value that comes from the environment.
    """

    program: dict[str, Any]
    train: dict[str, Any] = field(default_factory=dict)
    pruning: dict[str, Any] = field(default_factory=dict)
    idle: dict[str, str] = field(default_factory=dict)
    references: dict[str, Any] = field(default_factory=dict)
    section: str = "program"

    def flat(self) -> dict[str, Any]:
        """The settings by dotted key."""
        sections = {self.section: self.program, "train": self.train, "pruning": self.pruning}
        return keys.flatten({name: values for name, values in sections.items() if values})

    def written(self) -> dict[str, Any]:
        """The settings by dotted key, as records and reports show them."""
        return environment.with_written(self.flat(), self.references)


class Template:
    """The composed tree, with the types of its keys. A program adds its own with `learn_fields`.

    `launch` holds the values of `${now:...}` and `${hydra:...}`.
    """

    extra_names: ClassVar[dict[str, Any]] = {}
    """What else an interpolation may name, such as `${trial_folder}`, with its value."""

    def __init__(self, composed: Composed, launch: dict[str, Any] | None = None) -> None:
        self.composed = composed
        self.launch = launch or {}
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

    def implied_values(self) -> dict[str, Any]:
        """By key: the values that follow from the code and the other settings, once the code is loaded."""
        return {}

    def with_settings(self, composed: Composed, launch: dict[str, Any] | None = None) -> Self:
        """The template of these settings for the code that is loaded, which is not read again.

        It has its own copy of them, with the implied values filled in and text converted. Nothing changes that later.
        """
        other = copy.copy(self)
        other.composed = copy.deepcopy(composed)
        other.launch = self.launch if launch is None else launch
        for key, value in other.implied_values().items():
            keys.put(other.composed.tree, key, value)
        if self._has_learnt_fields:
            other._convert_text()
        return other

    def _convert_text(self) -> None:
        """Convert the switches among the values, and the switches and numbers in the ranges."""
        tree = self.composed.tree
        search = self.composed.search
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
        """The types that a key's field declares."""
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
        """What kind of value a range of this key holds. None if it may hold any. An unknown key is refused."""
        if key.startswith(keys.NAMED_ENTRIES):
            return "float"
        if key not in self.fields:
            if self.is_open_key(key):
                return None
            raise SettingError(f"{key} is not a setting. {nearest_setting(key, self.fields)}")
        allowed = self._types(key)
        return None if Any in allowed else "float" if float in allowed else "int" if int in allowed else "other"

    def is_open_key(self, key: str) -> bool:
        """Whether a key is allowed although no field declares it."""
        return key.startswith(OPEN_KEYS)

    def holds_text(self, key: str) -> bool:
        """Whether a value from the command line stays as it was typed, also if it looks like a number."""
        return key in self.fields and self._types(key) <= {str, Path}

    def holds_paths(self, key: str) -> bool:
        return key in PATH_KEYS or Path in self._types(key, items=True)

    def default(self, key: str) -> Any:
        """A key's default as JSON, or `keys.MISSING`."""
        return _as_json(self._defaults.get(key, keys.MISSING))

    def value_of(self, key: str, values: Mapping[str, Any]) -> Any:
        """The value of any setting in a trial with these searched values."""
        if key in values:
            return values[key]
        value = keys.get(self.composed.tree, key)
        if _interpolates(value):
            value = keys.get(self.resolve(values), key)
        default = self.default(key)
        return self.converted(key, value) if value is not None or default is keys.MISSING else default

    def resolve(self, values: Mapping[str, Any], paths: bool = False) -> dict[str, Any]:
        """The whole tree for these searched values, with interpolations followed and, with `paths`, paths absolute."""
        tree = self._with_values(values)
        if _interpolates(tree):
            config = self._interpolating(tree)
            for key, value in keys.flatten(tree).items():
                if _interpolates(value):
                    keys.put(tree, key, _followed(config, key))
        if paths:
            for key, value in keys.flatten(tree).items():
                if value is not None and self.holds_paths(key):
                    keys.put(tree, key, _absolute(value, self.origin(key, values), is_input=key != "results"))
        return tree

    def origin(self, key: str, values: Mapping[str, Any]) -> Path:
        """The folder to which a path in this setting is relative, in a trial with these searched values."""
        composed = self.composed
        is_drawn = key in values and values[key] != keys.get(composed.tree, key)
        return (composed.search_origins if is_drawn else composed.origins).get(key, Path.cwd())

    def references(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """By key: each setting that the environment has a part in, with `${oc.env:NAME}` in place of that part.

        It is found by interpolating twice, once with a token for each variable. A variable that is unset or empty has
        no part: a default is the space's own text.
        """
        tree = self._with_values(values)
        if not environment.variables_in(tree):
            return {}
        real = self._interpolating(tree)
        traced = self._interpolating(keys.map_texts(tree, lambda text: environment.CALL.sub("${sweeps.token:", text)))
        found = {}
        for key, written in keys.flatten(tree).items():
            if _interpolates(written) and (reference := _reference(real, traced, key)) is not None:
                found[key] = self._anchored(key, reference, values)
        return found

    def _anchored(self, key: str, written: Any, values: Mapping[str, Any]) -> Any:
        """Put its folder before each relative path, so that the reference means the same wherever it is read."""

        def anchored(text: str) -> str:
            path = environment.filled_in(text)
            is_relative = not (path.startswith(("/", "~")) or "://" in path or "${" in path)
            if is_relative and self.is_made_absolute(key, path, values):
                return os.path.join(self.origin(key, values), text)
            return text

        return keys.map_texts(written, anchored)

    def is_made_absolute(self, key: str, text: str, values: Mapping[str, Any]) -> bool:
        """Whether a trial gets this relative text as an absolute path."""
        return self.holds_paths(key)

    def _with_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of the tree with these searched values in it."""
        tree = copy.deepcopy(self.composed.tree)
        for key, text in self.composed.typed.items():
            if self.holds_text(key):
                keys.put(tree, key, text)  # `name=1e3` is the text "1e3", not 1000.0
        for key, value in values.items():
            keys.put(tree, key, copy.deepcopy(value))
        return tree

    def _interpolating(self, tree: dict[str, Any]) -> Any:
        """The tree as OmegaConf's, with all else that an interpolation may name: defaults, and the launch's values."""
        _register_resolvers()
        full = pinned(tree | self.extra_names, self.launch)
        text = repr(tree)
        for key in self._defaults:
            is_unset = key in text and keys.get(tree, key, keys.MISSING) is keys.MISSING
            if is_unset and self.default(key) is not keys.MISSING:
                keys.put(full, key, self.default(key))
        with _refusing_interpolations():
            return OmegaConf.create(full)


def _register_resolvers() -> None:
    if not OmegaConf.has_resolver("sweeps.token"):
        setup_globals()  # Hydra's own, such as `python_version`
        OmegaConf.register_new_resolver("sweeps.token", _token)


def _token(variable: str, default: Any = None) -> str | None:
    """What `oc.env` gives, but a token in place of the variable's value."""
    if os.environ.get(variable):
        return f"\ue001{variable}\ue002"
    return os.environ.get(variable, None if default is None else str(default))


@contextlib.contextmanager
def _refusing_interpolations() -> Iterator[None]:
    try:
        yield
    except (OmegaConfBaseException, RecursionError) as error:
        raise SettingError(f"An interpolation cannot be followed: {' '.join(str(error).split()[:16])}") from None


def _followed(config: Any, key: str) -> Any:
    """The value of a key, with its interpolations followed."""
    with _refusing_interpolations():
        for part in keys.path_of(key):
            config = config[part]
        return OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config


def _reference(real: Any, traced: Any, key: str) -> Any:
    """A key's value with references for what the environment gave, or None if it gave nothing."""
    value = _followed(real, key)
    with contextlib.suppress(SettingError):
        with_tokens = _followed(traced, key)
        if with_tokens == value:
            return None
        written = keys.map_texts(with_tokens, lambda text: TOKEN.sub(lambda one: environment.reference(one[1]), text))
        if environment.filled_in(written) == value:
            return written

    # Another resolver works on the variable's value, as `oc.decode` does. It stays, with the keys that it reads.
    def inlined(other: re.Match[str]) -> str:
        return str(_reference(real, traced, other[1]) or _followed(real, other[1]))

    raw = keys.get(OmegaConf.to_container(real), key)
    written = keys.map_texts(raw, lambda text: OTHER_KEY.sub(inlined, text))
    return written if environment.variables_in(written) else None


def _interpolates(value: Any) -> bool:
    return "${" in repr(value)


def _absolute(value: Any, origin: Path, is_input: bool = True) -> Any:
    """Make a path, or a list of them, absolute. An input is looked for where this process finds it."""
    if isinstance(value, list):
        return [_absolute(item, origin) for item in value]
    if isinstance(value, dict | bool) or "://" in str(value):
        return value
    path = absolute_path(str(value), origin)
    return located(path) if is_input else path


def _as_json(value: Any) -> Any:
    return value if value is keys.MISSING else to_jsonable_python(value, fallback=repr)
