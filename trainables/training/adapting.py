"""From the task's fresh model to the one that trains, and from a weight file back to a plain model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from trainables.data.parts import Fold
from trainables.errors import SettingError
from trainables.models.huggingface import peft_parameters
from trainables.models.lora import adapters, add_adapters, conv1d_factors, keep_master_weights, merged_state, plain_name
from trainables.models.masks import Masks, masks_of
from trainables.models.patterns import inside, matches, select
from trainables.models.state import (
    Modes,
    in_mode,
    is_dense,
    is_half,
    load_state,
    read_modes,
    resize_buffers,
    restore_modes,
    widen,
)
from trainables.models.surgery import replay_cuts
from trainables.models.weights import (
    Weights,
    decode_state,
    encode_state,
    fingerprint,
    read_weights,
    unwrapped,
)
from trainables.seeds import Purpose, derive, seed_all
from trainables.storage import Location
from trainables.task import Task
from trainables.training.settings import TrainSettings

ADAPTING_FIELDS = {
    "precision",
    "fp32_weights",
    "init_from",
    "init_skip",
    "freeze",
    "unfreeze",
    "lora",
    "lora_rank",
    "lora_alpha",
}
"""The settings that decide which model a checkpoint of the trainable tensors belongs to."""


def fit_state(task: Task, fold: Fold) -> Any:
    """Fit the task's state, and return it as JSON. Models are always built from that, so a reloaded one is the same."""
    seed_all(derive(Purpose.PREPARE))
    return encode_state(task.prepare(fold.for_prepare()))


def fresh_model(task: Task, state: Any, settings: TrainSettings, seed: int) -> nn.Module:
    """Build the task's model from a seed, in the precision in which these settings train it."""
    seed_all(derive(seed, Purpose.MODEL))
    model = task.model(state)
    if not isinstance(model, nn.Module):
        raise SettingError(f"{type(task).__name__}.model returned {type(model).__name__}, not an nn.Module.")
    if lazy := [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]:
        raise SettingError(f"The parameter {lazy[0]} has no shape yet. Call the model once inside model(state).")
    if settings.precision == "fp64":
        return model.double()
    if settings.fp32_weights and _updates_half_weights(task, model, settings):
        # A usual update is below the rounding of bf16. Layers of two types do not fit together, so all are widened.
        widen(model)
    return model


def _updates_half_weights(task: Task, model: nn.Module, settings: TrainSettings) -> bool:
    """Tell whether a parameter in half precision would train, or trail one that trains.

    Beside adapters, what trains gets master weights instead, and the base stays as it is.
    """
    half = {name: parameter for name, parameter in model.named_parameters() if is_half(parameter)}
    if not half:
        return False
    copies = task.copies(model)
    if settings.lora or peft_parameters(model):
        return any(inside(name, copies) for name in half)
    held = {id(parameter) for parameter in _parameters_to_freeze(model, settings, copies)}
    return any(inside(name, copies) or (one.requires_grad and id(one) not in held) for name, one in half.items())


def starting_model(task: Task, state: Any, settings: TrainSettings, seed: int) -> tuple[nn.Module, list[str]]:
    """Build the model with the weights of `train.init_from`. Also returns the names of those that were pruned."""
    model = fresh_model(task, state, settings, seed)
    if settings.init_from is None:
        return model, []
    origin = f"train.init_from={settings.init_from}"
    weights = _whole_model(read_weights(Location(settings.init_from)), origin)
    tensors = unwrapped(weights.tensors, model.state_dict())
    skipped = set(select([*model.state_dict(), *tensors], settings.init_skip, "train.init_skip"))
    given = {name: tensor for name, tensor in tensors.items() if name not in skipped}
    resize_buffers(model, given, placeholders_only=True)
    if difference := _difference(model, given, skipped):
        if tensors.keys() & model.state_dict().keys():
            way_out = "List the parts that should start fresh in train.init_skip."
        else:
            way_out = f"None of its names is the model's: they are like {min(tensors, default='')}. Rename them."
        raise SettingError(f"{origin} does not fit the model: {difference}.", way_out=way_out)
    load_state(model, given)
    return model, [name for name in weights.facts.get("pruned", []) if name in given]


def load_exactly(model: nn.Module, weights: Weights, origin: str) -> None:
    """Load a whole model's weights without rounding them, or name the first difference."""
    given = unwrapped(_whole_model(weights, origin).tensors, model.state_dict())
    half = [name for name, parameter in model.named_parameters() if is_half(parameter)]
    if any(name in given and not is_half(given[name]) for name in half):
        widen(model)
    resize_buffers(model, given)
    if difference := _difference(model, given):
        raise SettingError(f"{origin} does not fit the model: {difference}.")
    load_state(model, given)


def _whole_model(weights: Weights, origin: str) -> Weights:
    """Refuse a checkpoint that leaves out frozen tensors."""
    if weights.facts.get("base"):
        raise SettingError(f"{origin} holds only the trained part of a model. Use the sweep's best/model.safetensors.")
    return weights


def _difference(model: nn.Module, given: Mapping[str, Any], skipped: Collection[str] = ()) -> str | None:
    """Describe the first way in which these tensors do not fit the model, if there is one."""
    own = {name: tensor for name, tensor in model.state_dict().items() if name not in skipped}
    places = {name: tensor.data_ptr() if is_dense(tensor) else id(tensor) for name, tensor in own.items()}
    loaded = {places[name] for name in given if name in own}  # a file may hold one name of tied weights
    problems = [f"it lacks {name}" for name in own if name not in given and places[name] not in loaded]
    problems += [f"the model has no {name}" for name in given if name not in own]
    problems += [
        f"{name} is {tuple(given[name].shape)} there and {tuple(own[name].shape)} in the model"
        for name in own
        if name in given and isinstance(own[name], Tensor) and given[name].shape != own[name].shape
    ]
    if len(problems) > 1:
        return f"{problems[0]} ({len(problems) - 1} more differences)"
    return problems[0] if problems else None


@dataclass(frozen=True)
class Adapted:
    """A model ready to train. Checkpoints leave out its `frozen` tensors, which `base` fingerprints.

    The modules in `still` stay in eval mode while the others train.
    """

    model: nn.Module
    still: list[nn.Module]
    frozen: set[str]
    base: str | None
    built_modes: Modes

    def train(self) -> None:
        """Put the model in the modes in which it trains."""
        self.model.train()
        for module in self.still:
            if isinstance(module, nn.RNNBase):
                # cuDNN refuses gradients through a recurrent layer in eval mode, which differs only in its dropout.
                module.dropout = 0.0
            else:
                module.training = False

    def as_built(self) -> nn.Module:
        """Put the model in the modes that a fresh one has, which is how its state is saved and loaded.

        Some layers change their weights with their mode, such as adapters that merge themselves in `eval()`.
        """
        restore_modes(self.built_modes)
        return self.model

    def trained_state(self) -> dict[str, Tensor]:
        """Return the state dict without the frozen tensors."""
        return {name: tensor for name, tensor in self.as_built().state_dict().items() if name not in self.frozen}

    def load_trained(self, tensors: Mapping[str, Tensor], base: str | None, origin: object) -> None:
        """Load what `trained_state` gave, if it was trained on this base."""
        if base != self.base:
            raise SettingError(
                f"{origin} was trained on a different base model (fingerprint {base}, now {self.base}). "
                "Give it the same starting weights and the same freeze and LoRA settings."
            )
        resize_buffers(self.model, tensors)
        if differing := tensors.keys() ^ self.trained_state().keys():
            raise SettingError(f"{origin} does not fit the model: only one of them has {min(differing)}.")
        load_state(self.model, tensors)


def adapt(task: Task, model: nn.Module, settings: TrainSettings, seed: int) -> Adapted:
    """Freeze the model and add adapters, in place."""
    copies = task.copies(model)
    for name in copies:
        model.get_submodule(name).requires_grad_(False)
    if not (settings.freeze or settings.lora):
        if settings.fp32_weights:
            keep_master_weights(model)
        return Adapted(model, [], set(), None, read_modes(model))

    held = set()
    for parameter in _parameters_to_freeze(model, settings, copies):
        parameter.requires_grad_(False)
        held.add(id(parameter))
    still = _frozen_modules(model, held, settings)
    if settings.lora:
        seed_all(derive(seed, Purpose.ADAPT))
        alpha = settings.lora_alpha or settings.lora_rank
        add_adapters(model, settings.lora, settings.lora_rank, alpha, copies, settings.fp32_weights)
        live = _modules_around_adapters(model)
        still = [module for module in still if id(module) not in live]
    if settings.fp32_weights:
        keep_master_weights(model)
    if not settings.frozen_eval:
        # Dropout and recomputation also hang on the mode, and go on in frozen parts.
        still = [module for module in still if _keeps_statistics(module)]

    norms = [module for module in still if isinstance(module, nn.modules.batchnorm._NormBase)]
    held |= {id(buffer) for norm in norms for buffer in norm.buffers()}
    state = model.state_dict(keep_vars=True)
    frozen = {name for name, tensor in state.items() if id(tensor) in held}
    base = fingerprint({plain_name(name): state[name] for name in frozen})
    return Adapted(model, still, frozen, base, read_modes(model))


def frozen_modules(task: Task, model: nn.Module, settings: TrainSettings) -> list[nn.Module]:
    """Return the modules that `train.freeze` or `train.lora` would freeze, without freezing them."""
    held = _parameters_to_freeze(model, settings, task.copies(model))
    return _frozen_modules(model, set(map(id, held)), settings)


def _parameters_to_freeze(model: nn.Module, settings: TrainSettings, copies: Collection[str]) -> list[nn.Parameter]:
    """Return the parameters that `train.freeze` or `train.lora` freezes, less those of `train.unfreeze`."""
    if not (settings.freeze or settings.lora):
        return []
    names = [name for name, _ in model.named_parameters(remove_duplicate=False) if not inside(name, copies)]
    if not settings.lora:
        names = select(names, settings.freeze, "train.freeze")
    spared = set(select(sorted(names), settings.unfreeze, "train.unfreeze"))
    return [model.get_parameter(name) for name in names if name not in spared]


def _frozen_modules(model: nn.Module, held: set[int], settings: TrainSettings) -> list[nn.Module]:
    """Return the modules with nothing left to train, and the parameter-free ones inside a module that is frozen."""
    found: dict[int, nn.Module] = {}
    for path, module in model.named_modules():
        if own := [id(parameter) for parameter in module.parameters()]:
            is_frozen = held.issuperset(own)
        else:
            is_named = any(matches(path, pattern) for pattern in settings.freeze)
            is_spared = any(matches(path, pattern) for pattern in settings.unfreeze)
            is_frozen = (is_named or bool(settings.lora and module.state_dict())) and not is_spared
        if is_frozen:
            found.update((id(inner), inner) for inner in module.modules())
    return list(found.values())


def _modules_around_adapters(model: nn.Module) -> set[int]:
    """Return the ids of the modules that hold an adapter, and of their children without any state, such as dropout."""
    adapted = adapters(model)
    holders = [module for path, module in model.named_modules() if any(inside(name, [path]) for name in adapted)]
    holders.append(model)
    stateless = [child for holder in holders for child in holder.children() if not child.state_dict()]
    return {id(module) for module in holders + stateless}


def _keeps_statistics(module: nn.Module) -> bool:
    """Tell whether the module itself saves real numbers in buffers, as a norm does with its running mean."""
    return any(
        buffer.is_floating_point() and name not in module._non_persistent_buffers_set
        for name, buffer in module.named_buffers(recurse=False)
    )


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
    return Weights(merged_state(adapted_model(task, weights, origin)), facts)


def rebuild(task: Task, weights: Weights, origin: object) -> nn.Module:
    """Build the task's own class, in eval mode on the CPU, holding these weights."""
    weights = whole_weights(task, weights, origin)
    settings = TrainSettings(precision=weights.facts.get("precision", "fp32"), fp32_weights=False)  # the file decides
    model = fresh_model(task, decode_state(weights.facts.get("state", {})), settings, weights.facts.get("seed", 0))
    replay_cuts(model, weights.facts.get("cuts", []))
    if weights.facts.get("sharded"):  # the model then lives in its mapped file, and is no second copy
        for name, parameter in model.named_parameters():
            saved = weights.tensors.get(name)
            if saved is not None and (saved.shape, saved.dtype) == (parameter.shape, parameter.dtype):
                parameter.data = saved
    load_exactly(model, weights, str(origin))
    return in_mode(model)
