"""`check_task`: what the platform relies on in a task, tried on a few updates."""

import copy
import dataclasses
import tempfile
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from trainables.checks.preflight import preflight
from trainables.data.parts import Fold, load_data
from trainables.data.settings import FoldSettings
from trainables.errors import SettingError, nearest
from trainables.fitting import fitted, read_arguments
from trainables.models.weights import encode_state, read_weights
from trainables.storage import Location
from trainables.task import Task
from trainables.training.evaluation import make_report, save_report
from trainables.training.loop import train as run_loop
from trainables.training.parallel import Ranks
from trainables.training.precision import torch_flags
from trainables.training.saved_model import check_best_model, rebuild_as_a_user
from trainables.training.spec import Callbacks, RunSpec

STEPS = 3


def data_key(task: Task) -> str:
    """Return a text that is equal for tasks whose `data` returns the same."""
    names: list[str] = [field.name for field in dataclasses.fields(task)] if dataclasses.is_dataclass(task) else []
    for name in task.data_fields or ():
        if name not in names:
            raise SettingError(f"{type(task).__name__}.data_fields names {name!r}, not a field. {nearest(name, names)}")
    used = names if task.data_fields is None else task.data_fields
    return repr((type(task).__module__, type(task).__qualname__, [(name, getattr(task, name)) for name in used]))


def check_task(task: Task, train: Mapping[str, Any] | None = None) -> None:
    """Raise `SettingError` at the first promise that the task breaks. `train` holds `train.*` settings to try it with.

    The task must be a frozen dataclass with honest `data_fields`; train repeatably; resume exactly; give the score
    again from its saved weights; and make its report.
    """
    if not (isinstance(task, Task) and dataclasses.is_dataclass(task) and task.__dataclass_params__.frozen):
        raise SettingError(f"{type(task).__name__} must subclass Task and be a @dataclass(frozen=True).")
    settings = {"batch_size": 8, **(train or {}), "epochs": None, "steps": STEPS, "val_steps": STEPS}
    spec, fold = read_arguments(task, settings, None, None, 0, 0)
    ranks = Ranks()
    _check_data_fields(task, spec, ranks)
    for note in preflight(spec, fold, ranks).notes:
        warnings.warn(note, stacklevel=2)
    with tempfile.TemporaryDirectory() as temporary:
        _check_runs(spec, fold, ranks, Location(temporary))


def _check_data_fields(task: Task, spec: RunSpec, ranks: Ranks) -> None:
    """Refuse a task whose `data` reads a field that `data_fields` leaves out."""
    data_key(task)
    if task.data_fields is None:
        return
    undeclared = {field.name for field in dataclasses.fields(task)} - set(task.data_fields)  # type: ignore[arg-type]

    def guarded(self: Task, name: str) -> Any:
        if name in undeclared:
            raise SettingError(
                f"{type(task).__name__}'s data reads the field {name!r}, which data_fields lacks. "
                "Add it, or trials will share data that should differ."
            )
        return object.__getattribute__(self, name)

    watched = copy.copy(task)
    object.__setattr__(watched, "__class__", type(type(task).__name__, (type(task),), {"__getattribute__": guarded}))
    next(load_data(watched, FoldSettings()).fold(0).sample(2).batches(2))


def _check_runs(spec: RunSpec, fold: Fold, ranks: Ranks, folder: Location) -> None:
    """Train the task straight through twice and once with a pause, then rebuild it and make its report."""
    name = type(spec.task).__name__

    def weights_after(run: str, data: Fold, callbacks: Callbacks) -> Any:
        result = run_loop(spec, data, folder / run, ranks, callbacks)
        if result.state == "diverged":
            raise SettingError(f"{name} diverges in its first updates: {result.reason}.")
        return result, result.weights and read_weights(folder / run / result.weights).tensors

    result, straight = weights_after("straight", fold, Callbacks())
    reloaded = load_data(spec.task, FoldSettings()).fold(0)
    if differing := _first_difference(straight, weights_after("again", reloaded, Callbacks())[1]):
        raise SettingError(
            f"Two runs of {name} with one seed differ in {differing}. Take all randomness from the stream's generator, "
            "or from the global generators of torch, numpy or random."
        )
    weights_after("resumed", fold, Callbacks(pauses=[1], go_on=lambda: False))
    if differing := _first_difference(straight, weights_after("resumed", fold, Callbacks())[1]):
        raise SettingError(f"A resumed run of {name} differs in {differing}. Keep what training changes in buffers.")
    best = fitted(spec, fold, folder / "straight", ranks, result)
    if "val" in fold.sets:
        model = rebuild_as_a_user(spec.task, best._weights, name).to(ranks.device)
        with torch_flags(spec.train, ranks.device):
            evaluator = dataclasses.replace(best._evaluator, model=model)
            check_best_model(evaluator, fold.sets["val"], best.score)
    save_report(make_report(best._evaluator, fold), folder / "report")


def _first_difference(first: Mapping[str, torch.Tensor], second: Mapping[str, torch.Tensor]) -> str | None:
    return next((name for name in first if not _equal(first[name], second[name])), None)


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return torch.equal(first.to_dense(), second.to_dense())
    return encode_state(first) == encode_state(second)
