"""Low-rank adapters, as parametrizations of a weight.

A parametrization changes what reading `module.weight` gives. So it also works where torch reads a weight without
calling its module, as `nn.MultiheadAttention` does with `out_proj`.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from trainables.errors import SettingError
from trainables.training.patterns import inside, select

LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.Embedding, nn.MultiheadAttention)
_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.(?:original|\d+\.(lora_\w+))$")


class Adapter(nn.Module):
    """weight -> (weight + scale * B A) * mask. One factor starts at zero, so training starts from the base."""

    mask: Tensor | None

    def __init__(self, weight: Tensor, rank: int, scale: float, embedding: bool) -> None:
        super().__init__()
        self.scale = scale
        self.lora_a = nn.Parameter(weight.new_zeros(rank, weight[0].numel()))
        self.lora_b = nn.Parameter(weight.new_zeros(len(weight), rank))
        self.register_buffer("mask", None, persistent=False)
        if embedding:
            nn.init.normal_(self.lora_a)
        else:
            nn.init.kaiming_uniform_(self.lora_a, a=math.sqrt(5))

    def forward(self, weight: Tensor) -> Tensor:
        merged = weight + (self.lora_b @ self.lora_a).view_as(weight) * self.scale
        return merged if self.mask is None else merged * self.mask


def layer_weights(model: nn.Module, kinds: tuple[type[nn.Module], ...], skip: Iterable[str]) -> list[str]:
    """The names of the matrices and kernels of these kinds of layer, outside the modules to skip."""
    names = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        if isinstance(module, kinds)
        for name, parameter in module.named_parameters(recurse=False)
        if name.endswith("weight") and parameter.ndim > 1
    ]
    return [name for name in names if not inside(name, skip)]


def add_adapters(model: nn.Module, patterns: Sequence[str], rank: int, alpha: float, copies: Iterable[str]) -> None:
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    for name in select(layer_weights(model, LAYERS, copies), patterns, "train.lora"):
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        weight = getattr(module, attribute)
        if owners[id(weight)] > 1:
            raise SettingError(f"train.lora selects {name}, which is tied to another layer. Leave it out.")
        adapter = Adapter(weight, rank, alpha / rank, isinstance(module, nn.Embedding))
        parametrize.register_parametrization(module, attribute, adapter)


def adapters(model: nn.Module) -> dict[str, Adapter]:
    """The model's adapters, by the name of the weight that each changes."""
    return {
        plain_name(f"{path}.lora_a").removesuffix(".lora_a"): module
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Adapter)
    }


def plain_name(name: str) -> str:
    """`fc.weight` for an adapted layer's base weight, and `fc.weight.lora_a` for its adapter."""
    return _PARAMETRIZED.sub(lambda found: ".".join(filter(None, found.groups())), name)


@torch.no_grad()
def merged_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict of the model without adapters that gives the same outputs."""
    adapted = adapters(model)
    state = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if plain_name(name).removesuffix(".lora_a").removesuffix(".lora_b") not in adapted
    }
    return state | {name: attrgetter(name)(model) for name in adapted}
