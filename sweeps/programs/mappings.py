"""A space that is given as a mapping, whose task or function may be a live object, becomes what a file would hold."""

import contextlib
import dataclasses
import inspect
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sweeps.config import keys
from sweeps.config.cells.marks import importable_name
from sweeps.config.cells.saving import save_function, save_task
from sweeps.config.code import PLATFORM, is_installed, module_root
from sweeps.config.compose import GivenSpace
from sweeps.config.environment import Origins
from sweeps.config.tasks import refuse_undecorated
from trainables.errors import SettingError
from trainables.task import Task


def plain(value: Any, key: str) -> Any:
    """A setting's value as JSON, from tuples, paths, ranges and NumPy's numbers too."""
    if isinstance(value, Mapping):
        return {name: plain(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item, key) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist") and (key.startswith("search.") or getattr(value, "ndim", 1) == 0):
        return plain(value.tolist(), key)
    if isinstance(value, bool | int | float | str | None):
        return value
    advice = (
        "A range is a list of choices, or a dict such as {'low': 1e-4, 'high': 0.1, 'log': True}. To choose among "
        "objects, search their names."
        if key.startswith("search.")
        else "Let the function or task use it as a global, or bind it with functools.partial."
    )
    raise SettingError(f"{key} holds a {type(value).__name__}, and settings are numbers, text and lists. {advice}")


def read_mapping(space: Mapping[str, Any]) -> GivenSpace:
    """Turn a mapping into a space's content. A live task or function is saved, and named."""
    content = _content(space)
    return GivenSpace(_space_name(content), content)


def read_setting(key: str, value: Any) -> Any:
    """A setting's value as JSON. Each arm of `compare` may have a live task or function, as a space may."""
    if key != "compare" or not isinstance(value, Mapping):
        return plain(value, key)
    return {str(name): _content(arm) if isinstance(arm, Mapping) else plain(arm, key) for name, arm in value.items()}


def _content(space: Mapping[str, Any]) -> dict[str, Any]:
    task = space.get("task")
    function = space.get("function")
    live = {"function": function} if callable(function) else {}
    if not isinstance(task, Mapping | str | None):
        live["task"] = task
    content = {key: read_setting(key, value) for key, value in space.items() if key not in live}
    if live and content.get("code"):
        raise SettingError(f"code would have no effect: the {next(iter(live))} is given as an object.")
    if "function" in live:
        content["function"] = _function_name(function)
    if "task" in live:
        content |= _task_settings(task)
    for section in content.keys() & {"task", "args", "search", "also", "callbacks"}:
        content[section] = keys.map_texts(content[section], Origins().written)
    return content


def _space_name(content: Mapping[str, Any]) -> str:
    task = content.get("task")
    named = content.get("function") or (task.get("_target_") if isinstance(task, dict) else None)
    if named:
        return re.split(r"[.:]", str(named))[-1].lower() or "sweep"
    file = content.get("script") or content.get("defaults") or "sweep"
    return Path(str(file[0] if isinstance(file, list) else file)).stem or "sweep"


def _root_of(thing: Any) -> Path | None:
    """The folder from which a class or function is imported by its name, if it can be."""
    if not (inspect.isfunction(thing) or isinstance(thing, type)) or "." in thing.__qualname__:
        return None
    return module_root(thing.__module__) if importable_name(thing) else None


def _function_name(function: Any) -> str:
    root = _root_of(function)
    if root and (root.resolve() == Path.cwd() or is_installed(root)):
        return f"{function.__module__}.{function.__name__}"
    return save_function(function, Path.cwd())


def _task_settings(task: Any) -> dict[str, Any]:
    """An instance's fields become `task.*` settings. Those that hold objects, such as tensors, travel with the code."""
    kind = task if isinstance(task, type) else type(task)
    if not issubclass(kind, Task):
        raise SettingError(
            f"task is a {kind.__name__}, and no trainables.Task. To keep a training loop of your own, give `function`."
        )
    refuse_undecorated(kind)
    values, held = ({}, {}) if task is kind else _split_fields(task)
    if held or (root := _root_of(kind)) is None:
        return {"task": {"_target_": save_task(kind, held, Path.cwd())} | values}
    is_found = is_installed(root) or root.resolve() == Path.cwd() or kind.__module__.partition(".")[0] in PLATFORM
    settings = {"task": {"_target_": f"{kind.__module__}.{kind.__name__}"} | values}
    return settings if is_found else settings | {"code": str(root)}


def _split_fields(task: Task) -> tuple[dict[str, Any], dict[str, Any]]:
    values = {}
    held = {}
    declared: tuple[Any, ...] = dataclasses.fields(task) if dataclasses.is_dataclass(task) else ()
    fields = [field for field in declared if field.init]
    if not fields:
        return {}, dict(vars(task))
    for field in fields:
        if getattr(task, field.name) is not field.default:
            held[field.name] = getattr(task, field.name)
            with contextlib.suppress(SettingError, TypeError):
                value = plain(held[field.name], field.name)
                if json.loads(json.dumps(value)) == value:  # not so for a dict whose keys are numbers
                    values[field.name] = value
                    del held[field.name]
    return values, held
