"""What a model costs, for objectives and constraints. The leading rank measures it alone."""

from collections.abc import Sequence
from typing import Any

from sweeps.programs.task.inputs import JobInputs
from sweeps.programs.task.jobs import CostsJob
from trainables.export.timing import batch_of
from trainables.models.weights import Weights
from trainables.pruning.measure import latencies_ms
from trainables.training.adapting import rebuild, whole_weights
from trainables.training.diagnostics import parameter_counts
from trainables.training.evaluation import Evaluator
from trainables.training.parallel import Ranks
from trainables.training.precision import torch_flags
from trainables.training.setup import set_up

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
        found = {"parameters": parameter_counts(model)["parameters"]}
        if "bytes" in names:
            found["bytes"] = len(Weights(weights.tensors, weights.facts).to_bytes())
        if "latency_ms" in names:
            evaluator = Evaluator(inputs.task, model.to(alone.device), settings, alone, inputs.callbacks.pulse)
            batch = evaluator.place(batch_of(inputs.data.fold(0), batch_size))
            found["latency_ms"] = latencies_ms(evaluator, [model], batch, TIMING_SECONDS)[0]
    return {name: found[name] for name in names}


def untrained_costs(inputs: JobInputs, job: CostsJob) -> Any:
    """Measure the costs of a trial's model before it trains."""
    if not inputs.ranks.leads:
        return None
    spec = inputs.spec(job.setup.train, job.seed)
    alone = Ranks(device=inputs.ranks.device)
    with torch_flags(spec.train, alone.device):
        weights = set_up(spec, inputs.data.fold(0), alone).weights()
    return {"metrics": costs_of(inputs, job.setup.train, weights, job.costs, job.timed_rows)}
