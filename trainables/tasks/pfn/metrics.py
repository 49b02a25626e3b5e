"""Forecast errors, in units of twice each history's standard deviation."""

from collections.abc import Mapping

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


def errors_by_method(forecast: Tensor, targets: Mapping[str, Tensor]) -> dict[str, dict[str, float]]:
    """The errors of the model and of both baselines. The arguments are what `Pfn.predict` returns."""
    centre, spread = targets["centre"].double(), targets["spread"].double()
    future = (targets["future"] - centre) / spread
    forecasts = {"model": forecast, "history_mean": centre, "last_value": targets["last"]}
    return {method: errors((values - centre) / spread, future) for method, values in forecasts.items()}
