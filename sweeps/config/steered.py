"""The words of `sweeps.steer`, and the settings that a sweep has once they are applied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from search_spaces.dimension import read_dimension
from sweeps.config import keys
from sweeps.config.checked import Config
from sweeps.config.identity import digest
from sweeps.config.load import with_overrides
from sweeps.config.overrides import Override, parse_overrides
from sweeps.config.picks import refuse_unsearched
from sweeps.config.settings import SweepSettings
from sweeps.config.words import as_word
from trainables.errors import SettingError, nearest
from trainables.settings import listed, parse

LIMITS = ("trials", "budget.epochs", "budget.hours")


@dataclass
class Changes:
    """`overrides` are limits and ranges. `also` adds to the sweep's hand-picked trials."""

    overrides: list[Override] = field(default_factory=list)
    also: list[dict[str, Any]] = field(default_factory=list)
    stop: list[int] = field(default_factory=list)


def read_changes(words: Sequence[str], search: Mapping[str, Any]) -> Changes:
    """Refuses whatever can be judged without the task. `search` has the sweep's ranges."""
    changes = Changes()
    for given in parse_overrides(words):
        key = given.key.removeprefix("search.")
        if key == "stop":
            if not all(type(one) is int for one in listed(given.value) or [None]):
                raise SettingError("stop takes the numbers of trials, as in stop=7 or 'stop=[7,9]'.")
            changes.stop += listed(given.value)
        elif key == "also":
            picks = parse(SweepSettings, {"also": given.value}).also
            refuse_unsearched(picks, list(search))
            changes.also += picks
        elif key in LIMITS:
            tree: dict[str, Any] = {}
            keys.put(tree, key, given.value)
            parse(SweepSettings, tree)
            changes.overrides.append(given)
        elif key in search:
            changes.overrides.append(_new_range(key, given))
        else:
            known = [*LIMITS, "stop", "also", *search]
            raise SettingError(
                f"{key} cannot be steered: only trials, budget.*, stop, also and the searched ranges can. "
                f"{nearest(key, known)}"
            )
    return changes


def _new_range(key: str, given: Override) -> Override:
    if not (given.is_range or (given.key != key and isinstance(given.value, list | dict))):
        only = as_word("", given.value)[1:]
        raise SettingError(f"{key} is searched, so it takes a range. To try one value only: '{key}=choice({only})'.")
    if given.is_range:
        read_dimension(key, given.value, lambda name: None)
    return Override(key, given.value, is_range=True)


def commanded(config: Config) -> dict[str, str]:
    """A hash of what the command itself says about each setting that can be steered."""
    composed = config.template.composed
    values = {key: keys.get(composed.tree, key) for key in LIMITS} | composed.search
    return {key: digest(value) for key, value in values.items()}


def steered(config: Config, changes: Changes) -> Config:
    overrides = list(changes.overrides)
    if changes.also:
        overrides.append(Override("also", [*config.settings.also, *changes.also]))
    return with_overrides(config, overrides) if overrides else config
