"""Weight files: safetensors whose header also carries the task's state and how the model was made."""

import base64
import hashlib
import io
import json
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from trainables.errors import SettingError
from trainables.pruning.sparse import pack, unpack
from trainables.storage import Location

FORMAT = 1
HEADER_KEY = "sweep-and-prune"
MASK = "mask:"


@dataclass(frozen=True)
class Weights:
    """Tensors, and facts about them. results/README.md lists the facts."""

    tensors: dict[str, Tensor]
    facts: dict[str, Any] = field(default_factory=dict)
    masks: dict[str, Tensor] = field(default_factory=dict)

    def to_bytes(self, compact: bool = False) -> bytes:
        """`compact` stores each pruned tensor as a bitmap and its non-zero values."""
        tensors, shapes = pack(self.tensors, self.facts.get("pruned", []) if compact else [])
        tensors |= {MASK + name: mask for name, mask in self.masks.items()}
        header = {"format": "pt", HEADER_KEY: json.dumps({**self.facts, "format": FORMAT, "packed": shapes})}
        return safetensors.torch.save(tensors, header)


def snapshot(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """CPU copies that share no memory, so that tied weights are saved under both their names."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in state.items()
    }


def read_weights(location: Location) -> Weights:
    """Read a safetensors file, a `torch.save`d state dict, or the winner in a sweep's folder."""
    if location.is_folder():
        candidates = (location / "best" / "model.safetensors", location / "model.safetensors")
        location = next((candidate for candidate in candidates if candidate.exists()), candidates[0])
    if not location.exists():
        raise SettingError(f"There are no weights at {location}.")
    content = location.read()
    try:
        if content[8:9] != b"{":
            return Weights(_state_dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)))
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        facts = json.loads(header.get("__metadata__", {}).get(HEADER_KEY, "{}"))
        tensors = safetensors.torch.load(content)
    except (ValueError, RuntimeError, EOFError, IndexError, pickle.PickleError, safetensors.SafetensorError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise SettingError(f"{location} is neither safetensors nor a saved state dict: {reason}") from None
    if facts.get("format", FORMAT) > FORMAT:
        raise SettingError(f"{location} was written by a newer release (format {facts['format']}). Upgrade.")
    masks = {name.removeprefix(MASK): tensors.pop(name) for name in list(tensors) if name.startswith(MASK)}
    return Weights(unpack(tensors, facts.pop("packed", {})), facts, masks)


def load_sparse(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The state dict in a compact `model.sparse.safetensors`, with its zeros filled in."""
    return read_weights(Location(str(path))).tensors


def _state_dict(loaded: Any) -> dict[str, Tensor]:
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(loaded, Mapping) and isinstance(loaded.get(key), Mapping):
            loaded = loaded[key]
    if not isinstance(loaded, Mapping) or not all(isinstance(value, Tensor) for value in loaded.values()):
        raise ValueError("it holds more than named tensors.")
    return dict(loaded)


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name}{tuple(tensors[name].shape)}".encode())
        digest.update(tensors[name].detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def encode_state(value: Any) -> Any:
    """What `Task.prepare` returned, as JSON."""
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
