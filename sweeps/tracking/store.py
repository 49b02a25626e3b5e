"""A sweep's MLflow store: which one it is, whether it can work, and opening it while other sweeps do the same.

Importing this module does not import MLflow, which is slow.
"""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import re
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from sweeps.redaction import HIDDEN, redact
from sweeps.results.folder import SweepFolder
from trainables.errors import SettingError
from trainables.storage import Location

if TYPE_CHECKING:
    from sweeps.config.settings import SweepSettings

SQLITE = "sqlite:///"
DATABASE_SERVERS = ("postgresql", "mysql", "mssql")
ARTIFACT_LIBRARIES = {"s3": "boto3", "gs": "google-cloud-storage", "wasbs": "azure-storage-blob"}
WAY_OUT = "Choose another tracking.uri=, or tracking.uri=none."
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
}
PATIENCE = {
    # The mirror retries by itself. MLflow's own retries would block each call for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "PGCONNECT_TIMEOUT": "10",
}
"""These hold unless the user has set them."""
ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def tracking_uri(settings: "SweepSettings") -> str | None:
    """Return the address of the store that the settings ask for, or None if tracking is off."""
    return resolve_uri(settings.tracking.uri, settings.results)


def resolve_uri(uri: str | None, results: str) -> str | None:
    """The store's full address, or None if tracking is off."""
    if uri == "none":
        return None
    uri = uri or SQLITE + os.path.join(local_results(results), "mlflow.db")
    path = uri.removeprefix(SQLITE)
    if uri.startswith(SQLITE) and re.fullmatch(r"(?!:memory:)[^?]+", path):
        return SQLITE + os.path.abspath(os.path.expanduser(path))
    if uri.startswith("databricks"):
        raise SettingError(f"tracking.uri={uri}: Databricks is not supported, as its registry differs. {WAY_OUT}")
    if not re.match(rf"(https?|({'|'.join(DATABASE_SERVERS)})(\+\w+)?)://.", uri):
        raise SettingError(
            f"tracking.uri={redact(uri)} must be sqlite:///FILE, postgresql://USER@HOST/NAME, "
            "an http(s) server, or none."
        )
    if f":{HIDDEN}@" in uri or f"={HIDDEN}" in uri:
        raise SettingError(f"The password of {uri} is never stored. Give tracking.uri= with it in place of {HIDDEN}.")
    return uri


def local_results(results: str) -> str:
    """Return the local folder in which the default store of these results lies.

    SQLite cannot live in an object store, so remote results are mirrored in the working directory.
    """
    return os.path.abspath(Location(results).uri if Location(results).local else "results")


def results_of(folder: SweepFolder) -> str:
    """Return the local folder in which this sweep's default store lies."""
    if folder.root.local:
        return os.path.dirname(os.path.abspath(folder.root.uri))
    return local_results(folder.root.uri)


def database_file(uri: str) -> Path | None:
    """Return the store's SQLite file, or None for a server."""
    return Path(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None


def is_database(uri: str) -> bool:
    """Whether the store is a database, as opposed to an MLflow server."""
    return uri.startswith((SQLITE, *DATABASE_SERVERS))


def check_store(uri: str | None) -> None:
    """Raise `SettingError` for a store that can never work. A server that does not answer passes: it may come back."""
    if uri is None:
        return
    if not is_database(uri):
        _check_tracking_server(uri.rstrip("/"))
        return
    path = database_file(uri)
    schema = _file_revision(path) if path else _server_revision(uri)
    if schema is not None:
        _check_schema(uri, str(schema))


def _check_tracking_server(uri: str) -> None:
    """Refuse a server that is too old, or whose artifacts need a library that is not installed."""
    import requests

    token = os.environ.get("MLFLOW_TRACKING_TOKEN")
    options: dict[str, Any] = {"timeout": 3, "headers": {"Authorization": f"Bearer {token}"} if token else {}}
    with contextlib.suppress(requests.RequestException):
        version = requests.get(f"{uri}/version", **options).text.strip()
        if re.fullmatch(r"[012]\.\d+\.\S+", version):
            raise SettingError(f"tracking.uri={redact(uri)} runs MLflow {version}, but 3 is needed. {WAY_OUT}")
        found = requests.get(f"{uri}/api/2.0/mlflow/experiments/search?max_results=20", **options).json()
        schemes = {one["artifact_location"].partition(":")[0] for one in found.get("experiments", ())}
        scheme = schemes.pop() if len(schemes) == 1 else ""
        library = ARTIFACT_LIBRARIES.get(scheme)
        if library and not any(importlib.metadata.distributions(name=library)):
            raise SettingError(
                f"tracking.uri={redact(uri)} has its clients upload artifacts to {scheme}://, which needs {library}. "
                "Install that, or start the server with --artifacts-destination."
            )


def _file_revision(path: Path) -> str | None:
    """The schema of a database file, or None if it is new or busy."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        open(f"{path}.lock", "a").close()
        if not path.exists():
            return None
        # Not by opening the file: closing it again would drop the locks of this process's other connections.
        if not os.access(path, os.W_OK):
            raise PermissionError(0, "Permission denied")
        with contextlib.closing(sqlite3.connect(path, timeout=1)) as connection:
            tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            if "alembic_version" in tables:
                return connection.execute("SELECT max(version_num) FROM alembic_version").fetchone()[0]
    except OSError as error:
        raise SettingError(f"tracking.uri={SQLITE}{path} cannot be written: {error.strerror}. {WAY_OUT}") from None
    except sqlite3.Error as error:
        if error.sqlite_errorname.startswith("SQLITE_BUSY"):
            return None
        raise SettingError(f"tracking.uri={SQLITE}{path} cannot be opened: {error}. {WAY_OUT}") from None
    if tables:
        raise SettingError(f"tracking.uri={SQLITE}{path} is some other program's database. {WAY_OUT}")
    return None


def _server_revision(uri: str) -> str | None:
    """The schema of a PostgreSQL database. None if it is new or away, and for other servers."""
    import sqlalchemy

    postgres = uri.startswith("postgresql")
    try:
        options = {"connect_timeout": 5} if postgres else {}
        engine = sqlalchemy.create_engine(mlflow_uri(uri), poolclass=sqlalchemy.NullPool, connect_args=options)
    except ImportError as error:
        if postgres and "+" not in uri.partition(":")[0].removesuffix("+psycopg"):
            mend = "the 'postgres' extra. In the sweep-and-prune checkout: pip install '.[postgres]'"
        else:
            mend = f"the driver {error.name}. Install it."
        raise SettingError(f"tracking.uri={redact(uri)} needs {mend}") from None
    except (sqlalchemy.exc.ArgumentError, ValueError) as error:
        raise SettingError(f"tracking.uri={redact(uri)} cannot be read: {redact(str(error))}. {WAY_OUT}") from None
    if not postgres:
        return None
    try:
        with engine.connect() as connection:
            if not sqlalchemy.inspect(connection).has_table("alembic_version"):
                return None
            return connection.exec_driver_sql("SELECT max(version_num) FROM alembic_version").scalar()
    except sqlalchemy.exc.DBAPIError as error:
        lasting = "password|does not exist|pg_hba|permission denied|invalid connection option"
        if re.search(lasting, reason := str(error.orig).partition("\n")[0]):
            raise SettingError(f"tracking.uri={redact(uri)} was refused: {redact(reason)}. {WAY_OUT}") from None
        return None


def known_schemas() -> tuple[str, set[str]]:
    """Return the schema that the installed MLflow creates, and the earlier ones that it can upgrade.

    They are read from its migration scripts, which are not a public interface, and take seconds to import. Users gain
    a refusal before any training, and a database that stays as it is: MLflow would migrate an old one without asking.
    """
    spec = importlib.util.find_spec("mlflow")
    assert spec is not None and spec.origin is not None
    named: dict[str, set[str]] = {"revision": set(), "down_revision": set()}
    for script in Path(spec.origin).parent.glob("store/db_migrations/versions/*.py"):
        for name, value in re.findall(r"^(revision|down_revision)\b.*=(.*)", script.read_text("utf-8"), re.MULTILINE):
            named[name].update(re.findall(r"""["'](\w+)["']""", value))
    (latest,) = named["revision"] - named["down_revision"]
    return latest, named["down_revision"]


def _check_schema(uri: str, schema: str) -> None:
    """Refuse a database unless its schema is the latest that the installed MLflow knows."""
    latest, earlier = known_schemas()
    if schema == latest:
        return
    if schema in earlier:
        mend = f"is an older MLflow's. Back it up and run `mlflow db upgrade {redact(uri)}`"
    else:
        mend = "is unknown to this MLflow. Upgrade MLflow"
    raise SettingError(f"tracking.uri={redact(uri)}: its schema, {schema}, {mend}, or choose another tracking.uri=.")


def open_client(uri: str) -> Any:
    """A client of this store. MLflow takes no lock while it creates a database, so sweeps take turns here."""
    os.environ.update(PATIENCE | dict(os.environ) | ENVIRONMENT)
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")  # boto3 would ask a cloud metadata address
    if path := database_file(uri):
        os.environ["MLFLOW_SQLALCHEMYSTORE_POOLCLASS"] = "NullPool"  # a kept connection would outlive a deleted file
    from mlflow import MlflowClient

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if not is_database(uri):
        os.environ["MLFLOW_TRACKING_URI"] = uri  # where artifacts go that the server stores itself
        return MlflowClient(uri, uri)
    with store_lock(uri):
        if path is None:
            _reach(uri)
        elif path.exists() and path.stat().st_size:
            _mend_moved_store(path)
        else:
            _create_database(path)
        return MlflowClient(mlflow_uri(uri), mlflow_uri(uri))


def _create_database(path: Path) -> None:
    """Build a new database aside, and move it into place. A half-migrated one would be refused ever after.

    Its hundreds of migration steps therefore need not each wait for the disk, which would take seconds.
    """
    from mlflow import MlflowClient
    from sqlalchemy import Pool, event

    def without_waiting(connection: sqlite3.Connection, _: Any) -> None:
        connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")

    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".mlflow-") as folder:
        event.listen(Pool, "connect", without_waiting)
        try:
            MlflowClient(mlflow_uri(f"{SQLITE}{folder}/new.db"))
        finally:
            event.remove(Pool, "connect", without_waiting)
        with open(f"{folder}/new.db", "rb") as file:
            os.fsync(file)
        os.rename(file.name, path)


def mlflow_uri(uri: str) -> str:
    """Write one of our URIs for MLflow and SQLAlchemy."""
    if uri.startswith(SQLITE) and "%" in uri:
        import sqlalchemy

        # Ours hold a plain path. From SQLAlchemy 2.1 on, `%20` in it would be read as a space.
        return uri.replace("%", sqlalchemy.URL.create("sqlite", database="%").render_as_string().removeprefix(SQLITE))
    if uri.startswith("postgresql://") and importlib.util.find_spec("psycopg"):
        return uri.replace("://", "+psycopg://", 1)  # SQLAlchemy 2.0 would look for psycopg2
    return uri


def _reach(uri: str) -> None:
    """Fail at once if the database server is away. MLflow would try for two minutes."""
    import sqlalchemy

    sqlalchemy.create_engine(mlflow_uri(uri), poolclass=sqlalchemy.NullPool).connect().close()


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


def _mend_moved_store(path: Path) -> None:
    """After a move or a copy of the database, point its artifacts' absolute paths at the folder beside it.

    This changes MLflow's tables, as its client cannot. Users gain a results folder whose models load after a move.
    """
    here = path.with_name("mlflow-artifacts")
    query = """SELECT artifact_location FROM experiments WHERE artifact_location LIKE 'file:%/mlflow-artifacts'
        AND experiment_id IN (SELECT experiment_id FROM experiment_tags WHERE key LIKE 'mlflow.sharedViewState.%')"""
    with contextlib.closing(sqlite3.connect(path, timeout=20)) as database, database:
        for (old,) in set(database.execute(query)):
            there = Path(unquote(old.removeprefix("file://")))
            if there.resolve() == here.resolve() or (there.exists() and not here.exists()):
                continue  # nothing has moved, or the database alone
            for table, column in ARTIFACT_COLUMNS:
                moved = f":new || substr({column}, length(:old) + 1)"
                below = f"instr({column} || '/', :old || '/') = 1"
                statement = f"UPDATE {table} SET {column} = {moved} WHERE {below}"
                database.execute(statement, {"old": old, "new": here.as_uri()})
