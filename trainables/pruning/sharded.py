"""Magnitude masks of a sharded model: those of `criteria.magnitude_masks`, though no rank sees all the weights.

The bits of a magnitude, read as an integer, sort as the magnitude does. So bisecting on them finds the exact threshold,
and the ranks exchange only counts. Ties go by position, which is by layer and then by rank.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Generator, Tensor

from trainables.errors import SettingError
from trainables.models.shards import from_local, local, shard
from trainables.pruning.levels import Cut, Level
from trainables.training.parallel import Ranks
from trainables.training.settings import TrainSettings

PRUNED = -1


def cuts_by_magnitude(cut: Cut) -> bool:
    """Whether the cut can be made on shards. Any other is made on the whole model, before that is sharded."""
    return cut.structure == "weights" and cut.criterion in ("global", "layer")


def refuse_unshardable(level: Level, settings: TrainSettings) -> None:
    """Refuse a level that would need the whole model while it trains."""
    if not settings.shard:
        return
    if level.distill:
        raise SettingError("pruning.distill cannot be used with train.shard: each worker would hold the whole teacher.")
    if level.gradual and level.cut and not cuts_by_magnitude(level.cut):
        raise SettingError(
            "With train.shard, pruning.schedule=gradual needs pruning.structure=weights, and pruning.criterion=global "
            "or layer.",
            way_out="Other cuts need the whole model, and work between levels: use iterative, linear or oneshot.",
        )


def sharded_masks(
    weights: Mapping[str, Tensor],
    kept: Mapping[str, Tensor],
    sparsity: float,
    cut: Cut,
    random: Generator,
    ranks: Ranks,
) -> dict[str, Tensor]:
    """Mask the smallest weights. They and their masks may be whole or sharded, and the new masks are sharded."""
    mesh = ranks.mesh()
    dtype = torch.float64 if any(one.dtype == torch.float64 for one in weights.values()) else torch.float32
    bits = torch.int64 if dtype == torch.float64 else torch.int32
    shards = {}
    keys = []
    for name, weight in weights.items():
        if cut.random:
            weight = torch.rand(weight.numel(), generator=random).to(weight.dtype).view(weight.shape)
        shards[name] = shard(weight, mesh)
        own = local(shards[name]).abs().to(dtype).flatten().view(bits)
        keys.append(own.masked_fill_(~local(shard(kept[name], mesh)).flatten(), PRUNED) if name in kept else own)

    sizes = [weight.numel() for weight in weights.values()]
    floors = [max(1, math.ceil(cut.floor * size - 1e-9)) for size in sizes]
    layers = list(range(len(sizes)))
    if cut.criterion == "layer":
        counts = [max(floor, size - round(size * sparsity)) for floor, size in zip(floors, sizes, strict=True)]
        masks = _keep_highest(keys, layers, counts, ranks)
    else:
        count = sum(sizes) - round(sum(sizes) * sparsity)
        if sum(floors) > count:
            raise SettingError(
                f"Sparsity {sparsity:g} leaves {count} weights, but the layers' floors add up to {sum(floors)}.",
                way_out="Lower pruning.sparsity or pruning.floor.",
            )
        needed = _keep_highest(keys, layers, floors, ranks)
        guarded = [own.masked_fill(mask, torch.iinfo(bits).max - 1) for own, mask in zip(keys, needed, strict=True)]
        masks = _keep_highest(guarded, [0] * len(sizes), [count], ranks)
    return {
        name: from_local((mask & (own != PRUNED)).view(local(like).shape), like)
        for (name, like), own, mask in zip(shards.items(), keys, masks, strict=True)
    }


def _keep_highest(keys: Sequence[Tensor], pools: Sequence[int], counts: Sequence[int], ranks: Ranks) -> list[Tensor]:
    """Return this rank's masks, which keep exactly `counts[p]` keys of the layers that compete in pool p."""

    def at_least(thresholds: Sequence[int]) -> list[int]:
        found = torch.stack([(own >= thresholds[pool]).count_nonzero() for own, pool in zip(keys, pools, strict=True)])
        by_pool = found.new_zeros(len(counts)).index_add_(0, torch.tensor(pools, device=found.device), found)
        return ranks.sum(by_pool).tolist()

    # Enough keys reach `low`, and too few `high`.
    low = [PRUNED] * len(counts)
    high = [torch.iinfo(keys[0].dtype).max] * len(counts)
    for _ in range(torch.iinfo(keys[0].dtype).bits):
        middle = [(below + above) // 2 for below, above in zip(low, high, strict=True)]
        for pool, reached in enumerate(at_least(middle)):
            (low if reached >= counts[pool] else high)[pool] = middle[pool]

    room = [count - above for count, above in zip(counts, at_least(high), strict=True)]
    ties = ranks.gather([int((own == low[pool]).count_nonzero()) for own, pool in zip(keys, pools, strict=True)])
    masks = []
    for layer, (own, pool) in enumerate(zip(keys, pools, strict=True)):
        before = sum(of_rank[layer] for of_rank in ties[: ranks.rank])
        tied = own == low[pool]
        masks.append((own > low[pool]) | (tied & (tied.cumsum(0) <= room[pool] - before)))
        room[pool] -= sum(of_rank[layer] for of_rank in ties)
    return masks
