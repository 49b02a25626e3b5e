"""The jobs that train: a trial's fold, or a pruning level."""

from typing import Any

from sweeps.worker.costs import costs_of
from sweeps.worker.inputs import JobInputs
from trainables.models.weights import read_weights
from trainables.pruning.levels import Level
from trainables.pruning.measure import measure_level
from trainables.pruning.pruner import level_spec, level_weights, train_level
from trainables.storage import Location
from trainables.training.evaluation import Evaluator
from trainables.training.loop import train as run_loop
from trainables.training.precision import torch_flags
from trainables.training.ranks import Ranks
from trainables.training.rebuild import rebuild
from trainables.training.spec import Refit, RunResult


def _plain(result: RunResult) -> dict[str, Any]:
    return {name: value for name, value in vars(result).items() if name != "history"}


def train_run(
    inputs: JobInputs,
    train: dict[str, Any],
    seed: int,
    fold: int | None,
    folder: str,
    refit: dict[str, Any] | None = None,
    costs: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """`costs` says which of them the objectives need, beside those that the loop counts."""
    spec = inputs.spec(train, seed, refit=refit and Refit(**refit))
    result = run_loop(spec, inputs.data.fold(fold), Location(folder), inputs.ranks, inputs.callbacks)
    if not (costs and result.state == "complete" and result.weights and inputs.ranks.leads):
        return _plain(result)
    figures = costs_of(inputs, train, read_weights(Location(folder) / result.weights), **costs)
    return _plain(result) | {"metrics": result.metrics | figures}


def train_pruning_level(inputs: JobInputs, level: Level, folder: str) -> dict[str, Any]:
    spec, fold, location = level_spec(inputs.task, inputs.objective, level), inputs.data.fold(0), Location(folder)
    result = train_level(spec, level, fold, location, inputs.ranks, inputs.callbacks)
    if result.state != "complete" or not inputs.ranks.leads:
        return _plain(result)
    alone, weights = Ranks(device=inputs.ranks.device), level_weights(location, level)
    with torch_flags(spec.train, alone.device):
        model = rebuild(inputs.task, weights, level.key).to(alone.device)
        figures = measure_level(Evaluator(inputs.task, model, spec.train, alone, inputs.callbacks.pulse), fold, weights)
    return _plain(result) | {"layers": figures.pop("layers"), "metrics": result.metrics | figures}
