"""`sweep.json`: what a sweep is, and whether a command may carry it on."""

import contextlib
import functools
import platform
import subprocess
import time
import uuid
from importlib import metadata
from typing import Any, Final

from sweeps.config import environment, keys
from sweeps.config.checked import Config
from sweeps.config.range_limits import range_limits
from sweeps.identity.inputs import Fingerprints, after_own_writes, changed_fingerprints, fingerprints, merged
from sweeps.identity.settings import SCORE_KEYS, Difference, default_values, differences, problem
from sweeps.redaction import redact
from sweeps.results.folder import SweepFolder
from sweeps.results.migrations import FORMAT, stored_default_values
from sweeps.results.records import Manifest
from trainables.errors import SettingError

PACKAGES = ("sweep-and-prune", "torch", "ray", "optuna", "mlflow", "hydra-core", "numpy", "pandas", "scikit-learn")
LASTING_FIELDS: Final = (
    "id",
    "created",
    "seconds",
    "changes",
    "rows",
    "test_scorings",
    "commanded",
    "levels_by_reference",
    "judges_rows",
    "stops_for_front",
)


def open_manifest(folder: SweepFolder, config: Config, name: str, has_results: bool) -> Manifest:
    """Return the stored manifest brought up to date, or a new one. A sweep with results refuses a change."""
    if (stored := folder.read_manifest()) is None:
        if foreign := [file for file in folder.root.names() if not file.endswith((".lock", ".partial"))]:
            raise SettingError(
                f"{folder.root} holds other files, such as {foreign[0]}.", "name", "Choose another name=."
            )
        return new_manifest(config, name, None)

    manifest = stored | new_manifest(config, name, stored["fingerprints"] if has_results else None)
    for field in LASTING_FIELDS:
        manifest[field] = stored[field]
    if has_results:
        manifest["unset_score"] = stored["unset_score"]
        first_defaults = stored_default_values(stored["default_values"], config.program)
        found = differences(stored["problem"], first_defaults, config)
        before = after_own_writes(config, stored["fingerprints"], manifest["fingerprints"], stored["writes_until"])
        found += changed_fingerprints(before, manifest["fingerprints"])
        accept(manifest, found, config, folder)
        manifest["fingerprints"] = merged(stored["fingerprints"], manifest["fingerprints"])
        # These may be given for one experiment, and must hold again for the next.
        manifest["default_values"] |= {key: one for key, one in first_defaults.items() if key.startswith("pruning.")}
    return manifest


def search_fields(config: Config) -> dict[str, Any]:
    """The fields that steering can change."""
    settings = config.settings
    left_out = {"train", "pruning", "objective", "description", *config.program.searchable}
    own = keys.flatten(settings.model_dump(mode="json", exclude_unset=True, exclude=left_out))
    fixed = config.recipe(config.baseline).written() | environment.with_written(own, _arguments_of_classes(config))
    return {
        "search": redact({key: config.program.composed.search[key] for key in config.space.keys}),
        "room": range_limits(config),
        "settings": redact({key: value for key, value in fixed.items() if key not in config.space.keys}),
    }


def _arguments_of_classes(config: Config) -> dict[str, Any]:
    """The references among the sweep's own settings that may hold anything. Its limits and places stay values."""
    references = config.program.references(config.baseline)
    found = {key: one for key, one in references.items() if key.startswith(("callbacks", "sampler."))}
    for key, written in references.items():
        if key.startswith("stopping.") and config.settings.stopping.scheduler:
            found[f"stopping.scheduler.{key.removeprefix('stopping.').removeprefix('scheduler.')}"] = written
    return found


def new_manifest(config: Config, name: str, known: Fingerprints | None) -> Manifest:
    """The manifest of a sweep that has not begun. `known` are the fingerprints of one that it carries on."""
    settings = config.settings
    search = search_fields(config)
    return {
        "format": FORMAT,
        "id": uuid.uuid4().hex,
        "created": time.time(),
        "seconds": 0.0,
        "changes": [],
        "name": name,
        "space": config.space_name,
        "experiment": settings.tracking.experiment or config.space_name,
        "state": "running",
        "problem": redact(problem(config)),
        "default_values": default_values(config),
        "fingerprints": fingerprints(config, known),
        "levels_by_reference": True,
        "judges_rows": True,
        "stops_for_front": True,
        "rows": {},
        "test_scorings": 0,
        "writes_until": None,
        "commanded": {},
        "unset_score": None,
        "objective": [{"metric": one.metric, "mode": one.mode} for one in settings.objective],
        "folds": settings.folds.count,
        "search": search["search"],
        "launch": redact(config.program.launch),
        "room": search["room"],
        "settings": search["settings"],
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in PACKAGES},
        "git_commit": _git_commit(config.code),
    }


def accept(manifest: Manifest, found: list[Difference], config: Config, folder: SweepFolder) -> None:
    """Note the differences if the user has accepted them, and refuse otherwise."""
    if not found:
        return
    texts = [difference.text for difference in found]
    if not config.settings.accept_changes:
        place = redact(folder.root.uri)
        way_out = (
            "Start afresh with name=NEW (add warm_start=FOLDER to learn from the old trials), "
            "or mix old and new results deliberately with accept_changes=true."
        )
        if all(difference.key for difference in found):
            way_out += f" To go on with the old settings, use space={place}/config.yaml."
        raise SettingError(f"{place} holds results for a different problem:\n  " + "\n  ".join(texts) + f"\n{way_out}")
    for difference in found:
        if difference.key in SCORE_KEYS:
            reason = f"The old scores cannot be carried on, since {difference.text}."
            raise SettingError(reason, difference.key, "Start afresh with name=NEW.")
    manifest["changes"].append({"time": time.time(), "differences": texts})


@functools.cache
def _version(package: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _git_commit(folder: str) -> str | None:
    command = ["git", "-C", folder, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip() or None
    return None
