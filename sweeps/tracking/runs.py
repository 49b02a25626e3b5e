"""Reading and writing a sweep's runs: through MLflow's client, or straight in its SQLite file."""

import contextlib
import math
import sqlite3
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweeps.tracking.store import database_file
from sweeps.tracking.views import Point

TESTED_SCHEMAS = {"6953534de441", "f4a9b2c7d1e6", "a8f7c2d654e9"}
"""Those of MLflow 3.0, 3.18 and 3.19, on which `SqliteRuns` has been compared with the client."""


@dataclass
class Known:
    """What a run already holds. `figures` has each metric's latest value."""

    id: str
    status: str = "RUNNING"
    ended: int | None = None
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)


class Runs:
    """The runs of one experiment, in any store. Times are in milliseconds."""

    def __init__(self, client: Any, experiment: str) -> None:
        self.client = client
        self.experiment = experiment

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Group the writes of a block into one transaction, where possible. Do not use the client inside it."""
        yield

    def find(self, sweep: str) -> list[Known]:
        """Read what each run of the sweep with this id holds."""
        found = []
        token = None
        while True:
            query = f"tags.`sweep.id` = '{sweep}'"
            page = self.client.search_runs([self.experiment], query, max_results=1000, page_token=token)
            for run in page:
                info = run.info
                data = run.data
                found.append(Known(info.run_id, info.status, info.end_time, data.params, data.tags, data.metrics))
            if not (token := page.token):
                return found

    def create(self, name: str, started: int, tags: dict[str, str]) -> str:
        """Start a run, and return its id."""
        return self.client.create_run(self.experiment, started, tags, name).info.run_id

    def count(self, run: str, metric: str) -> int:
        """Count the points of one of a run's metrics."""
        return len(self.client.get_metric_history(run, metric))

    def log(self, run: str, points: list[Point], params: dict[str, str], tags: dict[str, str]) -> None:
        """Add points, parameters and tags to a run."""
        from mlflow.entities import Metric, Param, RunTag

        metrics = [Metric(*point) for point in points]
        if len(metrics) > 800:
            # The client splits a large batch, and the tag that counts the points must not arrive before them.
            self.client.log_batch(run, metrics)
            metrics = []
        run_params = [Param(key, value) for key, value in params.items()]
        run_tags = [RunTag(key, value) for key, value in tags.items()]
        self.client.log_batch(run, metrics, run_params, run_tags)

    def set_status(self, run: str, status: str, ended: int | None) -> None:
        """End a run with this status, or open it again."""
        if status == "RUNNING":
            self.client.update_run(run, status)
        else:
            self.client.set_terminated(run, status, ended)


OURS = "SELECT run_uuid FROM tags WHERE key = 'sweep.id' AND value = ?"
POINT = "(key, value, timestamp, step, is_nan, run_uuid) VALUES (?, ?, ?, ?, ?, ?)"
TEXT = "(key, value, run_uuid) VALUES (?, ?, ?)"
KEEP_LATEST = f"""
    INSERT INTO latest_metrics {POINT} ON CONFLICT (key, run_uuid) DO UPDATE
    SET value = excluded.value, timestamp = excluded.timestamp, step = excluded.step, is_nan = excluded.is_nan
    WHERE (excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)"""


def open_runs(client: Any, experiment: str, uri: str) -> Runs:
    """Open an experiment's runs: directly if the store is a file of a tested schema, and else through the client."""
    path = database_file(uri)
    if path is not None:
        runs = SqliteRuns(client, experiment, path)
        (schema,) = runs.database.execute("SELECT version_num FROM alembic_version").fetchone()
        if schema in TESTED_SCHEMAS:
            return runs
    return Runs(client, experiment)


class SqliteRuns(Runs):
    """The same, by statements on MLflow's SQLite tables, which are not a public interface.

    Users gain faster sweeps of short trials: MLflow's client takes about nine times the CPU for a run, beside the
    training. A test shows that these rows equal the client's.
    """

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
        self.database.executemany(f"INSERT OR IGNORE INTO params {TEXT}", [(*pair, run) for pair in params.items()])
        self.database.executemany(f"INSERT OR REPLACE INTO tags {TEXT}", [(*pair, run) for pair in tags.items()])

    def set_status(self, run: str, status: str, ended: int | None) -> None:
        statement = "UPDATE runs SET status = ?, end_time = coalesce(?, end_time) WHERE run_uuid = ?"
        self.database.execute(statement, (status, ended, run))


def _finite(value: float) -> float:
    """Return the number that MLflow stores for NaN or infinity."""
    return 0.0 if math.isnan(value) else math.copysign(sys.float_info.max, value)
