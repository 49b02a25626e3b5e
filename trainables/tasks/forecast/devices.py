"""A linear layer whose inputs and outputs are spread over devices that talk by broadcast."""

import torch
from torch import Tensor, nn

from trainables import PruneGroup


def owners(features: int, devices: int) -> Tensor:
    """The device of each feature: contiguous groups, as equal as they can be."""
    return torch.arange(features) * devices // features


def delivered(examples: int, devices: int, loss: float, device: torch.device) -> Tensor:
    """Whether a broadcast arrives, as (examples, receiver, sender). Link, receiver and sender can each fail."""
    link, receiver, sender = (
        torch.rand(examples, *shape, device=device) >= loss
        for shape in ((devices, devices), (devices, 1), (1, devices))
    )
    return link & receiver & sender


class SplitLinear(nn.Module):
    """Each device computes its own outputs, from its own inputs and the broadcasts that reach it.

    With `norm`, it first applies a LayerNorm over just those inputs. With `stacked=3` the outputs are three layers in
    a row (Q, K and V) that share one broadcast.
    """

    senders: Tensor
    receivers: Tensor

    def __init__(self, inputs: int, outputs: int, devices: int, *, norm: bool = False, stacked: int = 1) -> None:
        super().__init__()
        self.devices = devices
        self.norm = nn.LayerNorm(inputs) if norm else None
        self.linear = nn.Linear(inputs, stacked * outputs)
        self.register_buffer("senders", owners(inputs, devices), persistent=False)
        self.register_buffer("receivers", owners(outputs, devices).repeat(stacked), persistent=False)

    def remote(self) -> Tensor:
        """The weights in off-diagonal blocks, as (outputs, inputs)."""
        return self.receivers[:, None] != self.senders

    def broadcast(self) -> Tensor:
        """The inputs that are still sent. Pruning only zeroes weights, so those tell: no other device uses the rest."""
        if self.devices == 1:
            return torch.zeros_like(self.linear.weight[0], dtype=torch.bool)
        return (self.linear.weight.detach().abs() * self.remote()).amax(0) != 0

    def forward(self, features: Tensor, message_loss: float = 0.0) -> Tensor:
        """(batch, tokens, inputs) -> (batch, tokens, outputs)."""
        if self.devices == 1 or (self.norm is None and not message_loss):
            return self.linear(features if self.norm is None else self.norm(features))
        weight = self.linear.weight
        each = torch.arange(self.devices, device=weight.device)[:, None]
        arrives = self.broadcast()
        if message_loss:
            arrives = (
                arrives & delivered(features.shape[0], self.devices, message_loss, weight.device)[..., self.senders]
            )
        has = (arrives | (each == self.senders)).to(weight.dtype)  # ([batch,] devices, inputs)
        if message_loss:
            weight = weight * has.index_select(1, self.receivers)  # (batch, outputs, inputs)
        if self.norm is None:
            return features @ weight.mT + self.linear.bias
        # The variance and the centring below are differences of near-equal sums, too fine for half precision.
        with torch.autocast(weight.device.type, enabled=False):
            computes = (each == self.receivers).to(weight.dtype)  # (devices, outputs)
            return self._normed(self.norm, features.to(weight.dtype), weight, has, computes)

    def _normed(self, norm: nn.LayerNorm, features: Tensor, weight: Tensor, has: Tensor, computes: Tensor) -> Tensor:
        """Each device's LayerNorm, moved behind the product so that the features need no copy per device."""
        shares = (has / has.sum(-1, keepdim=True)).mT
        mean = features @ shares  # (batch, tokens, devices)
        variance = (features.square() @ shares - mean.square()).clamp_min(0)
        gain, shift = ((weight @ vector).unsqueeze(-2) for vector in (norm.weight, norm.bias))
        centred = (features * norm.weight) @ weight.mT - mean @ (computes * gain)
        return torch.addcmul(shift + self.linear.bias, centred, (variance + norm.eps).rsqrt() @ computes)


def split_layers(model: nn.Module) -> dict[str, SplitLinear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, SplitLinear)}


def traffic(model: nn.Module) -> Tensor:
    """Values broadcast per token, over all layers."""
    return torch.stack([layer.broadcast().sum() for layer in split_layers(model).values()]).sum()


def link_groups(model: nn.Module) -> list[PruneGroup]:
    """One group for each layer and device. A unit is one of the device's inputs, in every off-diagonal block."""
    groups = []
    for name, layer in split_layers(model).items():
        for device in range(layer.devices):
            own = layer.senders == device
            units = torch.where(layer.remote() & own, own.cumsum(0) - 1, -1)
            if (units >= 0).any():
                groups.append(PruneGroup({f"{name}.linear.weight": units}, keep=1))
    return groups
