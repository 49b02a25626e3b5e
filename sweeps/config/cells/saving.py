"""Writing a live function or task into a module of `sweep_cells/`."""

import contextlib
import hashlib
import importlib
import io
import keyword
import linecache
import os
import pkgutil
import platform
import sys
import textwrap
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from sweeps.config import environment
from sweeps.config.cells import PACKAGE, PICKLE, VALUE_IN_CELL
from sweeps.config.cells.marks import Marks, importable_name, own_reduction
from sweeps.config.code import PLATFORM, file_marks, is_installed, walk_imports
from sweeps.redaction import secret_values, secrets_in_source
from trainables.errors import SettingError
from trainables.storage import Location, StorageError

KEEP_OUT = 'Put the secret in the environment, and read it there: os.environ["NAME"].'
LARGE_BYTES = 100 * 2**20
MODULE = '''"""Written by sweeps.sweep. It restores code that had no file, from the pickle beside it."""

from typing import TYPE_CHECKING

from sweeps.config.cells import restoring

if TYPE_CHECKING:  # what the pickle imports
    import {imports}

MARKS = {marks!r}
VARIABLES = {variables!r}
{name} = restoring.{restore}(__file__, {folders!r})
'''


def label_of(thing: Any) -> str:
    """A name for a function, a class, a `functools.partial` or any other callable."""
    thing = getattr(thing, "func", thing)
    name = getattr(thing, "__name__", type(thing).__name__)
    return name if name.isidentifier() and not keyword.iskeyword(name) else "function"


def save_function(function: Any, home: Path) -> str:
    """Save a function, and return the name by which it is imported from `home`."""
    marks = Marks()
    marks.add(label_of(function), function)
    return _save(label_of(function), {"function": function}, marks, "function", home)


def save_task(kind: type, held: Mapping[str, Any], home: Path) -> str:
    """Likewise for a subclass of `kind`, whose instances all have the `held` attributes."""
    marks = Marks()
    marks.add(kind.__name__, kind)
    of_class = dict(marks.found)
    for name, value in held.items():
        marks.add(f"task.{name}", value)
    return _save(kind.__name__, {"class": kind, "held": dict(held), "marks": of_class}, marks, "task_class", home)


def _save(name: str, content: dict[str, Any], marks: Marks, restore: str, home: Path) -> str:
    """Write the pickle and its module, unless they are there. Returns the name by which `name` is imported."""
    _refuse_secrets(name, marks)
    modules = sorted(one for one in marks.modules - {"__main__"} if all(map(str.isidentifier, one.split("."))))
    folders, found = _modules_elsewhere(modules, home)
    found = dict(sorted((marks.found | found).items()))
    module = f"{name}_{hashlib.sha256(repr(found).encode()).hexdigest()[:12]}"
    text = MODULE.format(
        imports=", ".join(modules or ["sys"]),
        marks=found,
        variables=sorted(set(environment.variables_in(marks.references))),
        name=name,
        restore=restore,
        folders=folders,
    )
    folder = Location(str(home / PACKAGE))
    try:
        if not (folder / f"{module}{PICKLE}").exists():
            content |= {"classes": marks.classes, "lines": _source_lines(marks.codes)}
            content["python"] = platform.python_version()
            (folder / f"{module}{PICKLE}").write(pickled := _pickled(name, content, marks.references))
            if len(pickled) > LARGE_BYTES:
                print(
                    f"Note: {name} and the values that it uses take {len(pickled) / 1e6:.0f} MB in {folder}, and as "
                    "much again after each edit. To avoid that, let it load its data from a file."
                )
        for file, wanted in {"__init__.py": "", ".gitignore": "*\n", f"{module}.py": text}.items():
            if not (folder / file).exists() or (folder / file).read() != wanted.encode():
                (folder / file).write(wanted)
    except StorageError as error:
        raise SettingError(f"{error} {name} has no file, so it needs a working directory to be saved in.") from None
    return f"{PACKAGE}.{module}.{name}"


def _refuse_secrets(name: str, marks: Marks) -> None:
    """Refuse a secret in a value or in the code. Only one that is in the environment can be stored as a reference."""
    if marks.secrets:
        raise SettingError(f"{marks.secrets[0]} holds a secret, which would be saved with {name}.", way_out=KEEP_OUT)
    for code in marks.codes:
        lines = _source_lines([code]).get(code.co_filename, {})
        if found := secrets_in_source(textwrap.dedent("".join(lines.values()))):
            place = f"Line {found[0][0]} of {code.co_name}"
            raise SettingError(f"{place} holds a secret, which would be saved with {name}.", way_out=KEEP_OUT)


def _modules_elsewhere(modules: list[str], home: Path) -> tuple[list[str], dict[str, str]]:
    """The folders, and the hashes, of the user's modules that are not found from `home`, as after `sys.path.append`."""
    folders: dict[str, None] = {}
    found: dict[str, str] = {}
    for module in (one for one in modules if one.partition(".")[0] not in {*PLATFORM, *sys.stdlib_module_names}):
        root, files = next(_roots_with(module, home), (home, {}))
        if root != home:
            folders[os.path.relpath(root, home)] = None
            found |= file_marks(files)
    return list(folders), found


def _roots_with(module: str, home: Path) -> Iterator[tuple[Path, dict[str, Path]]]:
    for root in (home, *(Path(entry).resolve() for entry in sys.path)):
        if not is_installed(root) and (files := walk_imports(root, module, with_packages=False)[0]):
            yield root, files


def _source_lines(codes: list[types.CodeType]) -> dict[str, dict[int, str]]:
    """The lines of this code by file and number, for tracebacks. A cell's other lines may hold a secret."""
    lines: dict[str, dict[int, str]] = {}
    for code in codes:
        last = max((number or 0 for _, _, number in code.co_lines()), default=0)
        for number in range(code.co_firstlineno, last + 1):
            lines.setdefault(code.co_filename, {})[number] = linecache.getline(code.co_filename, number)
    return lines


def _pickled(name: str, content: dict[str, Any], references: Mapping[str, str]) -> bytes:
    """Pickle the content, with `references` in place of the texts that came from the environment."""
    file = io.BytesIO()
    pickler = _ReferringPickler(file, references) if references else _Pickler(file)
    try:
        pickler.dump(content)
    except Exception as error:
        raise SettingError(f"{name} cannot be sent to the trials ({type(error).__name__}: {error}).") from error
    pickled = file.getvalue()
    if any(secret.encode(errors="replace") in pickled for secret in secret_values()):
        problem = f"A value that {name} uses holds a secret of the environment, and would be saved with it."
        raise SettingError(problem, way_out="Create that value inside the function or method that uses it.")
    return pickled


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        # cloudpickle would copy what comes from a module that has since been imported again.
        if isinstance(thing, types.ModuleType) and getattr(thing, "__file__", None):
            return importlib.import_module, (thing.__name__,)
        if reduced := own_reduction(thing):
            return reduced
        if isinstance(thing, types.CodeType):  # cloudpickle drops the name under which a traceback finds its lines
            make, arguments = self.dispatch_table[types.CodeType](thing)
            return make, tuple(thing.co_filename if one == "<dynamic-code>" else one for one in arguments)
        reduced = super().reducer_override(thing)
        if reduced is NotImplemented or not isinstance(thing, type | types.FunctionType):
            return reduced
        if name := importable_name(thing):
            return pkgutil.resolve_name, (name,)
        if not isinstance(thing, type) or len(reduced) < 3:
            return reduced
        make, arguments, (attributes, slots), *rest = reduced
        # Types that are written as text could not be looked up in another process's `__main__`.
        with contextlib.suppress(NameError, TypeError, KeyError):
            hints = typing.get_type_hints(thing, include_extras=True)
            attributes = attributes | {"__annotations__": {key: hints[key] for key in attributes["__annotations__"]}}
        # With its tracking id, loading the class in this process would replace the methods of the user's own.
        return make, (*arguments[:-2], None, arguments[-1]), (attributes, slots), *rest


class _ReferringPickler(_Pickler):
    """It is asked about every object, and so is slower. `restoring` reads the references."""

    def __init__(self, file: io.BytesIO, references: Mapping[str, str]) -> None:
        super().__init__(file)
        self._references = references

    def persistent_id(self, thing: Any) -> tuple[str, str] | None:
        if type(thing) is not str or thing not in self._references:
            return None
        written = self._references[thing]
        return written, environment.mark(VALUE_IN_CELL, written, thing)
