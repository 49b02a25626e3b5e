"""What the modules of `sweep_cells/` call. Stored sweeps hold such modules, so these two functions must stay."""

import contextlib
import dataclasses
import inspect
import io
import linecache
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sweeps.config import environment
from sweeps.config.cells import PACKAGE, PICKLE, VALUE_IN_CELL, refuse_other_python
from sweeps.config.cells.marks import Marks
from trainables.errors import SettingError


def function(file: str, folders: list[str]) -> Callable[..., Any]:
    """Restore a saved function. Each call gets its own copy of its values, so a global model never trains twice."""
    pickled = _read(file, folders)

    def call(**args: Any) -> Any:
        content = _load(pickled)
        with _in_main(content["classes"]):
            return content["function"](**args)

    call.__signature__ = inspect.signature(_load(pickled)["function"])  # type: ignore[attr-defined]
    return call


def task_class(file: str, folders: list[str]) -> type:
    """Restore a saved task as a class whose instances all have the values that were saved with it."""
    module = f"{PACKAGE}.{Path(file).stem}"
    content = _load(_read(file, folders))
    kind = _own_class(content) or content["class"]
    held = content["held"]
    if not dataclasses.is_dataclass(kind) or set(held) - {field.name for field in dataclasses.fields(kind)}:
        # Its own `__init__` has already run, and left these attributes.
        def restore(self: Any) -> None:
            vars(self).update(held)

        return type(kind.__name__, (kind,), {"__module__": module, "__init__": restore})
    fields = [(name, Any, _constant(value)) for name, value in held.items()]
    frozen = kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
    made = dataclasses.make_dataclass(kind.__name__, fields, bases=(kind,), frozen=frozen)
    made.__module__ = module
    return made


def _constant(value: Any) -> Any:
    return dataclasses.field(init=False, repr=False, default_factory=lambda: value)


def _read(file: str, folders: list[str]) -> bytes:
    paths = (os.path.normpath(Path(file).parents[1] / folder) for folder in folders)
    sys.path += [path for path in paths if path not in sys.path]
    return Path(file).with_suffix(PICKLE).read_bytes()


class _Unpickler(pickle.Unpickler):
    """Reads each text that came from the environment from there again."""

    def persistent_load(self, stored: tuple[str, str]) -> Any:
        written, mark = stored
        return environment.read(VALUE_IN_CELL, written, mark)


def _load(pickled: bytes) -> dict[str, Any]:
    content = _Unpickler(io.BytesIO(pickled)).load()
    refuse_other_python(content.get("python"))
    for name, known in content["lines"].items():
        if not linecache.getlines(name):
            lines = [known.get(number) or "\n" for number in range(1, max(known) + 1)]
            linecache.cache[name] = (0, None, lines, name)
    return content


def _own_class(content: dict[str, Any]) -> type | None:
    """This process's own class while it is unchanged, so that a model is an instance of the user's own classes."""
    name = content["class"].__name__
    marks = Marks()
    if not isinstance(own := getattr(sys.modules["__main__"], name, None), type):
        return None
    with contextlib.suppress(SettingError):
        marks.add(name, own)
    return own if marks.found == content["marks"] else None


@contextlib.contextmanager
def _in_main(classes: list[type]) -> Iterator[None]:
    """`torch.save(model)` looks the model's class up in `__main__`."""
    main = vars(sys.modules["__main__"])
    named = {kind.__name__: kind for kind in classes if kind.__module__ == "__main__"}
    before = {name: main[name] for name in named if name in main}
    main.update(named)
    try:
        yield
    finally:
        for name in named:
            del main[name]
        main.update(before)
