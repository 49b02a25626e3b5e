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

from sweeps.tracking.sqlite_runs import mend_moved_store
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
    """A client of this store. MLflow takes no lock while it creates a database, so sweeps take turns here."""
    os.environ.update(ENVIRONMENT)
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")  # boto3 would ask a cloud metadata address
    if path := database_file(uri):
        os.environ["MLFLOW_SQLALCHEMYSTORE_POOLCLASS"] = "NullPool"  # a kept connection would outlive a deleted file
    from mlflow import MlflowClient

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if not is_database(uri):
        return MlflowClient(uri, uri)
    with store_lock(uri):
        if path is None:
            _reach(uri)
        elif path.exists() and path.stat().st_size:
            mend_moved_store(path)
        else:
            # A half-migrated database would be refused ever after, so a new one is built aside and moved into place.
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".mlflow-") as folder:
                MlflowClient(mlflow_uri(f"{SQLITE}{folder}/new.db"))
                os.rename(f"{folder}/new.db", path)
        return MlflowClient(mlflow_uri(uri), mlflow_uri(uri))


def mlflow_uri(uri: str) -> str:
    """Our SQLite URIs hold a plain path. SQLAlchemy would read `%20` in one as a space."""
    return uri.replace("%", "%25") if uri.startswith(SQLITE) else uri


def _reach(uri: str) -> None:
    """Fail at once if the database server is away. MLflow would try for two minutes."""
    import sqlalchemy

    sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect().close()


@contextlib.contextmanager
def store_lock(uri: str) -> Iterator[None]:
    """Lock a database file against all its users, or a server against this user's other processes on this machine."""
    if path := database_file(uri):
        path.parent.mkdir(parents=True, exist_ok=True)
    else:
        path = Path(tempfile.gettempdir(), f"mlflow-{os.getuid()}-{hashlib.sha256(uri.encode()).hexdigest()[:8]}")
    with open(f"{path}.lock", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
