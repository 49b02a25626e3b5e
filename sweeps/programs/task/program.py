"""A task as a program: its settings, and the jobs that check, train and export it."""

import ast
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from search_spaces import Space
from sweeps.config import keys
from sweeps.config.code import code_fingerprints, import_root, is_installed, walk_imports
from sweeps.config.compose import Composed
from sweeps.config.program import CheckPlan, ExportPlan, Program, RunPlan
from sweeps.config.recipes import Recipe
from sweeps.config.settings import SweepSettings
from sweeps.config.tasks import build_task, import_task, task_fields
from sweeps.programs.task.jobs import CheckJob, ExportJob, TrainJob, YardstickJob
from sweeps.protocol import Job, Setup
from sweeps.serving.model_code import refuse_secrets_in_code
from trainables.data.settings import FoldSettings
from trainables.errors import SettingError
from trainables.export.settings import DeploySettings
from trainables.identity import stored_defaults
from trainables.pruning.levels import level_training
from trainables.pruning.settings import PruningSettings
from trainables.settings import idle_message, parse
from trainables.storage import Location
from trainables.task import Task
from trainables.training.settings import DEFAULT_EPOCHS, TrainSettings

SCRIPT_KEYS = (
    "command",
    "python",
    "env",
    "config",
    "shared",
    "private",
    "script",
    "function",
    "args",
    "args_style",
    "seed_arg",
    "resumable",
    "reports_per_run",
)
INDIRECT_READS = {"asdict", "astuple", "fields", "getattr", "vars", "__dict__"}
"""Code that holds one of these may read a field without naming it."""


class TaskProgram(Program):
    """A subclass of `trainables.Task`, whose fields are the `task.*` settings."""

    key = "task"
    code_key = "task._target_"
    sections = ("task", "train")
    searchable = ("task", "train", "pruning")
    holds_model = True
    preload = ("sweeps.programs.task.runner", "torch._dynamo")  # every optimiser imports the second

    def __init__(self, composed: Composed, launch: dict[str, Any] | None = None) -> None:
        super().__init__(composed, launch)
        self._task_class: type[Task] | None = None

    @property
    def task_class(self) -> type[Task]:
        assert self._task_class is not None, "load_code comes first"
        return self._task_class

    @property
    def data_fields(self) -> Sequence[str] | None:
        return getattr(self.task_class, "data_fields", None)

    @property
    def settings_classes(self) -> dict[str, type]:
        return {
            "task": self.task_class,
            "train": TrainSettings,
            "folds": FoldSettings,
            "pruning": PruningSettings,
            "deploy": DeploySettings,
        }

    @property
    def reports_on_levels(self) -> bool:
        return self.task_class.report_levels is not Task.report_levels

    def refuse_foreign_keys(self) -> None:
        if not isinstance(self.composed.tree.get("task", {}), dict):
            raise SettingError("The space needs `task: {_target_: module.Class}`, with module.py beside it.")
        for key in self.given_keys():
            if key.partition(".")[0] in SCRIPT_KEYS:
                raise SettingError(
                    f"{key} belongs to a space with `script:`, `function:` or `command:`.",
                    key,
                    "A task's settings are task.*.",
                )

    def refuse_unsupported(self, settings: SweepSettings, space: Space) -> None:
        if any(objective.score for objective in settings.objective):
            raise SettingError(idle_message("objective.score", "a script: a task keeps the weights of its best score"))
        for name in self.task_class.scoring_fields:
            if (key := f"task.{name}") in space.keys and settings.train.strict:
                problem = (
                    f"{key} is searched, but it decides how hard the validation is, so its easiest value would win."
                )
                raise SettingError(problem, key, "Run a sweep for each value.")
        if any(objective.pattern for objective in settings.objective):
            raise SettingError(idle_message("objective.pattern", "a script: what a task prints is not read"))
        if "train.batch_size" not in space.keys and settings.workers > settings.train.batch_size:
            raise SettingError(f"workers={settings.workers} exceeds train.batch_size={settings.train.batch_size}.")

    def load_code(self, code: str, fresh: bool) -> dict[str, str]:
        self._task_class = import_task(keys.get(self.composed.tree, self.code_key), code, fresh)
        self.learn_fields(task_fields(self._task_class))
        return code_fingerprints(self._task_class)

    def refuse_saved_secrets(self) -> None:
        refuse_secrets_in_code(self.task_class)

    def code_root(self) -> str | None:
        root = import_root(self.task_class)
        if root is None or is_installed(root) or self.task_class.__module__.startswith("trainables."):
            return None
        return str(root)

    def folder_to_upload(self) -> str | None:
        return self.folder_with_module(str(keys.get(self.composed.tree, self.code_key)))

    def is_open_key(self, key: str) -> bool:
        if not key.startswith("task."):
            return super().is_open_key(key)
        is_within_field = ".".join(key.split(".")[:2]) in self.fields
        return is_within_field or self._task_class is None

    def may_name_input(self, key: str) -> bool:
        return key.startswith("task.") or super().may_name_input(key)

    def settings_help(self) -> dict[str, Any]:
        return task_fields(import_task(keys.get(self.composed.tree, self.code_key), self.code_folder()))

    def recipe(self, values: Mapping[str, Any], searched: tuple[str, ...] = ()) -> Recipe:
        tree = self.resolve(values, paths=True)
        for key in searched:
            if key not in values and self.default(key) is not keys.MISSING:
                keys.drop(tree, key)
        task = self._without_nulls("task", tree.get("task") or {})
        train = self._without_nulls("train", tree.get("train") or {})
        build_task(self.task_class, task)

        idle = {f"train.{name}": need for name, need in parse(TrainSettings, train, "train.").idle().items()}
        train = {name: value for name, value in train.items() if f"train.{name}" not in idle}
        self.refuse_idle_values(idle, values)
        pruning, idle_pruning = self.checked_pruning(tree, values)
        if (settings := parse(PruningSettings, pruning)).on:
            level_training(train, settings)
        return Recipe(task, train, pruning, idle | idle_pruning, section=self.key)

    def _without_nulls(self, section: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Drop each `null`, which restores a default, unless it is the value of a task's field that can be None."""

        def takes_none(key: str) -> bool:
            return key not in self.fields or self.fields[key].annotation not in (int, float, str, bool)

        return {
            name: value
            for name, value in values.items()
            if value is not None or (section == "task" and takes_none(f"task.{name}"))
        }

    def stored(self, recipe: Recipe) -> dict[str, Any]:
        unset = {name: value for name, value in stored_defaults(self.task_class).items() if name not in recipe.program}
        return {"task": recipe.program | unset, "train": recipe.train}

    def unread_keys(self, searched: Sequence[str]) -> list[str]:
        """The searched fields that the task's code never names."""
        kind = self.task_class
        if (root := import_root(kind)) is None:
            return []
        files, _ = walk_imports(root, kind.__module__)
        if any(base.__module__ not in files for base in kind.__mro__ if base not in Task.__mro__):
            return []  # a base class from elsewhere may read it
        nodes = [node for file in files.values() for node in ast.walk(ast.parse(file.read_bytes()))]
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        if INDIRECT_READS & (attributes | {node.id for node in nodes if isinstance(node, ast.Name)}):
            return []
        if any(isinstance(node, ast.Call) and _passes_self(node) for node in nodes):
            return []
        return [key for key in searched if key.startswith("task.") and key.split(".")[1] not in attributes]

    def can_pause(self, settings: SweepSettings) -> bool:
        return True

    def relative_length(self, recipe: Recipe, baseline: Recipe, facts: Mapping[str, Any]) -> float:
        train = parse(TrainSettings, recipe.train)
        epoch = facts["steps_per_epoch"] * train.batch_size if facts["stream"] else facts["epoch_examples"]
        steps_per_epoch = -(-epoch // train.batch_size)
        limits = []
        if train.epochs or not train.steps:
            limits.append((train.epochs or DEFAULT_EPOCHS) * epoch)
        if train.steps:
            whole_epochs, more_steps = divmod(train.steps, steps_per_epoch)
            limits.append(whole_epochs * epoch + more_steps * train.batch_size)
        return min(limits) / facts["total_examples"]

    def check_job(self, setup: Setup, plan: CheckPlan) -> Job:
        alternatives = {key: recipe.program for key, recipe in plan.alternatives.items() if key.startswith("task.")}
        return CheckJob(
            label="the first batch",
            setup=setup,
            seed=plan.seed,
            manifest=plan.manifest,
            sweep_id=plan.sweep_id,
            level=plan.level,
            alternatives=alternatives,
            metrics=plan.metrics,
            starts=plan.starts,
            checkpoint=plan.checkpoint,
        )

    def yardstick_job(self, setup: Setup) -> Job:
        return YardstickJob(label="the look at the rows", setup=setup)

    def train_job(self, setup: Setup, settings: SweepSettings, plan: RunPlan) -> Job:
        return TrainJob(
            label=plan.label,
            setup=setup,
            pauses=plan.pauses,
            deadline=plan.deadline,
            folder=plan.folder.uri,
            fold=plan.fold,
            seed=plan.seed,
            resumes=plan.resumes,
            refit=plan.refit,
            rerun=plan.rerun,
            costs=settings.cost_objectives,
            early_costs=settings.model_objectives if plan.pauses else (),
            timed_rows=settings.deploy.batch_size,
        )

    def output(self, run: Location, weights: str | None) -> Location | None:
        from trainables.models.weights import is_whole  # it imports torch

        return run / weights if weights and is_whole(run / weights) else None

    def export(self, setup: Setup, plan: ExportPlan, run_job: Callable[[Job], Any]) -> dict[str, Any]:
        job = ExportJob(
            label=plan.label,
            setup=setup,
            folds=[file.uri for file in plan.outputs],
            refit=plan.refit.uri if plan.refit else None,
            folder=plan.folder.uri,
            destination=plan.destination.uri,
        )
        return run_job(job) | self.model_record(plan.recipe)

    def debug(self, settings: SweepSettings, recipe: Recipe) -> None:
        from sweeps.programs.task.debugging import debug  # it imports torch

        debug(build_task(self.task_class, recipe.program), settings, recipe)


def _passes_self(call: ast.Call) -> bool:
    """Whether a call hands over the whole task, to a library that may then read any field."""
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    is_super = isinstance(call.func, ast.Name) and call.func.id == "super"
    return not is_super and any(isinstance(one, ast.Name) and one.id == "self" for one in arguments)
