"""Finished sweeps as the arms of a comparison: each with its stored settings, and the code that it trained with."""

import dataclasses
import os
from collections.abc import Sequence

from sweeps.arms import Arm, naming
from sweeps.comparing.fairness import refuse_unsuited
from sweeps.comparing.searches import Search, given_values
from sweeps.config import keys
from sweeps.config.cells import refuse_other_python, without_hash
from sweeps.config.checked import Config
from sweeps.config.overrides import Override
from sweeps.config.settings import SweepSettings
from sweeps.identity.inputs import after_own_writes, changed_fingerprints, data_settings_key, fingerprints
from sweeps.loading import compose_space
from sweeps.protocol import Yardstick
from sweeps.results.exports import model_folder
from sweeps.results.folder import SweepFolder, open_folder
from sweeps.results.records import Manifest
from sweeps.results.resuming import STORED_SPACE, as_given
from sweeps.serving.model_code import code_folder
from trainables.errors import SettingError, nearest
from trainables.identity import changed_sets
from trainables.settings import parse
from trainables.storage import Location

OWN_KEYS = ("name", "results", "tracking.uri", "tracking.experiment", "finalist_seeds", "finalist_margin")
"""The settings of the comparison itself."""
MACHINE_KEYS = ("slots", "gpus", "cluster.address")
"""The settings that say where the reruns train. They replace those of every sweep."""


def open_finished(places: Sequence[str], overrides: Sequence[Override]) -> tuple[list[Search], SweepSettings]:
    """Read the sweeps, and the comparison's own settings. Unless given, its place and its store are the control's."""
    if len(places) < 2:
        raise SettingError("Name the folders of two sweeps or more. The first is the control.")
    for override in overrides:
        if override.key not in (*OWN_KEYS, *MACHINE_KEYS) or override.is_range:
            hint = nearest(override.key, (*OWN_KEYS, *MACHINE_KEYS))
            raise SettingError(f"{override.key} is not a setting of this command. {hint}")
    folders = [open_folder(place) for place in places]
    settings = _settings(folders[0], [one for one in overrides if one.key in OWN_KEYS])
    machine = [one for one in overrides if one.key in MACHINE_KEYS]
    return [_open(name, folder, machine) for name, folder in zip(_names(folders), folders, strict=True)], settings


def _settings(control: SweepFolder, overrides: Sequence[Override]) -> SweepSettings:
    manifest = control.require_manifest()
    place, mark, options = control.root.uri.partition("?")
    tracking = {"uri": manifest["settings"].get("tracking.uri"), "experiment": manifest["experiment"]}
    tree = {"results": os.path.dirname(place.rstrip("/")) + mark + options, "tracking": tracking}
    for override in overrides:
        is_text = override.key in ("name", "results", "tracking.experiment")
        keys.put(tree, override.key, (is_text and override.text) or override.value)
    settings = parse(SweepSettings, tree)
    results = Location(settings.results)
    absolute = os.path.abspath(os.path.expanduser(results.uri)) if results.local else results.uri
    return settings.model_copy(update={"results": absolute})


def _names(folders: Sequence[SweepFolder]) -> list[str]:
    """Each sweep's name as an arm: that of its folder, with a number if an earlier one has it too."""
    names: list[str] = []
    for number, folder in enumerate(folders, 1):
        name = folder.root.name
        names.append(f"{name}-{number}" if name in names else name)
    return names


def _open(name: str, folder: SweepFolder, machine: Sequence[Override]) -> Search:
    """Load a sweep with the code that it trained with. If that is gone, it has only its stored reruns."""
    manifest = folder.require_manifest()
    with naming(name):
        if manifest["state"] != "finished" or not (folder.read_summary() or {}).get("best"):
            raise SettingError(f"{folder.root} has not finished a search.", way_out="Run its command to the end.")
        if any(without_hash(value) != value for value in manifest["settings"].values() if isinstance(value, str)):
            refuse_other_python(manifest["versions"].get("python"))
    space = folder / STORED_SPACE
    overrides = [Override("space", space.uri if space.local else as_given(space)), *machine]
    if (folder / "best" / "code").files():
        original = (model_folder(folder, "best").record() or {}).get("code")
        if (code := code_folder(folder / "best" / "code", original)) != original:
            overrides.append(Override("code", code))
    arm = Arm(name, compose_space(overrides), overrides)
    with arm.loaded() as config:
        config = dataclasses.replace(config, arm=None)
        refuse_unsuited(config)
        _refuse_changed_files(config, manifest)
        known = manifest["fingerprints"]["code"]
        has_its_code = all(config.code_marks.get(module, mark) == mark for module, mark in known.items())
        return Search.read(dataclasses.replace(arm, given=given_values(config)), config, folder, has_its_code)


def _refuse_changed_files(config: Config, manifest: Manifest) -> None:
    """Refuse data that is not what the sweep read, unless its own runs may have written it."""
    before = manifest["fingerprints"]
    now = fingerprints(config, before)
    before = after_own_writes(config, before, now, manifest["writes_until"])
    if found := changed_fingerprints(before, now | {"code": before["code"]}):
        raise SettingError(f"{found[0].text} since the sweep ran.", way_out="Restore that, or run the sweep afresh.")


def refuse_changed_rows(search: Search, yardstick: Yardstick | None) -> None:
    """Refuse a task whose rows are no longer those that its search had."""
    known = search.manifest["rows"].get(data_settings_key(search.config), {})
    if yardstick and (found := changed_sets(known, yardstick.rows)):
        raise SettingError(f"Since the sweep ran, {found[0]}.", way_out="Restore that, or run the sweep afresh.")
