"""Building the Optuna sampler that `sampler: {_target_: ...}` names, or saying what is wrong with it."""

import inspect
from collections.abc import Mapping
from typing import Any

import hydra.utils
from optuna.samplers import BaseSampler

from search_spaces import Space, SpaceError
from sweeps.config.keys import flatten
from sweeps.search.samplers.optuna_trials import label
from trainables.errors import nearest


def build_sampler(written: Mapping[str, Any], space: Space, seed: int) -> BaseSampler:
    sampler = _build(written, space, seed % 2**32, "sampler")
    if not isinstance(sampler, BaseSampler):
        raise SpaceError(
            f"sampler._target_={written['_target_']} is not an Optuna sampler. "
            "Name a subclass of optuna.samplers.BaseSampler, such as optuna.samplers.TPESampler."
        )
    return sampler


def _build(written: Any, space: Space, seed: int, path: str) -> Any:
    """Build every `_target_`, the inner ones first. One that takes a `seed` and was given none gets the sweep's."""
    if not isinstance(written, Mapping) or "_target_" not in written:
        return written
    target = written["_target_"]
    arguments = {name: _build(value, space, seed, f"{path}.{name}") for name, value in written.items()}
    # Optuna's samplers take these two by searched key, and would pass over a misspelt one in silence.
    if isinstance(fixed := arguments.get("fixed_params"), Mapping):
        arguments["fixed_params"] = {key: label(value) for key, value in _by_key(fixed, space, path).items()}
    if isinstance(grid := arguments.get("search_space"), Mapping):
        arguments["search_space"] = {
            key: [label(value) for value in values] for key, values in _by_key(grid, space, path, lists=True).items()
        }
    try:
        make = hydra.utils.instantiate({"_target_": target, "_partial_": True})
        if arguments.get("seed") is None and "seed" in inspect.signature(make).parameters:
            arguments["seed"] = seed
        return make(**{name: value for name, value in arguments.items() if name != "_target_"})
    except Exception as error:
        reason = str(error.__cause__ or error).splitlines() or [type(error).__name__]
        raise SpaceError(f"{path}._target_={target} cannot be built: {reason[0]}") from error


def _by_key(given: Mapping[str, Any], space: Space, path: str, lists: bool = False) -> dict[str, Any]:
    """Values by dotted key, also if they were written nested. Each must lie in its key's range."""
    found = {key: value for key, value in given.items() if key in space.keys}
    found |= flatten({key: value for key, value in given.items() if key not in found})
    for key, value in found.items():
        if key not in space.keys:
            raise SpaceError(f"{path} names {key}, which is not searched. {nearest(key, space.keys)}")
        if lists and not (isinstance(value, list) and value):
            raise SpaceError(f"{path}.search_space has {key}={value!r}. Give a list of at least one value.")
        for one in value if lists else [value]:
            if not space.holds(key, one):
                raise SpaceError(f"{path} has {key}={one!r}, which search.{key} does not hold. Change one of them.")
    return found
