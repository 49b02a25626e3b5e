"""Named numeric arrays from `.npz`, `.pt`, `.npy` and HDF5 files, and from folders of them."""

import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainables import SettingError
from trainables.data.files import check_unpacked_size
from trainables.errors import nearest
from trainables.tasks.shards import DiskArray, Shard, hdf5_shards, npy_shard, npz_shards, torch_shards

IN_MEMORY_BYTES = 2**28
"""Folders and HDF5 files whose arrays take more stay on the disk."""
HDF5 = (".h5", ".hdf5")
SHARD_READERS = {".npz": npz_shards, ".pt": torch_shards, ".pth": torch_shards, **dict.fromkeys(HDF5, hdf5_shards)}


def open_arrays(path: Path, setting: str, keys: Mapping[str, str]) -> list[Tensor] | list[DiskArray]:
    """Like `read_arrays`, but large arrays in a folder or an HDF5 file stay on the disk."""
    path = Path(path)
    if not (path.is_dir() or (path.is_file() and path.suffix.lower() in HDF5)):
        return _read_whole(path, setting, keys)
    arrays = [DiskArray(shards) for shards in _find_shards(path, setting, keys)]
    sources = [f"{key!r} in {setting}={path}" for key in keys.values()]
    with _reading(f"{setting}={path}"):
        if sum(array.nbytes for array in arrays) <= IN_MEMORY_BYTES:
            return [
                _finite_floats(array.read(0, len(array)), name) for array, name in zip(arrays, sources, strict=True)
            ]
        for array, name in zip(arrays, sources, strict=True):
            _check_finite(array, name)
    return arrays


def read_arrays(path: Path, setting: str, keys: Mapping[str, str]) -> list[Tensor]:
    """One finite tensor per key: float64 if it was stored so, otherwise float32.

    `setting` names the path in errors, and `keys` maps the name of each key's setting to its value.
    """
    arrays = open_arrays(path, setting, keys)
    return [array if isinstance(array, Tensor) else array.read(0, len(array)) for array in arrays]


def _read_whole(path: Path, setting: str, keys: Mapping[str, str]) -> list[Tensor]:
    source = f"{setting}={path}"
    suffix = path.suffix.lower()
    if not path.is_file():
        raise SettingError(f"{source} is not a file or folder.")
    if suffix == ".npy":
        files = " and ".join(f"{key}.npy" for key in keys.values())
        raise SettingError(f"{source} holds one array. Give the folder that holds {files}.")
    if suffix not in SHARD_READERS:
        raise SettingError(f"{source} has an unknown ending. Use one of {', '.join(SHARD_READERS)}.")
    stored = _named(_read_npz if suffix == ".npz" else _read_torch, path, source, keys)
    return [_finite_floats(value, f"{key!r} in {source}") for key, value in zip(keys.values(), stored, strict=True)]


def _named(reader: Callable[[Path, set[str]], Any], file: Path, source: str, keys: Mapping[str, str]) -> list[Any]:
    """What the reader finds in the file under each key."""
    with _reading(source):
        stored = reader(file, set(keys.values()))
    for name, key in keys.items():
        if key not in stored:
            raise SettingError(f"{source} has no array {key!r}. {nearest(key, stored)} Name yours with {name}=...")
    return [stored[key] for key in keys.values()]


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except SettingError:
        raise
    except MemoryError as error:
        raise SettingError(f"{source} does not fit in memory, or is damaged: {error}") from None
    except pickle.UnpicklingError:
        raise SettingError(
            f"{source} is damaged, or holds more than tensors and could run code when loaded. "
            "Save a plain dict of tensors with torch.save."
        ) from None
    except (
        OSError,
        ValueError,
        RuntimeError,
        EOFError,
        LookupError,
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
    ) as error:
        raise SettingError(f"{source} cannot be read as named arrays: {error}") from None


def _find_shards(path: Path, setting: str, keys: Mapping[str, str]) -> list[list[Shard]]:
    """Each key's shards, in the order of the numbers in their names."""
    source = f"{setting}={path}"
    files = [path]
    if path.is_dir():
        files = [file for file in path.rglob("*") if "/." not in f"/{file.relative_to(path).as_posix()}"]
        files.sort(key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))
    groups = _npy_groups([file for file in files if file.suffix == ".npy"], path, source, keys)
    for file in files:
        if reader := SHARD_READERS.get(file.suffix.lower()):
            if groups and groups[0][0].file.suffix == ".npy":
                raise SettingError(f"{source} has both .npy files and {file.name}. Keep one kind in the folder.")
            groups.append(_named(reader, file, source if file == path else f"{file} in {setting}", keys))
    if not groups:
        wanted = " and ".join(f"{key}.npy" for key in keys.values())
        raise SettingError(f"{source} has neither {wanted} nor files that end in {', '.join(SHARD_READERS)}.")
    for group in groups:
        for shard, first in zip(group, groups[0], strict=True):
            _check_shard(shard, first)
        if len(groups) > 1 and len({shard.shape[0] for shard in group}) > 1:
            lengths = ", ".join(f"{shard.shape[0]} in {shard.key!r}" for shard in group)
            raise SettingError(f"The rows of {group[0].file} do not pair up: there are {lengths}.")
    return [list(shards) for shards in zip(*groups, strict=True)]


def _npy_groups(files: list[Path], folder: Path, source: str, keys: Mapping[str, str]) -> list[list[Shard]]:
    """Files whose names differ only in the key, such as x_01.npy and y_01.npy, or x/1.npy and y/1.npy."""
    groups: dict[str, dict[str, Path]] = {}
    alternatives = "|".join(map(re.escape, sorted(keys.values(), key=len, reverse=True)))
    for file in files:
        name = file.relative_to(folder).as_posix().removesuffix(".npy")
        if key := re.search(rf"(?<![^\W_])(?:{alternatives})(?![^\W\d_])", name):
            groups.setdefault(f"{name[: key.start()]}*{name[key.end() :]}", {})[key[0]] = file
    shards = []
    for group in groups.values():
        if missing := [key for key in keys.values() if key not in group]:
            raise SettingError(f"In {source}, {min(group.values())} has no partner with {missing[0]!r} in its name.")
        shards.append([_read_npy(group[key]) for key in keys.values()])
    return shards


def _read_npy(file: Path) -> Shard:
    with _reading(str(file)):
        return npy_shard(file)


def _check_shard(shard: Shard, first: Shard) -> None:
    source = f"{shard.key!r} in {shard.file}"
    if shard.dtype.kind not in "biuf" or not shard.shape:
        raise SettingError(f"{source} holds {shard.dtype} of shape {shard.shape}. It must be an array of real numbers.")
    if 0 in shard.shape:
        raise SettingError(f"{source} is empty: its shape is {shard.shape}.")
    if shard.shape[1:] != first.shape[1:]:
        raise SettingError(
            f"{source} has shape {shard.shape}, and {first.shape} in {first.file}. Only the first axis may differ."
        )


def _check_finite(array: DiskArray, source: str) -> None:
    for place, piece in array.pieces():
        if not np.isfinite(piece.numpy()).all():
            index = (~piece.isfinite()).nonzero()[0].tolist()
            index[:2] = [inside + start for inside, start in zip(index, place, strict=False)]
            raise SettingError(f"{source} has a NaN or infinite value at index {tuple(index)}. Fill or remove it.")


def _read_npz(path: Path, wanted: set[str]) -> dict[str, Any]:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not an archive. Save it with numpy.savez.")
    with np.load(path, allow_pickle=False) as archive:
        sizes = [entry.file_size for entry in archive.zip.infolist() if entry.filename.removesuffix(".npy") in wanted]
        check_unpacked_size(path, sum(sizes), path.stat().st_size)
        return {key: archive[key] if key in wanted else None for key in archive.files}


def _read_torch(path: Path, wanted: set[str]) -> dict[str, Any]:
    stored = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(stored, Mapping):
        raise ValueError(f"it holds a {type(stored).__name__}. Save a dict of tensors.")
    return {str(key): value for key, value in stored.items()}


def _finite_floats(value: Any, source: str) -> Tensor:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        wide = value.dtype.kind == "f" and value.dtype.itemsize >= 8
        value = torch.from_numpy(value.astype(np.float64 if wide else np.float32, copy=False))
    if not isinstance(value, Tensor) or value.is_complex():
        kind = getattr(value, "dtype", type(value).__name__)
        raise SettingError(f"{source} holds {kind}. It must be an array of real numbers.")
    if value.numel() == 0:
        raise SettingError(f"{source} is empty: its shape is {tuple(value.shape)}.")
    array = value.detach() if value.dtype == torch.float64 else value.detach().float()
    if (bad := ~array.isfinite()).any():
        raise SettingError(
            f"{source} has {int(bad.sum())} NaN or infinite values, the first at index "
            f"{tuple(bad.nonzero()[0].tolist())}. Fill or remove them."
        )
    return array.contiguous()
