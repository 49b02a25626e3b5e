"""A program whose training loop is the user's own, and which takes its settings as `args`."""

import hashlib
import os
import re
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from sweeps.config import environment, keys
from sweeps.config.code import file_marks
from sweeps.config.compose import Composed, absolute_path
from sweeps.config.program import CheckPlan, ExportPlan, Program, RunPlan
from sweeps.config.recipes import Recipe
from sweeps.config.settings import SweepSettings
from sweeps.identity import digest
from sweeps.programs.own_loop import config_file
from sweeps.programs.own_loop.invocation import SECTIONS, TRIAL_CONFIG, TRIAL_FOLDER, Invocation, seed_key
from sweeps.programs.own_loop.options import Option, plain_name
from sweeps.programs.own_loop.retraining import LENGTH_NAME, ScriptRetraining
from sweeps.programs.own_loop.write_trap import SWEEP_MARK
from sweeps.programs.task.jobs import TaskJob
from sweeps.protocol import Job, Setup
from sweeps.redaction import is_real, redact, secrets_in, secrets_in_source
from sweeps.results.folder import readable_record
from sweeps.results.ruler import Ruler
from sweeps.uploads import located
from trainables.errors import SettingError, nearest
from trainables.pruning.levels import Level
from trainables.pruning.settings import PruningSettings
from trainables.settings import listed, parse
from trainables.storage import Location

KINDS = ("script", "function", "command")
CONFIG_KEY = f"config.{config_file.FILE}"
RUN_FILE = "run.json"
OUTPUT_NAME = re.compile(r"(^|[._-])(out|output|outdir|save|log|logs|logdir|logging|results?|metrics)([._-]|$)")
DATA_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".npz", ".npy", ".txt", ".jsonl", ".fasta", ".yaml", ".yml")


@dataclass(frozen=True, kw_only=True)
class OwnLoopJob(Job):
    """One run, from its start or from where it was paused. Each of its reports counts as one example.

    `sources` are the files that must stay unedited, by their paths from the code's folder. `marks` stand for the run's
    searched values. `score` says which report is the score, or is None if the run's files are to show that.
    `source`, `ruler` and `length` are what the baseline has shown of the reports, if it has.

    With `work`, the code is run in order to do that job on the model that it attaches. `folder` is then not used.
    """

    kind: ClassVar[str] = "train"
    uses_device: ClassVar[bool] = False  # a function's runner selects it, on the function's own thread
    folder: str
    seed: int
    metrics: list[str]
    resumable: bool
    cpus: int
    timeout_s: float
    sweep: str
    options: dict[str, Option]
    sources: dict[str, str]
    marks: dict[str, str]
    score: Literal["best", "last"] | None
    patterns: dict[str, str]
    source: str | None
    ruler: Ruler | None
    length: int | None
    work: Job | None = None

    @property
    def position(self) -> dict[str, Any]:
        return self.work.position if self.work else {"fold": 0}

    def relocated(self, code: str | None, move: Callable[[Any], Any]) -> Self:
        return replace(super().relocated(code, move), work=self.work and self.work.relocated(code, move))


@dataclass(frozen=True, kw_only=True)
class RehearsalJob(TaskJob):
    """Show that the code attaches a model and validates it, and try the cut of `level` on the untrained model."""

    kind: ClassVar[str] = "check"
    level: Level


@dataclass(frozen=True, kw_only=True)
class ExportWeightsJob(TaskJob):
    """Write a trial's `weights` and their converted forms into `folder`. If they are `needed`, they must pass."""

    kind: ClassVar[str] = "export"
    weights: str
    folder: str
    needed: bool


@dataclass(frozen=True)
class OwnLoopRecipe(Recipe):
    """Its `program` says what to run and how: `script`, `function` or `command`, `args`, and those beside them."""

    def flat(self) -> dict[str, Any]:
        program = self.program
        named = {key: program[key] for key in (*KINDS, "python") if key in program}
        named = {key: " ".join(value) if isinstance(value, list) else value for key, value in named.items()}
        sections = {section: program.get(section) for section in SECTIONS} | {"pruning": self.pruning}
        return named | keys.flatten({section: values for section, values in sections.items() if values})


class OwnLoopProgram(Program):
    """After `load_code`, `options` holds the arguments that the code declares."""

    sections = (*KINDS, *SECTIONS, "args_style", "python")
    searchable = (*SECTIONS, "pruning")
    model_keys = ("pruning", "deploy")
    extra_names: ClassVar[dict[str, Any]] = {"trial_folder": TRIAL_FOLDER, "trial_config": TRIAL_CONFIG}
    job_class: ClassVar[type[OwnLoopJob]]
    seeding_parsers: ClassVar[tuple[str, ...]] = ("", "argparse", "extended", "click")

    def __init__(self, composed: Composed, launch: dict[str, Any] | None = None) -> None:
        super().__init__(composed, launch)
        self.options: dict[str, Option] = {}
        self.takes_any_name = True
        self._sources: dict[str, Path] = {}
        self._config_values: dict[str, Any] = {}

    @cached_property
    def code(self) -> str:
        """The folder in which the program runs, on this machine."""
        return located(self.code_folder())

    @property
    def python(self) -> str | None:
        """The absolute path of the Python that the space names. A link stays, since it decides the environment."""
        if not (given := self.composed.tree.get("python")):
            return None
        given = str(super().resolve({})["python"])
        return absolute_path(given, self.origin("python", {})) if os.sep in given else shutil.which(given) or given

    @property
    def _config_file(self) -> Path | None:
        if keys.get(self.composed.tree, CONFIG_KEY) is None:
            return None
        return Path(keys.get(super().resolve({}, paths=True), CONFIG_KEY))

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
        first, *others = (kind for kind in KINDS if tree.get(kind))
        if others:
            raise SettingError(f"A space has a `{first}` or a `{others[0]}`, not both. Drop one, as with {first}=null.")
        uses_config = "${trial_config}" in repr(tree) or any(key.startswith("config.") for key in self.given_keys())
        if uses_config and keys.get(tree, CONFIG_KEY) is None:
            problem = "config.* and ${trial_config} need a file to start from."
            raise SettingError(problem, "config", "Name it: config=base.yaml.")
        if environment.variables_in(tree.get("script")):
            raise SettingError("The words of `script` are passed as they stand.", "script", "Use args for ${oc.env}.")

    def load_code(self, code: str, fresh: bool) -> dict[str, str]:
        if self.python and not shutil.which(self.python):
            raise SettingError(f"python={self.python} is no program that can be run.", "python", "Give ENV/bin/python.")
        if file := self._config_file:
            self._config_values = config_file.read_values(file)
        self._refuse_unknown_keys()
        self.read_arguments(fresh)
        try:
            self._sources = self.source_files()
        except SyntaxError as error:
            raise SettingError(f"{error.filename}, line {error.lineno}, cannot be read: {error.msg}.") from None
        sources = [file.read_text(errors="replace") for file in self._sources.values()]
        self.secrets_in_code = [secret for source in sources for _, secret in secrets_in_source(source)]
        if file:
            self._sources[file.name] = file
            self.secrets_in_code += filter(is_real, secrets_in(self._config_values))
        return source_marks(self._sources)

    def _refuse_unknown_keys(self) -> None:
        """Refuse a key that the configuration file lacks, and a searched variable that has no value to start from."""
        arguments = [key for key in self.given_keys() if key.startswith("args.")]
        for key in listed(self.composed.tree.get("private") or []):
            if key not in arguments:
                raise SettingError(f"private={key} is none of the space's `args`.", "private", nearest(key, arguments))
        for key in self.given_keys():
            section, _, name = key.partition(".")
            if section == "config" and key != CONFIG_KEY and name not in self._config_values:
                way_out = f"{nearest(name, self._config_values)} To add a key, add it to the file."
                raise SettingError(f"{key} is not in {self._config_file}.", key, way_out)
            if section == "env" and keys.get(self.composed.tree, key) is None:
                raise SettingError(f"{key} is searched, but has no value for the baseline.", key, f"Add {key}=...")

    def implied_values(self) -> dict[str, Any]:
        return self._shared_seed() | self._default_stopping()

    def _default_stopping(self) -> dict[str, Any]:
        """Make ASHA, which never pauses a trial, the default rule of a program that cannot resume."""
        tree = self.composed.tree
        searches_pruning = any(key.startswith("pruning.") for key in self.composed.search)  # no trial is stopped
        if tree.get("resumable") or keys.get(tree, "stopping._target_") or searches_pruning:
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
        # Other parsers' seeds are left alone unless `args` names them, as stored sweeps have left them.
        is_declared = (option := self._option(name)) is not None and option.parser in self.seeding_parsers
        if tree.get("seed_arg") or is_given or is_declared:
            return name
        if keys.get(tree, "env.SEED") is not None:
            return "env.SEED"
        seeds = [key for key, value in self._config_values.items() if key.rpartition(".")[2] == name and value != {}]
        return f"config.{seeds[0]}" if len(seeds) == 1 else None

    def _shared_seed(self) -> dict[str, Any]:
        """`seed` and the script's seed argument are one value, so that the confirmation's seeds are fresh ones."""
        tree = self.composed.tree
        overridden = self.composed.overridden
        name = self._seed_arg or "seed"
        key = seed_key(name)
        if key in self.composed.search:
            raise SettingError(f"{key} cannot be searched: the best seed is luck. The confirmation gives fresh ones.")
        if self._seed_arg is None:
            return {}
        own = keys.get(tree, key, keys.MISSING)
        if key.startswith("args.") and own is keys.MISSING and self._option(key) is None and not self.takes_any_name:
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
        if key.partition(".")[0] not in SECTIONS:
            return super().kind_of(key)
        declared = option.type if (option := self._option(key)) else ""
        if declared == "int":
            return "int"
        values = (keys.get(self.composed.tree, key), self.default(key))
        return "float" if declared == "float" or any(isinstance(value, float) for value in values) else None

    def value_of(self, key: str, values: Mapping[str, Any]) -> Any:
        """A group of Hydra's has its own choice, also where `args` only sets values within it."""
        value = super().value_of(key, values)
        is_group = isinstance(value, dict) and key not in values and isinstance(self.default(key), str)
        return self.default(key) if is_group and self.composed.tree.get("args_style") == "hydra" else value

    def holds_text(self, key: str) -> bool:
        section = key.partition(".")[0]
        if section not in SECTIONS:
            return super().holds_text(key)
        if key == seed_key(self._seed_arg or "seed"):
            return False
        default = self.default(key)
        option = self._option(key)
        value = keys.get(self.composed.tree, key)
        becomes_word = section == "env" or bool(option and option.flags)
        if isinstance(value, bool) or (becomes_word and str(value) == self.composed.typed.get(key)):
            return False  # nothing is lost, and it stays equal to the same value in a space
        if section == "env" or (isinstance(default, str) and re.fullmatch(r"\d[\d._]*", default)):  # as in "1.0"
            return True
        if option is None or option.action or isinstance(default, int | float):
            return False
        return option.type == "str" or (option.parser == "argparse" and not option.type)

    def holds_paths(self, key: str) -> bool:
        return key == CONFIG_KEY or super().holds_paths(key)

    def default(self, key: str) -> Any:
        if key.startswith("config."):
            return self._config_values.get(key.removeprefix("config."), keys.MISSING)
        if not key.startswith("args."):
            return super().default(key)
        if keys.get(self.composed.tree, key, keys.MISSING) is None:
            return None
        option = self._option(key)
        if option and option.action in ("const", "flag") and option.dest != plain_name(key.removeprefix("args.")):
            # The name is that of a switch, such as `no_cuda`, and not of the value that it sets.
            return option.action == "const" and option.default == option.const
        return option.default if option else keys.MISSING

    def origin(self, key: str, values: Mapping[str, Any]) -> Path:
        is_drawn = key in values and values[key] != keys.get(self.composed.tree, key)
        is_own_default = not is_drawn and key not in self.composed.origins
        is_from_code = is_own_default or (self._is_stored_space and key not in self.composed.overridden)
        return Path(self.code) if key.startswith("args.") and is_from_code else super().origin(key, values)

    @cached_property
    def _is_stored_space(self) -> bool:
        """Whether a sweep wrote this space. It holds the arguments as the code got them."""
        path = self.composed.path
        sweep = {"config.yaml": path.parent, "space.yaml": path.parent.parent}.get(path.name)
        return sweep is not None and (sweep / SWEEP_MARK).exists()

    def is_made_absolute(self, key: str, text: str, values: Mapping[str, Any]) -> bool:
        if not key.startswith("args."):
            return super().is_made_absolute(key, text, values)
        return self._found_from_code(text, self.origin(key, values)) != text

    def resolve(self, values: Mapping[str, Any], paths: bool = False) -> dict[str, Any]:
        python = self.python
        return super().resolve(values, paths) | self.named | ({"python": python} if python else {})

    def recipe(self, values: Mapping[str, Any], searched: tuple[str, ...] = ()) -> Recipe:
        """A `searched` argument that is inactive is left out, unless the script requires it."""
        tree = self.resolve(values)
        for key in searched:
            if key not in values and not getattr(self._option(key), "required", False):
                keys.drop(tree, key)
        private = set(listed(tree.get("private") or []))
        for key, value in keys.flatten(tree.get("args") or {}, "args.").items():
            origin = self.origin(key, values)
            keys.put(tree, key, self._found_from_code(value, origin))
            if any(self._found_from_code(one, origin) != one for one in _relative_texts(value)):
                private.add(key)
        args = tree.get("args") or {}
        style = tree.get("args_style") or "argparse"
        if style != "equals":
            self.refuse_arguments(args, style)
        how = {"args": args, "args_style": style, "seed_arg": self._seed_arg}
        how |= {key: tree[key] for key in ("python", "env") if tree.get(key)}
        how |= {key: list(map(str, listed(tree[key]))) for key in ("command", "shared") if tree.get(key)}
        if private:
            how["private"] = sorted(private)
        if file := self._config_file:
            how["config"] = tree["config"] | {config_file.FILE: str(file)}
        pruning, idle = self.checked_pruning(tree, values)
        recipe = OwnLoopRecipe(self.named | how, pruning=pruning, idle=idle)
        if (settings := parse(PruningSettings, pruning)).on:
            self.retraining(recipe).refuse_unsupported(settings)
        return recipe

    def retraining(self, recipe: Recipe) -> ScriptRetraining:
        defaults = {name: option.default for name, option in self.options.items()}
        return ScriptRetraining(self.key, recipe.program["args"], defaults, self.can_be_seeded)

    @property
    def can_be_seeded(self) -> bool:
        return self._seed_arg is not None

    def is_open_key(self, key: str) -> bool:
        return key.startswith("pruning.train.") or super().is_open_key(key)

    def _found_from_code(self, value: Any, origin: Path) -> Any:
        """A script runs in the code's folder. An existing path that was written for another one is made absolute."""
        if isinstance(value, list):
            return [self._found_from_code(item, origin) for item in value]
        if not isinstance(value, str) or not re.search(r"[./]", value) or "\0" in value:
            return value
        if not os.path.isabs(os.path.expanduser(value)) and str(origin) == self.code:
            return value
        path = located(absolute_path(value, origin))
        return path if os.path.exists(path) and path != os.path.normpath(value) else value

    def input_paths(self, recipe: Recipe) -> Iterator[tuple[str, str]]:
        """The settings that name an existing file or folder to read, and the code's defaults that name one nearby."""
        given = recipe.flat()
        names = {plain_name(key.removeprefix("args.")) for key in given}
        replaced = {option.dest for name, option in self.options.items() if name in names}
        defaults = {f"args.{one.dest}": one.default for one in self.options.values() if one.dest not in replaced}
        nearby = {key: text for key, text in defaults.items() if isinstance(text, str) and text[:1] not in "/~"}
        in_file = {f"config.{key}": value for key, value in self._config_values.items() if isinstance(value, str)}
        for key, value in (nearby | in_file | given).items():
            for text in value if isinstance(value, list) else [value]:
                if isinstance(text, str) and text.strip("./") and self.may_name_input(key):
                    path = absolute_path(text, Path(self.code))
                    if os.path.exists(path):
                        yield key, path

    def is_fingerprinted(self, key: str, path: str) -> bool:
        """The configuration file, and the code's own folder, are compared as code. Anything may write to a cache."""
        is_cache = os.path.isdir(path) and ("/.cache" in path or path == tempfile.gettempdir())
        return key != CONFIG_KEY and not Path(self.code).is_relative_to(path) and not is_cache

    def may_write(self, key: str, path: str) -> bool:
        """A run reaches the user's own files only by an absolute or a shared path. It does not write to data files."""
        if path.lower().endswith(DATA_SUFFIXES):
            return False
        recipe = self.recipe({})
        texts = listed(recipe.flat().get(key, self.default(key))) or ()
        is_absolute = any(isinstance(text, str) and text.startswith(("/", "~")) for text in texts)
        is_absolute = is_absolute and key not in recipe.program.get("private", ())
        shared = [absolute_path(one, Path(self.code)) for one in recipe.program.get("shared", ())]
        is_shared = any(os.path.commonpath([path, one]) in (path, one) for one in shared)
        return is_absolute or is_shared or key in self.composed.search

    def may_name_input(self, key: str) -> bool:
        return key.partition(".")[0] in SECTIONS and not OUTPUT_NAME.search(key)

    def may_hold_path(self, key: str) -> bool:
        return True

    def stored(self, recipe: Recipe) -> dict[str, Any]:
        tree = self.composed.tree
        beside = {key: tree[key] for key in ("args_style", "seed_arg", "resumable") if tree.get(key)}
        own = {key: value for key, value in recipe.program.items() if key not in ("args_style", "seed_arg")}
        return own | beside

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
        return self._job(setup, settings, plan)

    def own_job(self, job: Job, settings: SweepSettings, sweep: Location, facts: Mapping[str, Any]) -> Job:
        if not isinstance(job, TaskJob):
            return job
        score = settings.objective[0].score
        plan = RunPlan(
            job.label, sweep, sweep, 0, settings.seed, False, deadline=job.deadline, score=score, facts=facts
        )
        return replace(self._job(job.setup, settings, plan), work=job)

    def rehearsal_job(self, setup: Setup, plan: CheckPlan) -> Job | None:
        if plan.level is None:
            return None
        return RehearsalJob(label="the check of the model", setup=setup, level=plan.level)

    def _job(self, setup: Setup, settings: SweepSettings, plan: RunPlan) -> OwnLoopJob:
        searched = [key for key in self.composed.search if key.partition(".")[0] in SECTIONS]
        return self.job_class(
            label=plan.label,
            setup=setup,
            pauses=plan.pauses,
            deadline=plan.deadline,
            folder=plan.folder.uri,
            seed=plan.seed,
            metrics=[one.metric for one in settings.objective],
            resumable=plan.resumes,
            cpus=settings.cpus,
            timeout_s=settings.timeout_minutes * 60,
            sweep=plan.sweep.uri,
            options=self.options,
            sources=self.watched_sources(),
            marks={key: digest(redact(keys.get(setup.program, key), key)) for key in searched},
            score=plan.score,
            patterns={one.metric: one.pattern for one in settings.objective if one.pattern},
            source=plan.facts.get("source"),
            ruler=plan.facts.get("ruler"),
            length=plan.facts["total_examples"] if "ruler" in plan.facts else None,
        )

    def watched_sources(self) -> dict[str, str]:
        """The files that every run reads anew, by their paths from the code's folder."""
        return {name: os.path.relpath(file, self.code) for name, file in self._sources.items()}

    def command_line(self, job: Job) -> str:
        assert isinstance(job, OwnLoopJob)
        folder = Location(job.folder)
        config = folder / trial_config_name(job.setup.program) if "config" in job.setup.program else ""
        invocation = Invocation.of(job.setup.program, job.seed, folder / "files", config)
        return invocation.command_line(job.setup.code, job.options, folder)

    def seed_advice(self) -> str:
        if self._seed_arg:
            return f"If the training is random, it ignores {seed_key(self._seed_arg)}."
        return "Let the script take its seed as an argument, args.seed or the one that seed_arg names."

    def output(self, run: Location, weights: str | None) -> Location | None:
        """The weights of an attached model, or else the run's trial folder, unless a file is gone or cut short.

        Its reports are deleted with its files.
        """
        sizes = (readable_record(run / RUN_FILE) or {}).get("sizes", {})
        if not ((run / "reports.jsonl").exists() and (run / "files").has_sizes(sizes)):
            return None
        if weights is None:
            return run / "files"
        return run / weights if has_weights(run, weights) else None

    def export(self, setup: Setup, plan: ExportPlan, run_job: Callable[[Job], Any]) -> dict[str, Any]:
        """There is no test score. There are the run's own files and, if it has attached one, its model."""
        output = plan.outputs[0]
        (output.parent / "files").copy_to(plan.folder / "files")
        record: dict[str, Any] = self.model_record(plan.recipe) | {"test": {}, "report": {}}
        if output.name == "files":
            return record
        needed = parse(PruningSettings, plan.recipe.pruning).on
        job = ExportWeightsJob(label=plan.label, setup=setup, weights=output.uri, folder=plan.folder.uri, needed=needed)
        return record | run_job(job)

    def model_record(self, recipe: Recipe) -> dict[str, Any]:
        return {"own_loop": self.written(recipe)}


def has_weights(run: Location, name: str) -> bool:
    from trainables.models.weights import is_whole  # it imports torch

    return is_whole(run / name)


def _relative_texts(value: Any) -> list[str]:
    """The texts in an argument's value that do not begin as an absolute path does."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and not item.startswith(("/", "~"))]


def source_marks(files: Mapping[str, Path]) -> dict[str, str]:
    """A hash for each file. That of a module or a configuration file ignores comments and layout."""
    marks = file_marks({name: file for name, file in files.items() if file.suffix == ".py"})
    for name in files.keys() - marks.keys():
        file = files[name]
        is_config = file.suffix in config_file.SUFFIXES
        content = repr(config_file.read_values(file)).encode() if is_config else file.read_bytes()
        marks[name] = hashlib.sha256(content).hexdigest()[:16]
    return marks


def trial_config_name(program: Mapping[str, Any]) -> str:
    """The name under which a run's folder keeps its configuration file."""
    return "trial_config" + Path(program["config"][config_file.FILE]).suffix
