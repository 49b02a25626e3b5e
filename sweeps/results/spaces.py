"""Writing settings back as spaces that can be run."""

from collections.abc import Mapping
from typing import Any

import yaml

from sweeps.config import environment, keys
from sweeps.config.checked import Config
from sweeps.config.launch_values import LAUNCH_CALL
from sweeps.config.recipes import OTHER_KEY
from sweeps.identity.settings import with_default_values
from sweeps.results.migrations import FORMAT


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> Any:
        # Anything but a plain word is quoted, since YAML versions differ on what else counts as text.
        plain = data[:1].isalpha() and data != "None"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if plain or data[:1] == "_" else "'")


_Dumper.add_representer(str, _Dumper.represent_str)


def _text(tree: Mapping[str, Any]) -> str:
    return yaml.dump(environment.storable(tree, {}), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _shared(config: Config) -> dict[str, Any]:
    """The settings without which a trial would not train as it did."""
    settings = config.settings
    return {
        "format": FORMAT,
        "code": config.code,
        "objective": [objective.model_dump() for objective in settings.objective],
        "seed": settings.seed,
        "folds": settings.folds.model_dump(exclude_unset=True),
        "workers": settings.workers,
        "cpus": settings.cpus,
    }


def sweep_space(config: Config) -> str:
    """`config.yaml`: the whole sweep, with overrides applied, paths absolute and the baseline's values filled in."""
    program = config.program
    composed = program.composed
    recipe = config.recipe(config.baseline)
    tree = program.resolve(config.baseline, paths=True) | _shared(config)
    tree.pop("accept_changes", None)  # that was said of one change, not of all to come
    for key in recipe.idle.keys() & composed.preset_keys:
        keys.drop(tree, key)
    for key, written in recipe.references.items():
        keys.put(tree, key, written)
    for key, written in keys.flatten(composed.tree).items():
        text = LAUNCH_CALL.sub("", repr(written))
        if "${" in text and (key not in recipe.references or OTHER_KEY.search(text)):
            keys.put(tree, key, written)  # it may differ between trials
    search = dict(composed.search)
    for key in filter(program.holds_paths, search):
        if choices := config.space.choices(key):
            found = [_stored_path(config, key, choice) for choice in choices]
            search[key] = (search[key] if isinstance(search[key], dict) else {}) | {"choices": found}
    return _text(with_default_values(config, tree | {"search": search}))


def _stored_path(config: Config, key: str, choice: Any) -> Any:
    """A searched path as an absolute one, or as its reference."""
    path = keys.get(config.program.resolve({key: choice}, paths=True), key)
    return config.program.references({key: choice}).get(key, path)


def trial_space(config: Config, values: Mapping[str, Any]) -> str:
    """`best/space.yaml`: a space that trains this one trial again."""
    recipe = config.recipe(values)
    tree: dict[str, Any] = _shared(config) | config.program.written(recipe) | {"trials": 1, "finalists": 0}
    tree["objective"] = tree["objective"][:1]
    if config.searches_pruning:
        tree["pruning"] = environment.storable(recipe.pruning, recipe.references, "pruning.")
    return _text(with_default_values(config, tree))
