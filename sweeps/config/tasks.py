"""Finding a task's class by name, and building it from checked values."""

import dataclasses
import importlib
import importlib.machinery
import os
import sys
import time
import traceback
import types
import typing
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model

from sweeps.config import keys
from sweeps.config.code import walk_imports
from sweeps.config.environment import Withheld
from sweeps.config.first_attempts import refuse_own_loop_as_task
from sweeps.redaction import redact
from trainables.errors import SettingError, nearest
from trainables.settings import Float, Int, listed, refusal
from trainables.task import Task

IMPORTED_AT = "__imported_at__"
"""The attribute in which `import_task` notes when it read one of the user's modules."""


def import_task(target: Any, code: str, fresh: bool = False) -> type[Task]:
    """Import a task's class, looking in `code` first. With `fresh`, modules there are read again, in case of edits."""
    if not isinstance(target, str) or not target.replace(":", ".").rpartition(".")[0]:
        raise SettingError(
            "The space needs `script: train.py`, or `task: {_target_: module.Class}` with module.py beside it."
        )
    module, name = import_named("task._target_", target, code, fresh)
    kind = getattr(module, name, None)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        refuse_own_loop_as_task(target, kind)
        tasks = [key for key, value in vars(module).items() if isinstance(value, type) and Task in value.__mro__[1:]]
        raise SettingError(f"task._target_={target} is not a subclass of trainables.Task. {nearest(name, tasks)}")
    refuse_undecorated(kind)
    return kind


def refuse_undecorated(kind: type) -> None:
    """Refuse a task that declares fields but is no dataclass, since they would be no settings."""
    if vars(kind).get("__annotations__") and "__dataclass_fields__" not in vars(kind):
        raise SettingError(
            f"Put @dataclass(frozen=True) above class {kind.__name__}, so that its fields become settings."
        )


def import_named(key: str, target: str, code: str, fresh: bool) -> tuple[types.ModuleType, str]:
    """The module of a `module.name` that the setting `key` gives, and the name."""
    module_name, _, name = target.replace(":", ".").rpartition(".")
    top = module_name.partition(".")[0]
    if (spec := importlib.machinery.PathFinder.find_spec(top, [code])) and top != "trainables":
        if top in sys.stdlib_module_names or top in ("sweeps", "search_spaces", "torch", "ray"):
            raise SettingError(f"The module of {key} is named {top}, like one that is already in use. Rename it.")
        if code not in sys.path[:1]:
            sys.path[:] = [code, *(entry for entry in sys.path if entry != code)]
        loaded = getattr(sys.modules.get(top), "__spec__", spec)
        if fresh:
            forget_modules({top, *outdated_packages(target, code)})
        elif getattr(loaded, "origin", None) != spec.origin:
            forget_modules({top})
    known = set(sys.modules)
    started = time.time()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            beside = [file[:-3] for file in os.listdir(code) if file.endswith(".py")] if os.path.isdir(code) else []
            raise SettingError(f"{key}={target}: {code} has no {top}.py. {nearest(top, beside)}") from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(code)]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise SettingError(f"Importing {module_name} failed{place}: {type(error).__name__}: {error}") from error
    for new in sys.modules.keys() - known:
        if str(getattr(sys.modules[new], "__dict__", {}).get("__file__")).startswith(code):
            vars(sys.modules[new])[IMPORTED_AT] = started
    return module, name


def outdated_packages(target: str, code: str) -> set[str]:
    """The top-level names of a task's own modules, unless this process has imported them all as they are in `code`."""
    try:
        files, _ = walk_imports(Path(code), target.replace(":", ".").rpartition(".")[0])
    except SyntaxError:  # the import will say where
        return set()
    # A file that is named like a library which is already in use has never been imported.
    files = {name: file for name, file in files.items() if not _is_library(name.partition(".")[0])}
    loaded = {name: file for name, file in files.items() if name in sys.modules}
    if loaded and all(_is_current(sys.modules[name], file) for name, file in loaded.items()):
        return set()
    return {name.partition(".")[0] for name in files}


def _is_library(name: str) -> bool:
    return name in sys.stdlib_module_names or "-packages/" in str(getattr(sys.modules.get(name), "__file__", ""))


def _is_current(module: types.ModuleType, file: Path) -> bool:
    """Whether a module came from this file, which has not changed since. The user's own imports have no known time."""
    if Path(getattr(module, "__file__", None) or "").resolve() != file.resolve():
        return False
    import psutil

    return file.stat().st_ctime < vars(module).get(IMPORTED_AT, psutil.Process().create_time())


def forget_modules(packages: set[str]) -> dict[str, types.ModuleType]:
    """Take these top-level modules and all below them out of `sys.modules`, and return them."""
    importlib.invalidate_caches()
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


@lru_cache(maxsize=32)
def task_schema(kind: Any, untyped: frozenset[str] = frozenset()) -> type[BaseModel]:
    """A pydantic model of the task's fields. Those that are `untyped` take any value."""
    try:
        hints = typing.get_type_hints(kind)
    except NameError as error:
        raise SettingError(f"A field of {kind.__name__} has a type that cannot be found: {error}.") from None
    fields: dict[str, Any] = {}
    if dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            if field.init:
                default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
                hint = {int: Int, float: Float}.get(hints[field.name], hints[field.name])
                if field.name in untyped:
                    hint = Any
                elif plain_types(hint) in ({tuple}, {list}):
                    hint = Annotated[hint, BeforeValidator(listed)]
                # An alias leaves users free to name a field `copy`, `json` or `model_config`.
                fields[f"field_{field.name}"] = (
                    hint,
                    Field(... if default is dataclasses.MISSING else default, alias=field.name),
                )
    config = ConfigDict(extra="forbid", arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    return create_model(kind.__name__, __config__=config, **fields)


def task_fields(kind: type) -> dict[str, Any]:
    """Pydantic's description of each field, by dotted key."""
    return {f"task.{field.alias}": field for field in task_schema(kind).model_fields.values()}


def build_task(kind: type, values: Mapping[str, Any], withheld: Mapping[str, Withheld] | None = None) -> Task:
    """Check the values against the fields' types, and make the task. `withheld` replaces some, by dotted name."""
    withheld = withheld or {}
    schema = task_schema(kind, frozenset(withheld))
    try:
        checked = schema.model_validate({name: value for name, value in values.items() if name != "_target_"})
    except ValidationError as error:
        raise refusal(error, task_fields(kind), "task.") from None
    fields = {name.removeprefix("field_"): getattr(checked, name) for name in checked.model_fields_set}
    for key, stand_in in withheld.items():
        name = key.partition(".")[0]
        is_text = not plain_types(task_fields(kind)[f"task.{name}"].annotation, items=True) & {bool, int, float}
        place = key if isinstance(fields[name], dict) else name
        keys.put(fields, place, stand_in if is_text else stand_in.of_other_type())
    try:
        return kind(**fields)
    except (ValueError, AssertionError, TypeError) as error:
        if withheld:
            raise SettingError(" ".join(one.refusal for one in withheld.values())) from error
        if isinstance(error, TypeError):
            raise
        raise SettingError(str(error) or f"{kind.__name__} refuses its settings: {redact(values)}.") from None


def plain_types(annotation: Any, items: bool = False) -> set[Any]:
    """The types that an annotation allows, without `None`. With `items`, a list or tuple gives its items' types."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        return plain_types(arguments[0], items)
    if origin in (typing.Union, types.UnionType) or (items and origin in (list, tuple)):
        return set().union(*(plain_types(argument, items) for argument in arguments))
    return set() if annotation in (type(None), ...) else {origin or annotation}
