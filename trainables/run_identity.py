"""Whether a call of `fit` may go on with the run in its folder: the same settings, code, files and rows."""

import contextlib
import dataclasses
import dis
import hashlib
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

from trainables.data.parts import Fold
from trainables.data.settings import FoldSettings
from trainables.errors import SettingError
from trainables.file_fingerprints import ABSENT, Content, content_of, weight_file
from trainables.identity import changed_sets, describe, field_defaults, format_1_defaults
from trainables.row_fingerprints import fold_fingerprint
from trainables.settings import Settings, parse
from trainables.storage import Location
from trainables.task import Task
from trainables.training.settings import TrainSettings
from trainables.training.spec import RunSpec

Section = Mapping[str, Any] | None
SETTINGS_FILE = "run.txt"
FINGERPRINTS_FILE = "fingerprints.json"


def under_stored_rules(folder: Any, task: Task, train: Section, folds: Section) -> tuple[Task, Section, Section]:
    """The arguments of `fit`, with format 1's defaults filled in where the run in `folder` began with those."""
    if folder is None or not (file := Location(str(folder)) / SETTINGS_FILE).exists():
        return task, train, folds
    stored = file.read().decode()
    return _task_in(stored, task), _section_in(stored, TrainSettings, train), _section_in(stored, FoldSettings, folds)


def _task_in(stored: str, task: Task) -> Task:
    defaults = field_defaults(type(task))
    old = {
        name: value for name, value in format_1_defaults(type(task)).items() if getattr(task, name) is defaults[name]
    }
    old.pop("context_channel", None)  # a call that asks for it looks just like one that leaves it alone
    with contextlib.suppress(SettingError):
        if old and describe(first := dataclasses.replace(task, **old)) in stored:  # type: ignore[type-var]
            return first
    return task


def _section_in(stored: str, kind: type[Settings], given: Section) -> Section:
    with contextlib.suppress(SettingError, TypeError):  # `fit` says what is wrong with it
        first = format_1_defaults(kind) | {**(given or {})}
        if describe(parse(kind, first)) in stored:
            return first
    return given


@contextlib.contextmanager
def claimed(folder: Location, spec: RunSpec, folds: Section, index: int, fold: Fold) -> Iterator[None]:
    """Refuse a folder that holds another run than this one. Train inside the block."""
    description = describe((spec, parse(FoldSettings, folds or {}), index))
    file = folder / SETTINGS_FILE
    if not file.exists():
        file.write(description)
    elif file.read().decode() != description:
        raise SettingError(f"{folder} holds a run with other settings, which {file} shows. Choose another folder.")

    file = folder / FINGERPRINTS_FILE
    before = _file_hashes(spec, folder)
    now = {"code": _code_hashes(spec.task), "files": before, "rows": fold_fingerprint(fold)}
    stored = file.read_json()
    has_trained = any(name.rpartition("/")[2] in ("latest.pt", "result.json") for name in folder.files())  # or a level
    if stored and has_trained:
        if found := _differences(stored, now):
            raise SettingError(
                f"{folder} holds a run on other data or code: {'; '.join(found)}. "
                f"Choose another folder, or delete {file} to go on with that run deliberately."
            )
        yield
        return
    file.write_json(now)
    try:
        yield
    finally:
        # What the run itself has changed is an output, such as a log.
        after = _file_hashes(spec, folder)
        files = {key: one if one == after.get(key) else Content(ABSENT) for key, one in before.items()}
        file.write_json(now | {"files": files})


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    found = []
    for key, stored in before["files"].items():
        if stored[0] != ABSENT and not Content(*stored).matches(now["files"].get(key, Content(ABSENT))):
            found.append(f"{key} has changed")
    for version in before["code"].keys() & now["code"].keys():
        hashes = now["code"][version]
        found += [f"{name} has changed" for name, one in before["code"][version].items() if hashes.get(name) != one]
    return found + changed_sets(before["rows"], now["rows"])


def _file_hashes(spec: RunSpec, folder: Location) -> dict[str, Content]:
    """The hash of each path among the task's fields, and of the starting weights."""
    outputs = [os.path.abspath(folder.uri)]
    found = {}
    for name in field_defaults(type(spec.task)):
        value = getattr(spec.task, name)
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, os.PathLike) or (isinstance(item, str) and os.path.isfile(item)):
                found[f"task.{name} ({item})"] = content_of(Location(os.path.abspath(item)), outputs)
    if start := spec.train.init_from:
        found[f"train.init_from ({start})"] = content_of(weight_file(start), outputs)
    return found


def _code_hashes(task: Task) -> dict[str, dict[str, str]]:
    """A hash for each of the user's functions that the task can reach, under the version of Python that compiled it."""
    hashes: dict[str, list[str]] = {}
    seen: set[int] = set()
    waiting: list[Any] = [type(task)]
    while waiting:
        thing = waiting.pop()
        if isinstance(thing, property):
            thing = thing.fget
        if isinstance(thing, types.FunctionType | staticmethod | classmethod):
            thing = inspect.unwrap(thing)  # type: ignore[arg-type]
        if id(thing) in seen or not _is_the_users(thing):
            continue
        seen.add(id(thing))
        if isinstance(thing, type):
            waiting += [*thing.__bases__, *vars(thing).values()]
        else:
            used = _used_by(thing)
            waiting += used
            constants = [one for one in (*used, *(thing.__defaults__ or ())) if isinstance(one, int | float | str)]
            hashes.setdefault(thing.__qualname__, []).append(repr([_instructions(thing.__code__), constants]))
    named = {name: hashlib.sha256(repr(sorted(texts)).encode()).hexdigest()[:16] for name, texts in hashes.items()}
    return {sys.implementation.cache_tag: named}


def _is_the_users(thing: Any) -> bool:
    """Whether this is a class or a function from neither a library nor this project."""
    if not isinstance(thing, type | types.FunctionType):
        return False
    if isinstance(thing, types.FunctionType) and thing.__code__.co_filename == "<string>":
        return False  # `dataclass` has generated it
    top = str(thing.__module__).partition(".")[0]
    file = str(getattr(sys.modules.get(top), "__file__", ""))
    is_installed = file.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))
    return top == "__main__" or not (top == "trainables" or top in sys.stdlib_module_names or is_installed)


def _used_by(function: types.FunctionType) -> list[Any]:
    """The globals that a function reads and does not set, with what it takes from those that are modules."""
    codes = list(_nested(function.__code__))
    counters = {step.argval for code in codes for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL"}
    names = sorted({name for code in codes for name in code.co_names if "__" not in name} - counters)
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [one for one in used if isinstance(one, types.ModuleType)]
    return used + [vars(module)[name] for module in modules for name in names if callable(vars(module).get(name))]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _instructions(code: types.CodeType) -> list[Any]:
    """What a function does, without its place in its file."""
    found: list[Any] = []
    for one in _nested(code):
        constants = [item for item in one.co_consts if not isinstance(item, types.CodeType)]
        ordered = [sorted(map(repr, item)) if isinstance(item, frozenset) else item for item in constants]
        found.append((one.co_code, one.co_names, ordered))
    return found
