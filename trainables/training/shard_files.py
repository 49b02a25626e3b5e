"""The sharded tensors of a checkpoint, in torch's distributed format. `latest.pt` holds all else, and names the files.

Each rank writes its own rows. Any number of ranks can read them, one included.
"""

import contextlib
import io
import os
import pickle
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, empty

from trainables.errors import SettingError
from trainables.models.shards import is_sharded
from trainables.storage import PARTIAL, Location, StorageError
from trainables.training.parallel import Ranks

PLACEHOLDER = "<shard>"
METADATA = ".metadata"
METADATA_TYPES = {
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}
"""What torch pickles in its metadata, besides dtypes and the dataclasses of `checkpoint.metadata`."""


def write_shards(latest: dict[str, Any], folder: Location, ranks: Ranks) -> dict[str, Any]:
    """Write the sharded tensors. Returns the checkpoint without them, with each file's checksum under "shards"."""
    tensors: dict[str, Any] = {}

    def take(value: Any) -> Any:
        if not is_sharded(value):
            return value
        if value.placements != (Shard(0),):
            raise SettingError("With train.shard, the state of train.optimizer must have the shape of its parameter.")
        tensors[key := str(len(tensors))] = value
        return {PLACEHOLDER: key}

    rest = _mapped(latest, take)
    prefix = ranks.agree(f"shards-{uuid.uuid4().hex[:8]}-")
    checksums: dict[str, int] = {}

    def hand_over() -> None:
        for file in Path(scratch).iterdir():
            checksums[prefix + file.name] = _checksum(file)
            source = Location(str(file))
            (source.move_to if folder.local else source.copy_file_to)(folder / (prefix + file.name))

    with _scratch(folder) as scratch:
        try:
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(scratch))
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise StorageError(f"Cannot write a checkpoint in {str(folder).partition('?')[0]}: {cause}.") from None
        ranks.together(hand_over)
    return rest | {"shards": {name: crc for own in ranks.gather(checksums) for name, crc in own.items()}}


def read_shards(latest: dict[str, Any], folder: Location, ranks: Ranks, as_shards: bool) -> dict[str, Any] | None:
    """Return the checkpoint with its tensors, whole or as this rank's shards. None if a file is missing or damaged."""
    checksums = latest["shards"]
    with _on_disk(folder, checksums) as path:
        own = sorted(checksums)[ranks.rank :: ranks.size]
        is_sound = all((path / name).is_file() and _checksum(path / name) == checksums[name] for name in own)
        if not all(ranks.gather(is_sound)):
            return None
        reader = _Reader(path, next(name for name in checksums if name.endswith(METADATA)))
        layout = {"device_mesh": ranks.mesh(), "placements": [Shard(0)]} if as_shards else {}
        make: Any = empty if as_shards else torch.empty
        tensors = {
            key: make(stored.size, dtype=stored.properties.dtype, **layout)
            for key, stored in reader.read_metadata().state_dict_metadata.items()
        }
        dcp.load(tensors, storage_reader=reader, no_dist=ranks.size == 1)
    return _mapped(latest, lambda value: tensors[value[PLACEHOLDER]] if _is_placeholder(value) else value)


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, dict) and PLACEHOLDER in value


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict) and not _is_placeholder(value):
        return {key: _mapped(item, change) for key, item in value.items()}
    return [_mapped(item, change) for item in value] if isinstance(value, list) else change(value)


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(2**22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _scratch(folder: Location) -> tempfile.TemporaryDirectory[str]:
    """Return a folder to write in: on the run's own disk if it has one, so that files need only be renamed."""
    if not folder.local:
        return tempfile.TemporaryDirectory()
    os.makedirs(folder.uri, exist_ok=True)
    return tempfile.TemporaryDirectory(PARTIAL, "shards-", dir=folder.uri)


@contextlib.contextmanager
def _on_disk(folder: Location, names: Mapping[str, int]) -> Iterator[Path]:
    """Yield a local folder with these files, which are fetched if the run lies in an object store."""
    if folder.local:
        yield Path(folder.uri)
        return
    with tempfile.TemporaryDirectory() as temporary:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                Path(temporary, name).write_bytes((folder / name).read())
        yield Path(temporary)


class _Reader(dcp.FileSystemReader):
    """Reads files that have our prefix before torch's names, and runs no code from their metadata."""

    def __init__(self, path: Path, metadata_name: str) -> None:
        super().__init__(path)
        self.metadata_file = path / metadata_name

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        metadata = _MetadataUnpickler(io.BytesIO(self.metadata_file.read_bytes())).load()
        for place in metadata.storage_data.values():
            place.relative_path = self.metadata_file.name.removesuffix(METADATA) + place.relative_path
        return metadata


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        is_record = (
            module == dcp.metadata.__name__ and getattr(vars(dcp.metadata).get(name), "__module__", "") == module
        )
        if not (is_dtype or is_record or name in METADATA_TYPES.get(module, ())):
            raise SettingError(f"A sharded checkpoint holds {module}.{name}, which cannot be loaded safely.")
        return super().find_class(module, name)
