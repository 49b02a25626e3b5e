"""Hashes of files and folders, which show whether data has changed. This module does not import torch."""

import hashlib
import json
import os
import zlib
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from trainables.storage import Location

ABSENT = "absent"
"""The hash of a path that holds no data: nothing is there, or it is an output."""
CHUNK_BYTES = 2**20
SAMPLE_BYTES = 256 * 2**20
SAMPLE_CHUNKS = 5000
READ_BYTES = 4 * 2**30
READ_FILES = 100_000
"""Past either limit, reading everything would hold up each command. The files' modification times then stand in."""
PROJECT_SUFFIXES = (".py", ".pyc", ".yaml", ".yml", ".log", ".out", ".err")


class Content(NamedTuple):
    """`sample` covers the files' names and sizes, and evenly spaced chunks: all of them, unless the data is large.

    For large data, `rest` covers what the sample leaves out. For huge data, `times` does, by modification times.
    """

    sample: str
    rest: str | None = None
    times: str | None = None

    def matches(self, other: "Content") -> bool:
        """Whether they agree in all that both have."""
        return all(own == its for own, its in zip(self, other, strict=True) if own and its)


def content_of(location: Location, outputs: Sequence[str] = (), only: Collection[str] | None = None) -> Content:
    """Hash a file or a folder. Of a folder, `only` these files count, and nothing within the folders `outputs`."""
    if not location.exists() or location.uri in outputs:
        return Content(ABSENT)
    if not location.local:
        described = json.dumps(location.files(), sort_keys=True).encode() if location.is_folder() else location.read()
        return Content(hashlib.sha256(described).hexdigest()[:16])
    sizes = data_files(location, outputs)
    if only is not None:
        sizes = {name: size for name, size in sizes.items() if name in only}
    paths = {name: (location / name).uri if name else location.uri for name in sizes}
    chunks = [(paths[name], start) for name, size in sizes.items() for start in range(0, size, CHUNK_BYTES)]
    total_bytes = sum(sizes.values())
    stride = max(-(-total_bytes // SAMPLE_BYTES), len(chunks) // SAMPLE_CHUNKS + 1)
    sample = hashlib.sha256(json.dumps(sizes).encode())
    for chunk in _read(chunks[::stride]):
        sample.update(chunk)
    if stride == 1:
        return Content(sample.hexdigest()[:16])
    if total_bytes > READ_BYTES or len(sizes) > READ_FILES:
        return Content(sample.hexdigest()[:16], times=_hash([int(os.path.getmtime(path)) for path in paths.values()]))
    rest = _checksums([chunk for index, chunk in enumerate(chunks) if index % stride])
    return Content(sample.hexdigest()[:16], rest=_hash(rest))


def _hash(numbers: list[int]) -> str:
    return hashlib.sha256(json.dumps(numbers).encode()).hexdigest()[:16]


def data_files(location: Location, outputs: Sequence[str] = ()) -> dict[str, int]:
    """The size of each file in a local folder, without hidden files and `outputs`. A single file has the name ""."""
    if not location.is_folder():
        return {"": os.path.getsize(location.uri)}
    written = [os.path.relpath(os.path.realpath(one), os.path.realpath(location.uri)) + "/" for one in outputs]
    sizes = {name: size for name, size in sorted(location.files().items()) if "/." not in f"/{name}"}
    if any(not one.startswith("../") for one in written):
        # This is the project's own folder. Its code and spaces are compared apart, and its logs are no data.
        sizes = {name: size for name, size in sizes.items() if not name.endswith(PROJECT_SUFFIXES)}
    return {name: size for name, size in sizes.items() if not name.startswith(tuple(written))}


def weight_file(path: str) -> Location:
    """The weights that a path stands for: a sweep's folder stands for its winner."""
    winner = Location(path) / "best" / "model.safetensors"
    return winner if winner.exists() else Location(path)


def _read(chunks: Sequence[tuple[str, int]]) -> Iterator[bytes]:
    for path, start in chunks:
        try:
            with open(path, "rb") as file:
                file.seek(start)
                yield file.read(CHUNK_BYTES)
        except (PermissionError, FileNotFoundError):  # a training cannot read it either
            yield b""


def _checksums(chunks: Sequence[tuple[str, int]]) -> list[int]:
    """The CRC-32 of each chunk. Threads share the work, since neither reading nor zlib holds the interpreter."""
    portions = [chunks[start : start + 64] for start in range(0, len(chunks), 64)]
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda portion: [zlib.crc32(chunk) for chunk in _read(portion)], portions)
        return [checksum for portion in found for checksum in portion]
