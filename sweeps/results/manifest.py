"""`sweep.json`: what a sweep is, and whether a command may carry it on."""

import contextlib
import platform
import subprocess
import time
import uuid
from importlib import metadata
from typing import Any

from sweeps.config import identity, keys
from sweeps.config.checked import Config
from sweeps.config.range_limits import range_limits
from sweeps.redaction import redact
from sweeps.results.folder import FORMAT, SweepFolder
from sweeps.results.records import Manifest
from trainables.errors import SettingError

PACKAGES = ("sweep-and-prune", "torch", "ray", "optuna", "mlflow", "hydra-core", "numpy", "pandas", "scikit-learn")


def open_manifest(folder: SweepFolder, config: Config, name: str, has_results: bool) -> Manifest:
    """The stored manifest brought up to date, or a new one. A sweep with results refuses a change."""
    stored, manifest = folder.read_manifest(), _new_manifest(config, name)
    if stored is None:
        if foreign := [file for file in folder.root.names() if not file.endswith((".lock", ".partial"))]:
            raise SettingError(f"{folder.root} holds other files, such as {foreign[0]}. Choose another name=.")
        return manifest
    manifest = stored | manifest
    manifest["format"], manifest["id"], manifest["changes"] = stored["format"], stored["id"], stored["changes"]
    manifest["created"], manifest["seconds"] = stored["created"], stored["seconds"]
    if has_results:
        before, now = stored["fingerprints"], manifest["fingerprints"]
        found = identity.differences(stored["problem"], manifest["problem"])
        found += [f"{key} has changed" for key in identity.changed_fingerprints(before, now)]
        accept(manifest, found, config, folder)
        manifest["fingerprints"] = before | {key: value for key, value in now.items() if before.get(key) != "absent"}
    return manifest


def search_fields(config: Config) -> dict[str, Any]:
    """The fields that steering can change."""
    settings = config.settings
    fixed = config.recipe(config.baseline).flat() | keys.flatten(
        settings.model_dump(mode="json", exclude_unset=True, exclude={"train", "pruning", "objective", "description"})
    )
    return {
        "search": redact({key: config.program.composed.search[key] for key in config.space.keys}),
        "room": range_limits(config),
        "settings": redact({key: value for key, value in fixed.items() if key not in config.space.keys}),
    }


def _new_manifest(config: Config, name: str) -> Manifest:
    settings, search = config.settings, search_fields(config)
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
        "problem": redact(identity.problem(config)),
        "fingerprints": identity.fingerprints(config),
        "objective": [{"metric": one.metric, "mode": one.mode} for one in settings.objective],
        "folds": settings.folds.count,
        "search": search["search"],
        "launch": redact(config.program.launch),
        "room": search["room"],
        "settings": search["settings"],
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in PACKAGES},
        "git_commit": _git_commit(config.code),
    }


def accept(manifest: Manifest, found: list[str], config: Config, folder: SweepFolder) -> None:
    """Note the differences if the user has accepted them, and refuse otherwise."""
    if not found:
        return
    if not config.settings.accept_changes:
        raise SettingError(
            f"{redact(folder.root.uri)} holds results for a different problem:\n  "
            + "\n  ".join(found)
            + "\nStart afresh with name=NEW (add warm_start=FOLDER to learn from the old trials), "
            "or mix old and new results deliberately with accept_changes=true."
        )
    if undone := [text for text in found if text.startswith(("objective ", "folds.count "))]:
        raise SettingError(f"The old scores cannot be carried on, since {undone[0]}. Start afresh with name=NEW.")
    manifest["changes"].append({"time": time.time(), "differences": found})


def _version(package: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _git_commit(folder: str) -> str | None:
    command = ["git", "-C", folder, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip() or None
    return None
