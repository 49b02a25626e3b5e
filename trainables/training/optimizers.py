"""Building the optimiser and its groups, and stepping it quickly."""

import inspect
import math
import pkgutil
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from trainables.errors import SettingError
from trainables.models.lora import plain_name
from trainables.models.patterns import matches, select
from trainables.models.shards import shard_like
from trainables.task import Task
from trainables.training.settings import TrainSettings


def build_optimizer(task: Task, model: nn.Module, settings: TrainSettings, dense_lr: float) -> Optimizer:
    """Build `train.optimizer` over the parameters that train, with a fused kernel where that is safe.

    A group's own `lr` keeps its ratio to `dense_lr`, so a pruning level at a lower rate lowers it too.
    """
    groups = _groups(task, model, settings, dense_lr)
    fused = all(_can_fuse(parameter) for group in groups for parameter in group["params"])
    if isinstance(settings.optimizer, dict):
        return _own_optimizer(groups, settings, dict(settings.optimizer))
    if settings.optimizer != "sgd":
        kind = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
        betas = (settings.beta1, settings.beta2)
        return kind(groups, settings.lr, betas, settings.eps, weight_decay=settings.weight_decay, fused=fused)
    optimizer = torch.optim.SGD(groups, settings.lr, settings.momentum, weight_decay=settings.weight_decay, fused=fused)
    for group in optimizer.param_groups:
        if not group["momentum"]:
            continue
        for parameter in group["params"]:
            # The fused kernel leaves this buffer uninitialised if the first update is skipped.
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _can_fuse(parameter: torch.Tensor) -> bool:
    """Tell whether a fused kernel may update this parameter.

    Such kernels walk through a parameter and its moments by address, and are silently wrong for a slice with gaps.
    """
    return parameter.is_floating_point() and parameter.stride() == moment_strides(parameter)


def moment_strides(parameter: torch.Tensor) -> tuple[int, ...]:
    return parameter.stride() if parameter.is_contiguous() else torch.empty_like(parameter).stride()


def _own_optimizer(groups: list[dict[str, Any]], settings: TrainSettings, arguments: dict[str, Any]) -> Optimizer:
    """Build the optimiser that `_target_` names."""
    target = arguments.pop("_target_")
    if _decays(settings):
        arguments["weight_decay"] = settings.weight_decay
    try:
        kind = pkgutil.resolve_name(target)
        if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
            raise TypeError("it is not a torch.optim.Optimizer")
        optimizer = kind(groups, **{"lr": settings.lr, **arguments})
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise TypeError("its step needs a closure. For such an optimiser, bring your own loop with `script:`")
        return optimizer
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise SettingError(f"train.optimizer._target_={target} cannot be built: {error}.") from None


def _groups(task: Task, model: nn.Module, settings: TrainSettings, dense_lr: float) -> list[dict[str, Any]]:
    """Group the parameters that train by the task's `param_groups` and by `train.lr_scales`."""
    trainable = {plain_name(name): weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not trainable:
        raise SettingError("The model has no parameter left to train. Check train.freeze and train.unfreeze.")
    if sparse := [name for name, parameter in trainable.items() if parameter.layout != torch.strided]:
        raise SettingError(f"The parameter {sparse[0]} is sparse. Train its values, and keep its indices in a buffer.")
    select(trainable, list(settings.lr_scales), "train.lr_scales")
    own = [dict(group) for group in task.param_groups(model)]
    owner = {
        id(parameter): index for index, group in enumerate(own) for parameter in _members(group.pop("params"), model)
    }
    groups: dict[tuple[int | None, float], dict[str, Any]] = {}
    for name, parameter in trainable.items():
        index = owner.get(id(parameter))
        scale = math.prod(factor for pattern, factor in settings.lr_scales.items() if matches(name, pattern))
        if (index, scale) not in groups:
            options = {} if index is None else dict(own[index])
            # A group's own `lr` is its peak, and follows the schedule like the others.
            scale_of_group = options.get("lr_scale", 1.0) * options.get("lr", dense_lr) / dense_lr
            options["lr_scale"] = scale * scale_of_group
            if "weight_decay" not in options and not (isinstance(settings.optimizer, dict) and not _decays(settings)):
                options.setdefault("weight_decay_scale", 1.0)
            groups[index, scale] = {**options, "params": []}
        groups[index, scale]["params"].append(parameter)
    return list(groups.values())


def _members(given: Any, model: nn.Module) -> list[torch.Tensor]:
    """Return a group's parameters, from any of the forms that torch takes."""
    items = [given] if isinstance(given, torch.Tensor) else list(given)
    members = [item[1] if isinstance(item, tuple) else item for item in items]
    if not set(map(id, members)) <= set(map(id, model.parameters())):
        raise SettingError("The task's param_groups holds a tensor that is not among model.parameters().")
    return members


def _decays(settings: TrainSettings) -> bool:
    return settings.given("weight_decay") or settings.given("weight_decay_end")


def load_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Load an optimiser's state as it was saved. Torch alone would cast its tensors, and garble text and arrays."""
    if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
        optimizer.load_state_dict(saved)
        return
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    parameters = dict(zip(numbers, (one for group in optimizer.param_groups for one in group["params"]), strict=False))
    states = dict(saved["state"])
    kept = {}
    for number in states.keys() & parameters.keys():
        if isinstance(state := states[number], dict):
            state = {key: shard_like(value, parameters[number]) for key, value in state.items()}
            kept[number] = {key: value for key, value in state.items() if _is_garbled(key, value, parameters[number])}
            states[number] = state | dict.fromkeys(kept[number])
    optimizer.load_state_dict(saved | {"state": states})
    for number, entries in kept.items():
        parameter = parameters[number]
        for key, value in entries.items():
            optimizer.state[parameter][key] = value.to(parameter.device) if torch.is_tensor(value) else value


def _is_garbled(key: Any, value: Any, parameter: torch.Tensor) -> bool:
    if isinstance(value, torch.Tensor):
        return key != "step" and value.dtype != parameter.dtype
    return isinstance(value, str | np.ndarray)


def set_rates(optimizer: Optimizer, rate: float, weight_decay: float) -> None:
    """Give each group its share of this update's learning rate and weight decay."""
    for group in optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"]
        if "weight_decay_scale" in group:
            group["weight_decay"] = weight_decay * group["weight_decay_scale"]


def set_momentum(optimizer: Optimizer, momentum: float) -> None:
    """Set each group's momentum, or Adam's first beta, where the optimiser has one."""
    for group in optimizer.param_groups:
        if "betas" in group:
            group["betas"] = (momentum, *group["betas"][1:])
        elif "momentum" in group:
            group["momentum"] = momentum


def switch_to_amsgrad(optimizer: Optimizer) -> None:
    """Carry on with the same moments; the running maximum starts from the present one."""
    for group in optimizer.param_groups:
        if not group["amsgrad"]:
            group["amsgrad"] = True
            for state in filter(None, map(optimizer.state.get, group["params"])):
                state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()


class QuickStep:
    """Does what `optimizer.step()` does, and calls just that whenever anything is unusual.

    On a small model `step()` spends more time sorting tensors into lists than updating them. The lists never change,
    so they are kept, and given straight to Adam's fused kernel. That kernel is private to torch, so the tests compare
    the result with `step()` bit for bit. benchmarks/loop.py measures the gain.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._kernel = {Adam: torch._fused_adam_, AdamW: torch._fused_adamw_}.get(type(optimizer))
        self._state: Any = None
        self._counts: Any = None
        self._groups: list[tuple[dict[str, Any], list[Any], list[Any], list[Any]]] = []

    def __call__(self, every_gradient: bool) -> None:
        # Loading a checkpoint replaces the state, and with it the tensors in the lists.
        usual = every_gradient and self._state is self.optimizer.state
        if not usual or any(group["amsgrad"] for group, *_ in self._groups):
            self.optimizer.step()
            if every_gradient and not usual:
                self._keep_lists()
            return
        self._counts += 1
        for group, means, squares, steps in self._groups:
            with torch.no_grad():
                self._kernel(  # type: ignore[misc]
                    group["params"],
                    [parameter.grad for parameter in group["params"]],
                    means,
                    squares,
                    [],
                    steps,
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=group["maximize"],
                )

    def _keep_lists(self) -> None:
        groups = self.optimizer.param_groups
        state = self.optimizer.state
        if self._kernel is None or not all(map(self._is_plain, groups)):
            return
        # Every parameter's step count becomes a view of one array, so that one addition advances them all.
        parameters = [parameter for group in groups for parameter in group["params"]]
        counts = torch.stack([state[parameter]["step"] for parameter in parameters])
        for parameter, count in zip(parameters, counts, strict=True):
            state[parameter]["step"] = count
        self._counts = counts.numpy()
        names = ("exp_avg", "exp_avg_sq", "step")
        self._groups = [(g, *([state[p][name] for p in g["params"]] for name in names)) for g in groups]  # type: ignore[misc]
        self._state = state

    def _is_plain(self, group: dict[str, Any]) -> bool:
        kinds = {(parameter.dtype, parameter.device) for parameter in group["params"]}
        own_decay = group["decoupled_weight_decay"] == isinstance(self.optimizer, AdamW)
        return bool(group["fused"]) and own_decay and len(kinds) == 1 and group["params"][0].is_cpu
