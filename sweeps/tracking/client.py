"""Opening an MLflow store, quietly, and safely while other sweeps do the same."""

import contextlib
import fcntl
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeps.tracking.store import SQLITE, database_file, is_database

ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    # The mirror retries by itself. MLflow's own retries would block each call for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "PGCONNECT_TIMEOUT": "10",
}


def open_client(uri: str) -> Any:
    """MLflow takes no lock while it creates a database, so two sweeps that start together take turns here."""
    os.environ.update(ENVIRONMENT)
    if path := database_file(uri):
        os.environ["MLFLOW_SQLALCHEMYSTORE_POOLCLASS"] = "NullPool"  # a kept connection would outlive a deleted file
    from mlflow import MlflowClient

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if not is_database(uri):
        return MlflowClient(uri, uri)
    if not path:
        _reach(uri)
    with store_lock(uri):
        if path and not (path.exists() and path.stat().st_size):
            _create_database(path)
        return MlflowClient(uri, uri)


def _reach(uri: str) -> None:
    """Fail at once if the database server is away. MLflow would try for two minutes."""
    import sqlalchemy

    sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect().close()


@contextlib.contextmanager
def store_lock(uri: str) -> Iterator[None]:
    """Among all users of a database file, or among this user's processes on this machine."""
    if path := database_file(uri):
        path.parent.mkdir(parents=True, exist_ok=True)
    else:
        path = Path(tempfile.gettempdir(), f"mlflow-{os.getuid()}-{hashlib.sha256(uri.encode()).hexdigest()[:8]}")
    with open(f"{path}.lock", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _create_database(path: Path) -> None:
    """Built aside and moved into place, since a half-migrated database would be refused ever after."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".mlflow-") as folder:
        new = Path(folder, "new.db")
        SqlAlchemyStore(f"{SQLITE}{new}", str(path.parent / "mlflow-artifacts")).engine.dispose()
        new.rename(path)
