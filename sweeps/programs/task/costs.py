"""What a model costs, for objectives and constraints. The leading rank measures it alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sweeps.programs.task.inputs import JobInputs
from sweeps.programs.task.jobs import CostsJob, TrainJob
from trainables.export.timing import batch_of
from trainables.models.weights import Weights
from trainables.pruning.measure import latencies_ms
from trainables.training.adapting import rebuild, whole_weights
from trainables.training.diagnostics import parameter_counts
from trainables.training.evaluation import Evaluator
from trainables.training.history import Report
from trainables.training.parallel import Ranks
from trainables.training.precision import torch_flags
from trainables.training.setup import set_up
from trainables.training.spec import Callbacks

TIMING_SECONDS = 0.1


def costs_of(
    inputs: JobInputs, train: dict[str, Any], weights: Weights, names: Sequence[str], batch_size: int
) -> dict[str, float]:
    """Measure the costs of these `names`. `bytes` is the size of the weight file that `best/` would hold."""
    settings = inputs.spec(train).train
    alone = Ranks(device=inputs.ranks.device)
    with torch_flags(settings, alone.device):
        weights = whole_weights(inputs.task, weights, "The model")
        model = rebuild(inputs.task, weights, "The model")
        found: dict[str, float] = {}
        if "bytes" in names:
            found["bytes"] = len(Weights(weights.tensors, weights.facts).to_bytes())
        if "latency_ms" in names:
            evaluator = Evaluator(inputs.task, model.to(alone.device), settings, alone, inputs.callbacks.pulse)
            batch = evaluator.place(batch_of(inputs.data.fold(0), batch_size))
            found["latency_ms"] = latencies_ms(evaluator, [model], batch, TIMING_SECONDS)[0]
    return {name: found[name] for name in names}


def untrained_costs(inputs: JobInputs, job: CostsJob) -> Any:
    """Measure the costs of a trial's model before it trains."""
    return {"metrics": _untrained(inputs, job, job.costs)} if inputs.ranks.leads else None


def with_early_costs(inputs: JobInputs, job: TrainJob) -> Callbacks:
    """Return the job's callbacks, which add its `early_costs` to every report."""
    callbacks = inputs.callbacks
    if not (job.early_costs and inputs.ranks.leads):
        return callbacks
    costs = _untrained(inputs, job, job.early_costs)

    def report(reports: Sequence[Report]) -> None:
        callbacks.report([{**one, "costs": costs} for one in reports])

    return replace(callbacks, report=report)


def _untrained(inputs: JobInputs, job: CostsJob | TrainJob, names: Sequence[str]) -> dict[str, float]:
    spec = inputs.spec(job.setup.train, job.seed)
    alone = Ranks(device=inputs.ranks.device)
    with torch_flags(spec.train, alone.device):
        setup = set_up(spec, inputs.data.fold(0), alone)
        counts = parameter_counts(setup.model)
        weights = setup.weights()
    del setup  # the model is built again to be measured
    uncounted = [name for name in names if name not in counts]
    if uncounted:
        counts |= costs_of(inputs, job.setup.train, weights, uncounted, job.timed_rows)
    return {name: counts[name] for name in names}
