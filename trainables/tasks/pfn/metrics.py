"""Forecast errors, in units of twice each history's standard deviation."""

from collections.abc import Mapping

import torch
from torch import Tensor


def errors(forecast: Tensor, future: Tensor) -> dict[str, float]:
    """MSE, MAE and cumulative RRMSE over series whose last axis is time."""
    miss = forecast - future
    cumulative = miss.sum(-1).square() / future.abs().sum(-1).clamp_min(1e-12)
    return {
        "mse": float(miss.square().mean()),
        "mae": float(miss.abs().mean()),
        "rrmse": float(cumulative.mean().sqrt()),
    }


def seasonal_naive(history: Tensor, period: Tensor, horizon: int) -> Tensor:
    """Repeat the last `period` (batch) points of `history` (batch, series, points), or the last if there are fewer."""
    points = history.shape[-1]
    period = torch.where(period <= points, period, 1)[:, None, None]
    index = points - period + torch.arange(horizon, device=history.device) % period
    return history.gather(-1, index.expand(-1, history.shape[1], -1))


def errors_by_method(forecast: Tensor, targets: Mapping[str, Tensor]) -> dict[str, dict[str, float]]:
    """The errors of the model and of the baselines. The arguments are what `Pfn.predict` returns."""
    centre = targets["centre"].double()
    spread = targets["spread"].double()
    future = (targets["future"] - centre) / spread
    forecasts = {"model": forecast, "history_mean": centre, "last_value": targets["last"]}
    if "seasonal" in targets:
        forecasts["seasonal_naive"] = targets["seasonal"]
    return {method: errors((values - centre) / spread, future) for method, values in forecasts.items()}
