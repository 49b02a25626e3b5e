"""`train.ema`: a moving average of the weights that train."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from trainables.models.shards import local, shard_like


class WeightAverage:
    """average = decay * average + (1 - decay) * weight, from the starting weights on. It is kept in fp32 at least.

    There is no second model. The average is lent to the one that trains, whose buffers it shares.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.tensors = {
            name: weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)
            for name, weight in self.weights.items()
        }

    @torch.no_grad()
    def update(self) -> None:
        """Move the average towards the present weights."""
        averages = list(self.tensors.values())
        weights = [weight.to(self.tensors[name].dtype) for name, weight in self.weights.items()]
        torch._foreach_lerp_(averages, weights, 1 - self.decay)

    @torch.no_grad()
    def lend(self) -> list[Tensor]:
        """Put the average into the model. Returns the model's own weights, on the CPU, for `take_back`."""
        own = [local(weight).to("cpu", copy=True) for weight in self.weights.values()]
        for name, weight in self.weights.items():
            weight.copy_(self.tensors[name])
        return own

    @torch.no_grad()
    def take_back(self, own: list[Tensor]) -> None:
        for weight, values in zip(self.weights.values(), own, strict=True):
            local(weight).copy_(values)

    def load(self, saved: Mapping[str, Tensor]) -> None:
        for name, average in self.tensors.items():
            average.copy_(shard_like(saved[name], average))
