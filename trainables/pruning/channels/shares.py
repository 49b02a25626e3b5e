"""How many channels each group keeps, and which."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainables.pruning.channels.groups import Group
from trainables.pruning.criteria import keep_highest, lamp_scores


def lowest_units(group: Group, scores: Tensor, share: float, round_to: int) -> Tensor:
    """The units that must go for each band to keep this share of its full size."""
    step = _step(group, round_to)
    lowest = []
    for band in group.bands:
        full = round(len(band) / group.left)
        count = max(1, math.ceil(full * share - 0.5))
        if 1 < step < full:
            count = step * math.ceil(count / step)
        lowest.append(band[~keep_highest(scores[band], count)])
    return torch.cat(lowest)


def _step(group: Group, round_to: int) -> int:
    """How many units of each band make a multiple of `round_to` channels in a layer. One head often does."""
    channels_per_unit = group.channels / sum(map(len, group.bands)) / sum(axis.parts for axis in group.axes)
    return round_to // math.gcd(round_to, max(1, round(channels_per_unit * len(group.bands))))


def global_shares(
    groups: Sequence[Group], scores: Tensor, share: float, floor: float, costs: Tensor | None = None
) -> list[float]:
    """The share that each group keeps if all units compete, and together they keep `share` of their channels.

    Scores are normalised as by LAMP, which ignores a layer's scale and spares narrow layers. Dividing by the layer's
    mean instead lets whole layers collapse. A head weighs as much as its channels, or each unit as much as its
    entry in `costs`.
    """
    ranks = []
    weights = []
    owners = []
    for index, group in enumerate(groups):
        weight = group.channels / sum(map(len, group.bands))
        for band in group.bands:
            safe = keep_highest(scores[band], max(1, math.ceil(floor * len(band) / group.left)))
            cost = weight if costs is None else costs[band]
            per_cost = lamp_scores(scores[band]) / (cost * len(group.bands))
            ranks.append(per_cost.masked_fill(safe, math.inf))
            weights.append(torch.full((len(band),), weight, dtype=torch.float64))
            owners.append(torch.full((len(band),), index))
    rank, order = torch.cat(ranks).sort(descending=True, stable=True)
    sizes = torch.cat(weights)[order]
    full = [group.channels / group.left for group in groups]
    stays = (sizes.cumsum(0) - sizes / 2 <= share * sum(full)) | rank.isinf()
    kept = torch.bincount(torch.cat(owners)[order][stays], sizes[stays], minlength=len(groups))
    return [float(channels) / whole for channels, whole in zip(kept, full, strict=True)]
