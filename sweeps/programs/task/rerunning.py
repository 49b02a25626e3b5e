"""A rerun: a trial trained on a fresh seed, for as long as the search found best, and scored once at its end."""

import dataclasses
import math
from typing import Any

from sweeps.programs.task.inputs import JobInputs
from sweeps.programs.task.jobs import TrainJob
from sweeps.results.records import Rerun
from trainables.data.held_out import has_random_rows
from trainables.data.new_rows import RerunRows
from trainables.data.parts import Part, RowPart
from trainables.errors import is_out_of_memory
from trainables.intervals import Reading, difference_of
from trainables.models.weights import Weights, decode_state, read_weights
from trainables.storage import Location
from trainables.task import Rows
from trainables.training.adapting import rebuild, starting_model
from trainables.training.evaluation import Evaluator
from trainables.training.parallel import Ranks
from trainables.training.precision import torch_flags
from trainables.training.seen_rows import has_trained_on
from trainables.training.spec import RunSpec


def score_rerun(inputs: JobInputs, job: TrainJob, spec: RunSpec, rows: RerunRows, file: Location) -> dict[str, Any]:
    """Score the trained weights on the rerun's rows. Returns the fields of the run's result that this decides."""
    assert job.rerun is not None
    objective = spec.objective.metric
    name = objective.partition("/")[0]
    wanted = [metric for metric in job.rerun.metrics if metric.partition("/")[0] == name]
    if isinstance(rows.new, RowPart) and rows.searched and _would_mislead(inputs, spec, rows.new):
        rows = dataclasses.replace(rows, new=None)
    alone = Ranks(device=inputs.ranks.device)
    weights = read_weights(file)
    rerun = Rerun(new={}, searched={}, learnt=None)
    with torch_flags(spec.train, alone.device):
        model = rebuild(inputs.task, weights, file).to(alone.device)
        evaluator = Evaluator(inputs.task, model, spec.train, alone, inputs.callbacks.pulse)
        trained = None
        for part, found, turns in ((rows.searched, rerun["searched"], 1), (rows.new, rerun["new"], rows.turns)):
            if part is None:
                continue
            if part is rows.new and rows.searched is not None:
                metrics = _stand_in_metrics(evaluator, name, part)
            else:
                metrics = evaluator.metrics(name, part)
                if not math.isfinite(loss := metrics[f"{name}/loss"]):
                    return {"state": "diverged", "reason": f"{name}/loss is {loss}"}
            if not math.isfinite(metrics.get(objective, math.nan)):
                continue
            defined = [metric for metric in wanted if math.isfinite(metrics.get(metric, math.nan))]
            readings = evaluator.readings(name, part, defined)
            # A loss may depend on the rows in a batch, so the score is that of the usual batches.
            found |= {metric: one | {"score": metrics[metric], "turns": turns} for metric, one in readings.items()}
            trained = part, readings[objective]
        if trained is None:
            return {"state": "diverged", "reason": f"{objective} is not defined on its rows", "rerun": rerun}
        model.cpu()
        rerun["learnt"] = _gain_from_training(evaluator, spec, weights, *trained)
    return {"score": (rerun["new"] or rerun["searched"])[objective]["score"], "rerun": rerun}


def _would_mislead(inputs: JobInputs, spec: RunSpec, new: RowPart) -> bool:
    """Whether the starting weights have trained on these training rows, or their dataset augments them."""
    if (start := spec.train.init_from) and has_trained_on(start, new):
        return True
    source = inputs.data.source
    is_noise_scored = isinstance(source, Rows) and source.noisy
    return not (new.plain_tensors or is_noise_scored) and has_random_rows(new.read, new.indices)


def _stand_in_metrics(evaluator: Evaluator, name: str, part: Part) -> dict[str, float]:
    """Score training rows as a validation set. Empty if they lack what only that set has, such as its answers."""
    try:
        metrics = evaluator.metrics(name, part)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return {}
    return metrics if math.isfinite(metrics[f"{name}/loss"]) else {}


def _gain_from_training(
    evaluator: Evaluator, spec: RunSpec, weights: Weights, part: Part, trained: Reading
) -> Reading | None:
    """The trained model's score less that of the model which it started as. None if that one has no score."""
    metric = spec.objective.metric
    model = starting_model(spec.task, decode_state(weights.facts["state"]), spec.train, spec.seed)[0]
    untrained = dataclasses.replace(evaluator, model=model.to(evaluator.ranks.device))
    try:
        before = untrained.readings(metric.partition("/")[0], part, [metric])[metric]
    except Exception:  # a task may rely on what its first updates set
        return None
    return difference_of(trained, before) if before["effects"] and math.isfinite(before["score"]) else None
