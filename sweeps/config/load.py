"""Checking a composed space as a whole. Platform keys are checked first, since importing the task takes seconds."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from search_spaces import Space
from sweeps.config import keys
from sweeps.config.code import code_fingerprints
from sweeps.config.compose import compose
from sweeps.config.overrides import Override
from sweeps.config.recipes import Recipe, Template
from sweeps.config.settings import SweepSettings
from sweeps.config.tasks import import_task
from sweeps.uploads import located
from trainables.errors import SettingError
from trainables.settings import idle_message, parse, refuse_idle

FIXED_PRUNING = {"preset", "checkpoint", "controls", "seeds", "tolerance", "tolerance_abs", "stop_early"}
DATA_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".npz", ".npy", ".pt", ".h5", ".fasta", ".safetensors")


@dataclass(frozen=True)
class Config:
    """A sweep's checked settings. `baseline` holds trial 0's values of the searched keys."""

    settings: SweepSettings
    template: Template
    space: Space
    baseline: dict[str, Any]
    code: str
    code_marks: dict[str, str]

    @property
    def space_name(self) -> str:
        return self.template.composed.path.stem

    @property
    def searches_pruning(self) -> bool:
        return any(key.startswith("pruning.") for key in self.space.keys)

    def recipe(self, values: Mapping[str, Any]) -> Recipe:
        """A trial from before a key was searched has the baseline's value for it."""
        recipe = self.template.recipe(self.space.active({**self._all_baseline, **values}), self.space.keys)
        if self._shared_val_batch and "val_batch_size" not in recipe.train:
            recipe.train["val_batch_size"] = self._shared_val_batch
        return recipe

    @cached_property
    def _shared_val_batch(self) -> int | None:
        """A loss across rows depends on the batch, so trials with other batch sizes still validate with one."""
        train = self.template.composed.tree.get("train") or {}
        varies = any(
            f"train.{name}" in self.space.keys or "${" in str(train.get(name))
            for name in ("batch_size", "accumulation")
        )
        return (
            min(self.settings.train.validation_rows, 64) if varies and self.settings.folds.val_fraction != 0 else None
        )

    @cached_property
    def _all_baseline(self) -> dict[str, Any]:
        return _own_values(self.template, self.space)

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


def load_config(overrides: Sequence[Override]) -> Config:
    composed = compose(overrides)
    template = Template(composed)
    check_platform_keys(template)
    target = keys.get(composed.tree, "task._target_")
    beside = composed.origins.get("task._target_", composed.path.parent)
    code = composed.typed.get("code") or str(keys.get(composed.tree, "code") or "")
    code = located(os.path.normpath(composed.origins["code"] / os.path.expanduser(code))) if code else str(beside)
    kind = import_task(target, code, fresh=True)
    template.know_task(kind)
    settings = _settings(template.resolve({}, paths=True))
    space = Space(composed.search, settings.constraints, template.kind_of, template.value_of)
    own = _own_values(template, space)
    config = Config(
        _settings(template.resolve(own, paths=True)), template, space, space.active(own), code, code_fingerprints(kind)
    )
    if broken := space.violated(config.baseline):
        raise SettingError(f"The space's own values, which are trial 0, break the constraint {broken!r}.")
    _check_recipes(config)
    _check_combination(config)
    return config


def _settings(tree: dict[str, Any]) -> SweepSettings:
    values = {key: value for key, value in tree.items() if key != "task"}
    return parse(
        SweepSettings,
        {"results": os.path.abspath("results")} | {k: v for k, v in values.items() if v is not None or k != "results"},
    )


def check_platform_keys(template: Template) -> None:
    composed = template.composed
    if not isinstance(composed.tree.get("task", {}), dict):
        raise SettingError("The space needs `task: {_target_: module.Class}`, with module.py beside it.")
    plain = {key: value for key, value in keys.flatten(composed.tree).items() if "${" not in repr(value)}
    tree: dict[str, Any] = {}
    for key, value in plain.items():
        if value == "???":  # Hydra's mark for a value that must be given
            raise SettingError(f"This space needs a value for {key}. Add {key}=... to the command.")
        keys.put(tree, key, composed.typed.get(key, value) if key in ("name", "results", "code") else value)
    settings = _settings(tree)
    for key in composed.search:
        template.kind_of(key)
        section, _, name = key.partition(".")
        if section not in ("task", "train", "pruning") or (section == "pruning" and name in FIXED_PRUNING):
            raise SettingError(f"{key} cannot be searched: it belongs to the whole sweep, not to a trial.")
    for prefix in ("", "folds", "stopping", "tracking"):
        refuse_idle(getattr(settings, prefix) if prefix else settings, f"{prefix}.".lstrip("."))


def _own_values(template: Template, space: Space) -> dict[str, Any]:
    """The space's own value of every searched key. A required field that has none takes the middle of its range."""
    values: dict[str, Any] = {}
    for key in space.keys:
        unset = keys.get(template.composed.tree, key) is None and template.default(key) is keys.MISSING
        if unset and key.startswith(keys.NAMED_ENTRIES):
            values[key] = 1.0
        else:
            values[key] = space.middle(key) if unset else template.value_of(key, values)
        if isinstance(values[key], list) and len(values[key]) == 1 and values[key][0] in (space.choices(key) or ()):
            values[key] = values[key][0]
    return values


def _check_recipes(config: Config) -> None:
    """Try the baseline and the corners of the space, so that a bad range or an ignored setting is refused now."""
    baseline = config.recipe(config.baseline)
    recipes, errors = [baseline], {}
    examples = [values for values in config.space.examples() if not config.space.violated(values)]
    for index, values in enumerate(examples):
        try:
            recipes.append(config.recipe(values))
        except SettingError as error:
            errors[index] = str(error)
    # A combination that the task refuses is just never tried. A value that is wrong on its own is a mistake.
    for index, text in errors.items():
        blamed = [key for key, value in examples[index].items() if text.startswith(f"{key}={value!r} is refused")]
        if blamed or "Give its range a `when`" in text or len(errors) == len(examples):
            raise SettingError(f"In the search: {text}")
    composed = config.template.composed
    for key, need in baseline.idle.items():
        if key not in composed.preset_keys and all(key in recipe.idle for recipe in recipes):
            raise SettingError(idle_message(key, need))
    weights = {repr(recipe.train.get("loss_weights")) for recipe in recipes}
    if len(weights) > 1 and (total := [o.metric for o in config.settings.objective if o.metric.endswith("/loss")]):
        raise SettingError(
            f"train.loss_weights is searched while {total[0]}, their weighted total, ranks the trials, so the smallest "
            "weights would win. Rank on one term or on a score: objective.metric=val/NAME."
        )
    for key, value in baseline.flat().items():
        for path in value if isinstance(value, list) else [value]:
            is_input = str(path).lower().endswith(DATA_SUFFIXES) or not key.startswith("task.")
            if (
                config.template.holds_paths(key)
                and path
                and is_input
                and "://" not in path
                and not os.path.exists(path)
            ):
                raise SettingError(f"{key}={path} does not exist.")


def _check_combination(config: Config) -> None:
    settings, pruning = config.settings, config.settings.pruning
    several = len(settings.objective) > 1 and "one objective: trials are ranked on a single curve"
    joint = config.searches_pruning and "a search without pruning.* keys, whose trials always run to their last level"
    skipped = pruning.checkpoint and "a search, which pruning.checkpoint skips"
    lengths = {"train.epochs", "train.steps"} & set(config.space.keys)
    uneven_folds = settings.folds.count > 1 and lengths and "trials of one length when there are folds"
    asked = config.template.composed.overridden
    needs = {
        "stopping.rule": settings.stopping.given("rule") and settings.stopping.rule != "none" and (several or joint),
        "finalists": settings.given("finalists") and settings.finalists and (several or joint),
        "finalist_seeds": settings.finalist_seeds and (several or joint),
        "stopping.grace_epochs": settings.stopping.given("grace_epochs") and (several or joint),
        "stopping.factor": settings.stopping.given("factor") and (several or joint),
        "budget.epochs": settings.budget.epochs and (joint or uneven_folds),
        "pruning.controls": pruning.controls and joint,
        "pruning.seeds": pruning.seeds > 1 and joint,
        "pruning.stop_early": pruning.stop_early and joint,
        "folds.count": settings.folds.count > 1 and (joint or skipped),
        "pruning.checkpoint": pruning.checkpoint and joint,
    }
    for key in asked if skipped else ():
        if key.partition(".")[0] in ("trials", "budget", "sampler", "stopping", "finalists", "finalist_seeds"):
            needs[key] = skipped
    for key, need in needs.items():
        if need:
            raise SettingError(idle_message(key, str(need)))
    if joint and len(pruning.schedule) > 1:
        raise SettingError(
            "A trial has one pruning.schedule. To compare several, search it: pruning.schedule=choice(...)."
        )
    if settings.workers > settings.train.batch_size and "train.batch_size" not in config.space.keys:
        raise SettingError(f"workers={settings.workers} exceeds train.batch_size={settings.train.batch_size}.")
    if settings.gpus and settings.gpus < 1 and settings.workers > 1:
        raise SettingError(f"gpus={settings.gpus} needs workers=1: the ranks of one trial cannot share a GPU.")
