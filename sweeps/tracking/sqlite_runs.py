"""The only code that touches MLflow's SQLite tables, which are not a public interface.

MLflow's client takes about nine times the CPU for a run, which slows a sweep of short trials, and it cannot change
where artifacts are. A test shows that these rows equal the client's. Any other schema goes through the client.
"""

import contextlib
import math
import sqlite3
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sweeps.tracking.runs import Known, Runs
from sweeps.tracking.store import database_file
from sweeps.tracking.views import Point

TESTED_SCHEMAS = ("f4a9b2c7d1e6",)
OURS = "SELECT run_uuid FROM tags WHERE key = 'sweep.id' AND value = ?"
POINT = "(key, value, timestamp, step, is_nan, run_uuid) VALUES (?, ?, ?, ?, ?, ?)"
KEEP_LATEST = f"""
    INSERT INTO latest_metrics {POINT} ON CONFLICT (key, run_uuid) DO UPDATE
    SET value = excluded.value, timestamp = excluded.timestamp, step = excluded.step, is_nan = excluded.is_nan
    WHERE (excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)"""

ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def mend_moved_store(path: Path) -> None:
    """MLflow records where artifacts are by absolute path. After a move or a copy, point those beside this file."""
    here = path.with_name("mlflow-artifacts")
    query = """SELECT artifact_location FROM experiments WHERE artifact_location LIKE 'file:%/mlflow-artifacts'
        AND experiment_id IN (SELECT experiment_id FROM experiment_tags WHERE key LIKE 'mlflow.sharedViewState.%')"""
    with contextlib.closing(sqlite3.connect(path, timeout=20)) as database, database:
        for (old,) in set(database.execute(query)):
            there = Path(unquote(old.removeprefix("file://")))
            if there.resolve() == here.resolve() or (there.exists() and not here.exists()):
                continue  # nothing has moved, or the database alone
            for table, column in ARTIFACT_COLUMNS:
                moved, below = f":new || substr({column}, length(:old) + 1)", f"instr({column} || '/', :old || '/') = 1"
                statement = f"UPDATE {table} SET {column} = {moved} WHERE {below}"
                database.execute(statement, {"old": old, "new": here.as_uri()})


def open_runs(client: Any, experiment: str, uri: str) -> Runs:
    if (path := database_file(uri)) is not None:
        runs = SqliteRuns(client, experiment, path)
        if runs.database.execute("SELECT version_num FROM alembic_version").fetchone()[0] in TESTED_SCHEMAS:
            return runs
    return Runs(client, experiment)


class SqliteRuns(Runs):
    def __init__(self, client: Any, experiment: str, path: Path) -> None:
        super().__init__(client, experiment)
        self.database = sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=20, isolation_level=None)
        self.database.execute("PRAGMA foreign_keys = ON")
        self.artifacts = client.get_experiment(experiment).artifact_location.rstrip("/")

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        self.database.execute("BEGIN IMMEDIATE")
        with self.database:
            yield

    def find(self, sweep: str) -> list[Known]:
        query = "SELECT run_uuid, status, end_time FROM runs WHERE lifecycle_stage = 'active' AND experiment_id = ?"
        rows = self.database.execute(f"{query} AND run_uuid IN ({OURS})", (self.experiment, sweep))
        found = {row[0]: Known(*row) for row in rows}
        for table, part in (("params", "params"), ("tags", "tags"), ("latest_metrics", "figures")):
            query = f"SELECT run_uuid, key, value FROM {table} WHERE run_uuid IN ({OURS})"
            for run, key, value in self.database.execute(query, (sweep,)):
                if run in found:
                    getattr(found[run], part)[key] = value
        return list(found.values())

    def create(self, name: str, started: int, tags: dict[str, str]) -> str:
        run = uuid.uuid4().hex
        self.database.execute(
            "INSERT INTO runs (run_uuid, name, start_time, artifact_uri, experiment_id, source_type, source_name,"
            " entry_point_name, source_version, user_id, status, lifecycle_stage)"
            " VALUES (?, ?, ?, ?, ?, 'UNKNOWN', '', '', '', 'unknown', 'RUNNING', 'active')",
            (run, name, started, f"{self.artifacts}/{run}/artifacts", self.experiment),
        )
        self.log(run, [], {}, tags | {"mlflow.runName": name})
        return run

    def count(self, run: str, metric: str) -> int:
        query = "SELECT count(*) FROM metrics WHERE run_uuid = ? AND key = ?"
        return self.database.execute(query, (run, metric)).fetchone()[0]

    def log(self, run: str, points: list[Point], params: dict[str, str], tags: dict[str, str]) -> None:
        rows = [
            (key, value if math.isfinite(value) else _finite(value), when, step, math.isnan(value), run)
            for key, value, when, step in points
        ]
        self.database.executemany(f"INSERT OR IGNORE INTO metrics {POINT}", rows)
        latest = {row[0]: row for row in sorted(rows, key=lambda row: (row[3], row[2], row[1]))}
        self.database.executemany(KEEP_LATEST, latest.values())
        for verb, texts in (("IGNORE INTO params", params), ("REPLACE INTO tags", tags)):
            statement = f"INSERT OR {verb} (key, value, run_uuid) VALUES (?, ?, ?)"
            self.database.executemany(statement, [(*pair, run) for pair in texts.items()])

    def set_status(self, run: str, status: str, ended: int | None) -> None:
        statement = "UPDATE runs SET status = ?, end_time = coalesce(?, end_time) WHERE run_uuid = ?"
        self.database.execute(statement, (status, ended, run))


def _finite(value: float) -> float:
    """As MLflow stores NaN and infinity."""
    return 0.0 if math.isnan(value) else math.copysign(sys.float_info.max, value)
