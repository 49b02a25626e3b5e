"""From the task's fresh model to the one that trains: starting weights, freezing and adapters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from trainables.errors import SettingError
from trainables.models.lora import adapters, add_adapters, plain_name
from trainables.models.patterns import inside, matches, select
from trainables.models.state import Modes, is_dense, load_state, read_modes, resize_buffers, restore_modes
from trainables.models.weights import Weights, fingerprint, read_weights
from trainables.seeds import Purpose, derive, seed_all
from trainables.storage import Location
from trainables.task import Task
from trainables.training.settings import TrainSettings

ADAPTING_FIELDS = {"precision", "init_from", "init_skip", "freeze", "unfreeze", "lora", "lora_rank", "lora_alpha"}
"""The settings that decide which model a checkpoint of the trainable tensors belongs to."""


def fresh_model(task: Task, state: Any, settings: TrainSettings, seed: int) -> nn.Module:
    seed_all(derive(seed, Purpose.MODEL))
    model = task.model(state)
    if not isinstance(model, nn.Module):
        raise SettingError(f"{type(task).__name__}.model returned {type(model).__name__}, not an nn.Module.")
    if lazy := [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]:
        raise SettingError(f"The parameter {lazy[0]} has no shape yet. Call the model once inside model(state).")
    return model.double() if settings.precision == "fp64" else model


def starting_model(task: Task, state: Any, settings: TrainSettings, seed: int) -> tuple[nn.Module, list[str]]:
    """The model with the weights of `train.init_from`, and the names of those among them that were pruned."""
    model = fresh_model(task, state, settings, seed)
    if settings.init_from is None:
        return model, []
    weights = read_weights(Location(settings.init_from))
    skipped = set(select([*model.state_dict(), *weights.tensors], settings.init_skip, "train.init_skip"))
    load_exactly(model, weights, f"train.init_from={settings.init_from}", skipped)
    return model, [name for name in weights.facts.get("pruned", []) if name not in skipped]


def load_exactly(model: nn.Module, weights: Weights, origin: str, skipped: set[str] | None = None) -> None:
    """Load a whole model's weights, or name the first difference."""
    if weights.facts.get("base"):
        raise SettingError(f"{origin} holds only the trained part of a model. Use the sweep's best/model.safetensors.")
    skipped = skipped or set()
    given = {name: tensor for name, tensor in weights.tensors.items() if name not in skipped}
    resize_buffers(model, given, placeholders_only="init_from" in origin)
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
    if problems:
        more = f" ({len(problems) - 1} more differences)" if len(problems) > 1 else ""
        advice = " List the parts that should start fresh in train.init_skip." if "init_from" in origin else ""
        raise SettingError(f"{origin} does not fit the model: {problems[0]}{more}.{advice}")
    load_state(model, given)


@dataclass(frozen=True)
class Adapted:
    """A model ready to train. Checkpoints leave out its `frozen` tensors, which `base` fingerprints."""

    model: nn.Module
    still: list[nn.Module]
    frozen: set[str]
    base: str | None
    built_modes: Modes

    def train(self) -> None:
        self.model.train()
        for module in self.still:
            if isinstance(module, nn.RNNBase):
                # cuDNN refuses gradients through a recurrent layer in eval mode, which differs only in its dropout.
                module.dropout = 0.0
            else:
                module.training = False

    def as_built(self) -> nn.Module:
        """The model in the modes that a fresh one has, which is how its state is saved and loaded.

        Some layers change their weights with their mode, such as adapters that merge themselves in `eval()`.
        """
        restore_modes(self.built_modes)
        return self.model

    def trained_state(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.as_built().state_dict().items() if name not in self.frozen}

    def load_trained(self, tensors: Mapping[str, Tensor], base: str | None, origin: object) -> None:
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
        return Adapted(model, [], set(), None, read_modes(model))
    names = [name for name, _ in model.named_parameters(remove_duplicate=False) if not inside(name, copies)]
    chosen = set(names if settings.lora else select(names, settings.freeze, "train.freeze"))
    chosen -= set(select(sorted(chosen), settings.unfreeze, "train.unfreeze"))
    held = {id(model.get_parameter(name).requires_grad_(False)) for name in chosen}
    still = _still_modules(model, held, settings)
    if settings.lora:
        seed_all(derive(seed, Purpose.ADAPT))
        add_adapters(model, settings.lora, settings.lora_rank, settings.lora_alpha or settings.lora_rank, copies)
        # Dropout around an adapter keeps working; layers with statistics stay frozen.
        adapted = adapters(model)
        live = {id(module) for path, module in model.named_modules() if any(inside(n, [path]) for n in adapted)}
        live |= {id(model)}
        live |= {
            id(child) for m in model.modules() if id(m) in live for child in m.children() if not child.state_dict()
        }
        still = [module for module in still if id(module) not in live]
    statistics = {id(b) for m in still if isinstance(m, nn.modules.batchnorm._NormBase) for b in m.buffers()}
    state = model.state_dict(keep_vars=True)
    frozen = {name for name, tensor in state.items() if id(tensor) in held | statistics}
    base = fingerprint({plain_name(name): state[name] for name in frozen})
    return Adapted(model, still, frozen, base, read_modes(model))


def _still_modules(model: nn.Module, held: set[int], settings: TrainSettings) -> list[nn.Module]:
    """Modules with nothing left to train, and parameter-free ones inside a module that is frozen."""
    still: dict[int, nn.Module] = {}
    for path, module in model.named_modules():
        if own := [id(parameter) for parameter in module.parameters()]:
            frozen = held.issuperset(own)
        else:
            named = any(matches(path, pattern) for pattern in settings.freeze)
            frozen = named or (bool(settings.lora) and bool(module.state_dict()))
            frozen = frozen and not any(matches(path, pattern) for pattern in settings.unfreeze)
        if frozen:
            still.update((id(inner), inner) for inner in module.modules())
    return list(still.values())
