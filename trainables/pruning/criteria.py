"""Which weights go. Counts are exact, masks only ever shrink, and ties go by position."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from trainables.errors import SettingError
from trainables.pruning.levels import Cut
from trainables.task import PruneGroup

Tensors = Mapping[str, Tensor]


def keep_highest(scores: Tensor, count: int) -> Tensor:
    """A mask of exactly `count` of a flat tensor's scores."""
    if not 0 < count < len(scores):
        return torch.full_like(scores, count > 0, dtype=torch.bool)
    threshold = scores.kthvalue(len(scores) - count + 1).values
    above = scores > threshold
    tied = scores == threshold
    return above | (tied & (tied.cumsum(0) <= count - above.sum()))


def lamp_scores(squares: Tensor) -> Tensor:
    """Each square over the sum of the squares that are at least as large (Lee et al., 2021)."""
    squares, order = squares.sort(descending=True, stable=True)
    return torch.empty_like(squares).scatter_(0, order, squares / squares.cumsum(0).clamp(min=1e-300))


def ranks_per_output(scores: Tensor, inputs_first: bool) -> Tensor:
    """Each score's rank among those of the same output. The lowest ranks of a layer take the same share from each."""
    rows = scores.transpose(0, 1) if inputs_first else scores
    order = rows.abs().flatten(1).argsort(dim=1, stable=True)
    ranks = torch.arange(order.shape[1], dtype=torch.float32, device=order.device).expand_as(order)
    ranks = torch.empty_like(ranks).scatter_(1, order, ranks).view(rows.shape)
    return ranks.transpose(0, 1) if inputs_first else ranks


def on_scale_of(measured: Sequence[Tensor], weights: Tensors) -> dict[str, Tensor]:
    """Give the weights the measured scores of the same quantile. They then go by magnitude, at the others' share."""
    scale = torch.cat([scores.abs().flatten() for scores in measured]).sort().values
    ranks = torch.cat([weight.abs().flatten() for weight in weights.values()]).argsort(stable=True).argsort()
    parts = scale[ranks * len(scale) // len(ranks)].split([weight.numel() for weight in weights.values()])
    return {name: part.view(weights[name].shape) for name, part in zip(weights, parts, strict=True)}


@dataclass(frozen=True)
class Criterion:
    """How single weights are ranked.

    `rescale` turns a layer's flat magnitudes into scores. With `per_layer`, each layer loses the same share; otherwise
    all layers compete. With `by_inputs`, each weight is first multiplied by the norm of its input, and then competes
    only with the weights of the same output. With `by_gradients`, it is multiplied by the norm of its gradient.
    """

    rescale: Callable[[Tensor], Tensor] = lambda magnitudes: magnitudes
    per_layer: bool = False
    by_inputs: bool = False
    by_gradients: bool = False


CRITERIA = {
    "global": Criterion(),
    "layer": Criterion(per_layer=True),
    "lamp": Criterion(rescale=lambda magnitudes: lamp_scores(magnitudes.double().square())),
    "wanda": Criterion(per_layer=True, by_inputs=True),
    "taylor": Criterion(by_gradients=True),
}
"""By the name in `pruning.criterion`."""


def _scores(weight: Tensor, kept: Tensor | None, cut: Cut, generator: Generator) -> Tensor:
    """Score a layer's weights, as a flat tensor. Higher stays, and what is already pruned scores below everything."""
    scores = weight.detach().abs().flatten()
    if cut.random:
        scores = torch.rand(len(scores), generator=generator).to(scores)
    else:
        scores = CRITERIA[cut.criterion].rescale(scores)
    return scores if kept is None else scores.masked_fill(~kept.to(scores.device).flatten(), -1)


def magnitude_masks(
    weights: Tensors, kept: Tensors, sparsity: float, cut: Cut, generator: Generator, needed: Tensors | None = None
) -> dict[str, Tensor]:
    """Mask the lowest-scoring single weights. `needed` marks those that stay whatever their size."""
    scores = {name: _scores(weight, kept.get(name), cut, generator) for name, weight in weights.items()}
    floors = {name: max(1, math.ceil(cut.floor * len(flat) - 1e-9)) for name, flat in scores.items()}
    for name, mask in (needed or {}).items():
        scores[name] = scores[name].masked_fill(mask.flatten(), math.inf)
        floors[name] = max(floors[name], int(mask.sum()))
    if CRITERIA[cut.criterion].per_layer:
        masks = [keep_highest(flat, max(floors[name], _left(len(flat), sparsity))) for name, flat in scores.items()]
    else:
        count = _left(sum(map(len, scores.values())), sparsity)
        if sum(floors.values()) > count:
            raise SettingError(
                f"Sparsity {sparsity:g} leaves {count} weights, but the layers' floors add up to "
                f"{sum(floors.values())}. Lower pruning.sparsity or pruning.floor."
            )
        guarded = [flat.masked_fill(keep_highest(flat, floors[name]), math.inf) for name, flat in scores.items()]
        masks = list(keep_highest(torch.cat(guarded), count).split([len(flat) for flat in guarded]))
    return {
        name: (mask & (scores[name] >= 0)).view(weights[name].shape).clone()
        for name, mask in zip(scores, masks, strict=True)
    }


def _left(size: int, sparsity: float) -> int:
    return size - round(size * sparsity)


def block_masks(
    weights: Tensors, kept: Tensors, sparsity: float, cut: Cut, generator: Generator, inputs_first: Collection[str] = ()
) -> dict[str, Tensor]:
    """Mask the lowest-scoring weights of each block.

    Blocks run along the input dimension, as sparse tensor cores expect. It is the second, or else the first.
    """
    size = int(cut.block.split(":")[1])
    masks = {}
    for name, weight in weights.items():
        inputs = 0 if name in inputs_first else 1
        scores = _scores(weight, kept.get(name), cut, generator).view(weight.shape).movedim(inputs, -1)
        blocks = scores.reshape(-1, size)
        best = blocks.argsort(dim=1, descending=True, stable=True)[:, : _left(size, sparsity)]
        mask = torch.zeros_like(blocks, dtype=torch.bool).scatter_(1, best, True) & (blocks >= 0)
        masks[name] = mask.view(scores.shape).movedim(-1, inputs).contiguous()
    return masks


def _units(group: PruneGroup) -> int:
    return max(int(units.max()) for units in group.units.values()) + 1


def share_of_units(groups: Sequence[PruneGroup], sparsity: float) -> float:
    """The share that really goes, after rounding and each group's `keep`."""
    left = sum(min(_units(group), max(group.keep, _left(_units(group), sparsity))) for group in groups)
    return 1 - left / sum(map(_units, groups))


def group_masks(
    weights: Tensors, kept: Tensors, sparsity: float, groups: Sequence[PruneGroup], cut: Cut, generator: Generator
) -> dict[str, Tensor]:
    """Mask the units of each of the task's groups whose weights have the smallest sum of magnitudes."""
    masks: dict[str, Tensor] = {}
    for group in groups:
        size = _units(group)
        scores = torch.zeros(size, dtype=torch.float64)
        alive = torch.ones(size, dtype=torch.bool)
        for name, units in group.units.items():
            if name not in weights or weights[name].shape != units.shape:
                raise SettingError(f"The task's prune_groups names {name}, but the model has no weight of that shape.")
            units = units.cpu().long()
            scores.index_add_(0, units[units >= 0], weights[name].detach().abs().cpu()[units >= 0].double())
            if name in kept:
                alive[units[(units >= 0) & ~kept[name].cpu()]] = False
        scores = torch.rand(size, generator=generator, dtype=torch.float64) if cut.random else scores
        stays = keep_highest(scores.masked_fill(~alive, -1), max(group.keep, _left(size, sparsity))) & alive
        stays = torch.cat([stays, stays.new_ones(1)])  # unit -1 is never cut
        for name, units in group.units.items():
            mask = stays[units.cpu().long()]
            masks[name] = masks[name] & mask if name in masks else mask
    return masks
