"""What makes two commands the same sweep: the problem, which names it, and fingerprints, which are compared."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sweeps.config import keys
from sweeps.config.cells import saved_marks, without_hash
from sweeps.config.checked import Config
from sweeps.config.code import VERSION_OF
from sweeps.config.launch_values import OUTPUT_KEYS
from sweeps.config.recipes import Recipe
from sweeps.redaction import may_equal
from sweeps.uploads import JOB_FOLDER, as_submitted
from trainables.storage import Location

DATA_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".npz", ".npy", ".pt", ".h5", ".fasta", ".safetensors")
PROJECT_SUFFIXES = (".py", ".pyc", ".yaml", ".yml", ".log", ".out", ".err")
WHOLE_BYTES = 256 * 2**20
"""Data up to this size is hashed whole. Larger data is sampled evenly, to about this total."""


def digest(value: Any, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def problem(config: Config) -> dict[str, Any]:
    """The task, fixed settings, searched keys, objective, folds and seed.

    Values at their default are left out, so that a setting added in a later release renames no sweep.
    """
    template, settings = config.program, config.settings
    tree = template.resolve({key: f"<{key}>" for key in config.space.keys}, paths=True)
    sections = (*template.sections, "pruning") if config.searches_pruning else template.sections
    found: dict[str, Any] = {}
    for key, value in keys.flatten({name: tree[name] for name in sections if tree.get(name)}).items():
        if key in config.space.keys:
            found[key] = "<searched>"
        elif key == template.code_key:
            found[key] = without_hash(value)
        elif key.startswith("args."):
            found[key] = _number(as_submitted(value))
        elif value != template.default(key) and (value is not None or key.startswith("task.")):
            found[key] = portable(value, template.composed.path.parent) if template.holds_paths(key) else _number(value)
    found |= keys.flatten(settings.folds.model_dump(exclude_defaults=True), "folds.")
    if "latency_ms" in config.measured_objectives and settings.deploy.batch_size != 1:
        found["deploy.batch_size"] = settings.deploy.batch_size
    return found | {"objective": [[one.metric, one.mode] for one in settings.objective], "seed": settings.seed}


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """How a stored problem differs from the present one."""
    return [
        f"{key} was {before.get(key, 'its default')!r} and is now {now.get(key, 'its default')!r}"
        for key in sorted(before.keys() | now.keys())
        if not may_equal(before.get(key), now.get(key))
    ]


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def portable(value: Any, home: Path) -> Any:
    """A path relative to the space's folder if it lies there, so that it is unchanged when both move."""
    if isinstance(value, list):
        return [portable(item, home) for item in value]
    value, home = as_submitted(value), Path(as_submitted(str(home)))
    if value and Path(value).is_relative_to(home):
        return Path(value).relative_to(home).as_posix()
    return value and JOB_FOLDER.sub("<job>", value)


def sweep_name(config: Config) -> str:
    return config.settings.name or config.default_name or f"{config.space_name}-{digest(problem(config), 8)}"


def fingerprints(config: Config) -> dict[str, str]:
    """Hashes of the task's code, and of every file that a setting names."""
    found = {f"code {name}": mark for name, mark in config.code_marks.items()}
    found |= saved_marks(keys.get(config.program.composed.tree, config.program.code_key))
    launch = config.program.launch
    outputs = [config.settings.results, *(launch[key] for key in OUTPUT_KEYS if key in launch)]
    for key, path in dict.fromkeys(config.named_paths()):
        if config.program.is_fingerprinted(key, path):
            name = portable(path, config.program.composed.path.parent)
            found[f"data {key} ({name})"] = file_fingerprint(path, key == "train.init_from", outputs)
    return found


def data_marks(config: Config, recipe: Recipe, known: Mapping[str, str]) -> dict[str, str]:
    """By field: the fingerprint, among the `known` ones, of each data file that the recipe's program names."""
    home = config.program.composed.path.parent
    marks = {
        name: known.get(f"data task.{name} ({portable(path, home)})", "absent")
        for name, path in recipe.program.items()
        if isinstance(path, str) and path.lower().endswith(DATA_SUFFIXES)
    }
    return {name: mark for name, mark in marks.items() if mark != "absent"}


def changed_fingerprints(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The keys of the fingerprints that differ between a stored sweep and this command."""
    # A file that was absent at first is an output, and one that only some trials name may come or go.
    compared = {key for key in before.keys() & now.keys() if before[key] != "absent"}
    compared |= {key for key in before.keys() | now.keys() if key.startswith(f"code {VERSION_OF}")}
    return sorted(key for key in compared if before.get(key) != now.get(key))


def file_fingerprint(path: str, weights: bool = False, outputs: Sequence[str] = ()) -> str:
    """A hash of a file or folder. With `weights`, a sweep's folder stands for its winner.

    `outputs` are the folders that this command writes to. They are no data, although they may lie within it.
    """
    location = Location(path)
    if weights and (location / "best" / "model.safetensors").exists():
        location = location / "best" / "model.safetensors"
    if not location.exists():
        return "absent"
    if not location.local:
        return digest(location.files()) if location.is_folder() else hashlib.sha256(location.read()).hexdigest()[:16]
    if location.uri in outputs:
        return "absent"  # which marks an output
    sizes = _data_sizes(location, outputs) if location.is_folder() else {"": os.path.getsize(location.uri)}
    hasher = hashlib.sha256(json.dumps(sizes).encode())
    stride = max(1, -(-sum(sizes.values()) // WHOLE_BYTES))
    chunks = [(name, start) for name, size in sizes.items() for start in range(0, size, 2**20)]
    for name, start in chunks[:: max(stride, len(chunks) // 5000 + 1)]:
        with open((location / name).uri if name else location.uri, "rb") as file:
            file.seek(start)
            hasher.update(file.read(2**20))
    return hasher.hexdigest()[:16]


def _data_sizes(folder: Location, outputs: Sequence[str]) -> dict[str, int]:
    """The size of each file in a folder, without hidden files and outputs."""
    written = [os.path.relpath(os.path.realpath(one), os.path.realpath(folder.uri)) + "/" for one in outputs]
    sizes = {name: size for name, size in sorted(folder.files().items()) if "/." not in f"/{name}"}
    if any(not one.startswith("../") for one in written):
        # This is the project's own folder. Its code and spaces are compared apart, and its logs are no data.
        sizes = {name: size for name, size in sizes.items() if not name.endswith(PROJECT_SUFFIXES)}
    return {name: size for name, size in sizes.items() if not name.startswith(tuple(written))}
