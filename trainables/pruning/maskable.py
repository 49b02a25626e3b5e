"""Which weights can be zeroed: those that multiply activations, in layers that then really multiply by zero."""

import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from trainables.errors import SettingError
from trainables.models.huggingface import peft_parameters
from trainables.models.layers import inputs_first, is_layer_weight, layer_name, layer_of, name_layers
from trainables.models.patterns import inside, matches, select
from trainables.pruning.example import Example
from trainables.pruning.levels import Cut
from trainables.pruning.operands import Operand, operands

ZEROS_LOST = "their weight is computed in a way that does not keep zeros"


def maskable(model: nn.Module, cut: Cut, copies: Iterable[str], example: Example | None = None) -> list[str]:
    """The names of the weights to prune. Of tied weights, the first name stands for all.

    The model is watched on the `example`. Without one, only the weights of stock layers are known to multiply.
    """
    matrices = [
        name
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and (weight.is_floating_point() or weight.is_complex()) and not inside(name, copies)
    ]
    uses = operands(model, example, _probes(model, matrices)) if example else {}
    names = _included(model, matrices, cut) if cut.include else _multiplying(model, matrices, uses)
    excluded = set(select([*names, *matrices], cut.exclude, "pruning.exclude"))
    names = [name for name in names if name not in excluded]
    if cut.structure == "blocks":
        size = int(cut.block.split(":")[1])
        names = [name for name in names if model.get_parameter(name).shape[input_dimension(model, name)] % size == 0]
    dense = [name for name in names if name in uses and _loses_zeros(model, name, uses[name])]
    whole = name_layers({layer_name(name): ZEROS_LOST for name in dense})
    if len(dense) == len(names):
        fits = f" whose inputs divide into blocks of {cut.block}" if cut.structure == "blocks" else ""
        advice = f"These layers stay whole: {whole}." if dense else "Check pruning.include and pruning.exclude."
        raise SettingError(f"The model has no weight matrix to prune{fits}. {advice}")
    if dense:
        warnings.warn(f"Some layers stay whole: {whole}.", stacklevel=1)
    return [name for name in names if name not in dense]


def input_dimension(model: nn.Module, name: str) -> int:
    return 0 if inputs_first(layer_of(model, name)) else 1


def _included(model: nn.Module, matrices: Sequence[str], cut: Cut) -> list[str]:
    """A pattern that names a layer leaves out its peft adapter, and the gains of its weight norm."""
    names = select(matrices, cut.include, "pruning.include")
    spared = peft_parameters(model)
    by_name = [pattern for pattern in cut.include if "lora" in pattern]
    spared = {name for name in spared if not any(matches(name, pattern) for pattern in by_name)}
    spared |= set(norm_gains(model).values())
    return [name for name in names if name not in spared] or names


def _multiplying(model: nn.Module, matrices: Sequence[str], uses: Mapping[str, Sequence[Operand]]) -> list[str]:
    """A model that is nothing but lookup tables has those pruned."""
    tables = [name for name in matrices if isinstance(layer_of(model, name), nn.Embedding | nn.EmbeddingBag)]
    spared = {*tables, *peft_parameters(model), *norm_gains(model).values()}
    return [
        name
        for name in matrices
        if name not in spared
        and (is_layer_weight(model, name) or any(use.on_activations for use in uses.get(name, ())))
    ] or tables


def _probes(model: nn.Module, names: Iterable[str]) -> dict[str, Tensor]:
    """Masks like a chessboard, which put zeros into every slice of a weight and leave no row without a norm."""
    probes = {}
    gains = set(norm_gains(model).values())
    for name in names:
        weight = model.get_parameter(name)
        odd = [torch.arange(size) % 2 == 1 for size in weight.shape]
        if name not in gains:
            probes[name] = ~functools.reduce(torch.logical_xor, torch.meshgrid(odd, indexing="ij")).to(weight.device)
    return probes


def _loses_zeros(model: nn.Module, name: str, uses: Sequence[Operand]) -> bool:
    """Whether the layer multiplies by a factor that lacks the zeros of its probed weight, or by none made from it."""
    if not uses:
        return is_layer_weight(model, name)
    # The probe zeroes half of a weight, or a third of one with three elements. Smaller factors only summarise it.
    largest = max(use.size for use in uses)
    return largest > 1 and any(4 * use.zeros < use.size for use in uses if use.size == largest)


def norm_gains(model: nn.Module) -> dict[str, str]:
    """For the direction of each weight-normalised layer, the name of its gains."""
    names = {name for name, _ in model.named_parameters()}
    pairs = {
        name: name.removesuffix(direction) + gain
        for name in names
        for direction, gain in ((".original1", ".original0"), ("_v", "_g"))
        if name.endswith(direction) and "weight" in name
    }
    return {direction: gain for direction, gain in pairs.items() if gain in names}


def normalised_weight(direction: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    """What a weight-normalised layer multiplies by, and a mask of the largest weight under each gain.

    Those must stay, since the layer divides by their norm.
    """
    dimensions = [index for index in range(direction.ndim) if not gains.ndim or gains.shape[index] == 1]
    sizes = direction.abs()
    weight = direction * gains / torch.linalg.vector_norm(direction, dim=dimensions, keepdim=True)
    return weight, (sizes == sizes.amax(dimensions, keepdim=True)) & (sizes > 0)
