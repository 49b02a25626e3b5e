"""Weight files: safetensors whose header also carries the task's state and how the model was made."""

import base64
import contextlib
import copy
import hashlib
import io
import json
import math
import os
import pickle
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from trainables.errors import SettingError
from trainables.models.shards import whole
from trainables.storage import Location

FORMAT = 1
HEADER_KEY = "sweep-and-prune"
MASK = "mask:"
WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""What DDP, `torch.compile`, activation checkpointing and FSDP add to the names of the module that they wrap."""


@dataclass(frozen=True)
class Weights:
    """A state dict, and facts about it. results/README.md lists the facts.

    Like a state dict, `tensors` may also hold sparse tensors and what `get_extra_state` returns.
    """

    tensors: dict[str, Any]
    facts: dict[str, Any] = field(default_factory=dict)
    masks: dict[str, Tensor] = field(default_factory=dict)

    def to_bytes(self, compact: bool = False) -> bytes:
        """Return the file's content. `compact` stores each pruned tensor as a bitmap and its non-zero values."""
        return safetensors.torch.save(*self._content(compact))

    def write(self, location: Location, compact: bool = False) -> None:
        """Write the file without holding a copy of it in memory."""
        tensors, header = self._content(compact)

        def save(path: str) -> None:
            # safetensors replaces the file by one that only its owner can read.
            Path(path).touch()
            permissions = os.stat(path).st_mode
            try:
                safetensors.torch.save_file(tensors, path, header)
            except safetensors.SafetensorError as error:
                raise OSError(str(error)) from None
            os.chmod(path, permissions)
            _sort_metadata(path)

        location.write_with(save)

    def write_gathering(self, location: Location | None) -> None:
        """Write sharded weights as one file, gathering a tensor at a time. All ranks but the writer pass None."""
        tensors, encoded = self._entries()
        names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # so that each is aligned
        gathered = (whole(tensors[name].detach()) for name in names)

        def save(path: str) -> None:
            with open(path, "wb") as file:
                file.write(_header({name: tensors[name] for name in names}, self._metadata({}, encoded)))
                for tensor in gathered:
                    file.write(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)

        try:
            if location:
                location.write_with(save)
        finally:
            for _ in gathered:  # the other ranks go on gathering, also if the disk is full
                pass

    def _content(self, compact: bool) -> tuple[dict[str, Tensor], dict[str, str]]:
        tensors, encoded = self._entries()
        tensors, shapes = pack(_separate(tensors), self.facts.get("pruned", []) if compact else [])
        return tensors, self._metadata(shapes, encoded)

    def _entries(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return _encode_entries(self.tensors | {MASK + name: mask for name, mask in self.masks.items()})

    def _metadata(self, packed: dict[str, list[int]], encoded: dict[str, Any]) -> dict[str, str]:
        facts = {**self.facts, "format": FORMAT, "packed": packed} | ({"encoded": encoded} if encoded else {})
        return {"format": "pt", HEADER_KEY: json.dumps(facts)}


def _header(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> bytes:
    """Return the start of a safetensors file in which these tensors follow each other."""
    header: dict[str, Any] = {"__metadata__": metadata}
    start = 0
    for name, tensor in tensors.items():
        ((_, empty),) = safetensors.deserialize(safetensors.torch.save({"": torch.empty(0, dtype=tensor.dtype)}))
        end = start + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": empty["dtype"], "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _sort_metadata(path: str) -> None:
    """Sort the metadata, which safetensors writes in a random order, so that equal weights give equal files."""
    with open(path, "r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode().ljust(size))


def _encode_entries(state: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The state as tensors that safetensors can hold, and as JSON that says how to get the other entries back."""
    tensors: dict[str, Tensor] = {}
    encoded: dict[str, Any] = {}
    for name, value in state.items():
        if not isinstance(value, Tensor) or value.is_quantized:
            encoded[name] = {"value": _encode_extra(name, value)}
        elif value.layout != torch.strided:
            sparse = value.detach().to_sparse_coo().coalesce()
            tensors |= {f"{name}:indices": sparse.indices(), f"{name}:values": sparse.values()}
            encoded[name] = {"sparse": list(value.shape)}
        elif value.dtype in (torch.complex32, torch.complex128):
            tensors[name] = torch.view_as_real(value.detach().resolve_conj())
            encoded[name] = {"complex": True}
        else:
            tensors[name] = value
    return tensors, encoded


def _encode_extra(name: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        with contextlib.suppress(SettingError):
            return encode_state(value)
    kind = "a quantised tensor" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise SettingError(
        f"The model's state {name} is {kind}, which a weight file cannot hold. Keep only plain tensors and JSON values "
        "in the state dict: change get_extra_state, or quantise the model after the export."
    )


def _decode_entries(tensors: dict[str, Any], encoded: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `_encode_entries`, in place."""
    for name, how in encoded.items():
        if "sparse" in how:
            indices = tensors.pop(f"{name}:indices")
            values = tensors.pop(f"{name}:values")
            tensors[name] = torch.sparse_coo_tensor(indices, values, how["sparse"], check_invariants=True).coalesce()
        elif "complex" in how:
            tensors[name] = torch.view_as_complex(tensors[name])
        else:
            tensors[name] = decode_state(how["value"])
    return tensors


def _separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous CPU tensors that share no memory, so that tied weights are saved under both their names."""
    separate = {}
    storages = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return separate


def snapshot(state: Mapping[str, Any]) -> dict[str, Any]:
    """A copy on the CPU, in which no two entries share memory."""

    def copy_of(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        memory_format = torch.contiguous_format if value.layout == torch.strided else torch.preserve_format
        return value.detach().to("cpu", copy=True, memory_format=memory_format)

    return {name: copy_of(value) for name, value in state.items()}


def is_whole(location: Location) -> bool:
    """Whether a safetensors file is there and as long as its header says. An object store shows only whole uploads."""
    if not location.local:
        return location.exists()
    try:
        with safetensors.safe_open(location.uri, "numpy"):
            return True
    except (FileNotFoundError, safetensors.SafetensorError):
        return False


def weights_file(location: Location) -> Location:
    """Return the file that a path stands for: itself, or the winner in a sweep's folder."""
    if location.is_folder():
        candidates = (location / "best" / "model.safetensors", location / "model.safetensors")
        location = next((candidate for candidate in candidates if candidate.exists()), candidates[0])
    if not location.exists():
        raise SettingError(f"There are no weights at {location}.")
    return location


def read_weights(location: Location) -> Weights:
    """Read a safetensors file, a `torch.save`d state dict, or the winner in a sweep's folder.

    The local file of a sharded run is mapped, so that its tensors take no memory which the system cannot take back.
    """
    location = weights_file(location)
    try:
        tensors, facts = _mapped_file(location) or _file_content(location.read())
    except (ValueError, RuntimeError, EOFError, IndexError, pickle.PickleError, safetensors.SafetensorError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise SettingError(f"{location} is neither safetensors nor a saved state dict: {reason}") from None
    if facts.get("format", FORMAT) > FORMAT:
        raise SettingError(f"{location} was written by a newer release (format {facts['format']}). Upgrade.")
    masks = {name.removeprefix(MASK): tensors.pop(name) for name in list(tensors) if name.startswith(MASK)}
    tensors = _decode_entries(unpack(tensors, facts.pop("packed", {})), facts.pop("encoded", {}))
    return Weights(tensors, _upgraded(facts), masks)


def _mapped_file(location: Location) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """Return the tensors and facts of a local weight file, if a sharded run has written it."""
    if not (location.local and is_whole(location)):
        return None
    with safetensors.safe_open(location.uri, "numpy") as file:
        facts = json.loads((file.metadata() or {}).get(HEADER_KEY, "{}"))
    return (safetensors.torch.load_file(location.uri), facts) if facts.get("sharded") else None


def _file_content(content: bytes) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and facts in a safetensors file, or in one of `torch.save`, which has no facts."""
    if content[8:9] != b"{":
        return _state_dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)), {}
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return safetensors.torch.load(content), json.loads(header.get("__metadata__", {}).get(HEADER_KEY, "{}"))


def _upgraded(facts: dict[str, Any]) -> dict[str, Any]:
    """Fill in what a file from before `train.fp32_weights` leaves unsaid: its model kept the types that it came in."""
    if "adapting" not in facts:
        return facts
    return facts | {"adapting": {"fp32_weights": False} | facts["adapting"]}


def unwrapped(tensors: Mapping[str, Any], own_names: Collection[str]) -> dict[str, Any]:
    """Give saved tensors the model's own names, where these differ only by wrappers around the model or its parts."""
    own = _by_bare_name(own_names)
    saved = _by_bare_name(tensors)
    # An attribute that held the whole model, such as a LightningModule's, starts every name.
    while saved and not saved.keys() & own.keys():
        if len({name.partition(".")[0] for name in saved}) > 1 or not all("." in name for name in saved):
            break
        saved = {bare.partition(".")[2]: name for bare, name in saved.items()}
    renamed = {name: own[bare] for bare, name in saved.items() if bare in own}
    return {renamed.get(name, name): tensor for name, tensor in tensors.items()}


def _by_bare_name(names: Collection[str]) -> dict[str, str]:
    """Map each name without its wrappers to the name. Those that only their wrappers tell apart are left out."""
    bare = {name: ".".join(part for part in name.split(".") if part not in WRAPPERS) for name in names}
    counts = Counter(bare.values())
    return {short: name for name, short in bare.items() if counts[short] == 1}


def load_sparse(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The state dict in a compact `model.sparse.safetensors`, with its zeros filled in."""
    return read_weights(Location(str(path))).tensors


def _state_dict(loaded: Any) -> dict[str, Tensor]:
    """Find the state dict in what `torch.load` returned."""
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(loaded, Mapping) and isinstance(loaded.get(key), Mapping):
            loaded = loaded[key]
    if not isinstance(loaded, Mapping) or not all(
        isinstance(value, Tensor) or str(name).endswith("_extra_state") for name, value in loaded.items()
    ):
        raise ValueError("it holds more than named tensors.")
    return dict(loaded)


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Return a short hash of the tensors' names, shapes and bytes."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name}{tuple(tensors[name].shape)}".encode())
        digest.update(tensors[name].detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def encode_state(value: Any) -> Any:
    """Turn what `Task.prepare` returned into JSON."""
    if isinstance(value, Tensor | np.ndarray) and not (isinstance(value, np.ndarray) and value.dtype.kind in "OUS"):
        content = safetensors.torch.save(snapshot({"value": torch.as_tensor(value)}))
        return {"__tensor__" if isinstance(value, Tensor) else "__array__": base64.b64encode(content).decode()}
    if isinstance(value, np.generic | np.ndarray):
        return encode_state(value.tolist())
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: encode_state(item) for key, item in value.items()}
        return {"__items__": encode_state([[key, item] for key, item in value.items()])}
    if isinstance(value, tuple):
        return {"__tuple__": encode_state(list(value))}
    if isinstance(value, list):
        return [encode_state(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise SettingError(
        f"The task's prepare returned a {type(value).__name__}. Return JSON values and tensors only, "
        "since they are saved with the weights."
    )


def decode_state(value: Any) -> Any:
    """Undo `encode_state`."""
    match value:
        case {"__tensor__": text}:
            return safetensors.torch.load(base64.b64decode(text))["value"]
        case {"__array__": text}:
            return decode_state({"__tensor__": text}).numpy()
        case {"__items__": items}:
            return dict(decode_state(items))
        case {"__tuple__": items}:
            return tuple(decode_state(items))
        case dict():
            return {key: decode_state(item) for key, item in value.items()}
        case list():
            return [decode_state(item) for item in value]
    return value


def pack(tensors: Mapping[str, Tensor], names: Iterable[str]) -> tuple[dict[str, Tensor], dict[str, list[int]]]:
    """The tensors with the named ones packed, and the shapes of those."""
    packed = dict(tensors)
    shapes = {}
    for name in names:
        tensor = packed.pop(name)
        present = tensor != 0
        packed[f"{name}:bits"] = torch.from_numpy(np.packbits(present.numpy().reshape(-1)))
        packed[f"{name}:values"] = tensor[present]
        shapes[name] = list(tensor.shape)
    return packed, shapes


def unpack(packed: Mapping[str, Tensor], shapes: Mapping[str, list[int]]) -> dict[str, Tensor]:
    """Undo `pack`."""
    tensors = dict(packed)
    for name, shape in shapes.items():
        bits = tensors.pop(f"{name}:bits")
        values = tensors.pop(f"{name}:values")
        present = torch.from_numpy(np.unpackbits(bits.numpy(), count=math.prod(shape))).bool().view(shape)
        tensors[name] = values.new_zeros(shape).masked_scatter_(present, values)
    return tensors
