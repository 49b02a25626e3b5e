"""`compare:` in a space. Each arm is the space and its overrides, with the arm's own settings on top."""

import contextlib
import copy
import dataclasses
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from search_spaces import SpaceError
from sweeps.config import keys
from sweeps.config.checked import Config
from sweeps.config.compose import SHORTHANDS, Composed, compose, dotted_ranges
from sweeps.config.overrides import Override
from sweeps.loading import compose_space, load_composed
from sweeps.programs.kinds import KINDS, open_program
from trainables.errors import SettingError

SHARED_KEYS = ("objective", "trials", "budget", "seed", "folds")
"""What makes a comparison fair, and so is the same in all arms."""
COMMAND_KEYS = ("space", "defaults", "compare", "name", "results", "tracking", "cluster", "debug")
ARM_NAME = re.compile(r"\w[\w .+=,-]{0,59}")
EXAMPLE = "as in compare: {adamw: {train.optimizer: adamw}, sgd: {train.optimizer: sgd}}"


def compose_arms(overrides: Sequence[Override]) -> list[tuple[str, Composed]]:
    """Return each arm's name and settings, the control first. A space without `compare` has none."""
    space = compose_space(overrides)
    return [(name, _compose_arm(space, overrides, name, content)) for name, content in _written_arms(space).items()]


def _written_arms(space: Composed) -> dict[str, dict[str, Any]]:
    """Read `compare`, with the ranges that the command line gives an arm."""
    written = space.tree.get("compare")
    if written in (None, {}):
        return {}
    if not isinstance(written, dict):
        raise SettingError(f"compare must map each arm's name to its settings, {EXAMPLE}.", "compare")
    arms = {}
    for name, content in written.items():
        if content is None and f"compare.{name}" in space.overridden:
            continue
        if not isinstance(content, dict | None):
            raise SettingError(f"compare.{name} must hold the settings that this arm changes, {EXAMPLE}.", "compare")
        if not ARM_NAME.fullmatch(str(name)):
            raise SettingError(f"The arm {name!r} needs a name that suits a folder: up to 60 letters, digits or _-+.")
        arms[str(name)] = dict(content or {})
    for key, found in space.search.items():
        if key.startswith("compare."):
            name, _, setting = key.removeprefix("compare.").partition(".")
            arms.setdefault(name, {})[f"search.{setting.removeprefix('search.')}"] = found
    if len({name.lower() for name in arms}) < max(len(arms), 2):
        raise SettingError(f"compare needs two arms or more, with different names, {EXAMPLE}.", "compare")
    return arms


def _compose_arm(space: Composed, overrides: Sequence[Override], name: str, content: dict[str, Any]) -> Composed:
    """Apply an arm's settings after the command's. As there, a plain value fixes a searched key."""
    ranges = _ranges_of(name, content)
    values = {key: value for key, value in content.items() if key.partition(".")[0] != "search"}
    for key in [*values, *ranges]:
        _refuse_shared(name, key)
    leaves = _leaves(values)
    ranges = _ranges_to_keep(space.search, leaves, ranges) | ranges

    own = []
    for key, value in values.items():
        # Unlike on the command line, a task of another class keeps the space's other `task.*` settings.
        own += [Override(*pair) for pair in (keys.flatten({key: value}) if key == "task" else {key: value}).items()]
    own += [Override(f"search.{key}", found) for key, found in ranges.items()]
    arm = compose([*overrides, Override("compare", None), *own])
    del arm.tree["compare"]
    arm.origins |= {key: _origin(space, f"compare.{name}.{key}") for key in leaves}
    arm.typed |= {key: text for key in leaves if (text := space.typed.get(f"compare.{name}.{key}"))}
    arm.search_origins |= {key: _origin(space, f"compare.{name}.search.{key}") for key in ranges}
    _drop_replaced_program(space, arm, leaves, set(ranges))
    # The sampler draws for the keys in their order. In one order, the arms get the same draws.
    order = [key for key in (*space.search, *arm.search) if key in arm.search and not key.startswith("compare.")]
    arm.search = {key: arm.search[key] for key in order}
    return arm


def _ranges_of(name: str, content: Mapping[str, Any]) -> dict[str, Any]:
    search = content.get("search") or {}
    if not isinstance(search, dict):
        raise SettingError(f"compare.{name}.search must map settings to ranges, such as `train.lr: [1e-3, 1e-2]`.")
    dotted = {key.removeprefix("search."): found for key, found in content.items() if key.startswith("search.")}
    return dotted_ranges(search) | dotted


def _leaves(values: Mapping[str, Any]) -> dict[str, Any]:
    """An arm's values by their full dotted keys."""
    spelt_out = {
        key: {SHORTHANDS[key]: value} if key in SHORTHANDS and isinstance(value, str) else value
        for key, value in values.items()
    }
    return keys.flatten(spelt_out)


def _refuse_shared(name: str, key: str) -> None:
    section = key.partition(".")[0]
    if section in SHARED_KEYS:
        problem = f"The arm {name} sets {key}, but all arms get the same objective, budget, seeds and rows."
        raise SettingError(problem, key, "Set it outside `compare`.")
    if section in COMMAND_KEYS or "finalist" in section:
        problem = f"The arm {name} sets {key}, which belongs to the whole comparison."
        raise SettingError(problem, key, "Set it outside `compare`.")
    if section in ("pruning", "deploy"):
        problem = (
            f"The arm {name} sets {key}, which would have no effect on the scores: the dense winners are compared."
        )
        raise SettingError(problem, key, "One pruning experiment compares several: pruning.schedule=[imp,oneshot].")


def _ranges_to_keep(search: Mapping[str, Any], values: Mapping[str, Any], ranges: Mapping[str, Any]) -> dict[str, Any]:
    """The space's intervals, if the arm's values would leave it nothing to tune. Those are then only its own values.

    A zero switches something off, so it is always meant to be fixed.
    """
    searched = {key: found for key, found in search.items() if not key.startswith("compare.")}
    if ranges or not searched.keys() <= values.keys():
        return {}
    return {key: found for key, found in searched.items() if isinstance(found, dict) and "low" in found and values[key]}


def _origin(space: Composed, key: str) -> Path:
    """The folder from which the paths in this setting count, or those in the nearest section around it."""
    while key and "compare" not in space.overridden:
        for known, folder in reversed((space.origins | space.search_origins).items()):
            if f"{known}.".startswith(f"{key}."):
                return folder
        key = key.rpartition(".")[0]
    return Path.cwd()


def _drop_replaced_program(space: Composed, arm: Composed, values: Mapping[str, Any], ranges: set[str]) -> None:
    """If an arm names another program, remove what only the space's own takes, and what the arm sets to null."""
    kind = next((kind for kind in KINDS if values.get(kind.code_key)), None)
    if kind is None:
        return
    dropped = {key for key, value in values.items() if value is None}
    replaced = open_program(space)
    if replaced.key != kind.key:
        dropped |= {replaced.key} | set(replaced.sections) - set(kind.sections)
    for key in dropped:
        keys.drop(arm.tree, key)
    for key in arm.search.keys() - ranges:
        if key.partition(".")[0] in dropped:
            del arm.search[key]


# Loading


@dataclass(frozen=True)
class Arm:
    """One side of a comparison, which is a sweep of its own.

    `given` holds the values that the user chose: the arm's own, and its hand-picked trials.
    """

    name: str
    composed: Composed
    overrides: Sequence[Override] = ()
    given: Sequence[dict[str, Any]] = ()

    @contextlib.contextmanager
    def loaded(self) -> Iterator[Config]:
        """Read the arm's code, for the block. Two arms may each have a `model.py`, so only one is in use at a time."""
        path = list(sys.path)
        try:
            with naming(self.name):
                config = load_composed(copy.deepcopy(self.composed), self.overrides)
                yield dataclasses.replace(config, arm=self.name)
        finally:
            sys.path[:] = path

    def check(self) -> Config:
        """Check the arm's settings against its code, and return them as those of a plain sweep."""
        with self.loaded() as config:
            return dataclasses.replace(config, arm=None)

    def with_values(self, values: Mapping[str, Any]) -> "Arm":
        """The same arm with these settings. A searched one keeps its range, and the value is trial 0's."""
        composed = copy.deepcopy(self.composed)
        for key, value in values.items():
            keys.put(composed.tree, key, value)
            composed.typed.pop(key, None)
            composed.origins[key] = composed.search_origins.get(key, Path.cwd())
        return dataclasses.replace(self, composed=composed)


@contextlib.contextmanager
def naming(arm: str) -> Iterator[None]:
    """Say in each refusal which arm it is about."""
    try:
        yield
    except (SettingError, SpaceError) as error:
        raise SettingError(f"In the arm {arm}: {error}", getattr(error, "key", None)) from error.__cause__


def read_arms(overrides: Sequence[Override]) -> list[Arm]:
    """The arms of a command's space, the control first, with their code not yet read. A plain space has none."""
    return [Arm(name, composed, overrides) for name, composed in compose_arms(overrides)]
