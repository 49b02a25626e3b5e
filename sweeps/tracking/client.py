"""Moved to `store`."""

from sweeps.tracking.store import mlflow_uri as mlflow_uri
from sweeps.tracking.store import store_lock as store_lock
