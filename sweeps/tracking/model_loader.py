"""MLflow's entry point. A copy travels in every logged model, so the name that it imports must never move."""

import importlib.util
import json
import os
import sys
import zlib
from typing import Any


def _load_pyfunc(data: str) -> Any:
    _check_weights(data)
    if importlib.util.find_spec("trainables") is None:
        sys.path.append(os.path.join(data, "platform.zip"))
    from sweeps.record.predictor import load_served

    return load_served(data)


def _check_weights(data: str) -> None:
    """The file may be a hard link to the sweep's own, so writing into that one changes this one too."""
    with open(os.path.join(data, "export.json"), encoding="utf-8") as file:
        checksum = json.load(file).get("checksum", [])  # the size, and from a disk also the CRC-32
    path = os.path.join(data, "model.safetensors")
    crc = 0
    with open(path, "rb") as weights:
        while chunk := weights.read(2**23):
            crc = zlib.crc32(chunk, crc)
    if checksum[1:] not in ([], [crc]):
        raise ValueError(f"{path} has changed since it was logged. Run its sweep's command again, which restores it.")
