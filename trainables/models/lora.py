"""Low-rank adapters, as parametrizations of a weight.

A parametrization changes what reading `module.weight` gives. So it also works where torch reads a weight without
calling its module, as `nn.MultiheadAttention` does with `out_proj`. While they train, linear layers and embeddings
multiply by the two factors in turn instead, so that neither the merged weight nor its gradient is built.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from trainables.errors import SettingError
from trainables.models.huggingface import conv1d_kinds
from trainables.models.patterns import inside, select
from trainables.models.shards import is_sharded, shard_like, whole
from trainables.models.state import is_half

LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.Embedding, nn.MultiheadAttention)
_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.(?:original|\d+\.(lora_\w+))$")


class Adapter(nn.Module):
    """weight -> (weight + scale * B A) * mask. One factor starts at zero, so training starts from the base.

    For a weight that is `transposed`, as (inputs, outputs), the factors are those of the linear layer that it equals.
    The factors may be of a wider `dtype` than the weight. Results always have the weight's.
    """

    mask: Tensor | None

    def __init__(
        self, weight: Tensor, rank: int, scale: float, embedding: bool, transposed: bool, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.scale = scale
        self.transposed = transposed
        weight = weight.T if transposed else weight
        self.lora_a = nn.Parameter(weight.new_zeros(rank, weight[0].numel(), dtype=dtype))
        self.lora_b = nn.Parameter(weight.new_zeros(len(weight), rank, dtype=dtype))
        self.register_buffer("mask", None, persistent=False)
        if embedding:
            nn.init.normal_(self.lora_a)
        else:
            nn.init.kaiming_uniform_(self.lora_a, a=math.sqrt(5))

    def forward(self, weight: Tensor) -> Tensor:
        change = self.lora_a.T @ self.lora_b.T if self.transposed else self.lora_b @ self.lora_a
        merged = (weight + change.view_as(weight) * self.scale).to(weight.dtype)
        return merged if self.mask is None else merged * whole(self.mask)

    def linear(self, layer: Any, weight: Tensor, inputs: Tensor) -> Tensor:
        """Compute a linear layer's output without merging the factors."""
        base = F.linear(inputs, weight.T if self.transposed else weight, layer.bias)
        low_rank = F.linear(inputs.to(self.lora_a.dtype), self.lora_a) * self.scale
        return (base + F.linear(low_rank, self.lora_b)).to(base.dtype)

    def embedding(self, layer: Any, weight: Tensor, indices: Tensor) -> Tensor:
        """Compute an embedding's output without merging the factors."""
        low_rank = F.embedding(indices, self.lora_b, layer.padding_idx) * self.scale
        return (F.embedding(indices, weight, layer.padding_idx) + low_rank @ self.lora_a).to(weight.dtype)


class Rounding(nn.Module):
    """weight -> the weight in half precision. It is kept and updated in fp32, and fits the frozen layers around it."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype)


def keep_master_weights(model: nn.Module) -> None:
    """Keep each half-precision parameter that trains in fp32. Its layer still reads it in its own precision."""
    found = [
        (name, parameter, parameter.dtype)
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(path, recurse=False)
        if parameter.requires_grad and is_half(parameter)
    ]
    for name, parameter, dtype in found:
        path, _, attribute = plain_name(name).rpartition(".")
        parameter.data = parameter.data.float()
        parametrize.register_parametrization(model.get_submodule(path), attribute, Rounding(dtype), unsafe=True)


def _train_in_low_rank(layer: Any) -> None:
    """Give a parametrized layer a forward pass that leaves the factors apart, if its own is one that we know."""
    plain = type(layer).forward
    linear_kinds: list[Any] = [nn.Linear, *conv1d_kinds()]
    factored: Callable[[Adapter, Any, Tensor, Tensor], Tensor]
    if plain in [kind.forward for kind in linear_kinds]:
        factored = Adapter.linear
    elif plain is nn.Embedding.forward and not (layer.max_norm or layer.scale_grad_by_freq or layer.sparse):
        factored = Adapter.embedding
    else:
        return

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        steps = self.parametrizations.weight
        # A mask applies to the merged weight. Validation merges too, to give exactly the score of the exported file.
        must_merge = steps[0].mask is not None or len(steps) > 1 or not torch.is_grad_enabled()
        if len(args) != 1 or kwargs or must_merge:
            return plain(self, *args, **kwargs)
        return factored(steps[0], self, steps.original, args[0])

    type(layer).forward = forward  # torch gives each parametrized module a class of its own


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


def add_adapters(
    model: nn.Module, patterns: Sequence[str], rank: int, alpha: float, copies: Iterable[str], fp32: bool = True
) -> None:
    """Give the weights that the patterns select an adapter each. With `fp32`, none is in half precision."""
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    for name in select(layer_weights(model, LAYERS + conv1d_kinds(), copies), patterns, "train.lora"):
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        weight = getattr(module, attribute)
        if owners[id(weight)] > 1:
            raise SettingError(f"train.lora selects {name}, which is tied to another layer. Leave it out.")
        adapter = Adapter(
            weight,
            rank,
            scale=alpha / rank,
            embedding=isinstance(module, nn.Embedding),
            transposed=isinstance(module, conv1d_kinds()),
            dtype=torch.promote_types(weight.dtype, torch.float32) if fp32 else weight.dtype,
        )
        parametrize.register_parametrization(module, attribute, adapter)
        if attribute == "weight":
            _train_in_low_rank(module)


def adapters(model: nn.Module) -> dict[str, Adapter]:
    """The model's adapters, by the name of the weight that each changes."""
    return {
        plain_name(f"{path}.lora_a").removesuffix(".lora_a"): module
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Adapter)
    }


def rounded_weights(model: nn.Module) -> list[str]:
    """The names of the parameters that `keep_master_weights` has widened."""
    return [
        plain_name(f"{path.rpartition('.')[0]}.original")
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Rounding)
    ]


def conv1d_factors(model: nn.Module) -> dict[str, Tensor]:
    """Return fresh factors for `Conv1D` layers, which change nothing. The first release's checkpoints lack them."""
    return {
        name: factor.detach()
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Adapter) and module.transposed
        for name, factor in module.named_parameters(path)
    }


def plain_name(name: str) -> str:
    """Drop the parametrization from a name: `fc.weight` for a base weight, and `fc.weight.lora_a` for its adapter."""
    return _PARAMETRIZED.sub(lambda found: ".".join(filter(None, found.groups())), name)


@torch.no_grad()
def merged_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict of the model without adapters that gives the same outputs."""
    adapted = dict.fromkeys([*adapters(model), *rounded_weights(model)])
    state = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if plain_name(name).removesuffix(".lora_a").removesuffix(".lora_b") not in adapted
    }
    return state | {name: _merged(model, name) for name in adapted}


def _merged(model: nn.Module, name: str) -> Tensor:
    """Read a parametrized weight. A sharded one is gathered with its factors, merged and sharded again."""
    path, _, attribute = name.rpartition(".")
    layer: Any = model.get_submodule(path)
    steps = layer.parametrizations[attribute]
    if not is_sharded(steps.original):
        return getattr(layer, attribute)
    gathered = {own: whole(parameter) for own, parameter in steps.named_parameters()}
    return shard_like(torch.func.functional_call(steps, gathered), steps.original)
