"""From a weight file back to a plain model, without the data."""

from torch import nn

from trainables.pruning.masks import Masks, masks_of
from trainables.pruning.surgery import replay_cuts
from trainables.task import Task
from trainables.training.adapting import adapt, fresh_model, load_exactly, starting_model
from trainables.training.lora import merged_state
from trainables.training.settings import TrainSettings
from trainables.training.weights import Weights, decode_state, snapshot


def whole_weights(task: Task, weights: Weights, origin: object) -> Weights:
    """Complete a checkpoint of the trained tensors with its base, and merge its adapters."""
    facts = dict(weights.facts)
    if not (base := facts.pop("base", None)):
        return weights
    settings, seed = TrainSettings(**facts.pop("adapting")), facts["seed"]
    model, pruned = starting_model(task, decode_state(facts["state"]), settings, seed)
    kept = masks_of(model.state_dict(), pruned)
    adapted = adapt(task, model, settings, seed)
    adapted.load_trained(weights.tensors, base, origin)
    Masks(model, task.copies(model), kept)
    return Weights(snapshot(merged_state(model)), facts)


def rebuild(task: Task, weights: Weights, origin: object) -> nn.Module:
    """The task's own class, in eval mode on the CPU, holding these weights."""
    weights = whole_weights(task, weights, origin)
    settings = TrainSettings(precision=weights.facts.get("precision", "fp32"))
    model = fresh_model(task, decode_state(weights.facts.get("state", {})), settings, weights.facts.get("seed", 0))
    replay_cuts(model, weights.facts.get("cuts", []))
    load_exactly(model, weights, str(origin))
    return model.eval()
