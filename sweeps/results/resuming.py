"""A stored sweep goes on under the rules that it began with: finding it, and giving a command its settings."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from sweeps.config import keys
from sweeps.config.checked import Config
from sweeps.config.compose import Composed, GivenSpace, compose
from sweeps.config.overrides import Override
from sweeps.identity import problem, sweep_name
from sweeps.identity.settings import default_values, differences, first_default_values, name_for
from sweeps.results.folder import SPARE_MANIFEST, SweepFolder, readable_record
from sweeps.results.migrations import FORMAT, format_of, stored_default_values, upgrade_manifest
from sweeps.results.records import Manifest
from trainables.errors import SettingError
from trainables.storage import Location

STORED_SPACE = "config.yaml"
BUILT_IN_SECTIONS = ("task", "train", "folds", "objective", "trials")
"""What a built-in space may say about a sweep, beside its ranges."""


@dataclasses.dataclass(frozen=True)
class Stored:
    """A sweep that has begun to train."""

    folder: SweepFolder
    manifest: Manifest


def stored_sweep(root: Location) -> Stored | None:
    """None if nothing has trained at `root`. A folder that cannot be read is reported when it is opened."""
    folder = SweepFolder(root)
    with contextlib.suppress(OSError):
        record = readable_record(root / "sweep.json") or readable_record(root / SPARE_MANIFEST)
        if record and (folder.trial_numbers() or folder.experiment_names()):
            return Stored(folder, upgrade_manifest(record, root))
    return None


def find_sweep(config: Config) -> Stored | None:
    """The stored sweep that this command names."""
    results = Location(config.settings.results)
    if not (config.settings.name or config.default_name) and (stored := under_an_earlier_name(config)):
        return stored
    return stored_sweep(results / sweep_name(config))


def under_an_earlier_name(config: Config) -> Stored | None:
    """The stored sweep with this problem, if format 1 gave it another default name than it would get today.

    That name was made from the environment's values, and without each value that has since stopped being the default.
    """
    results = Location(config.settings.results)
    first = first_default_values(config.program)
    chosen = problem(config, in_clear=True)
    implied = {key for key in first.keys() & chosen.keys() if chosen[key] == first[key]}
    for left_out in (implied, set()):
        name = name_for(config, {key: value for key, value in chosen.items() if key not in left_out})
        if stored := stored_sweep(results / name):
            defaults = stored_default_values(stored.manifest["default_values"], config.program)
            if all(defaults[key] == first[key] for key in left_out):
                return stored
    return None


def take_default_values(composed: Composed) -> dict[str, Any] | None:
    """Remove a stored space's `format` and `default_values`, and return the latter. None if the space has neither."""
    number = composed.tree.pop("format", None)
    section = composed.tree.pop("default_values", None)
    if number is not None and (type(number) is not int or number < 1):
        raise SettingError(f"format={number!r} is refused: it must be from 1 to {FORMAT}.", "format")
    if section is not None and not isinstance(section, dict):
        raise SettingError("default_values must hold sections such as `train`, as in a sweep's config.yaml.")
    if section:
        return keys.flatten(section)
    return {} if format_of({"format": number or FORMAT}, composed.path) == 1 else None


def under_default_values(config: Config, composed: Composed, stored: Mapping[str, Any]) -> Composed:
    """A copy of `composed` in which each unset key has its `stored` default, if today's is another."""
    program = config.program
    changed = copy.deepcopy(composed)
    known = default_values(config)
    for key, value in stored_default_values(stored, program).items():
        if key in known and value != program.default(key) and _is_unset(composed, key):
            keys.put(changed.tree, key, value)
            changed.preset_keys.add(key)
    return changed


def _is_unset(composed: Composed, key: str) -> bool:
    """`null` restores a default, but for a task's field it may be a value."""
    value = keys.get(composed.tree, key, keys.MISSING)
    return value is keys.MISSING or (value is None and not key.startswith("task."))


def differs(stored: Stored, config: Config) -> bool:
    """Whether this command has other settings than the stored sweep."""
    defaults = stored_default_values(stored.manifest["default_values"], config.program)
    return bool(differences(stored.manifest["problem"], defaults, config))


def sweep_of_space(composed: Composed) -> Stored | None:
    """The sweep whose own `config.yaml` this space is, unless the command sends it elsewhere."""
    if composed.path.name != STORED_SPACE or composed.overridden & {"name", "results"}:
        return None
    return stored_sweep(Location(str(composed.path.parent)))


def as_its_first_space(config: Config, stored: Stored) -> Composed:
    """A sweep's own `config.yaml`, standing where the space stood that it began with, since paths count from there."""
    composed = copy.deepcopy(config.program.composed)
    root = Path(stored.folder.root.uri)
    composed.path = (_first_home(config, stored) or root) / f"{stored.manifest['space']}.yaml"
    composed.tree["results"] = str(root.parent)
    composed.origins["results"] = root
    if composed.tree.get("name"):
        composed.tree["name"] = root.name
    if "accept_changes" not in composed.overridden:
        composed.tree.pop("accept_changes", None)  # that was said of one change, not of all to come
    return composed


def _first_home(config: Config, stored: Stored) -> Path | None:
    """The folder to which the stored paths are relative, if any is."""
    relative = {(record["key"], record["path"]) for record in stored.manifest["fingerprints"]["files"]}
    values = config.recipe(config.baseline).flat().items()
    texts = [(key, value) for key, value in values if isinstance(value, str) and Path(value).is_absolute()]
    for key, path in (*config.named_paths(), *texts):
        for folder in (Path(path), *Path(path).parents):
            if (key, Path(path).relative_to(folder).as_posix()) in relative:
                return folder
    return None


def with_its_built_in_space(composed: Composed, stored: Stored, overrides: Sequence[Override]) -> Composed | None:
    """A copy of `composed` with what the sweep's `config.yaml` says in place of what a built-in space says today.

    None unless that space has changed, which shows in a key that the sweep has never had.
    """
    file = stored.folder / STORED_SPACE
    if stored.manifest["space"] != composed.path.stem or not file.exists():
        return None
    first = compose([Override("space", as_given(file))])
    first_values = _built_in_values(first)
    built_in = Path(str(files("search_spaces")))
    own_keys = {key for key, origin in (composed.origins | composed.search_origins).items() if origin != built_in}
    own_keys |= {override.key.removeprefix("search.") for override in overrides}
    present = _built_in_values(composed).keys() | composed.search.keys()
    if not present - own_keys - first_values.keys() - first.search.keys():
        return None

    changed = copy.deepcopy(composed)
    for key in present | first_values.keys() | first.search.keys():
        if any(f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.") for own in own_keys):
            continue
        keys.drop(changed.tree, key)
        changed.search.pop(key, None)
        if key in first_values:
            keys.put(changed.tree, key, first_values[key])
    ranges = {key: written for key, written in first.search.items() if key not in own_keys}
    order = [*first.search, *changed.search]
    changed.search = dict(sorted((changed.search | ranges).items(), key=lambda item: order.index(item[0])))
    return changed


def as_given(file: Location) -> GivenSpace:
    """Read a stored space for `compose`, which cannot read in an object store."""
    return GivenSpace(file.name, yaml.safe_load(file.read()))


def _built_in_values(composed: Composed) -> dict[str, Any]:
    return keys.flatten({name: composed.tree[name] for name in BUILT_IN_SECTIONS if composed.tree.get(name)})
