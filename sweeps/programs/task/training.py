"""The jobs that train: a trial's fold, or a pruning level."""

from typing import Any

from sweeps.programs.task.costs import costs_of, with_early_costs
from sweeps.programs.task.inputs import JobInputs
from sweeps.programs.task.jobs import LevelJob, TrainJob
from sweeps.programs.task.rerunning import score_rerun
from sweeps.results.retention import clear_run
from trainables.data.new_rows import rerun_rows
from trainables.models.weights import read_weights
from trainables.pruning.measure import measure_level
from trainables.pruning.pruner import level_spec, level_weights, train_level
from trainables.storage import Location
from trainables.training.adapting import rebuild
from trainables.training.evaluation import Evaluator, objective_reading
from trainables.training.loop import train as run_loop
from trainables.training.parallel import Ranks
from trainables.training.precision import torch_flags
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
            fold = rows.fold
            length = job.rerun.length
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
