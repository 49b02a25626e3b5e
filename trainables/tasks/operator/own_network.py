"""A user's own network, in the place of the built-in model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainables import SettingError
from trainables.tasks.operator.grids import Placement, grid_points


class OwnOperator(nn.Module):
    """Called as `QueryOperator` is. The network itself sees and gives standardised fields."""

    x_mean: Tensor
    x_std: Tensor
    y_mean: Tensor
    y_std: Tensor

    def __init__(self, network: nn.Module, state: Mapping[str, Any], placement: Placement, chunk: int) -> None:
        super().__init__()
        self.network = network
        self.placement = placement
        self.chunk = chunk
        for name in ("x_mean", "x_std", "y_mean", "y_std"):
            self.register_buffer(name, state[name].float().clone())
        self.register_buffer("query_seed", torch.randint(2**31, ()))

    def forward(self, x: Tensor, points: Tensor | None = None) -> Tensor:
        if points is None:
            return self(x, grid_points(x.shape[1:3], self.placement, self.y_mean)).unflatten(1, x.shape[1:3])
        x = ((x - self.x_mean) / self.x_std).to(self.x_mean.dtype)
        scaled = torch.cat([self.network(x, chunk) for chunk in points.split(self.chunk)], dim=1)
        if scaled.shape != (wanted := (x.shape[0], points.shape[0], len(self.y_mean))):
            raise SettingError(
                f"The network gave shape {tuple(scaled.shape)}, not (batch, points, channels): {wanted}."
            )
        return scaled * self.y_std + self.y_mean
