"""Named numeric arrays from `.npz`, `.pt` and HDF5 files."""

import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainables import SettingError
from trainables.data.files import check_unpacked_size
from trainables.errors import import_extra, nearest


def read_arrays(path: Path, setting: str, keys: Mapping[str, str]) -> list[Tensor]:
    """One finite tensor per key: float64 if it was stored so, otherwise float32.

    `setting` names the path in errors, and `keys` maps the name of each key's setting to its value.
    """
    source = f"{setting}={path}"
    path = Path(path)
    readers = {".npz": _read_npz, ".pt": _read_torch, ".pth": _read_torch, ".h5": _read_hdf5, ".hdf5": _read_hdf5}
    if not path.is_file():
        raise SettingError(f"{source} is not a file.")
    suffix = path.suffix.lower()
    if suffix not in readers:
        raise SettingError(f"{source} has an unknown ending. Use one of {', '.join(readers)}.")
    try:
        stored = readers[suffix](path, set(keys.values()))
    except SettingError:
        raise
    except MemoryError as error:
        raise SettingError(f"{source} does not fit in memory, or is damaged: {error}") from None
    except pickle.UnpicklingError:
        raise SettingError(
            f"{source} is damaged, or holds more than tensors and could run code when loaded. "
            "Save a plain dict of tensors with torch.save."
        ) from None
    except (OSError, ValueError, RuntimeError, EOFError, LookupError, zipfile.BadZipFile, zlib.error) as error:
        raise SettingError(f"{source} cannot be read as a {suffix} file of named arrays: {error}") from None
    for name, key in keys.items():
        if key not in stored:
            raise SettingError(f"{source} has no array {key!r}. {nearest(key, stored)} Name yours with {name}=...")
    return [_finite_floats(stored[key], f"{key!r} in {source}") for key in keys.values()]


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


def _read_hdf5(path: Path, wanted: set[str]) -> dict[str, Any]:
    h5py = import_extra("h5py", "hdf5", "Reading HDF5")
    with h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        arrays = {name: file.get(name) for name in {*names, *wanted}}
        return {
            name: array[()] if name in wanted else None
            for name, array in arrays.items()
            if isinstance(array, h5py.Dataset)
        }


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
