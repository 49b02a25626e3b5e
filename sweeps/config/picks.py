"""Checking `also`, the hand-picked trials."""

from collections.abc import Mapping, Sequence
from typing import Any

from sweeps.config.checked import Config
from sweeps.config.words import as_word
from trainables.errors import SettingError, nearest


def refuse_unsearched(picks: Sequence[Mapping[str, Any]], searched: Sequence[str]) -> None:
    for pick in picks:
        for key in (key for key in pick if key not in searched):
            raise SettingError(
                f"also sets {key}, which is not searched. Trials differ only in the searched settings, so give it a "
                f"range first. {nearest(key, searched) if searched else ''}".rstrip()
            )


def check_picks(config: Config) -> None:
    """A hand-picked value may lie outside its range, as the baseline's may. It must still be one that can train."""
    refuse_unsearched(config.settings.also, config.space.keys)
    for pick, values in zip(config.settings.also, config.picks, strict=True):
        named = as_word("also", pick)
        for key in (key for key in pick if key not in values):
            raise SettingError(f"{named}: {key} would have no effect, as the `when` of its range does not hold there.")
        if broken := config.space.violated(values):
            raise SettingError(f"{named} breaks the constraint {broken!r}.")
        try:
            config.recipe(values)
        except SettingError as error:
            raise SettingError(f"In {named}: {error}") from None
