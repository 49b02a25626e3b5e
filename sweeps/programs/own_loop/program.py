"""A program whose training loop is the user's own, and which takes its settings as `args`."""

import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from sweeps.config import environment, keys
from sweeps.config.code import file_marks
from sweeps.config.compose import Composed, absolute_path
from sweeps.config.program import ExportPlan, Program, RunPlan
from sweeps.config.recipes import Recipe
from sweeps.config.script_options import Option, plain_name
from sweeps.config.settings import SweepSettings
from sweeps.protocol import Job, Setup
from sweeps.redaction import secrets_in_source
from sweeps.uploads import located
from trainables.errors import SettingError, nearest
from trainables.storage import Location

TRIAL_FOLDER = "<trial_folder>"
"""What `${trial_folder}` stands for until a slot knows the folder."""
LENGTH_NAME = re.compile(r"(.*\.)?((n|num|max|total)[_-]?)?(train[_-])?(epochs?|steps|iters|iterations)")
OUTPUT_NAME = re.compile(r"(^|[._-])(out|output|outdir|save|log|logs|logdir|logging|results?|metrics)([._-]|$)")
DATA_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".npz", ".npy", ".txt", ".jsonl", ".fasta", ".yaml", ".yml")


@dataclass(frozen=True, kw_only=True)
class OwnLoopJob(Job):
    """One run, from its start or from where it was paused. Each of its reports counts as one example."""

    kind: ClassVar[str] = "train"
    folder: str
    seed: int
    metrics: list[str]
    resumable: bool
    cpus: int
    timeout_s: float

    @property
    def position(self) -> dict[str, Any]:
        return {"fold": 0}


@dataclass(frozen=True)
class OwnLoopRecipe(Recipe):
    """Its `program` says what to run and how: `script` or `function`, `args`, and the settings beside them."""

    def flat(self) -> dict[str, Any]:
        script = self.program.get("script")
        named = {"script": " ".join(script)} if script else {"function": self.program["function"]}
        return named | keys.flatten(self.program["args"], "args.")


class OwnLoopProgram(Program):
    """After `load_code`, `options` holds the arguments that the code declares."""

    sections = ("script", "function", "args", "args_style")
    searchable = ("args",)
    extra_names: ClassVar[dict[str, Any]] = {"trial_folder": TRIAL_FOLDER}
    job_class: ClassVar[type[OwnLoopJob]]

    def __init__(self, composed: Composed, launch: dict[str, Any] | None = None) -> None:
        super().__init__(composed, launch)
        self.options: dict[str, Option] = {}
        self.takes_any_name = True

    @cached_property
    def code(self) -> str:
        """The folder in which the program runs, on this machine."""
        return located(self.code_folder())

    @property
    @abstractmethod
    def named(self) -> dict[str, Any]:
        """The setting that names the code, with its value as a slot needs it."""

    @abstractmethod
    def source_files(self) -> dict[str, Path]:
        """The code's own file and the local modules that it imports, by module name."""

    @abstractmethod
    def read_arguments(self, fresh: bool) -> None:
        """Fill `options` from the code."""

    def refuse_arguments(self, args: dict[str, Any], style: str) -> None:
        """Refuse a value that cannot be passed to the code."""

    def refuse_foreign_keys(self) -> None:
        super().refuse_foreign_keys()
        tree = self.composed.tree
        if tree.get("script") and tree.get("function"):
            raise SettingError("A space has a `script` or a `function`, not both. Drop one, as with script=null.")
        if environment.variables_in(tree.get("script")):
            raise SettingError("The words of `script` are passed as they stand.", "script", "Use args for ${oc.env}.")

    def load_code(self, code: str, fresh: bool) -> dict[str, str]:
        self.read_arguments(fresh)
        files = self.source_files()
        sources = [file.read_text(errors="replace") for file in files.values()]
        self.secrets_in_code = [secret for source in sources for _, secret in secrets_in_source(source)]
        return file_marks(files)

    def implied_values(self) -> dict[str, Any]:
        return self._shared_seed() | self._default_stopping()

    def _default_stopping(self) -> dict[str, Any]:
        """Make ASHA, which never pauses a trial, the default rule of a program that cannot resume."""
        tree = self.composed.tree
        if tree.get("resumable") or keys.get(tree, "stopping._target_"):
            return {}
        if keys.get(tree, "stopping.rule") == "halving":
            raise SettingError(
                "stopping=halving pauses trials, so it needs resumable=true and a script that carries on from its "
                "folder. Otherwise use stopping=asha or median, which only stop trials."
            )
        objectives = tree.get("objective")
        has_several = isinstance(objectives, list) and len(objectives) > 1
        return {} if keys.get(tree, "stopping.rule") or has_several else {"stopping.rule": "asha"}

    @property
    def _seed_arg(self) -> str | None:
        """The argument that gets the seeds, if the code or the space has one."""
        tree = self.composed.tree
        name = tree.get("seed_arg") or "seed"
        is_given = keys.get(tree, f"args.{name}", keys.MISSING) is not keys.MISSING
        return name if tree.get("seed_arg") or is_given or self._option(name) else None

    def _shared_seed(self) -> dict[str, Any]:
        """`seed` and the script's seed argument are one value, so that the confirmation's seeds are fresh ones."""
        tree = self.composed.tree
        overridden = self.composed.overridden
        name = tree.get("seed_arg") or "seed"
        key = f"args.{name}"
        if key in self.composed.search:
            raise SettingError(f"{key} cannot be searched: the best seed is luck. The confirmation gives fresh ones.")
        if self._seed_arg is None:
            return {}
        own = keys.get(tree, key, keys.MISSING)
        if own is keys.MISSING and self._option(key) is None and not self.takes_any_name:
            raise SettingError(f"seed_arg={name} is no argument of the function. {nearest(name, self.options)}")
        seed = tree.get("seed")
        if isinstance(own, int) and seed not in (None, own) and (key in overridden) == ("seed" in overridden):
            raise SettingError(f"seed={seed} and {key}={own} are the same setting. Give one of them.")
        if isinstance(own, int) and (seed is None or key in overridden):
            seed = own
        elif seed is None and isinstance(default := self.default(key), int) and default >= 0:
            seed = default
        return {key: 0} if seed is None else {"seed": seed, key: seed}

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

    def origin(self, key: str, values: Mapping[str, Any]) -> Path:
        is_drawn = key in values and values[key] != keys.get(self.composed.tree, key)
        is_own_default = key.startswith("args.") and not is_drawn and key not in self.composed.origins
        return Path(self.code) if is_own_default else super().origin(key, values)

    def is_made_absolute(self, key: str, text: str, values: Mapping[str, Any]) -> bool:
        if not key.startswith("args."):
            return super().is_made_absolute(key, text, values)
        return self._found_from_code(text, self.origin(key, values)) != text

    def resolve(self, values: Mapping[str, Any], paths: bool = False) -> dict[str, Any]:
        return super().resolve(values, paths) | self.named

    def recipe(self, values: Mapping[str, Any], searched: tuple[str, ...] = ()) -> Recipe:
        """A `searched` argument that is inactive is left out, unless the script requires it."""
        tree = self.resolve(values)
        for key in searched:
            if key not in values and not getattr(self._option(key), "required", False):
                keys.drop(tree, key)
        for key, value in keys.flatten(tree.get("args") or {}, "args.").items():
            keys.put(tree, key, self._found_from_code(value, self.origin(key, values)))
        args = tree.get("args") or {}
        style = tree.get("args_style") or "argparse"
        self.refuse_arguments(args, style)
        how = {"args": args, "args_style": style, "seed_arg": self._seed_arg}
        return OwnLoopRecipe(self.named | how)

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
        for key, value in keys.flatten(recipe.program["args"], "args.").items():
            for text in value if isinstance(value, list) else [value]:
                if isinstance(text, str) and text.strip("./") and self.may_name_input(key):
                    path = absolute_path(text, Path(self.code))
                    if os.path.exists(path):
                        yield key, path

    def is_fingerprinted(self, key: str, path: str) -> bool:
        """A script may write to any folder or checkpoint that it is given, so only data files are compared."""
        return path.lower().endswith(DATA_SUFFIXES)

    def may_name_input(self, key: str) -> bool:
        return key.startswith("args.") and not OUTPUT_NAME.search(key)

    def may_hold_path(self, key: str) -> bool:
        return True

    def stored(self, recipe: Recipe) -> dict[str, Any]:
        tree = self.composed.tree
        beside = {key: tree[key] for key in ("args_style", "seed_arg", "resumable") if tree.get(key)}
        return self.named | {"args": recipe.program["args"]} | beside

    def can_pause(self, settings: SweepSettings) -> bool:
        return settings.resumable

    def relative_length(self, recipe: Recipe, baseline: Recipe, facts: Mapping[str, Any]) -> float:
        """This goes by an argument such as `epochs` or `max_steps`."""
        own = recipe.flat()
        usual = baseline.flat()
        for key in filter(LENGTH_NAME.fullmatch, sorted(own.keys() & usual.keys())):
            are_lengths = all(isinstance(value, int | float) and value > 0 for value in (own[key], usual[key]))
            if are_lengths and own[key] != usual[key]:
                return own[key] / usual[key]
        return 1.0

    def train_job(self, setup: Setup, settings: SweepSettings, plan: RunPlan) -> Job:
        return self.job_class(
            label=plan.label,
            setup=setup,
            pauses=plan.pauses,
            deadline=plan.deadline,
            folder=plan.folder.uri,
            seed=plan.seed,
            metrics=[one.metric for one in settings.objective],
            resumable=settings.resumable,
            cpus=settings.cpus,
            timeout_s=settings.timeout_minutes * 60,
        )

    def seed_advice(self) -> str:
        if self._seed_arg:
            return f"If the training is random, it ignores args.{self._seed_arg}."
        return "Let the script take its seed as an argument, args.seed or the one that seed_arg names."

    def output(self, run: Location, weights: str | None) -> Location | None:
        """The run's trial folder. Its reports are deleted with its files, so they show whether those are whole."""
        return run / "files" if (run / "reports.jsonl").exists() else None

    def export(self, setup: Setup, plan: ExportPlan, run_job: Callable[[Job], Any]) -> dict[str, Any]:
        """There is no model or test score, only the run's own files."""
        plan.outputs[0].copy_to(plan.folder / "files")
        return {"own_loop": self.written(plan.recipe), "test": {}, "report": {}}
