"""From a weight file back to a plain model, without the data."""

from torch import nn

from trainables.models.lora import conv1d_factors, merged_state
from trainables.models.masks import Masks, masks_of
from trainables.models.surgery import replay_cuts
from trainables.models.weights import Weights, decode_state, snapshot
from trainables.task import Task
from trainables.training.adapting import adapt, fresh_model, load_exactly, starting_model
from trainables.training.settings import TrainSettings


def adapted_model(task: Task, checkpoint: Weights, origin: object) -> nn.Module:
    """Build the model as it trained, with its base and unmerged adapters, from a checkpoint of the trained tensors."""
    facts = checkpoint.facts
    settings = TrainSettings(**facts["adapting"])
    seed = facts["seed"]
    model, pruned = starting_model(task, decode_state(facts["state"]), settings, seed)
    kept = masks_of(model.state_dict(), pruned)
    adapted = adapt(task, model, settings, seed)
    adapted.load_trained(conv1d_factors(model) | checkpoint.tensors, facts["base"], origin)
    Masks(model, task.copies(model), kept)
    return model


def whole_weights(task: Task, weights: Weights, origin: object) -> Weights:
    """Complete a checkpoint of the trained tensors with its base, and merge its adapters."""
    if not weights.facts.get("base"):
        return weights
    facts = {name: fact for name, fact in weights.facts.items() if name not in ("base", "adapting")}
    return Weights(snapshot(merged_state(adapted_model(task, weights, origin))), facts)


def rebuild(task: Task, weights: Weights, origin: object) -> nn.Module:
    """Build the task's own class, in eval mode on the CPU, holding these weights."""
    weights = whole_weights(task, weights, origin)
    settings = TrainSettings(precision=weights.facts.get("precision", "fp32"), fp32_weights=False)  # the file decides
    model = fresh_model(task, decode_state(weights.facts.get("state", {})), settings, weights.facts.get("seed", 0))
    replay_cuts(model, weights.facts.get("cuts", []))
    load_exactly(model, weights, str(origin))
    return model.eval()
