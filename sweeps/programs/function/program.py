"""A function as a program: importing it, and the arguments that its signature declares."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from search_spaces import Space
from sweeps.config import keys
from sweeps.config.code import is_installed, module_root, walk_imports
from sweeps.config.compose import Composed
from sweeps.config.settings import SweepSettings
from sweeps.config.tasks import import_named
from sweeps.programs.own_loop.options import Option
from sweeps.programs.own_loop.program import OwnLoopJob, OwnLoopProgram
from trainables.errors import SettingError, nearest
from trainables.settings import idle_message


class FunctionJob(OwnLoopJob):
    runner = "sweeps.programs.function.runner:FunctionRunner"


class FunctionProgram(OwnLoopProgram):
    """A function, `module.name`, which gets its `args` as keywords."""

    key = code_key = "function"
    job_class = FunctionJob

    def __init__(self, composed: Composed, launch: dict[str, Any] | None = None) -> None:
        super().__init__(_with_plain_keywords(composed), launch)

    def with_settings(self, composed: Composed, launch: dict[str, Any] | None = None) -> Self:
        return super().with_settings(_with_plain_keywords(composed), launch)

    def _with_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        tree = super()._with_values(values)
        _replace_keywords(tree, values)
        return tree

    @property
    def target(self) -> str:
        return self.composed.tree["function"]

    @property
    def named(self) -> dict[str, Any]:
        return {"function": self.target}

    @property
    def can_be_seeded(self) -> bool:
        """The slot seeds the usual generators before each call."""
        return True

    def source_files(self) -> dict[str, Path]:
        return function_files(self.target)

    def read_arguments(self, fresh: bool) -> None:
        parameters = inspect.signature(import_function(self.target, self.code, fresh)).parameters.values()
        self.takes_any_name = any(one.kind == one.VAR_KEYWORD for one in parameters)
        for one in parameters:
            if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL):
                self.options[one.name] = _option(one)

        tree = self.composed.tree
        given = {
            *(tree.get("args") or {}),
            *(key.split(".")[1] for key in self.composed.search if key.startswith("args.")),
        }
        unknown = sorted(given - self.options.keys())
        if unknown and not self.takes_any_name:
            hint = nearest(unknown[0], self.options)
            raise SettingError(f"{self.target} gets `args` as keywords, but takes no {unknown[0]}. {hint}")
        given.add(tree.get("seed_arg") or "seed")
        if missing := [name for name, option in self.options.items() if option.required and name not in given]:
            name = missing[0]
            raise SettingError(f"{self.target} needs its argument {name}. Give it a value: args.{name}=...")

    def refuse_unsupported(self, settings: SweepSettings, space: Space) -> None:
        super().refuse_unsupported(settings, space)
        if settings.given("args_style"):
            raise SettingError(idle_message("args_style", "a script"))
        if settings.python:
            raise SettingError(idle_message("python", "a script or a command"))
        if settings.workers > 1:
            raise SettingError(
                f"workers={settings.workers} needs a script, which is started as torchrun would start it."
            )

    def watched_sources(self) -> dict[str, str]:
        """Modules are imported once, so the runner compares those itself."""
        return {name: path for name, path in super().watched_sources().items() if not path.endswith(".py")}

    def code_root(self) -> str | None:
        root = module_root(_module_of(self.target))
        return None if root is None or is_installed(root) else str(root)

    def folder_to_upload(self) -> str | None:
        return self.folder_with_module(self.target)


def _with_plain_keywords(composed: Composed) -> Composed:
    changed = copy.deepcopy(composed)
    _replace_keywords(changed.tree, sorted(composed.overridden))
    return changed


def _replace_keywords(tree: dict[str, Any], changed: Iterable[str]) -> None:
    """Let each changed argument replace what it had.

    The tree keeps `opt=adam` beside `opt.lr=0.1`, as a command line can. A keyword is either text or a mapping.
    """
    values = {key: keys.get(tree, key, keys.MISSING) for key in changed if key.startswith("args.")}
    for key, value in values.items():
        if value is keys.MISSING:
            continue
        holder = tree
        *parents, last = key.split(".")
        for name in parents:
            if not isinstance(holder.get(name), dict):
                _drop_within(holder, name)
                holder[name] = {}
            holder = holder[name]
        _drop_within(holder, last)
        holder[last] = value


def _drop_within(holder: dict[str, Any], name: str) -> None:
    for within in [key for key in holder if str(key).startswith(f"{name}.")]:
        del holder[within]


def import_function(target: str, code: str, fresh: bool = False) -> Callable[..., Any]:
    """Import `module.name`, looking in `code` first. With `fresh`, modules there are read again."""
    if "." not in target.replace(":", ".") or target.endswith(".py"):
        raise SettingError(f"function={target} should be MODULE.NAME, as train.main for `def main` in train.py.")
    module, name = import_named("function", target, code, fresh)
    if not callable(function := getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise SettingError(f"function={target} is not a function. {nearest(name, known)}")
    return function


def function_files(target: str) -> dict[str, Path]:
    """The source of an imported function's module, and of the local modules that it imports."""
    module = _module_of(target)
    root = module_root(module)
    return walk_imports(root, module, with_packages=False)[0] if root else {}


def _module_of(target: str) -> str:
    return target.replace(":", ".").rpartition(".")[0]


def _option(parameter: inspect.Parameter) -> Option:
    is_plain = isinstance(parameter.default, bool | int | float | str | None)
    return Option(
        dest=parameter.name,
        type=next((kind.__name__ for kind in (float, str) if parameter.annotation in (kind, kind.__name__)), ""),
        default=parameter.default if is_plain else keys.MISSING,
        required=parameter.default is parameter.empty,
    )
