"""A space, the spaces that it builds on and the overrides, merged into one unchecked tree."""

import copy
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweeps.config import keys
from sweeps.config.environment import with_references
from sweeps.config.first_attempts import refuse_foreign_sweep, refuse_python_file
from sweeps.config.overrides import Override
from sweeps.config.settings import SweepSettings
from sweeps.config.words import as_switch
from sweeps.config.yaml_text import read_yaml
from sweeps.redaction import environment_credentials
from trainables.errors import SettingError, nearest

SHORTHANDS = {"stopping": "rule", "pruning": "preset", "deploy": "goal", "objective": "metric", "config": "_file_"}
CLASS_SECTIONS = ("stopping", "sampler")
"""Settings that may name a class as `_target_`, beside its arguments."""
SUFFIXES = (".yaml", ".yml")


def built_in_spaces(folder: str = "") -> dict[str, Path]:
    """The files of the built-in spaces by name, or with `pruning` those of the presets."""
    return {path.stem: path for path in sorted((Path(str(files("search_spaces"))) / folder).glob("*.yaml"))}


@dataclass(frozen=True)
class GivenSpace:
    """The value of `space` when it comes from Python. It stands for a file in the working directory."""

    name: str
    content: dict[str, Any]


@dataclass
class Composed:
    """A space with its overrides applied.

    `origins` and `search_origins` give, for each key, the folder that its paths are relative to. `typed` holds values
    as they were typed on the command line, for settings that turn out to be text.
    """

    path: Path
    tree: dict[str, Any] = field(default_factory=dict)
    search: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Path] = field(default_factory=dict)
    search_origins: dict[str, Path] = field(default_factory=dict)
    typed: dict[str, str] = field(default_factory=dict)
    preset_keys: set[str] = field(default_factory=set)
    overridden: set[str] = field(default_factory=set)


def absolute_path(path: str, origin: Path) -> str:
    return os.path.normpath(origin / os.path.expanduser(path))


def find_space(name: str, folder: Path, besides: Path | None = None) -> Path:
    """The file of this name, with or without its suffix, or else a built-in space. Never the file `besides`."""
    given = folder / os.path.expanduser(name)
    for path in (given, *(Path(f"{given}{suffix}") for suffix in SUFFIXES)):
        if os.path.isfile(path) and path.resolve() != besides and (path.suffix or os.sep in name):
            return path.resolve()
    known = built_in_spaces()
    if name in known:
        return known[name]
    beside = [str(Path(name).with_name(path.name)) for suffix in SUFFIXES for path in given.parent.glob(f"*{suffix}")]
    raise SettingError(f"space={name} is neither a file nor a built-in space. {nearest(name, [*known, *beside])}")


def compose(overrides: Sequence[Override]) -> Composed:
    """Merge the space that the overrides name with those that it builds on, and apply the other overrides."""
    names = [override for override in overrides if override.key == "space"]
    if not names or names[-1].value is None or names[-1].is_range:
        built_in = ", ".join(built_in_spaces())
        raise SettingError(f"Name a space: a YAML file, as in `sweeps run sweep.yaml`, or one of {built_in}.")
    if isinstance(names[-1].value, GivenSpace):
        composed = Composed(Path.cwd() / names[-1].value.name)
        composed.tree = _merge(_layers(composed.path, composed, (), copy.deepcopy(names[-1].value.content)))
    else:
        path = find_space(names[-1].text or str(names[-1].value), Path.cwd())
        composed = Composed(path)
        composed.tree = _merge(_layers(composed.path, composed, ()))
    composed.search = {key: boxed[0] for key, boxed in composed.tree.pop("search", {}).items() if boxed[0] is not None}
    rest = [override for override in overrides if override.key != "space"]
    for override in rest:
        _apply(override, composed, [other.key for other in rest])
    _drop_unreachable(composed, {override.key for override in rest})
    _apply_preset(composed)
    _refer_to_credentials(composed)
    return composed


def overridden(composed: Composed, overrides: Sequence[Override]) -> Composed:
    """A copy with more overrides."""
    changed = copy.deepcopy(composed)
    for override in overrides:
        _apply(override, changed, [other.key for other in overrides])
    return changed


def _layers(
    path: Path, composed: Composed, within: tuple[Path, ...], content: dict[str, Any] | None = None
) -> list[dict[str, Any]]:
    """The file's content, unless that is given, and that of its `defaults`, in the order of merging."""
    if path in within or len(within) > 8:
        raise SettingError(f"The defaults of {path} form a circle, or are nested more than 8 deep.")
    if content is None:
        refuse_python_file(path)
        content = read_yaml(path)
    refuse_foreign_sweep(content, path)
    defaults = content.pop("defaults", None) or []
    if not isinstance(defaults, list) or len(defaults) > 8 or not all(isinstance(name, str) for name in defaults):
        raise SettingError(f"{path}: `defaults` must list up to 8 spaces by name, such as [pfn, _self_].")
    layers = []
    for name in defaults if "_self_" in defaults else [*defaults, "_self_"]:
        if name == "_self_":
            layers.append(_own_layer(content, path, composed))
        else:
            base = find_space(name, path.parent, besides=path)
            layers += _layers(base, composed, (*within, path))
    return layers


def _own_layer(content: dict[str, Any], path: Path, composed: Composed) -> dict[str, Any]:
    """One file's own settings as a layer to merge. The folder that each of them came from is noted in `composed`."""
    search = content.pop("search", None) or {}
    layer: dict[str, Any] = {}
    if not isinstance(search, dict):
        raise SettingError(f"{path}: `search` must map settings to ranges, such as `train.lr: [1e-3, 1e-2]`.")
    if "hydra" in content:
        raise SettingError("hydra is not a setting. `results` and `name` decide where a sweep goes.")
    # Dotted keys go last, so that a section written after one does not replace it.
    for key, value in sorted(content.items(), key=lambda item: item[0].count(".")):
        if key in SHORTHANDS and isinstance(value, str):
            keys.put(layer, key, {SHORTHANDS[key]: value})
        elif value is not None or not _is_section(key):  # an empty `train:` changes nothing
            keys.put(layer, key, value)
    composed.origins |= dict.fromkeys(keys.flatten(layer), path.parent)
    # Mappings merge, but lists do not. So a range or an objective that is wrapped in one replaces what it inherits.
    for key in ("objective", "also"):
        if isinstance(layer.get(key), dict):
            layer[key] = [layer[key]]
    layer["search"] = {key: [value] for key, value in dotted_ranges(search).items()}
    composed.search_origins |= dict.fromkeys(layer["search"], path.parent)
    return layer


def _is_section(key: str) -> bool:
    """Whether a key heads a group of settings that a layer adds to. One that the sweep lacks is a program's."""
    return key in ("train", *SHORTHANDS) or ("." not in key and key not in SweepSettings.model_fields)


def dotted_ranges(search: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Ranges by dotted key, also if they were written nested, as `train: {lr: [...]}`."""
    found: dict[str, Any] = {}
    for name, value in search.items():
        key = prefix + name
        is_group = "." not in key or key == "pruning.train" or f"{key}." in keys.NAMED_ENTRIES
        if is_group and isinstance(value, dict) and not _has_bounds(value):
            found |= dotted_ranges(value, f"{key}.")
        else:
            found[key] = value
    return found


def _has_bounds(written: dict[str, Any]) -> bool:
    return all(isinstance(written.get(end), int | float) for end in ("low", "high"))


def _merge(layers: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge the layers into one tree. Later ones win."""
    for index, layer in enumerate(layers):
        for below, section in itertools.product(layers[:index], CLASS_SECTIONS):
            if _chooses_anew(below.get(section), layer.get(section)):
                del below[section]
    try:
        return OmegaConf.to_container(OmegaConf.merge(*layers))  # type: ignore[return-value]
    except (OmegaConfBaseException, TypeError) as error:
        raise SettingError(f"The space cannot be composed: {' '.join(str(error).split()[:40])}") from None


def _chooses_anew(before: Any, after: Any) -> bool:
    """Whether `after` picks another class, or a rule instead of a class. The arguments of the old one then go."""
    if not (isinstance(before, dict) and isinstance(after, dict) and after.keys() & {"_target_", "rule"}):
        return False
    return before.get("_target_") != after.get("_target_")


def _apply(override: Override, composed: Composed, all_keys: list[str]) -> None:
    """Apply one override. `all_keys` are those of the whole command, which a new class or metric does not drop."""
    key = override.key
    value = override.value
    tree = composed.tree
    if key in SHORTHANDS and isinstance(value, str):
        key = f"{key}.{SHORTHANDS[key]}"
        if value == "none":
            tree.pop(override.key, None)  # `pruning=none` also drops the space's own pruning settings
            composed.search = {k: v for k, v in composed.search.items() if not k.startswith(f"{override.key}.")}
    if override.is_range or key.startswith("search."):
        return _apply_range(override, composed)
    section = key.partition(".")[0]
    given: dict[str, Any] = {}
    keys.put(given, key, value)
    if section in CLASS_SECTIONS and _chooses_anew(tree.get(section), given[section]):
        tree[section] = {name: old for name, old in tree[section].items() if f"{section}.{name}" in all_keys}
    if key.startswith("objective.") and isinstance(tree.get("objective"), list) and len(tree["objective"]) == 1:
        tree["objective"] = tree["objective"][0]
    if key == "objective.metric" and "objective.mode" not in all_keys:
        keys.drop(tree, "objective.mode")  # that was the direction of another metric
    merges = isinstance(value, dict) and key not in ("objective", "also", "compare") and "_target_" not in value
    for leaf, item in (keys.flatten(value, f"{key}.") if merges else {key: value}).items():
        keys.put(tree, leaf, item)
        composed.search.pop(leaf, None)
        composed.typed.pop(leaf, None)
        composed.origins[leaf] = Path.cwd()
        composed.overridden.add(leaf)
    if override.text is not None:
        composed.typed[key] = override.text


def _apply_range(override: Override, composed: Composed) -> None:
    """Set or remove a key's range. A new one keeps the condition of the one that it replaces."""
    key = override.key.removeprefix("search.")
    value = override.value
    if not isinstance(value, list | dict | None):
        raise SettingError(f"{override.key} needs a whole range, such as 'KEY=interval(0,1)' or 'KEY=choice(a,b)'.")
    before = composed.search.pop(key, None)
    if value is not None:
        condition = {"when": before["when"]} if isinstance(before, dict) and "when" in before else {}
        composed.search[key] = condition | ({"choices": value} if isinstance(value, list) else value)
        composed.search_origins[key] = Path.cwd()


def _drop_unreachable(composed: Composed, changed: set[str]) -> None:
    """Remove each range whose condition an override has ruled out, as `train.optimizer=adamw` does for momentum."""
    for key, written in list(composed.search.items()):
        if not (isinstance(written, dict) and isinstance(when := written.get("when"), dict)):
            continue
        for name in changed & set(when):
            offered = composed.search.get(name, {"choices": [keys.get(composed.tree, name)]})
            if not isinstance(offered, dict) or "choices" not in offered:
                continue
            allowed = when[name] if isinstance(when[name], list) else [when[name]]
            when[name] = [value for value in allowed if as_switch(value) in map(as_switch, offered["choices"])]
            if not when[name] and key not in changed:
                del composed.search[key]
                keys.drop(composed.tree, key)
                return _drop_unreachable(composed, changed | {key})


def _refer_to_credentials(composed: Composed) -> None:
    """Put a reference in place of each credential of the environment that the shell has filled in, as in `key=$KEY`."""
    credentials = environment_credentials()
    for name, section in composed.tree.items():
        if isinstance(section, dict) or name in ("also", "callbacks"):
            composed.tree[name] = with_references(section, credentials)
    composed.search = with_references(composed.search, credentials)


def _apply_preset(composed: Composed) -> None:
    """Give each unset `pruning.*` key the value of the chosen preset."""
    if any(key.startswith("pruning.") for key in composed.search) and not keys.get(composed.tree, "pruning.preset"):
        keys.put(composed.tree, "pruning.preset", "imp")
    preset = keys.get(composed.tree, "pruning.preset") or "none"
    known = built_in_spaces("pruning")
    if preset == "none":
        return
    if not isinstance(preset, str) or preset not in known:
        raise SettingError(f"pruning={preset} is not a preset. {nearest(str(preset), [*known, 'none'])}")
    for key, value in keys.flatten(read_yaml(known[preset]), "pruning.").items():
        if keys.get(composed.tree, key, keys.MISSING) is keys.MISSING:
            keys.put(composed.tree, key, value)
            composed.preset_keys.add(key)
