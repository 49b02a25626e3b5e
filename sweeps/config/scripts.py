"""A space whose training code is the user's own loop: a `script` or a `function`, with `args`."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from sweeps.config import keys
from sweeps.config.code import file_marks, is_installed, module_root, script_files, walk_imports
from sweeps.config.compose import Composed, absolute_path
from sweeps.config.recipes import Recipe, Template
from sweeps.config.script_options import Option, command_words, plain_name, read_options
from sweeps.config.secrets import without_secrets
from sweeps.config.tasks import import_named
from sweeps.uploads import located
from trainables.errors import SettingError, nearest

TRIAL_FOLDER = "<trial_folder>"
"""What `${trial_folder}` stands for until a slot knows the folder."""
SCRIPT_KEYS = ("script", "function", "args", "args_style", "seed_arg", "resumable", "reports_per_run")
TASK_KEYS = ("task", "train", "pruning", "folds", "deploy", "refit")
LENGTH_NAME = re.compile(r"(.*\.)?((n|num|max|total)[_-]?)?(train[_-])?(epochs?|steps|iters|iterations)")
OUTPUT_NAME = re.compile(r"(^|[._-])(out|output|outdir|save|log|logs|logdir|logging|results?|metrics)([._-]|$)")
DATA_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".npz", ".npy", ".txt", ".jsonl", ".fasta", ".yaml", ".yml")


def names_script(composed: Composed) -> bool:
    return bool(composed.tree.get("script") or composed.tree.get("function"))


def is_input_argument(key: str) -> bool:
    """Whether a path in this setting would be read, going by its name."""
    return key.startswith("args.") and not OUTPUT_NAME.search(key)


def check_kind_of_keys(composed: Composed) -> None:
    """Refuse the settings of tasks in a script's space, and the reverse."""
    tree, is_script = composed.tree, names_script(composed)
    given = [key for key, value in keys.flatten(tree).items() if value not in (None, {})] + list(composed.search)
    for key in given:
        section = key.partition(".")[0]
        if not is_script and section in SCRIPT_KEYS:
            raise SettingError(f"{key} belongs to a space with `script:` or `function:`. A task's settings are task.*.")
        if is_script and section in TASK_KEYS and str(keys.get(tree, key)) not in ("none", "False"):
            raise SettingError(
                f"{key} is for tasks, whose model, data and loop the sweep holds itself (see docs/tasks.md). A script "
                "has its own loop, and takes its settings as args.NAME."
            )
    if tree.get("script") and tree.get("function"):
        raise SettingError("A space has a `script` or a `function`, not both. Drop one, as with script=null.")


def import_function(target: str, code: str, fresh: bool = False) -> Callable[..., Any]:
    if "." not in target.replace(":", ".") or target.endswith(".py"):
        raise SettingError(f"function={target} should be MODULE.NAME, as train.main for `def main` in train.py.")
    module, name = import_named("function", target, code, fresh)
    if not callable(function := getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise SettingError(f"function={target} is not a function. {nearest(name, known)}")
    return function


def function_module(target: str) -> str:
    return target.replace(":", ".").rpartition(".")[0]


def program_files(program: Mapping[str, Any], code: str) -> dict[str, Path]:
    """The source of a script or of an imported function, first, and then of the local modules that it imports."""
    if "script" in program:
        return script_files(Path(code, program["script"][0]), Path(code))
    root = module_root(module := function_module(program["function"]))
    return walk_imports(root, module, with_packages=False)[0] if root else {}


def relative_length(recipe: Recipe, baseline: Recipe) -> float:
    """A trial's length in the baseline's, going by an argument such as `epochs` or `max_steps`."""
    own, usual = recipe.flat(), baseline.flat()
    for key in filter(LENGTH_NAME.fullmatch, sorted(own.keys() & usual.keys())):
        pair = own[key], usual[key]
        if all(isinstance(value, int | float) and value > 0 for value in pair) and pair[0] != pair[1]:
            return pair[0] / pair[1]
    return 1.0


@dataclass(frozen=True)
class ScriptRecipe(Recipe):
    """Its `task` says what to run and how: `script` or `function`, `args`, and the settings beside them."""

    def flat(self) -> dict[str, Any]:
        named = {"script": " ".join(self.task["script"])} if "script" in self.task else {}
        return (named or {"function": self.task["function"]}) | keys.flatten(self.task["args"], "args.")


class ScriptTemplate(Template):
    """It knows the options that the script declares, or the function's parameters, after `load_code`."""

    sections = ("script", "function", "args", "args_style")

    def __init__(self, composed: Composed, launch: dict[str, Any] | None = None) -> None:
        super().__init__(composed, launch)
        self.code = located(composed.code_folder())
        self.options: dict[str, Option] = {}
        self._takes_any_name = True
        self._seed_arg: str | None = None
        self._program: dict[str, Any] = {"function": composed.tree.get("function")}
        if script := composed.script_words():
            self._program = {"script": [os.path.relpath(script[0], composed.code_folder()), *script[1:]]}

    def load_code(self, code: str, fresh: bool) -> dict[str, str]:
        if "script" in self._program:
            self._read_script()
        else:
            self._read_signature(import_function(self._program["function"], code, fresh))
        self._share_seed()
        tree = self.composed.tree
        if not tree.get("resumable") and not keys.get(tree, "stopping._target_"):
            if keys.get(tree, "stopping.rule") == "halving":
                raise SettingError(
                    "stopping=halving pauses trials, so it needs resumable=true and a script that carries on from its "
                    "folder. Otherwise use stopping=asha or median, which only stop trials."
                )
            objectives = tree.get("objective")
            if not keys.get(tree, "stopping.rule") and not (isinstance(objectives, list) and len(objectives) > 1):
                keys.put(tree, "stopping.rule", "asha")
        return file_marks(program_files(self._program, code))

    def _read_script(self) -> None:
        path = Path(self.code, self._program["script"][0])
        if path.suffix != ".py" or not path.is_file():
            beside = [file.name for file in path.parent.glob("*.py")]
            raise SettingError(
                f"script={self._program['script'][0]} is not a Python file in {self.code}. "
                f"{nearest(path.name, beside)} Its arguments go in `args`."
            )
        try:
            self.options = read_options(program_files(self._program, self.code).values())
        except SyntaxError as error:
            raise SettingError(f"{error.filename}, line {error.lineno}, cannot be read: {error.msg}.") from None

    def _read_signature(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self._takes_any_name = any(one.kind == one.VAR_KEYWORD for one in parameters)
        given = {*(self.composed.tree.get("args") or {}), *(key.split(".")[1] for key in self.composed.search)}
        for one in (one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)):
            required = one.default is one.empty
            default = one.default if isinstance(one.default, bool | int | float | str | None) else keys.MISSING
            kind = "float" if one.annotation in (float, "float") else ""
            self.options[one.name] = Option(dest=one.name, type=kind, default=default, required=required)
        target = self._program["function"]
        for name in sorted(() if self._takes_any_name else given - self.options.keys()):
            raise SettingError(f"{target} gets `args` as keywords, but takes no {name}. {nearest(name, self.options)}")
        given.add(self.composed.tree.get("seed_arg") or "seed")
        for name in (name for name, option in self.options.items() if option.required and name not in given):
            raise SettingError(f"{target} needs its argument {name}. Give it a value: args.{name}=...")

    def _share_seed(self) -> None:
        """`seed` and the script's seed argument are one value, so that the confirmation's seeds are fresh ones."""
        tree, overridden = self.composed.tree, self.composed.overridden
        name = tree.get("seed_arg") or "seed"
        key = f"args.{name}"
        if key in self.composed.search:
            raise SettingError(f"{key} cannot be searched: the best seed is luck. The confirmation gives fresh ones.")
        own = keys.get(tree, key, keys.MISSING)
        if own is keys.MISSING and self._option(key) is None:
            if not tree.get("seed_arg"):
                return
            if not self._takes_any_name:
                raise SettingError(f"seed_arg={name} is no argument of the function. {nearest(name, self.options)}")
        self._seed_arg, shared = name, tree.get("seed")
        if isinstance(own, int) and shared not in (None, own) and (key in overridden) == ("seed" in overridden):
            raise SettingError(f"seed={shared} and {key}={own} are the same setting. Give one of them.")
        if isinstance(own, int) and (shared is None or key in overridden):
            tree["seed"] = own
        elif shared is None and isinstance(default := self.default(key), int) and default >= 0:
            tree["seed"] = default
        keys.put(tree, key, tree.get("seed") or 0)

    def _option(self, key: str) -> Option | None:
        return self.options.get(plain_name(key.removeprefix("args.")))

    def kind_of(self, key: str) -> Literal["int", "float", "other"] | None:
        if not key.startswith("args."):
            return super().kind_of(key)
        declared = option.type if (option := self._option(key)) else ""
        if declared == "int":
            return "int"
        values = (keys.get(self.composed.tree, key), self.default(key))
        return "float" if declared == "float" or any(isinstance(value, float) for value in values) else None

    def default(self, key: str) -> Any:
        if not key.startswith("args."):
            return super().default(key)
        if keys.get(self.composed.tree, key, keys.MISSING) is None:
            return None
        option = self._option(key)
        if option and option.action and option.dest != plain_name(key.removeprefix("args.")):
            return False  # the name is that of a switch, such as `no_cuda`, and not of the value that it sets
        return option.default if option else keys.MISSING

    def _interpolate(self, tree: dict[str, Any]) -> dict[str, Any]:
        tree = super()._interpolate(tree | {"trial_folder": TRIAL_FOLDER})
        del tree["trial_folder"]
        return tree

    def resolve(self, values: Mapping[str, Any], paths: bool = False) -> dict[str, Any]:
        return super().resolve(values, paths) | self._program

    def recipe(self, values: Mapping[str, Any], searched: tuple[str, ...] = ()) -> Recipe:
        """A `searched` argument that is inactive is left out, unless the script requires it."""
        tree = self.resolve(values)
        for key in searched:
            if key not in values and not getattr(self._option(key), "required", False):
                keys.drop(tree, key)
        for key, value in keys.flatten(tree.get("args") or {}, "args.").items():
            is_searched = key in values and value != keys.get(self.composed.tree, key)
            origins = self.composed.search_origins if is_searched else self.composed.origins
            keys.put(tree, key, self._found_from_code(value, origins.get(key, Path(self.code))))
        args, style = tree.get("args") or {}, tree.get("args_style") or "argparse"
        if "script" in self._program:
            command_words(args, style, self.options)  # which refuses a value that cannot be passed
        how = {"args": args, "args_style": style, "seed_arg": self._seed_arg}
        return ScriptRecipe(self._program | how, {}, {})

    def _found_from_code(self, value: Any, origin: Path) -> Any:
        """A script runs in the code's folder. A path that was written for another folder is made absolute."""
        if isinstance(value, list):
            return [self._found_from_code(item, origin) for item in value]
        if not isinstance(value, str) or not re.search(r"[./]", value) or "\0" in value:
            return value
        if not os.path.isabs(os.path.expanduser(value)) and str(origin) == self.code:
            return value
        path = located(absolute_path(value, origin))
        return path if os.path.exists(path) and path != os.path.normpath(value) else value

    def input_paths(self, recipe: Recipe) -> Iterator[tuple[str, str]]:
        """The arguments that name an existing file or folder to read."""
        for key, value in keys.flatten(recipe.task["args"], "args.").items():
            for text in value if isinstance(value, list) else [value]:
                if isinstance(text, str) and text.strip("./") and is_input_argument(key):
                    path = absolute_path(text, Path(self.code))
                    if os.path.exists(path):
                        yield key, path

    def is_fingerprinted(self, key: str, path: str) -> bool:
        """A script may write to any folder or checkpoint that it is given, so only data files are compared."""
        return path.lower().endswith(DATA_SUFFIXES)

    def may_hold_path(self, key: str) -> bool:
        return True

    def stored(self, recipe: Recipe) -> dict[str, Any]:
        tree = self.composed.tree
        beside = {key: tree[key] for key in ("args_style", "seed_arg", "resumable") if tree.get(key)}
        return self._program | {"args": without_secrets(recipe.task["args"], tree.get("args") or {})} | beside

    def code_root(self) -> str | None:
        if "script" in self._program:
            return self.code
        root = module_root(function_module(self._program["function"]))
        return None if root is None or is_installed(root) else str(root)
