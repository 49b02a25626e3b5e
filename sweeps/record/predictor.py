"""Every logged MLflow model imports `load_served` from here, so this path must stay."""

from sweeps.serving.predictor import load_served

__all__ = ["load_served"]
