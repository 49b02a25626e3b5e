"""Mending a sweep's folder after files were truncated, overwritten or deleted.

A damaged record that the stages can rebuild is removed here, so that they find it missing and make it again. The two
that they cannot rebuild, the manifest and a trial's values, have spare copies.
"""

import zlib
from collections.abc import Iterator
from typing import Any

from sweeps.results.folder import SPARE_MANIFEST, SPARE_VALUES, SweepFolder
from sweeps.results.trial import Trial
from trainables.storage import Location


def repair(folder: SweepFolder) -> list[str]:
    """Returns a note for each file that was mended, or that will be made again."""
    notes = []
    if readable_record(folder / "sweep.json") is None and (spare := readable_record(folder / SPARE_MANIFEST)):
        (folder / "sweep.json").write_json(spare, indent=2)
        notes.append("sweep.json was damaged or missing, and is restored from its spare copy.")
    if folder.read_manifest() is None:
        return notes  # a new folder, or one that is not a sweep's
    notes += _repair_trials(folder)
    exports = ["best", "refit", *(f"pruning/{name}/pruned" for name in folder.experiment_names())]
    records = [
        "summary.json",
        *(f"{name}/export.json" for name in exports),
        *(f"pruning/{name}/experiment.json" for name in folder.experiment_names()),
        *(f"pruning/levels/{key}/level.json" for key in folder.levels.names()),
    ]
    for name in records:
        if (folder / name).exists() and readable_record(folder / name) is None:
            (folder / name).delete()
            notes.append(f"{name} was damaged, and is made again.")
    for name in exports:
        if damaged := damaged_file(folder / name):
            (folder / name / "export.json").delete()
            notes.append(f"{name}/{damaged} was damaged, changed or missing, so {name}/ is exported again.")
    return notes


def checksums(export: Location) -> dict[str, list[int]]:
    """For `export.json`: the size and CRC-32 of each file. In an object store, which checks its own, just the size."""
    return {name: _checksum(export / name, size) for name, size in export.files().items()}


def damaged_file(export: Location) -> str | None:
    """The first file that no longer fits the checksums in the folder's `export.json`."""
    return next(_damaged_files(export), None)


def is_whole(weights: Location) -> bool:
    """Whether a safetensors file is there, and as long as its header says."""
    from trainables.models import weights as weight_files  # it imports torch

    return weight_files.is_whole(weights)


def _repair_trials(folder: SweepFolder) -> Iterator[str]:
    """Such a trial runs again. Its folds find their own results and checkpoints, so that costs little."""
    for number in folder.trial_numbers():
        file = folder.trial(number) / "trial.json"
        if (
            readable_record(file) is None
            and (values := readable_record(folder.trial(number) / SPARE_VALUES)) is not None
        ):
            trial = Trial(number, values)
            trial.interrupt()
            file.write_json(trial.to_json())
            yield f"The record of trial {number} was damaged or missing, and is rebuilt from its checkpoints."


def _damaged_files(export: Location) -> Iterator[str]:
    if (exported := readable_record(export / "export.json")) is None:
        return
    sizes = export.files()
    if "files" not in exported:  # the first release kept no checksums
        yield from (name for name in sizes if name.endswith(".safetensors") and not is_whole(export / name))
    for name, known in exported.get("files", {}).items():
        # A sweep may have moved between a disk and an object store, so only what both checksums hold is compared.
        if name not in sizes or any(a != b for a, b in zip(_checksum(export / name, sizes[name]), known, strict=False)):
            yield name


def _checksum(file: Location, size: int) -> list[int]:
    if not file.local:
        return [size]
    crc = 0
    with open(file.uri, "rb") as content:
        while chunk := content.read(2**23):
            crc = zlib.crc32(chunk, crc)
    return [size, crc]


def readable_record(file: Location) -> dict[str, Any] | None:
    """None if the file is missing, or holds no JSON object."""
    try:
        content = file.read_json()
    except (ValueError, NotADirectoryError):
        return None
    return content if isinstance(content, dict) else None
