"""A sweep's settings as its identity.

The *problem* holds what the space and the command chose, and names the sweep. The *default values* hold everything
else, as it was when the sweep began. Together they give every setting, whatever a later release's defaults are.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sweeps.config import environment, keys
from sweeps.config.cells import without_hash
from sweeps.config.checked import Config
from sweeps.config.program import Program
from sweeps.config.recipes import Recipe
from sweeps.redaction import may_equal, without_passwords
from sweeps.uploads import JOB_FOLDER, as_submitted
from trainables.identity import format_1_defaults, platform_fields

SEARCHED = "<searched>"
SCORE_KEYS = ("objective", "objective.score", "objective.pattern", "folds.count")
"""With another value of one of these, a stored score is not even of the same kind."""


class Difference(NamedTuple):
    """A way in which a command departs from a stored sweep. `key` is the setting, if it is one."""

    text: str
    key: str | None = None


def digest(value: Any, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def problem(config: Config, in_clear: bool = False) -> dict[str, Any]:
    """The program, fixed settings, searched keys, objective, folds and seed.

    A value is left out if it always was the default, so that neither a new setting nor a new default renames a sweep.
    What comes from the environment stands as its reference and mark, and passwords are left out. Only `in_clear` has
    the values themselves, as format 1 had them: that is for finding and comparing such a sweep, never for storing.
    """
    program = config.program
    settings = config.settings
    placeholders = {key: f"<{key}>" for key in config.space.keys}
    tree = program.resolve(placeholders, paths=True)
    sections = (*program.sections, "pruning") if config.searches_pruning else program.sections
    given = keys.flatten({name: tree[name] for name in sections if tree.get(name)})
    given |= {f"folds.{name}": value for name, value in settings.folds.model_dump(exclude_unset=True).items()}
    first_defaults = first_default_values(program)
    kept = kept_values(config)
    undeclared = set(program.searchable) - program.settings_classes.keys()  # their defaults are only inferred

    found: dict[str, Any] = {}
    for key, value in given.items():
        default = program.default(key)
        section = key.partition(".")[0]
        is_unset = key in kept or (value is None and section in ("train", "folds", "pruning"))
        is_default = value == default == first_defaults.get(key, default) and section not in undeclared
        if key in config.space.keys:
            found[key] = SEARCHED
        elif key == program.code_key:
            found[key] = without_hash(value)
        elif not (is_unset or is_default):
            found[key] = _identifying(program, key, value)
    if not in_clear:
        marked = _marked(program, program.references(placeholders), tree)
        found = {key: without_passwords(value, key) for key, value in found.items()}
        found = environment.with_written(found, marked)
    if "latency_ms" in config.measured_objectives and settings.deploy.batch_size != 1:
        found["deploy.batch_size"] = settings.deploy.batch_size
    if score := settings.objective[0].score:
        found["objective.score"] = score
    if any(patterns := [one.pattern for one in settings.objective]):
        found["objective.pattern"] = patterns
    return found | {"objective": [[one.metric, one.mode] for one in settings.objective], "seed": settings.seed}


def _marked(program: Program, references: Mapping[str, Any], tree: Mapping[str, Any]) -> dict[str, str]:
    """By key: what identifies each of the program's settings that the environment gives. `tree` has their values."""
    found = {}
    for key, written in references.items():
        if key.partition(".")[0] in program.searchable:
            value = _identifying(program, key, keys.get(tree, key))
            found[key] = environment.marked(key, _identifying(program, key, written), value)
    return found


def _identifying(program: Program, key: str, value: Any) -> Any:
    """A value in a form that does not depend on where the project lies, or on how a number is written."""
    if program.holds_paths(key):
        return portable(value, program.composed.path.parent)
    if isinstance(value, float) and value.is_integer() and not key.startswith("folds."):
        return int(value)
    return as_submitted(value) if program.may_hold_path(key) else value


def portable(value: Any, home: Path) -> Any:
    """A path relative to the space's folder if it lies there, so that it is unchanged when both move."""
    if isinstance(value, list):
        return [portable(item, home) for item in value]
    value = as_submitted(value)
    home = Path(as_submitted(str(home)))
    if value and Path(value).is_relative_to(home):
        return Path(value).relative_to(home).as_posix()
    return value and JOB_FOLDER.sub("<job>", value)


def sweep_name(config: Config) -> str:
    return config.settings.name or config.default_name or name_for(config, problem(config))


def name_for(config: Config, chosen: Mapping[str, Any]) -> str:
    """The default name of this space's sweep with the problem `chosen`."""
    return f"{config.space_name}-{digest(chosen, 8)}"


def first_default_values(program: Program) -> dict[str, Any]:
    """By key: the defaults of format 1 that are no longer the defaults."""
    classes = program.settings_classes.items()
    return {f"{section}.{name}": value for section, kind in classes for name, value in format_1_defaults(kind).items()}


def default_values(config: Config) -> dict[str, Any]:
    """By key: what each of this project's own settings is in this sweep, unless it is given.

    The defaults of a user's own fields belong to the user's code, which has a fingerprint.
    """
    program = config.program
    classes = program.settings_classes.items()
    found = {f"{section}.{name}": None for section, kind in classes for name in sorted(platform_fields(kind))}
    found = {key: program.default(key) for key in found if program.default(key) is not keys.MISSING}
    return json.loads(json.dumps(found | kept_values(config)))


def kept_values(config: Config) -> dict[str, Any]:
    """By key: the defaults that the sweep keeps from its beginning, where today's are others."""
    composed = config.program.composed
    filled_in = sorted(key for key in composed.preset_keys if not key.startswith("pruning."))
    return {key: keys.get(composed.tree, key) for key in filled_in}


def with_default_values(config: Config, tree: dict[str, Any]) -> dict[str, Any]:
    """A space to be stored, with the sweep's default values apart from those that were chosen."""
    values = default_values(config)
    for key in kept_values(config).keys() - set(config.space.keys):
        keys.drop(tree, key)
    section: dict[str, Any] = {}
    for key, value in values.items():
        keys.put(section, key, value)
    return tree | ({"default_values": section} if section else {})


def differences(before: Mapping[str, Any], before_defaults: Mapping[str, Any], config: Config) -> list[Difference]:
    """How the settings of a stored sweep, given by its problem and its default values, differ from this command's."""
    defaults = {key: value for key, value in default_values(config).items() if not key.startswith("pruning.")}
    old = defaults | {key: value for key, value in before_defaults.items() if key in defaults} | dict(before)
    new = defaults | problem(config)
    in_clear = defaults | problem(config, in_clear=True)

    def shown(value: Any) -> str:
        return "its default" if value is None else repr(value)

    return [
        Difference(f"{key} was {shown(old.get(key))} and is now {shown(new.get(key))}", key)
        for key in sorted(old.keys() | new.keys())
        if not any(may_equal(old.get(key), form.get(key), key) for form in (new, in_clear))
    ]


def model_settings(config: Config, recipe: Recipe, by_reference: bool) -> dict[str, Any]:
    """What tells a recipe's model and data from the sweep's others. Paths are as on any machine.

    With `by_reference`, what comes from the environment stands as its mark, and passwords are left out.
    """
    program = config.program
    home = program.composed.path.parent
    kept = kept_values(config).keys() - set(config.space.keys)
    prefixes = (*(f"{name}." for name in program.searchable if name not in ("train", "pruning")), "train.init_from")
    found = {
        key: portable(value, home) if program.holds_paths(key) else value
        for key, value in recipe.flat().items()
        if key.startswith(prefixes) and key not in kept
    }
    if not by_reference:
        return found
    found = {key: value if program.holds_paths(key) else without_passwords(value, key) for key, value in found.items()}
    return environment.with_written(found, _marked(program, recipe.references, program.stored(recipe)))
