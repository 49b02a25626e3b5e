"""Which calls of a module use the attached model or a copy of it, and which of those validate."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainables.checks.files import brief
from trainables.errors import SettingError
from trainables.models.state import copy_model, is_dense
from trainables.models.weights import unwrapped

NOT_PLAIN = "its weights are no ordinary parameters, as when they are sharded or quantised"
GLANCED_TENSORS = 6
GLANCED_VALUES = 256


class Place(NamedTuple):
    """A module's place: the attached model or a whole copy of it, and the path within that."""

    model: nn.Module
    path: str


class Family:
    """The attached model, its parts that hold parameters, and its copies, such as a moving average.

    A copy is any other instance of its class with parameters of the same shapes.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.trains_in_eval_mode = False
        self.is_compiled = any("_orig_mod" in part._modules for part in model.modules())
        self.parts = {path: part for path, part in model.named_modules() if next(part.parameters(), None) is not None}
        self.shapes = shapes_of(model.state_dict()) if is_plain(model) else {}
        self._paths = {id(part): path for path, part in self.parts.items()}
        self._others: dict[int, tuple[nn.Module, Place | None]] = {}  # holding each keeps its id from being reused
        trained = [index for index, weight in enumerate(model.parameters()) if weight.requires_grad]
        trained = trained or [index for index, _ in enumerate(model.parameters())]  # it may be unfrozen later
        self._glanced = {*trained[:: max(1, len(trained) // GLANCED_TENSORS)], *trained[-1:]}

    def place_of(self, module: nn.Module) -> Place | None:
        """Return where a module lies. A compiled one stands for what it holds, since calls inside it are not seen."""
        if (path := self._paths.get(id(module))) is not None:
            return Place(self.model, path)
        if id(module) not in self._others:
            if "_orig_mod" in module._modules:
                self.is_compiled = True
                place = next(filter(None, map(self.place_of, list(module.modules())[1:])), None)
            else:
                place = Place(module, "") if looks_alike(module, self.model) else None
            self._others[id(module)] = module, place
        return self._others[id(module)][1]

    def forget_others(self) -> None:
        """Let go of the modules that the script may have dropped."""
        self._others.clear()

    def validates(self, place: Place) -> bool:
        """Tell whether a call that begins now is one of a validation.

        Without gradients, a part of a model in training mode is just frozen, or will be computed again.
        """
        if torch.is_grad_enabled():
            return not (is_training(place.model) or self.trains_in_eval_mode)
        return not (place.path and is_training(place.model))

    def glance(self, model: nn.Module) -> bytes:
        """Return a sample of the weights that train, which shows cheaply whether they have changed."""
        samples = []
        for index, weight in enumerate(model.parameters()):
            if index in self._glanced and is_dense(weight) and not nn.parameter.is_lazy(weight):
                flat = weight.detach().reshape(-1)
                # An odd stride does not stay in one column, which may be pruned whole.
                sample = flat[:: (len(flat) // GLANCED_VALUES) | 1].cpu().contiguous()
                samples.append(sample.clone().view(torch.uint8).numpy().tobytes())
        return b"".join(samples)

    def state_of(self, model: nn.Module, keep_vars: bool = False) -> dict[str, Any]:
        """Return a state dict under the names that the model had at `attach`, before any part of it was wrapped."""
        return unwrapped(model.state_dict(keep_vars=keep_vars), self.shapes)

    def misfit(self) -> str | None:
        """Name a parameter or buffer that has come or gone since `attach`, or a parameter of a new or no shape."""
        now = shapes_of(self.state_of(self.model))
        resized = [name for name, _ in self.model.named_parameters() if now.get(name) != self.shapes.get(name)]
        lazy = [name for name, weight in self.model.named_parameters() if nn.parameter.is_lazy(weight)]
        return min([*(now.keys() ^ self.shapes.keys()), *resized, *lazy], default=None)


def is_training(model: nn.Module) -> bool:
    """Tell whether a model is in training mode. A mere container has the mode of its parts, which a script may set."""
    if type(model).forward is not nn.Module.forward or model._parameters:
        return model.training
    parts = [part for part in model.children() if next(part.parameters(), None) is not None]
    return any(map(is_training, parts)) if parts else model.training


def shapes_of(state: Mapping[str, Any]) -> dict[str, tuple[int, ...] | None]:
    """Return each entry's shape. A lazy tensor has none yet."""

    def shape_of(value: Any) -> tuple[int, ...] | None:
        return tuple(value.shape) if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) else None

    return {name: shape_of(value) for name, value in state.items()}


def looks_alike(module: nn.Module, other: nn.Module) -> bool:
    """Tell whether two modules are of one class, and have parameters of the same shapes."""
    if type(module) is not type(other):
        return False
    own, others = (list(shapes_of(dict(one.named_parameters())).values()) for one in (module, other))
    return own == others


def is_plain(model: nn.Module) -> bool:
    """Tell whether this process holds all of a model's weights, as ordinary tensors. Reading shards could hang."""
    is_sharded = any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules())
    kinds = (nn.Parameter, nn.UninitializedParameter)
    return not is_sharded and all(type(one) in kinds and not hasattr(one, "ds_id") for one in model.parameters())


def copy_of(model: nn.Module, tensor_for: Callable[[Tensor], Tensor]) -> nn.Module:
    """Copy a model, with `tensor_for` giving what stands for each of its parameters and buffers."""
    own = [tensor for tensor in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(tensor)]
    stand_ins = [(tensor, tensor_for(tensor)) for tensor in own]
    try:
        return copy_model(model, stand_ins)
    except Exception as error:  # an object refuses to be copied in its own way
        raise SettingError(
            f"The attached model cannot be copied ({brief(error)}).",
            way_out="Keep files, locks and loggers outside it, or attach the part that holds its layers.",
        ) from error
