"""Giving MLflow a file on the same disk without copying it.

The project replaces files and never writes into one, so a hard link keeps its content whatever a later command does.
"""

import os
from pathlib import Path

from trainables.storage import Location

MODEL_SUFFIXES = (".safetensors", ".pt2", ".onnx")
LARGE_BYTES = 2**20


def stage(file: Location, path: Path) -> None:
    """Make the file appear at a local path, without copying one that is local already."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if file.local:
        path.symlink_to(Path(file.uri).resolve(strict=True))
    else:
        path.write_bytes(file.read())


def local_folder(artifact_uri: str) -> Path | None:
    """Return an artifact address as a folder, or None if it is a server's, such as `mlflow-artifacts:/1/...`."""
    path = Path(Location(artifact_uri).uri)
    return path if path.is_absolute() else None


def link_staged(staging: str, artifact_uri: str) -> None:
    """Move the large staged files into a local artifact folder as hard links. What remains is for MLflow to copy."""
    if not (artifacts := local_folder(artifact_uri)):
        return
    for staged in [path for path in Path(staging).rglob("*") if path.is_symlink()]:
        # People edit small files in place, which would change both names.
        is_model = staged.suffix in MODEL_SUFFIXES or staged.stat().st_size >= LARGE_BYTES
        if is_model and link(staged.resolve(), artifacts / staged.relative_to(staging)):
            staged.unlink()


def link(file: Path, target: Path) -> bool:
    """Make `target` a hard link to the file. Return False if they are on different disks, or links are not offered."""
    partial = target.with_name(f"{target.name}.link")
    try:
        if target.exists() and target.samefile(file):
            return True
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        os.link(file, partial)
    except OSError:
        return False
    os.replace(partial, target)
    return True
