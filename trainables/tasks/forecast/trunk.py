"""The transformer that the forecaster and the image classifier share, and its settings."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainables import PruneGroup, SettingError, Task
from trainables.tasks.bounds import Count, Share, check_bounds
from trainables.tasks.forecast.devices import SplitLinear, link_groups


@dataclass(frozen=True)
class Sizes:
    width: int
    hidden: int
    heads: int
    blocks: int
    devices: int
    dropout: float

    def narrowed(self, sparsity: float) -> "Sizes":
        """The dense model that broadcasts as much as this one does when its links are pruned to `sparsity`."""

        def kept(features: int) -> int:
            own = features // self.devices
            return self.devices * max(1, own - round(own * sparsity))

        width = kept(self.width)
        return replace(self, width=width, hidden=kept(self.hidden), heads=math.gcd(self.heads, width))


class Block(nn.Module):
    """A pre-norm transformer layer. A head lies on one device, so attention itself needs no messages."""

    def __init__(self, sizes: Sizes, causal: bool) -> None:
        super().__init__()
        self.heads = sizes.heads
        self.causal = causal
        self.qkv = SplitLinear(sizes.width, sizes.width, sizes.devices, norm=True, stacked=3)
        self.out = SplitLinear(sizes.width, sizes.width, sizes.devices)
        self.up = SplitLinear(sizes.width, sizes.hidden, sizes.devices, norm=True)
        self.down = SplitLinear(sizes.hidden, sizes.width, sizes.devices)
        self.dropout = nn.Dropout(sizes.dropout)

    def forward(self, tokens: Tensor, message_loss: float) -> Tensor:
        # (3, batch, heads, tokens, head size). Indexed, because Torch-Pruning's graph search does not end on an unbind.
        qkv = self.qkv(tokens, message_loss).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=self.causal)
        tokens = tokens + self.dropout(self.out(mixed.transpose(1, 2).flatten(2), message_loss))
        return tokens + self.dropout(self.down(self.up(tokens, message_loss).relu(), message_loss))


class Trunk(nn.Module):
    """Patches (batch, patches, values) -> features per token. Every device has the patches themselves.

    A trunk that is not causal gets a class token, which comes first.
    """

    def __init__(self, sizes: Sizes, patches: int, values: int, causal: bool) -> None:
        super().__init__()
        self.skip = nn.Linear(values, sizes.width)
        self.lift = nn.Linear(values, sizes.width)
        self.mix = SplitLinear(sizes.width, sizes.width, sizes.devices)
        self.positions = nn.Parameter(0.02 * torch.randn(patches, sizes.width))
        self.class_token = None if causal else nn.Parameter(0.02 * torch.randn(1, sizes.width))
        self.blocks = nn.ModuleList(Block(sizes, causal) for _ in range(sizes.blocks))

    def forward(self, patches: Tensor, message_loss: float) -> Tensor:
        tokens = self.skip(patches) + self.mix(self.lift(patches).relu(), message_loss) + self.positions
        if self.class_token is not None:
            tokens = torch.cat([self.class_token.expand(tokens.shape[0], -1, -1), tokens], dim=1)
        for block in self.blocks:
            tokens = block(tokens, message_loss)
        return tokens


@dataclass(frozen=True, kw_only=True)
class SplitTask(Task):
    """The settings of the trunk and its devices. See docs/tasks/forecast.md."""

    width: Count = 80
    heads: Count = 8
    blocks: Count = 2
    mlp_ratio: Count = 2
    dropout: Share = 0.0
    devices: Count = 8
    message_loss: Share = 0.0
    repeats: Count = 3
    control_sparsity: Share | None = None

    scoring_fields: ClassVar[tuple[str, ...]] = ("message_loss",)

    def __post_init__(self) -> None:
        check_bounds(self)
        if self.width % self.heads:
            raise SettingError(f"task.width={self.width} must be a multiple of task.heads={self.heads}.")
        if self.heads % self.devices:
            raise SettingError(
                f"task.heads={self.heads} must be a multiple of task.devices={self.devices}, so that heads stay whole."
            )
        for name in ("message_loss", "repeats", "control_sparsity"):
            if self.devices == 1 and (value := getattr(self, name)) != getattr(SplitTask, name):
                raise SettingError(f"task.{name}={value} would have no effect: it needs task.devices of 2 or more.")

    def sizes(self) -> Sizes:
        sizes = Sizes(self.width, self.mlp_ratio * self.width, self.heads, self.blocks, self.devices, self.dropout)
        return sizes if self.control_sparsity is None else sizes.narrowed(self.control_sparsity)

    def draws(self, message_loss: float, training: bool = False) -> int:
        """How many passes to average. Messages are lost at evaluation too, so one pass there is one sample."""
        return self.repeats if message_loss and not training else 1

    def prune_groups(self, model: Any) -> list[PruneGroup]:
        return link_groups(model)
