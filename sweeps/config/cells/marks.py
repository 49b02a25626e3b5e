"""Hashes of live functions, classes and values, which come out the same after a restart of the kernel.

A pickle's bytes would not do: they hold the names of cells, line numbers, memory addresses and the order of sets.
"""

import dataclasses
import dis
import enum
import functools
import hashlib
import os
import pkgutil
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle

from sweeps.config import environment
from sweeps.redaction import is_real, is_replaceable, secrets_in
from trainables.errors import SettingError

HEAP_TYPE = 1 << 9
"""The flag of a class that is not built into the interpreter."""
LONGEST_SECRET = 8000
NOT_BEHAVIOUR = {"__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}
NOT_BEHAVIOUR |= {"__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"}  # made from the rest


def importable_name(thing: Any) -> str | None:
    """`module:name`, if another process gets this class or function by importing it."""
    module = thing.__module__
    name = f"{module}:{thing.__qualname__}"
    if module in (None, "__main__"):
        return None
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return None
    # A module that has been imported again holds other objects under the same names.
    if isinstance(thing, type):
        return name if isinstance(found, type) else None
    is_older = thing.__globals__.get("__name__") == module and thing.__globals__ is not vars(sys.modules[module])
    return name if found is thing or is_older else None


def own_reduction(thing: Any) -> Any:
    """As from `__reduce__`, for what cloudpickle refuses or wrongly copies. None for anything else."""
    if thing is dataclasses.MISSING:
        return pkgutil.resolve_name, ("dataclasses:MISSING",)
    if thing is os.environ:  # after `from os import environ`, a copy would hold every variable
        return pkgutil.resolve_name, ("os:environ",)
    if isinstance(thing, functools.cached_property):
        return type(thing), (thing.func,), {"attrname": thing.attrname}
    # After `from random import shuffle`, a copy would have a generator of its own, which no trial's seed reaches.
    if isinstance(thing, types.MethodType | types.BuiltinMethodType):
        name = getattr(thing, "__name__", "")
        for module in ("random", "numpy.random"):
            if getattr(sys.modules.get(module), name, None) is thing:
                return pkgutil.resolve_name, (f"{module}:{name}",)
    return None


class Marks:
    """`found` has a hash for each thing that was added, and for each global of `__main__` that those use.

    The other attributes are what was met on the way: imported modules, the classes and code that have no file, the
    texts that came from the environment with their `references`, and the names of the `secrets` that did not.
    """

    def __init__(self) -> None:
        self.found: dict[str, str] = {}
        self.modules: set[str] = set()
        self.classes: list[type] = []
        self.codes: list[types.CodeType] = []
        self.references: dict[str, str] = {}
        self.secrets: list[str] = []
        self._origins = environment.Origins()
        self._waiting: dict[str, Any] = {}
        self._known: dict[int, tuple[Any, bytes]] = {}  # it keeps each object alive, so that no id is used twice

    def add(self, name: str, value: Any) -> None:
        """Hash a value, and each global that it uses."""
        self._waiting[name] = value
        while self._waiting:
            name = next(iter(self._waiting))
            self.found[name] = ""
            self._look_for_secret(name, self._waiting[name])
            try:
                self.found[name] = self._hash(self._waiting.pop(name)).hex()[:16]
            except Exception as error:
                raise SettingError(
                    f"{name.removeprefix('__main__.')} cannot be sent to the trials ({type(error).__name__}: {error}). "
                    "Create it inside the function or method that uses it."
                ) from error

    def _look_for_secret(self, name: Any, value: Any) -> None:
        """Note the name of a text that is a secret, and that the environment does not have."""
        if not (isinstance(name, str) and isinstance(value, str) and len(value) <= LONGEST_SECRET):
            return
        if any(map(is_real, secrets_in(self._origins.written(value), name))):
            self.secrets.append(name.removeprefix("__main__."))

    def _text_to_hash(self, text: str) -> str:
        """A credential counts by its variable's name, so that it can be replaced and cannot be guessed."""
        written = self._origins.written(text)
        if written == text:
            return text
        self.references[text] = written
        variables = environment.variables_in(written)
        return written if all(is_replaceable(name, os.environ[name]) for name in variables) else written + text

    def _hash(self, value: Any) -> bytes:
        if type(value) is str:
            value = self._text_to_hash(value)
        if type(value) in (int, float, bool, str, complex, type(None)):
            return hashlib.sha256(ascii(value).encode()).digest()
        if isinstance(value, bytes | bytearray | memoryview):
            return hashlib.sha256(value).digest()
        if id(value) not in self._known:
            self._known[id(value)] = value, b"a circle"
            hasher = hashlib.sha256(type(value).__name__.encode())
            for part in self._parts(value):
                hasher.update(self._hash(part))
            self._known[id(value)] = value, hasher.digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return value
        if type(value) is dict:
            for name, item in value.items():
                if isinstance(item, str) and isinstance(name, str) and _may_be_secret(name, item):
                    self._look_for_secret(name, item)
            return (part for pair in value.items() for part in pair)
        if type(value) in (set, frozenset):
            return sorted(map(self._hash, value))
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        if isinstance(value, types.CodeType):
            self.codes.append(value)
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            return value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, value.co_varnames, counts
        if isinstance(value, type | types.FunctionType):
            if name := importable_name(value):
                self.modules.add(value.__module__)
                return [name]
            return self._class_parts(value) if isinstance(value, type) else self._function_parts(value)
        return _array_parts(value) or _pickled_parts(value)

    def _class_parts(self, kind: type) -> Any:
        if not kind.__flags__ & HEAP_TYPE:
            return [kind.__name__]
        self.classes.append(kind)
        own = {name: item for name, item in vars(kind).items() if name not in NOT_BEHAVIOUR}
        own.setdefault("__annotations__", {})  # asking a class for them creates them
        slots = (types.MemberDescriptorType, types.GetSetDescriptorType)
        return kind.__name__, kind.__bases__, {key: own[key] for key in sorted(own) if not isinstance(own[key], slots)}

    def _function_parts(self, function: types.FunctionType) -> Any:
        used: dict[str, Any] = {}
        imported = ""
        for step in _instructions(function.__code__):
            if step.opname == "IMPORT_NAME":
                self.modules.add(imported := step.argval)
            elif step.opname == "IMPORT_FROM":
                self.modules.add(f"{imported}.{step.argval}")
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
                used[step.argval] = function.__globals__[step.argval]
        if function.__globals__.get("__name__") == "__main__":
            for name in used:
                if f"__main__.{name}" not in self.found:
                    self._waiting[f"__main__.{name}"] = used[name]
            used = dict.fromkeys(used)
        closure = [_content(cell) for cell in function.__closure__ or ()]
        for name, content in zip(function.__code__.co_freevars, closure, strict=True):
            self._look_for_secret(name, content)
        return function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), closure, used


def _may_be_secret(name: str, text: str) -> bool:
    """A quick test, since a dict may be one of a million rows of data. Those often have a `key`, and prose."""
    return name != "key" and len(text) >= 6 and text.count(" ") <= 1 and not text.isalpha()


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in (one for one in code.co_consts if isinstance(one, types.CodeType)):
        yield from _instructions(inner)


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return None


def _array_parts(value: Any) -> Any:
    """The content of a tensor, an array or a table, whatever its layout in memory. None for anything else."""
    torch, numpy, pandas = map(sys.modules.get, ("torch", "numpy", "pandas"))
    if torch and isinstance(value, torch.Tensor):
        if value.is_meta or torch.nn.parameter.is_lazy(value):
            return [str(value.dtype)]
        if value.layout != torch.strided:
            sparse = value.detach().to_sparse_coo().coalesce()
            return tuple(value.shape), sparse.indices(), sparse.values()
        flat = value.detach().cpu().resolve_conj().contiguous().as_strided((value.numel(),), (1,))
        content = flat.view(torch.uint8).numpy()
        return str(value.dtype), tuple(value.shape), value.requires_grad, content.data
    if numpy and type(value) in (numpy.ndarray, numpy.memmap) and not value.dtype.hasobject:
        return str(value.dtype), value.shape, numpy.ascontiguousarray(value).reshape(-1).view("uint8").data
    if pandas and isinstance(value, pandas.DataFrame):
        return [value.index, *((name, str(column.dtype), column.to_numpy()) for name, column in value.items())]
    return None


def _pickled_parts(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return type(value), value.name, value.value
    reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
    reduced = own_reduction(value) or (reduce(value) if reduce else value.__reduce_ex__(4))
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
