"""The jobs that train: a trial's fold, or a pruning level."""

from typing import Any

from sweeps.programs.task.costs import costs_of, with_early_costs
from sweeps.programs.task.inputs import JobInputs
from sweeps.programs.task.jobs import LevelJob, TrainJob
from sweeps.programs.task.rerunning import score_rerun
from sweeps.protocol import RefitPlan
from sweeps.results.retention import clear_run
from trainables.data.new_rows import rerun_rows
from trainables.data.parts import Fold
from trainables.models.weights import read_weights
from trainables.pruning.measure import measure_level
from trainables.pruning.pruner import level_spec, level_weights, train_level
from trainables.storage import Location
from trainables.training.adapting import rebuild
from trainables.training.evaluation import Evaluator, objective_reading
from trainables.training.feed import Feed
from trainables.training.loop import train as run_loop
from trainables.training.parallel import Ranks
from trainables.training.precision import torch_flags
from trainables.training.schedules import total_steps
from trainables.training.settings import TrainSettings
from trainables.training.spec import Refit, RunResult


def _plain(result: RunResult) -> dict[str, Any]:
    return {name: value for name, value in vars(result).items() if name != "history"}


def train_run(inputs: JobInputs, job: TrainJob) -> dict[str, Any]:
    """Train a fold, a refit or a rerun. A fold gets the costs that the loop does not count itself."""
    fold = inputs.data.fold(job.fold)
    length = job.refit
    rows = None
    if job.rerun and job.fold is not None:
        metric = inputs.objective.metric
        if rows := rerun_rows(inputs.task, inputs.data, job.fold, metric, job.seed, job.rerun.keeps_validation):
            length = _on_other_rows(job.rerun.length, inputs.spec(job.setup.train).train, fold, rows.fold)
            fold = rows.fold
    spec = inputs.spec(job.setup.train, job.seed, refit=length and Refit(*length))
    folder = Location(job.folder)
    if not job.resumes:
        _start_afresh(folder, inputs.ranks)
    result = run_loop(spec, fold, folder, inputs.ranks, with_early_costs(inputs, job))
    if not (result.state == "complete" and result.weights and inputs.ranks.leads):
        return _plain(result)
    if rows:
        return _plain(result) | score_rerun(inputs, job, spec, rows, folder / result.weights)
    if not job.costs:
        return _plain(result)
    figures = costs_of(inputs, job.setup.train, read_weights(folder / result.weights), job.costs, job.timed_rows)
    return _plain(result) | {"metrics": result.metrics | figures}


def _on_other_rows(length: RefitPlan, settings: TrainSettings, fold: Fold, other: Fold) -> RefitPlan:
    """Turn a length on `fold` into one on `other`. A run that `train.steps` ends keeps its updates, not its epochs."""
    if not settings.steps or other.train is fold.train:
        return length
    before, now = (Feed(one, settings, seed=0, rank=0, ranks=1, min_rows=1).steps_per_epoch for one in (fold, other))
    if total_steps(settings, before) < settings.steps:
        return length
    ratio = before / now
    return RefitPlan(length.epochs * ratio, tuple((epoch * ratio, rate) for epoch, rate in length.rates))


def _start_afresh(folder: Location, ranks: Ranks) -> None:
    """Drop the checkpoints of a run that was cut off. One that has ended keeps its result."""
    if ranks.leads and not (folder / "result.json").exists():
        clear_run(folder)
    ranks.agree(None)


def train_pruning_level(inputs: JobInputs, job: LevelJob) -> dict[str, Any]:
    """Train a level, and measure its size and its speed."""
    level = job.level
    spec = level_spec(inputs.task, inputs.objective, level)
    fold = inputs.data.fold(level.fold)
    folder = Location(job.folder)
    result = train_level(spec, level, fold, folder, inputs.ranks, inputs.callbacks)
    if result.state != "complete" or not inputs.ranks.leads:
        return _plain(result)
    alone = Ranks(device=inputs.ranks.device)
    weights = level_weights(folder, level)
    with torch_flags(spec.train, alone.device):
        model = rebuild(inputs.task, weights, level.key).to(alone.device)
        evaluator = Evaluator(inputs.task, model, spec.train, alone, inputs.callbacks.pulse)
        figures = measure_level(evaluator, fold, weights)
        reading = (
            None if result.score is None else objective_reading(evaluator, fold, spec.objective.metric, result.score)
        )
    return _plain(result) | {"layers": figures.pop("layers"), "metrics": result.metrics | figures, "reading": reading}
