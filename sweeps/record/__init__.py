"""The import path that logged MLflow models use. The code is in `sweeps.serving`."""
