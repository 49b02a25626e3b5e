"""One pruning experiment from Python, with no Ray and no sweep."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import torch
import yaml
from torch import nn

from trainables.checks.preflight import preflight
from trainables.data.parts import Fold
from trainables.errors import SettingError, nearest
from trainables.file_fingerprints import content_of, weight_file
from trainables.fitting import Fitted, fitted, ranks_on, read_arguments_and_data, run_folder
from trainables.intervals import Reading
from trainables.models.weights import Weights
from trainables.pruning.choice import LevelChoice
from trainables.pruning.levels import Chain, Level, plan_chains
from trainables.pruning.measure import measure_level
from trainables.pruning.pruner import Rehearsal, level_spec, level_weights, train_level
from trainables.pruning.settings import PruningSettings
from trainables.run_identity import claimed
from trainables.settings import idle_message, parse
from trainables.storage import Location
from trainables.task import Task
from trainables.training.evaluation import objective_reading
from trainables.training.parallel import Ranks
from trainables.training.precision import torch_flags
from trainables.training.saved_model import check_best_model
from trainables.training.seen_rows import check_checkpoint
from trainables.training.spec import Callbacks, RunResult, RunSpec


@dataclass(frozen=True)
class LevelResult:
    """A level, as in a sweep's `pruning.csv`. Level 0 is dense. One that has diverged has no score and no figures."""

    level: int
    schedule: str
    control: str
    seed: int
    state: str
    sparsity: float
    score: float | None = None
    nonzeros: int | None = None
    bytes: int | None = None
    latency_ms: float | None = None
    metrics: dict[str, float] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Pruned(Fitted):
    """The chosen level's model and score, and all `levels`. Unless it is `within_tolerance`, it is just the nearest."""

    sparsity: float
    within_tolerance: bool
    levels: list[LevelResult] = field(repr=False)


def prune(
    task: Task,
    pruning: Mapping[str, Any] | str = "imp",
    train: Mapping[str, Any] | None = None,
    *,
    checkpoint: str | os.PathLike[str] | nn.Module | Fitted | None = None,
    objective: Mapping[str, Any] | str | None = None,
    folds: Mapping[str, Any] | None = None,
    seed: int = 0,
    folder: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    on_level: Callable[[LevelResult], Any] | None = None,
) -> Pruned:
    """Train a dense model, or take the `checkpoint`, prune it, and return the sparsest level within the tolerance.

    `pruning` is a preset's name, or that section of a space. The other arguments are those of `fit`. With a `folder`,
    the same call resumes, and other pruning settings use the levels that they have in common.
    """
    ranks = ranks_on(device)
    spec, data = read_arguments_and_data(task, train, objective, folds, 0, seed, ranks)
    fold = data.fold(0)
    if "val" not in fold.sets:
        raise SettingError("Pruning needs a validation set.", way_out="Give the task's data a `val`.")
    if (folds or {}).get("count", 1) > 1:
        raise SettingError("prune trains on one split.", "folds.count", "For a cross-validation, run a sweep.")

    with run_folder(folder, ranks) as location:
        settings = _settings(pruning, _as_file(checkpoint, location, ranks))
        start = None
        if settings.checkpoint:
            check_checkpoint(spec, data, [0], settings.checkpoint)
            start = content_of(weight_file(settings.checkpoint)).sample
        chains = plan_chains(Level(str(start), spec.seed, dict(train or {}), source=settings.checkpoint), settings)
        last = chains[0].levels[-1]
        of_last = level_spec(task, spec.objective, last)
        preflight(of_last, fold, ranks, lambda: None, Rehearsal(of_last, last, fold, ranks))

        experiment = _Experiment(spec, fold, location, ranks)
        choice = LevelChoice(chains, settings, spec.objective, lambda level: experiment.readings.get(level.key))
        is_kept = folder is not None and ranks.leads
        with claimed(location, spec, folds, 0, fold) if is_kept else contextlib.nullcontext():
            levels = experiment.run(chains, choice, on_level)
        if (best := choice.best()) is None:
            raise FloatingPointError("No pruning level completed: the first of each schedule diverged.")
        model = experiment.model_of(best.level)

    with torch_flags(model._evaluator.settings, ranks.device):
        check_best_model(model._evaluator, fold.sets["val"], model.metrics["val/loss"])
    sparsity = experiment.figures[best.level.key]["sparsity"]
    return Pruned(**vars(model), sparsity=sparsity, within_tolerance=best.shortfall <= 0, levels=levels)


def _settings(pruning: Mapping[str, Any] | str, checkpoint: str | None) -> PruningSettings:
    """Check the `pruning` argument, filling in its preset's values where they take effect."""
    if not isinstance(pruning, Mapping | str):
        raise SettingError(f"pruning={pruning!r} is refused.", "pruning", "Give a preset's name, or a mapping.")
    given: dict[str, Any] = {"preset": pruning} if isinstance(pruning, str) else {"preset": "imp", **pruning}
    given |= {"checkpoint": checkpoint} if checkpoint else {}
    files = resources.files("search_spaces").joinpath("pruning").iterdir()
    presets = {file.name.removesuffix(".yaml"): file for file in files}
    if given["preset"] not in presets:
        hint = nearest(str(given["preset"]), presets)
        raise SettingError(f"pruning={given['preset']} is not a preset.", "pruning", hint)
    preset = yaml.safe_load(presets[given["preset"]].read_text(encoding="utf-8"))
    values = preset | given
    if "train" in preset and isinstance(given.get("train"), Mapping):
        values["train"] = preset["train"] | dict(given["train"])
    idle = parse(PruningSettings, values, "pruning.").idle()
    if unused := sorted(idle.keys() & given.keys()):
        raise SettingError(idle_message(f"pruning.{unused[0]}", idle[unused[0]]))
    return parse(PruningSettings, {name: value for name, value in values.items() if name not in idle}, "pruning.")


def _as_file(checkpoint: Any, folder: Location, ranks: Ranks) -> str | None:
    """Return the path of a checkpoint. A model that is given as an object is written into the folder."""
    if checkpoint is None or isinstance(checkpoint, str | os.PathLike):
        return None if checkpoint is None else os.fspath(checkpoint)
    if not isinstance(checkpoint, Fitted | nn.Module):
        way_out = "Give a path, a model, or what fit has returned."
        raise SettingError(f"checkpoint is a {type(checkpoint).__name__}.", "checkpoint", way_out)
    file = folder / "given-checkpoint.safetensors"
    if ranks.leads:
        (checkpoint._weights if isinstance(checkpoint, Fitted) else Weights(checkpoint.state_dict())).write(file)
    return ranks.agree(file.uri)


class _Experiment:
    """Trains one level after another. `readings` and `figures` are those of the complete ones, by key."""

    def __init__(self, dense: RunSpec, fold: Fold, folder: Location, ranks: Ranks) -> None:
        self._dense = dense
        self._fold = fold
        self._folder = folder
        self._ranks = ranks
        self._results: dict[str, RunResult] = {}
        self.readings: dict[str, Reading] = {}
        self.figures: dict[str, dict[str, Any]] = {}

    def run(
        self, chains: list[Chain], choice: LevelChoice, on_level: Callable[[LevelResult], Any] | None
    ) -> list[LevelResult]:
        """Train what the chains want. A level that several of them share is listed once."""
        listed = []
        for chain in chains:
            for level in chain.levels:
                has_parent = level.parent is None or level.parent.key in self.readings
                if level.key in self._results or not has_parent or level not in choice.wanted(chain):
                    continue
                listed.append(self._train(chain, level))
                if on_level:
                    on_level(listed[-1])
        return listed

    def model_of(self, level: Level) -> Fitted:
        return fitted(self._spec(level), self._fold, self._folder / level.key, self._ranks, self._results[level.key])

    def _spec(self, level: Level) -> RunSpec:
        return level_spec(self._dense.task, self._dense.objective, level)

    def _train(self, chain: Chain, level: Level) -> LevelResult:
        spec = self._spec(level)
        result = self._results[level.key] = train_level(spec, level, self._fold, self._folder, self._ranks, Callbacks())
        place = (level.number, chain.schedule, chain.control, chain.seed, result.state)
        if result.state != "complete":
            return LevelResult(*place, level.sparsity)
        model = self.model_of(level)
        with torch_flags(spec.train, self._ranks.device):
            figures = measure_level(model._evaluator, self._fold, level_weights(self._folder, level))
            reading = objective_reading(model._evaluator, self._fold, spec.objective.metric, model.score)
        self.figures[level.key] = figures
        self.readings[level.key] = reading
        sizes = {name: figures[name] for name in ("nonzeros", "bytes", "latency_ms")}
        return LevelResult(*place, figures["sparsity"], model.score, metrics=model.metrics, **sizes)
