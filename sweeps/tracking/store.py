"""Which MLflow store a sweep uses, and refusing one that can never work. This does not import MLflow, which is slow."""

import contextlib
import importlib.metadata
import importlib.util
import os
import re
import sqlite3
from pathlib import Path
from typing import TYPE_CHECKING, Any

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


def tracking_uri(settings: "SweepSettings") -> str | None:
    return resolve_uri(settings.tracking.uri, settings.results)


def resolve_uri(uri: str | None, results: str) -> str | None:
    """The store's full address, or None if tracking is off."""
    if uri == "none":
        return None
    uri = uri or SQLITE + os.path.join(local_results(results), "mlflow.db")
    if uri.startswith(SQLITE) and re.fullmatch(r"(?!:memory:)[^?]+", path := uri.removeprefix(SQLITE)):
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
    """SQLite cannot live in an object store, so remote results are mirrored in the working directory."""
    return os.path.abspath(Location(results).uri if Location(results).local else "results")


def results_of(folder: SweepFolder) -> str:
    return local_results(os.path.dirname(os.path.abspath(folder.root.uri)) if folder.root.local else folder.root.uri)


def database_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None


def is_database(uri: str) -> bool:
    return uri.startswith((SQLITE, *DATABASE_SERVERS))


def check_store(uri: str | None) -> None:
    """Raise `SettingError` for a store that can never work. A server that does not answer passes: it may come back."""
    if uri is None:
        return
    if not is_database(uri):
        return _check_tracking_server(uri.rstrip("/"))
    path = database_file(uri)
    found, revisions = _file_revision(path) if path else _server_revision(uri), _revisions()
    if found is None or not revisions or revisions.get(found):
        return
    if found in revisions:
        mend = f"is an older MLflow's. Back it up and run `mlflow db upgrade {redact(uri)}`"
    else:
        mend = "is unknown to this MLflow. Upgrade MLflow"
    raise SettingError(f"tracking.uri={redact(uri)}: its schema, {found}, {mend}, or choose another tracking.uri=.")


def _check_tracking_server(uri: str) -> None:
    import requests

    token = os.environ.get("MLFLOW_TRACKING_TOKEN")
    options: dict[str, Any] = {"timeout": 3, "headers": {"Authorization": f"Bearer {token}"} if token else {}}
    with contextlib.suppress(requests.RequestException):
        if re.fullmatch(r"[012]\.\d+\.\S+", version := requests.get(f"{uri}/version", **options).text.strip()):
            raise SettingError(f"tracking.uri={redact(uri)} runs MLflow {version}, but 3 is needed. {WAY_OUT}")
        found = requests.get(f"{uri}/api/2.0/mlflow/experiments/search?max_results=20", **options).json()
        schemes = {one["artifact_location"].partition(":")[0] for one in found.get("experiments", ())}
        library = ARTIFACT_LIBRARIES.get(scheme := schemes.pop()) if len(schemes) == 1 else None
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
        engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool, connect_args=options)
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


def _revisions() -> dict[str, bool]:
    """The schemas that the installed MLflow knows, and whether each is the latest. Empty if its layout has changed."""
    spec = importlib.util.find_spec("mlflow")
    scripts = Path(spec.origin).parent.glob("store/db_migrations/versions/*.py") if spec and spec.origin else ()
    text = "\n".join(script.read_text(encoding="utf-8") for script in scripts)
    replaced = " ".join(re.findall(r"^down_revision\b.*=\s*(\([^)]*\)|.*)", text, re.M))
    return {name: name not in replaced for name in re.findall(r"^revision\b.*=\s*[\"'](\w+)", text, re.M)}
