"""Every level of a pruning experiment with its model, for tests and benchmarks. `trainables.prune` hands out one."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trainables.fitting import Fitted, fitted, read_arguments, run_folder
from trainables.identity import describe
from trainables.pruning.levels import Chain, Level, plan_chains
from trainables.pruning.measure import measure_level
from trainables.pruning.pruner import level_spec, level_weights, train_level
from trainables.pruning.settings import PruningSettings
from trainables.settings import parse, refuse_idle
from trainables.task import Task
from trainables.training.parallel import Ranks
from trainables.training.spec import Callbacks


@dataclass(frozen=True)
class TrainedLevel:
    """`figures` holds `sparsity`, `parameters`, `nonzeros`, `bytes`, `latency_ms` and `layers`."""

    chain: Chain
    level: Level
    fitted: Fitted
    figures: dict[str, Any]


def each_level(
    task: Task,
    train: Mapping[str, Any],
    pruning: Mapping[str, Any],
    *,
    objective: Mapping[str, Any] | None = None,
    folds: Mapping[str, Any] | None = None,
    seed: int = 0,
    folder: str | os.PathLike[str] | None = None,
) -> Iterator[TrainedLevel]:
    """Yield each level of each chain, the dense one first. With a `folder`, finished levels are not trained again."""
    ranks = Ranks.current()
    settings = parse(PruningSettings, {"preset": "imp", **pruning}, "pruning.")
    refuse_idle(settings, "pruning.")
    dense, fold = read_arguments(task, train, objective, folds, 0, seed)
    identity = describe((task, dense.objective, folds, settings.checkpoint, dense.train.init_from))
    with run_folder(folder, ranks) as location:
        for chain in plan_chains(Level(identity, seed, dict(train), source=settings.checkpoint), settings):
            for level in chain.levels:
                spec = level_spec(task, dense.objective, level)
                result = train_level(spec, level, fold, location, ranks, Callbacks())
                best = fitted(spec, fold, location / level.key, ranks, result)
                figures = measure_level(best._evaluator, fold, level_weights(location, level))
                yield TrainedLevel(chain, level, best, figures)
