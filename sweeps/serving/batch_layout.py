"""A batch's structure as JSON, so that one can be put together again from named tensors."""

import dataclasses
import importlib
from collections import UserDict
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any


def flatten(batch: Any, leaves: dict[str, Any], path: str = "") -> Any:
    """Return the batch's layout. Each leaf goes into `leaves`, under its key, or as `input_0` and so on."""

    def each(items: Any) -> dict[str, Any]:
        return {name: flatten(item, leaves, f"{path}.{name}".lstrip(".")) for name, item in items}

    kind = f"{type(batch).__module__}:{type(batch).__qualname__}"
    if isinstance(batch, UserDict) and kind.startswith("transformers."):  # `predict` may read `batch.input_ids`
        return {"class": kind, "dict": each(batch.items())}
    if isinstance(batch, Mapping):
        return {"dict": each(batch.items())}
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return {"class": kind, "fields": each(zip(batch._fields, batch, strict=True))}
    if dataclasses.is_dataclass(batch):
        return {"class": kind, "fields": each((f.name, getattr(batch, f.name)) for f in dataclasses.fields(batch))}
    if isinstance(batch, tuple | list) and not any(isinstance(item, str) for item in batch):
        return {"list": [flatten(item, leaves, f"{path or 'input'}_{index}") for index, item in enumerate(batch)]}
    leaves[path or "input"] = batch
    return path or "input"


def assembler(layout: Any) -> Callable[[Mapping[str, Any]], Any]:
    """A function from the leaves to the batch. Classes are looked up now, while the model's modules are in place."""
    if isinstance(layout, str):
        return lambda leaves: leaves.get(layout, Unused())
    if "list" in layout:
        items = [assembler(item) for item in layout["list"]]
        return lambda leaves: [item(leaves) for item in items]
    fields = {name: assembler(item) for name, item in layout.get("dict", layout.get("fields")).items()}
    module, _, name = layout.get("class", "builtins:dict").partition(":")
    kind: Any = reduce(getattr, name.split("."), importlib.import_module(module))
    if "dict" in layout:
        return lambda leaves: kind({name: item(leaves) for name, item in fields.items()})
    return lambda leaves: kind(**{name: item(leaves) for name, item in fields.items()})


class Unused:
    """Stands where `predict` reads nothing, as for the targets. Unlike None, it cannot pass for an option left out."""
