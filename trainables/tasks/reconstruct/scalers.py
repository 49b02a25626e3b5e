"""Per-variable scalers. They are modules, so that they are saved with the model."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

ScalerKind = Literal["standard", "minmax", "power", "none"]
POWER_FIT_VALUES = 20_000


def fit_scaler(values: Tensor, kind: ScalerKind) -> dict[str, Tensor]:
    """Fit to (..., variables). A constant variable is only shifted."""
    values = values.reshape(-1, values.shape[-1]).double()
    if kind == "none":
        return {"shift": torch.zeros_like(values[0]), "scale": torch.ones_like(values[0])}
    low, high = values.aminmax(dim=0)
    shift, scale = (low, high - low) if kind == "minmax" else (values.mean(0), values.std(0, correction=0))
    fitted = {"shift": shift, "scale": scale.masked_fill(low == high, 1)}
    if kind == "power":
        # Standardising first makes the exponent independent of the data's units.
        fitted |= _fit_power((values - fitted["shift"]) / fitted["scale"], varies=low < high)
    return fitted


def _fit_power(values: Tensor, varies: Tensor) -> dict[str, Tensor]:
    from scipy.stats import yeojohnson_normmax

    sample = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))[:POWER_FIT_VALUES]]
    exponents = [yeojohnson_normmax(column.numpy()) if column.max() > column.min() else 1.0 for column in sample.T]
    # Sparse variables get extreme exponents, which flatten their peaks beyond what float32 can undo.
    power = torch.tensor(exponents, dtype=values.dtype).clamp(-1, 3)
    std, mean = torch.std_mean(_yeo_johnson(values, power), dim=0, correction=0)
    low, high = values.aminmax(dim=0)
    return {"power": power, "low": low, "high": high, "mean": mean, "std": std.masked_fill(~varies, 1)}


def _exponent(values: Tensor, power: Tensor) -> tuple[Tensor, Tensor]:
    """Each value's sign, and Yeo-Johnson's exponent for that sign. The exponent is never 0: it is a divisor."""
    positive = values >= 0
    exponent = torch.where(positive, power, 2 - power)
    return 2 * positive.to(values.dtype) - 1, exponent.masked_fill(exponent.abs() < 1e-9, 1e-9)


def _yeo_johnson(values: Tensor, power: Tensor) -> Tensor:
    sign, exponent = _exponent(values, power)
    return sign * torch.expm1(exponent * torch.log1p(sign * values)) / exponent


def _yeo_johnson_inverse(values: Tensor, power: Tensor) -> Tensor:
    sign, exponent = _exponent(values, power)
    return sign * torch.expm1(torch.log1p(exponent * sign * values) / exponent)


def _slope(values: Tensor, power: Tensor) -> Tensor:
    sign, exponent = _exponent(values, power)
    return (1 + sign * values) ** (exponent - 1)


class Scaler(nn.Module):
    """(values - shift) / scale, and then Yeo-Johnson's transform if one was fitted.

    That transform goes on as a straight line beyond the training range. Its own inverse has poles, where a stray
    prediction would become infinite or NaN.
    """

    shift: Tensor
    scale: Tensor
    power: Tensor
    low: Tensor
    high: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, fitted: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.bends = "power" in fitted
        for name, value in fitted.items():
            self.register_buffer(name, value.float().clone())

    def forward(self, values: Tensor) -> Tensor:
        values = ((values - self.shift) / self.scale).to(self.scale.dtype)
        if not self.bends:
            return values
        inside = values.clamp(self.low, self.high)
        bent = _yeo_johnson(inside, self.power) + (values - inside) * _slope(inside, self.power)
        return (bent - self.mean) / self.std

    def inverse(self, values: Tensor) -> Tensor:
        values = values.to(self.scale.dtype)
        if self.bends:
            bent = values * self.std + self.mean
            clamped = bent.clamp(_yeo_johnson(self.low, self.power), _yeo_johnson(self.high, self.power))
            inside = _yeo_johnson_inverse(clamped, self.power)
            values = inside + (bent - clamped) / _slope(inside, self.power)
        return values * self.scale + self.shift
