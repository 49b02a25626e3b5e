"""What a sweep needs from whatever it runs. The kinds of program are in `sweeps.programs`."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from importlib.machinery import PathFinder
from typing import Any, ClassVar, Literal

from search_spaces import Space
from sweeps.config import environment, keys
from sweeps.config.cells import saved_variables
from sweeps.config.compose import absolute_path
from sweeps.config.recipes import PATH_KEYS, Recipe, Template
from sweeps.config.settings import SweepSettings
from sweeps.config.words import as_typed
from sweeps.protocol import Job, RefitPlan, RerunPlan, Setup
from sweeps.redaction import Secrets
from trainables.errors import SettingError, is_same_name
from trainables.pruning.levels import Chain, Level, Retraining, plan_chains
from trainables.pruning.settings import PruningSettings
from trainables.settings import parse
from trainables.storage import Location

MODEL_KEYS = ("task", "train", "pruning", "folds", "deploy", "refit")
"""The settings that only mean something if the sweep holds the model."""
SHOWN_KEYS = ("name", "results", "code", "objective", "tracking.experiment", "description")
"""The settings that are text, and by which a sweep is found and read."""


@dataclass(frozen=True)
class CheckPlan:
    """What to try before the search. `alternatives` has, by searched key, the baseline with another value of it.

    `metrics` rank the trials. `starts` are the searched values of `train.init_from`, and `checkpoint` is pruned.
    """

    seed: int
    manifest: str
    sweep_id: str
    level: Level | None
    alternatives: dict[str, Recipe]
    metrics: tuple[str, ...]
    starts: tuple[str, ...]
    checkpoint: str | None


@dataclass(frozen=True)
class RunPlan:
    """One run to train: a fold of a trial or, if `fold` is None, its refit on all rows.

    Unless it `resumes`, a run that was cut off starts afresh. `score` is `objective.score` as this sweep has it.
    `facts` are what is known of the baseline.
    """

    label: str
    sweep: Location
    folder: Location
    fold: int | None
    seed: int
    resumes: bool
    refit: RefitPlan | None = None
    rerun: RerunPlan | None = None
    pauses: tuple[int, ...] = ()
    deadline: float | None = None
    score: Literal["best", "last"] | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ExportPlan:
    """A trial to export into `folder`, which is then moved to `destination`. `outputs` has one for each fold."""

    label: str
    recipe: Recipe
    outputs: list[Location]
    refit: Location | None
    folder: Location
    destination: Location


class Program(Template, ABC):
    """A space's training code: its files, its settings, and how it is checked, run and exported."""

    key: ClassVar[str]
    """The setting that makes a space of this kind."""
    code_key: ClassVar[str]
    """The setting that names the code."""
    sections: ClassVar[tuple[str, ...]]
    """The settings that say what is trained, and how."""
    searchable: ClassVar[tuple[str, ...]]
    """The sections whose keys can be searched."""
    holds_model: ClassVar[bool] = False
    """Whether the sweep builds the model and has the data, which a test score, folds and a model's costs all need."""
    model_keys: ClassVar[tuple[str, ...]] = ()
    """Those of `MODEL_KEYS` that it takes all the same, since it can be handed the model. See `own_job`."""
    preload: ClassVar[tuple[str, ...]] = ()
    """The slow imports of its jobs, which a slot makes while it starts."""
    secrets_in_code: Sequence[str] = ()
    """The keys that are written out in the code, once that is loaded."""

    # Its files

    def code_folder(self) -> str:
        """Where the code is looked for first: `code`, or else beside the space that names it."""
        composed = self.composed
        if code := composed.typed.get("code") or composed.tree.get("code"):
            return absolute_path(str(code), composed.origins["code"])
        return str(composed.origins.get(self.code_key, composed.path.parent))

    @abstractmethod
    def load_code(self, code: str, fresh: bool) -> dict[str, str]:
        """Read the code in the folder `code`, and learn its settings. Returns a hash for each of its modules."""

    def refuse_saved_secrets(self) -> None:
        """Refuse a secret in the loaded code, if that code is saved with the results."""

    def code_root(self) -> str | None:
        """The folder that other nodes need, once the code is loaded. None if the code is installed."""
        return None

    def folder_to_upload(self) -> str | None:
        """Like `code_root`, but without loading code whose libraries may exist on the cluster alone."""
        return None

    def folder_with_module(self, target: str) -> str | None:
        """The folder from which `module.name` would be imported, unless it is installed."""
        top = target.replace(":", ".").partition(".")[0]
        if top == "trainables":
            return None
        return next((one for one in (self.code_folder(), os.getcwd()) if PathFinder.find_spec(top, [one])), None)

    def may_name_input(self, key: str) -> bool:
        """Whether a path in this setting would be read, as far as that is known before the code is loaded."""
        return key in PATH_KEYS - {"results", "code"}

    def may_hold_path(self, key: str) -> bool:
        return self.holds_paths(key)

    def input_paths(self, recipe: Recipe) -> Iterator[tuple[str, str]]:
        """Each path that the recipe names, with its key."""
        for key, value in recipe.flat().items():
            if self.holds_paths(key) and value is not None:
                yield from ((key, path) for path in (value if isinstance(value, list) else [value]))

    def is_fingerprinted(self, key: str, path: str) -> bool:
        """Whether a change of this input makes the sweep another one."""
        return key != "pruning.checkpoint"

    def may_write(self, key: str, path: str) -> bool:
        """Whether the runs themselves may change this input, as they may a cache."""
        return False

    # Its settings

    def given_keys(self) -> list[str]:
        """The keys that the space sets or searches."""
        values = keys.flatten(self.composed.tree)
        return [key for key, value in values.items() if value not in (None, {})] + list(self.composed.search)

    def refuse_foreign_keys(self) -> None:
        """Refuse the settings of other kinds of program. This comes before the code is loaded."""
        if self.holds_model:
            return
        for key in self.given_keys():
            is_foreign = key.partition(".")[0] in set(MODEL_KEYS) - set(self.model_keys)
            if is_foreign and str(keys.get(self.composed.tree, key)) not in ("none", "False"):
                raise SettingError(
                    f"{key} is for tasks, whose model, data and loop the sweep holds itself (see docs/tasks.md).",
                    key,
                    f"A {self.key} has its own loop, and takes its settings as {self.searchable[0]}.NAME.",
                )

    def refuse_keys_without_section(self) -> None:
        """Answer a word such as `lr=0.1` with the key that it stands for, such as `train.lr` or `args.lr`."""
        composed = self.composed
        own_sections = {*SweepSettings.model_fields, *self.sections}
        for key in sorted(composed.overridden) + list(composed.search):
            section = key.partition(".")[0]
            if section == "slurm":
                raise SettingError(f"{key} is a setting of `sweeps submit`, which runs the sweep as a Slurm job.", key)
            if section not in own_sections and (meant := self._key_meant_by(key)):
                value = composed.typed.get(key, keys.get(composed.tree, key))
                word = f"{meant}=..." if isinstance(value, dict | list | None) else as_typed([f"{meant}={value}"])
                raise SettingError(f"{key} is not a setting.", key, f"Did you mean {meant!r}? Write: {word}")

    def _key_meant_by(self, key: str) -> str | None:
        """Find the setting that a key without its section stands for. The program's own come first."""
        known = [*self.composed.search, *self.given_keys(), *sorted(self.fields, key=len)]
        is_misspelt = get_close_matches(key.partition(".")[0], SweepSettings.model_fields, cutoff=0.75)
        if not is_misspelt:
            with contextlib.suppress(SettingError):  # its code may not load on this machine
                known += self.settings_help()
        for other in known:
            is_own = other.partition(".")[0] in self.searchable and not other.startswith("pruning.train.")
            if is_own and is_same_name(key, other):
                return other
        return f"args.{key}" if "args" in self.searchable and not is_misspelt else None

    def secrets(self) -> Secrets:
        """What the settings hold, or take from the environment, that must not be shown."""
        written = keys.flatten(self.composed.tree)
        for key, searched in self.composed.search.items():
            written[key] = [written.get(key), searched]
        in_cells = saved_variables(keys.get(self.composed.tree, self.code_key))
        written["cells"] = list(map(environment.reference, in_cells))
        found = environment.secrets_of(written, lambda key: key in SHOWN_KEYS or key.startswith("objective."))
        return Secrets(found.credentials.union(self.secrets_in_code), found.private)

    def refuse_unsupported(self, settings: SweepSettings, space: Space) -> None:
        """Refuse the sweep's settings that this program cannot run under."""

    def settings_help(self) -> dict[str, Any]:
        """Pydantic's description of each of the program's own settings, by key, for `--help`."""
        return {}

    @abstractmethod
    def recipe(self, values: Mapping[str, Any], searched: tuple[str, ...] = ()) -> Recipe:
        """The checked settings of a trial with these `values`. A `searched` key that is not among them is inactive."""

    def checked_pruning(
        self, tree: Mapping[str, Any], values: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """A resolved tree's `pruning.*` values that take effect, and what each of the others would need."""
        pruning = {name: value for name, value in (tree.get("pruning") or {}).items() if value is not None}
        idle = {f"pruning.{name}": need for name, need in parse(PruningSettings, pruning, "pruning.").idle().items()}
        self.refuse_idle_values(idle, values)
        return {name: value for name, value in pruning.items() if f"pruning.{name}" not in idle}, idle

    def refuse_idle_values(self, idle: Mapping[str, str], values: Mapping[str, Any]) -> None:
        """Refuse a searched value that would have no effect."""
        for key, need in idle.items():
            if key in values and values[key] != self.default(key):
                raise SettingError(f"{key} would have no effect: it needs {need}.", key, "Give its range a `when`.")

    @abstractmethod
    def stored(self, recipe: Recipe) -> dict[str, Any]:
        """The part of a space that says what this recipe trains. Only `written` may put it into a file."""

    def written(self, recipe: Recipe) -> dict[str, Any]:
        """`stored`, with references for what comes from the environment, and without secrets."""
        return environment.storable(self.stored(recipe), recipe.references)

    def model_record(self, recipe: Recipe) -> dict[str, Any]:
        """What an export's record needs to build the model's task again.

        `marks` show whether the environment still has the values that the model trained with. A path has none, since
        it differs between machines.
        """
        marks = {}
        for key, written in recipe.references.items():
            value = keys.get(self.stored(recipe), key)
            is_path = self.holds_paths(key) or (isinstance(value, str) and os.sep in value and os.path.exists(value))
            if key.startswith(f"{self.key}.") and not is_path:
                marks[key] = environment.mark(key, written, value)
        return {self.key: self.written(recipe)[self.key]} | ({"marks": marks} if marks else {})

    def unread_keys(self, searched: Sequence[str]) -> list[str]:
        """The searched keys that are known, without any training, to have no effect."""
        return []

    @property
    def data_fields(self) -> Sequence[str] | None:
        """The settings that the data depends on, or None if it may depend on all."""
        return None

    @property
    def settings_classes(self) -> dict[str, type]:
        """By section: the classes whose defaults decide what it trains, once the code is loaded."""
        return {}

    @property
    def reports_on_levels(self) -> bool:
        """Whether its report reads the weights of every pruning level."""
        return False

    # Running it

    def can_pause(self, settings: SweepSettings) -> bool:
        """Whether a run that was halted can go on from where it was."""
        return False

    def relative_length(self, recipe: Recipe, baseline: Recipe, facts: Mapping[str, Any]) -> float:
        """How long a run of `recipe` is, in runs of the baseline. `facts` are what the check job found."""
        return 1.0

    def check_job(self, setup: Setup, plan: CheckPlan) -> Job | None:
        """The job that tries the baseline briefly. If there is none, the baseline first runs alone to its end."""
        return None

    def rehearsal_job(self, setup: Setup, plan: CheckPlan) -> Job | None:
        """For a program without a `check_job`: the job that tries `plan.level` before the search."""
        return None

    def chains(self, dense: Level, recipe: Recipe) -> list[Chain]:
        """The chains of levels that the recipe's pruning makes of this dense one."""
        return plan_chains(dense, parse(PruningSettings, recipe.pruning), self.retraining(recipe))

    def retraining(self, recipe: Recipe) -> Retraining:
        """How the recipe trains after a cut."""
        return Retraining()

    def yardstick_job(self, setup: Setup) -> Job | None:
        """The job whose result is a `Yardstick`. There is none unless the sweep holds the rows."""
        return None

    @abstractmethod
    def train_job(self, setup: Setup, settings: SweepSettings, plan: RunPlan) -> Job:
        """The job that trains one run. Its result is a `RunRecord`."""

    def own_job(self, job: Job, settings: SweepSettings, sweep: Location, facts: Mapping[str, Any]) -> Job:
        """The job by which this program does what a stage asks of its model, such as a pruning level or an export.

        A stage states that as a task's job, which says what is wanted. Any other job is returned as it is.
        """
        return job

    def command_line(self, job: Job) -> str:
        """What a person would type to do what this job does, without secrets. Empty if there is no such thing."""
        return ""

    def seed_advice(self) -> str | None:
        """What to do if reruns gave one score on every seed. None if the sweep itself seeds all that is random."""
        return None

    @abstractmethod
    def output(self, run: Location, weights: str | None) -> Location | None:
        """What a complete run has left in its folder for the export, or None if that is gone or damaged."""

    @abstractmethod
    def export(self, setup: Setup, plan: ExportPlan, run_job: Callable[[Job], Any]) -> dict[str, Any]:
        """Fill `plan.folder` with what the user takes away. Returns the program's part of its record."""

    def debug(self, settings: SweepSettings, recipe: Recipe) -> None:
        """Train the baseline briefly in this process."""
        raise SettingError("debug=true is for tasks and scripts. Call the function itself.")
