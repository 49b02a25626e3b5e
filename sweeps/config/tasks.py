"""Finding a task's class by name, and building it from checked values."""

import dataclasses
import importlib
import importlib.machinery
import os
import sys
import traceback
import types
import typing
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model

from trainables.errors import SettingError, nearest
from trainables.settings import Float, Int, explain, listed
from trainables.task import Task


def import_task(target: Any, code: str, fresh: bool = False) -> type[Task]:
    """`code` is searched first. `fresh` reads a module there again, since it may have been edited."""
    module_name, _, name = str(target).replace(":", ".").rpartition(".")
    if not module_name or not isinstance(target, str):
        raise SettingError("The space needs `task: {_target_: module.Class}`, with module.py beside it.")
    top = module_name.partition(".")[0]
    if (spec := importlib.machinery.PathFinder.find_spec(top, [code])) and top != "trainables":
        if top in sys.stdlib_module_names or top in ("sweeps", "search_spaces", "torch", "ray"):
            raise SettingError(f"The task's module is named {top}, like one that is already in use. Rename it.")
        if code not in sys.path[:1]:
            sys.path[:] = [code, *(entry for entry in sys.path if entry != code)]
        loaded = getattr(sys.modules.get(top), "__spec__", spec)
        if fresh or getattr(loaded, "origin", None) != spec.origin:
            _forget(top)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            beside = [file[:-3] for file in os.listdir(code) if file.endswith(".py")] if os.path.isdir(code) else []
            raise SettingError(f"task._target_={target}: {code} has no {top}.py. {nearest(top, beside)}") from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(code)]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise SettingError(f"Importing {module_name} failed{place}: {type(error).__name__}: {error}") from error
    kind = getattr(module, name, None)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        tasks = [key for key, value in vars(module).items() if isinstance(value, type) and Task in value.__mro__[1:]]
        raise SettingError(f"task._target_={target} is not a subclass of trainables.Task. {nearest(name, tasks)}")
    if vars(kind).get("__annotations__") and "__dataclass_fields__" not in vars(kind):
        raise SettingError(f"Put @dataclass(frozen=True) above class {name}, so that its fields become settings.")
    return kind


def _forget(top: str) -> None:
    importlib.invalidate_caches()
    for name in [name for name in sys.modules if name == top or name.startswith(f"{top}.")]:
        del sys.modules[name]


@lru_cache(maxsize=32)
def task_schema(kind: Any) -> type[BaseModel]:
    """A pydantic model of the task's fields."""
    try:
        hints = typing.get_type_hints(kind)
    except NameError as error:
        raise SettingError(f"A field of {kind.__name__} has a type that cannot be found: {error}.") from None
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.init:
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            hint = {int: Int, float: Float}.get(hints[field.name], hints[field.name])
            if plain_types(hint) in ({tuple}, {list}):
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


def build_task(kind: type, values: Mapping[str, Any]) -> Task:
    schema = task_schema(kind)
    try:
        checked = schema.model_validate({name: value for name, value in values.items() if name != "_target_"})
    except ValidationError as error:
        raise SettingError(explain(error, task_fields(kind), "task.")) from None
    try:
        return kind(**{name.removeprefix("field_"): getattr(checked, name) for name in checked.model_fields_set})
    except (ValueError, AssertionError) as error:
        raise SettingError(str(error) or f"{kind.__name__} refuses its settings: {dict(values)}.") from None


def plain_types(annotation: Any, items: bool = False) -> set[Any]:
    """The types that an annotation allows, without `None`. With `items`, a list or tuple stands for its items."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return plain_types(arguments[0], items)
    if origin in (typing.Union, types.UnionType) or (items and origin in (list, tuple)):
        return set().union(*(plain_types(argument, items) for argument in arguments))
    return set() if annotation in (type(None), ...) else {origin or annotation}
