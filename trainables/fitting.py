"""One run from Python, with no Ray and no sweep."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from trainables.data.parts import Data, Fold, Part, load_data
from trainables.data.settings import FoldSettings
from trainables.errors import SettingError
from trainables.identity import as_trained
from trainables.models.weights import Weights, decode_state, read_weights
from trainables.run_identity import claimed, under_stored_rules
from trainables.settings import Objective, parse, refuse_idle
from trainables.storage import Location
from trainables.task import Task
from trainables.training.adapting import rebuild, whole_weights
from trainables.training.evaluation import Evaluator
from trainables.training.history import Report
from trainables.training.loop import train as run_loop
from trainables.training.parallel import Ranks
from trainables.training.precision import torch_flags
from trainables.training.saved_model import check_best_model
from trainables.training.seen_rows import check_starting_weights
from trainables.training.settings import TrainSettings
from trainables.training.spec import Callbacks, RunResult, RunSpec


@dataclass(frozen=True)
class Fitted:
    """The best checkpoint of a run, as a plain model, with its `score`, its `metrics` and the run's `history`."""

    model: nn.Module = field(repr=False)
    state: Any = field(repr=False)
    score: float
    metrics: dict[str, float]
    history: list[Report] = field(repr=False)
    reason: str
    _weights: Weights = field(repr=False)
    _fold: Fold = field(repr=False)
    _evaluator: Evaluator = field(repr=False)

    @property
    def data(self) -> dict[str, Part]:
        """What `Task.report` takes."""
        return self._fold.for_report(self._evaluator.place)

    def test(self) -> dict[str, float]:
        """The metrics on the test set."""
        if "test" not in self._fold.sets:
            raise SettingError("There is no test set. Give the task's data a `test`, or set folds.test_fraction.")
        with torch_flags(self._evaluator.settings, self._evaluator.ranks.device):
            return self._evaluator.metrics("test", self._fold.sets["test"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model as safetensors, for `load_model` or `train.init_from`."""
        self._weights.write(Location(str(path)))


def fitted(spec: RunSpec, fold: Fold, folder: Location, ranks: Ranks, result: RunResult) -> Fitted:
    """Rebuild the best checkpoint of a run that has ended."""
    if result.state == "diverged" or result.weights is None or result.score is None:
        raise FloatingPointError(f"The run diverged: {result.reason}.")
    file = folder / result.weights
    with torch_flags(spec.train, ranks.device):
        weights = whole_weights(spec.task, read_weights(file), file)
        model = rebuild(spec.task, weights, file).to(ranks.device)
    evaluator = Evaluator(spec.task, model, spec.train, ranks)
    state = decode_state(weights.facts["state"])
    return Fitted(model, state, result.score, result.metrics, result.history, result.reason, weights, fold, evaluator)


def read_arguments(
    task: Task,
    train: Mapping[str, Any] | None,
    objective: Mapping[str, Any] | str | None,
    folds: Mapping[str, Any] | None,
    fold: int,
    seed: int,
    ranks: Ranks | None = None,
) -> tuple[RunSpec, Fold]:
    """Check the arguments of `fit`, and load the task's fold."""
    spec, data = read_arguments_and_data(task, train, objective, folds, fold, seed, ranks)
    return spec, data.fold(fold)


def read_arguments_and_data(
    task: Task,
    train: Mapping[str, Any] | None,
    objective: Mapping[str, Any] | str | None,
    folds: Mapping[str, Any] | None,
    fold: int,
    seed: int,
    ranks: Ranks | None = None,
) -> tuple[RunSpec, Data]:
    """Check the arguments of `fit` or `prune`, and load all of the task's data."""
    if isinstance(task, type) and issubclass(task, Task):
        raise SettingError(f"The task is the class {task.__name__}.", way_out=f"Give an instance: {task.__name__}().")
    if not isinstance(task, Task):
        raise SettingError(f"The task is a {type(task).__name__}.", way_out="Give an instance of a subclass of Task.")
    for name, number in (("fold", fold), ("seed", seed)):
        if not isinstance(number, int | np.integer):
            raise SettingError(f"{name}={number!r} is refused: it must be a whole number.", key=name)
    settings = parse(TrainSettings, _section("train", train, "{'epochs': 5}"), "train.")
    splitting = parse(FoldSettings, _section("folds", folds, "{'count': 5}"), "folds.")
    refuse_idle(settings, "train.")
    refuse_idle(splitting, "folds.")
    if not 0 <= fold < splitting.count:
        raise SettingError(f"fold={fold} does not exist with folds.count={splitting.count}.")
    ranking = _objective_section(objective)
    data = load_data(task, splitting)
    chosen = data.fold(fold)
    if not ranking and "val" not in chosen.sets:
        ranking = {"metric": "train/loss"}
    spec = RunSpec(task, settings, parse(Objective, ranking, "objective."), int(seed))
    check_starting_weights(spec, data, [fold], ranks or Ranks())
    return spec, data


def _section(name: str, values: Any, example: str) -> Mapping[str, Any]:
    """Return a section of a space as a mapping, or refuse what is none."""
    if values is not None and not isinstance(values, Mapping):
        raise SettingError(f"{name}={values!r} is refused.", key=name, way_out=f"Give a mapping, such as {example}.")
    return values or {}


def _objective_section(objective: Any) -> Mapping[str, Any]:
    """Take an objective in any form that a space takes. Of several, the first picks checkpoints."""
    if isinstance(objective, list | tuple) and objective:
        objective = objective[0]
    if isinstance(objective, str):
        return {"metric": objective}
    return _section("objective", objective, "{'metric': 'val/loss', 'mode': 'min'}")


def ranks_on(device: torch.device | str | None) -> Ranks:
    """Return this process's rank, or refuse a device that cannot hold a tensor."""
    try:
        ranks = Ranks.current(device)
        torch.empty(0, device=ranks.device)
    except (RuntimeError, AssertionError, TypeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise SettingError(f"device={device!r} cannot be used: {reason}.", key="device") from None
    return ranks


@contextlib.contextmanager
def run_folder(folder: str | os.PathLike[str] | None, ranks: Ranks) -> Any:
    """Yield the given folder, or else a temporary one."""
    if folder is not None:
        yield Location(str(folder))
    elif ranks.size > 1:
        raise SettingError("With several processes, give a folder that all of them can see.")
    else:
        with tempfile.TemporaryDirectory() as temporary:
            yield Location(temporary)


def fit(
    task: Task,
    train: Mapping[str, Any] | None = None,
    *,
    objective: Mapping[str, Any] | str | None = None,
    folds: Mapping[str, Any] | None = None,
    fold: int = 0,
    seed: int = 0,
    folder: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    on_report: Callable[[Report], Any] | None = None,
) -> Fitted:
    """Train one model. `train`, `objective` and `folds` are those sections of a space.

    With a `folder`, the same call resumes. Inside a `torch.distributed` process group, it trains with DDP.
    Raises `FloatingPointError` if the run diverges.
    """
    ranks = ranks_on(device)
    task, train, folds = under_stored_rules(folder, task, train, folds)
    spec, data = read_arguments(task, train, objective, folds, fold, seed, ranks)

    def report(reports: Sequence[Report]) -> None:
        if on_report:
            for one in reports:
                on_report(one)

    with run_folder(folder, ranks) as location:
        is_kept = folder is not None and ranks.leads
        with claimed(location, spec, folds, fold, data) if is_kept else contextlib.nullcontext():
            result = run_loop(spec, data, location, ranks, Callbacks(report), checks_export=True)
        best = fitted(spec, data, location, ranks, result)
    if "val" in data.sets and best.history[0]["epoch"] != result.best_epoch:
        with torch_flags(spec.train, ranks.device):
            check_best_model(best._evaluator, data.sets["val"], best.metrics["val/loss"])
    return best


def load_model(task: Task, path: str | os.PathLike[str]) -> nn.Module:
    """Rebuild the task's model from a checkpoint or a sweep's folder, in eval mode. No data is read."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        weights = read_weights(Location(str(path)))
        return rebuild(as_trained(task, weights.facts), weights, path)
