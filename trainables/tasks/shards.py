"""Arrays that stay on the disk, in one file or several, and are read a few rows at a time."""

import math
import struct
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from trainables.data.files import check_unpacked_size
from trainables.errors import import_extra

PIECE_BYTES = 2**24
SAMPLE_BYTES = 2**24
"""How much of an array on the disk is read at once to fit a scaler or to make a report."""


@dataclass(frozen=True)
class Shard:
    """One array in one file. No file stays open, so a shard can be sent to another process."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self, rows: slice, within: slice) -> Any:
        """Part of the first two axes."""
        raise NotImplementedError


@dataclass(frozen=True)
class NumpyShard(Shard):
    """An `.npy` file, or a member of an `.npz` file. Its values start at `offset`, in the member if that is packed."""

    offset: int
    order: Any
    is_packed: bool

    def read(self, rows: slice, within: slice) -> Any:
        # In Fortran's order a row is spread over the whole array.
        first, count = (rows.start, rows.stop - rows.start) if self.order == "C" else (0, self.shape[0])
        shape = (count, *self.shape[1:])
        row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        if self.is_packed:
            with zipfile.ZipFile(self.file) as archive, archive.open(f"{self.key}.npy") as member:
                member.seek(self.offset + first * row_bytes)
                array = np.frombuffer(member.read(count * row_bytes), self.dtype).reshape(shape, order=self.order)
        else:
            array = np.memmap(self.file, self.dtype, "r", self.offset + first * row_bytes, shape, self.order)
        return np.array(_within(array[rows.start - first : rows.stop - first], within))


class Hdf5Shard(Shard):
    def read(self, rows: slice, within: slice) -> Any:
        with import_extra("h5py", "hdf5", "Reading HDF5").File(self.file, "r") as file:
            return file[self.key][(rows, within)[: len(self.shape)]]


class TorchShard(Shard):
    def read(self, rows: slice, within: slice) -> Any:
        tensor = torch.load(self.file, map_location="cpu", weights_only=True, mmap=True)[self.key]
        return _within(tensor[rows], within).detach().clone()


def _within(array: Any, within: slice) -> Any:
    return array[:, within] if array.ndim > 1 else array


def npy_shard(file: Path) -> Shard:
    with open(file, "rb") as stream:
        return _numpy_shard(file, file.stem, stream, start=0, is_packed=False)


def npz_shards(file: Path, wanted: set[str]) -> dict[str, Shard | None]:
    """Every array's name, with a shard if it is wanted."""
    with zipfile.ZipFile(file) as archive, open(file, "rb") as raw:
        shards: dict[str, Shard | None] = {name.removesuffix(".npy"): None for name in archive.namelist()}
        for key in wanted & shards.keys():
            entry = archive.getinfo(f"{key}.npy")
            check_unpacked_size(file, entry.file_size, file.stat().st_size)
            is_packed = entry.compress_type != zipfile.ZIP_STORED
            # A member follows a header of 30 bytes, which ends with the lengths of two more fields.
            raw.seek(entry.header_offset + 26)
            start = 0 if is_packed else entry.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
            with archive.open(entry) as member:
                shards[key] = _numpy_shard(file, key, member, start, is_packed)
    return shards


def _numpy_shard(file: Path, key: str, stream: IO[bytes], start: int, is_packed: bool) -> Shard:
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    offset = start + stream.tell()
    if not is_packed and offset + math.prod(shape) * dtype.itemsize > file.stat().st_size:
        raise ValueError(f"it ends before its array of shape {shape} does.")
    return NumpyShard(file, key, shape, dtype, offset, "F" if is_fortran else "C", is_packed)


def hdf5_shards(file: Path, wanted: set[str]) -> dict[str, Shard | None]:
    h5py = import_extra("h5py", "hdf5", "Reading HDF5")
    shards: dict[str, Shard | None] = {}
    with h5py.File(file, "r") as content:
        names: list[str] = []
        content.visit(names.append)
        for name in {*names, *wanted}:
            if isinstance(array := content.get(name), h5py.Dataset):
                shards[name] = Hdf5Shard(file, name, array.shape or (), array.dtype)
                if name in wanted and not (array.is_virtual or array.external):
                    check_unpacked_size(file, array.nbytes, Path(array.file.filename).stat().st_size)
    return shards


def torch_shards(file: Path, wanted: set[str]) -> dict[str, Shard | None]:
    stored = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    if not isinstance(stored, dict):
        raise ValueError(f"it holds a {type(stored).__name__}. Save a dict of tensors.")
    return {
        str(key): TorchShard(file, key, tuple(value.shape), np.dtype("f8" if value.dtype == torch.float64 else "f4"))
        for key, value in stored.items()
        if isinstance(value, Tensor) and not value.is_complex()
    }


class DiskArray:
    """Shards joined along their first axis. Its values are float64 if they were stored so, otherwise float32."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self.ends = np.cumsum([shard.shape[0] for shard in shards])
        self.shape = torch.Size((int(self.ends[-1]), *shards[0].shape[1:]))
        is_wide = any(shard.dtype.kind == "f" and shard.dtype.itemsize >= 8 for shard in shards)
        self.dtype = torch.float64 if is_wide else torch.float32
        self.nbytes = self.shape.numel() * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, start: int, stop: int, within: slice = slice(None)) -> Tensor:
        """Some rows, and of each the part `within`."""
        pieces = []
        while start < stop:
            number = int(self.ends.searchsorted(start, side="right"))
            shard = self.shards[number]
            end = int(self.ends[number])
            first = end - shard.shape[0]
            piece = shard.read(slice(start - first, min(stop, end) - first), within)
            if not isinstance(piece, Tensor):
                piece = torch.from_numpy(piece.astype("f8" if self.dtype == torch.float64 else "f4", "C", copy=False))
            pieces.append(piece.to(self.dtype))
            start = end
        return torch.cat(pieces)

    def pieces(self) -> Iterator[tuple[tuple[int, int], Tensor]]:
        """All values in pieces of bounded size, each with its place on the first two axes."""
        row_bytes = self.nbytes // len(self)
        length = math.prod(self.shape[1:2])
        rows = max(1, PIECE_BYTES // row_bytes)
        part = max(1, PIECE_BYTES * length // row_bytes)
        for start in range(0, len(self), rows):
            for inner in range(0, length, part):
                yield (start, inner), self.read(start, min(start + rows, len(self)), slice(inner, inner + part))


def shape_only(array: Tensor | DiskArray) -> Tensor:
    """A tensor without values, on which shapes can be worked out."""
    return torch.empty(array.shape, device="meta")


def spread_sample(rows: Any, row_bytes: int) -> Any:
    """As many of the rows as `SAMPLE_BYTES` allows, evenly spaced."""
    count = max(2, SAMPLE_BYTES // row_bytes)
    return rows if len(rows) <= count else rows[np.linspace(0, len(rows) - 1, count).round().astype(int)]


def sampled_parts(parts: Any) -> dict[str, Any]:
    """What a report can hold: all of each part that is in memory, and a sample of each that is on the disk."""
    sampled = dict(parts)
    for name, part in parts.items():
        dataset: Any = getattr(part, "dataset", None)
        if getattr(dataset, "is_on_disk", False):
            row_bytes = sum(tensor.nbytes for tensor in dataset[0])
            sampled[name] = replace(part, indices=spread_sample(part.indices, row_bytes))
    return sampled
