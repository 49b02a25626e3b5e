"""A sweep's settings after they have been checked, from which each trial's recipe is made."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from search_spaces import Space
from search_spaces.ranges import is_number
from sweeps.config import environment, keys
from sweeps.config.program import Program
from sweeps.config.recipes import Recipe, Template
from sweeps.config.settings import SweepSettings
from sweeps.redaction import Secrets
from trainables.errors import SettingError


@dataclass(frozen=True)
class Config:
    """A sweep's checked settings. `baseline` holds trial 0's values of the searched keys.

    `default_name` is set if the sweep's name cannot be worked out from these values, since they hold the time.
    `arm` is the name of a sweep that is one side of a comparison. Its baseline is only where its search starts.
    """

    settings: SweepSettings
    program: Program
    space: Space
    baseline: dict[str, Any]
    code: str
    code_marks: dict[str, str]
    default_name: str | None = None
    arm: str | None = None

    @property
    def space_name(self) -> str:
        return self.program.composed.path.stem

    @cached_property
    def secrets(self) -> Secrets:
        return self.program.secrets()

    @property
    def searches_pruning(self) -> bool:
        return any(key.startswith("pruning.") for key in self.space.keys)

    @property
    def invented_keys(self) -> list[str]:
        """The baseline's keys that have no value of the user's, and so take the middle of their range."""
        if self.arm:
            return list(self.baseline)
        return [key for key in self.baseline if _is_unset(self.program, key) and not key.startswith(keys.NAMED_ENTRIES)]

    @property
    def measured_objectives(self) -> list[str]:
        """The costs that are measured on each complete trial. A pruning level measures its own."""
        if not self.program.holds_model or self.searches_pruning:
            return []
        return list(self.settings.cost_objectives)

    def recipe(self, values: Mapping[str, Any]) -> Recipe:
        """The recipe for these searched values. A key that was not yet searched in a trial takes the baseline's."""
        active = self.space.active({**self._all_baseline, **values})
        recipe = replace(self.program.recipe(active, self.space.keys), references=self.program.references(active))
        if self._shared_val_batch and "val_batch_size" not in recipe.train:
            recipe.train["val_batch_size"] = self._shared_val_batch
        return recipe

    @cached_property
    def picks(self) -> list[dict[str, Any]]:
        """The values of each trial in `also`. What one leaves out is the baseline's."""
        found = []
        for pick in self.settings.also:
            values = {key: trial_value(self.program, self.space, key, pick) for key in pick}
            found.append(self.space.active(self._all_baseline | self.baseline | values))
        return found

    def settings_of(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A trial's searched values and the space's fixed ones by dotted key, as records show them."""
        return self.recipe(values).written() | dict(values)

    @property
    def reads_every_level(self) -> bool:
        """Whether more than the chosen level and the dense one are read once an experiment is over."""
        return self.settings.deploy.on or self.program.reports_on_levels

    def named_paths(self) -> Iterator[tuple[str, str]]:
        """Each path that a trial can be given, with its key."""
        searched = filter(self.program.may_hold_path, self.space.keys)
        choices = [{key: one} for key in searched for one in self.space.choices(key) or ()]
        for values in filter(self.feasible, (self.baseline | choice for choice in ({}, *choices, *self.picks))):
            yield from self.program.input_paths(self.recipe(values))

    @cached_property
    def _shared_val_batch(self) -> int | None:
        """One validation batch size for all trials if theirs vary, since a loss may depend on the rows in a batch."""
        train = self.program.composed.tree.get("train") or {}
        varies = any(
            f"train.{name}" in self.space.keys or "${" in str(train.get(name))
            for name in ("batch_size", "accumulation")
        )
        if not varies or self.settings.folds.val_fraction == 0:
            return None
        return min(self.settings.train.validation_rows, 64)

    @cached_property
    def _all_baseline(self) -> dict[str, Any]:
        return own_values(self.program, self.space)

    def admits(self, values: Mapping[str, Any]) -> bool:
        """Whether a trial from an earlier command still fits the conditions, the constraints and the task."""
        same_keys = self.space.active({**self._all_baseline, **values}).keys() == values.keys()
        return same_keys and not self.space.violated(values) and self.feasible(values)

    def feasible(self, values: Mapping[str, Any]) -> bool:
        try:
            self.recipe(values)
        except SettingError:
            return False
        return True


def trial_value(template: Template, space: Space, key: str, values: Mapping[str, Any]) -> Any:
    """What a trial's record holds for a searched key that was written as `values[key]`.

    Text from the environment stays a reference. A sampler needs a number as it is, and a choice is written out anyway.
    """
    written = template.references(values).get(key)
    if written is None and not environment.variables_in(values[key]):
        return template.converted(key, values[key])
    value = template.converted(key, keys.get(template.resolve(values), key))
    choices = space.choices(key)
    if written is None or value in (choices or ()):
        return value
    if choices is None or all(map(is_number, choices)):
        with contextlib.suppress(ValueError, TypeError):
            return value if is_number(value) else json.loads(value)
    return values[key] if values[key] in (choices or ()) else written


def _is_unset(template: Template, key: str) -> bool:
    return keys.get(template.composed.tree, key) is None and template.default(key) is keys.MISSING


def own_values(template: Template, space: Space) -> dict[str, Any]:
    """The space's own value of every searched key. A required field that has none takes the middle of its range."""
    values: dict[str, Any] = {}
    for key in space.keys:
        unset = _is_unset(template, key)
        if unset and key.startswith(keys.NAMED_ENTRIES):
            values[key] = 1.0
        elif unset:
            values[key] = space.middle(key)
        elif key in template.references(values):
            values[key] = trial_value(template, space, key, values | {key: keys.get(template.composed.tree, key)})
        else:
            values[key] = template.value_of(key, values)
        if isinstance(values[key], list) and len(values[key]) == 1 and values[key][0] in (space.choices(key) or ()):
            values[key] = values[key][0]
    return values
