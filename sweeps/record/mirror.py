"""Making MLflow show what the folder holds. Writing a record twice changes nothing, so any write can be retried."""

import contextlib
import fcntl
import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeps.record import views
from sweeps.record.folder import SweepFolder
from sweeps.record.views import RunView, safe_key, safe_text
from trainables.storage import Location

SQLITE = "sqlite:///"
MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # The mirror retries by itself. MLflow's own retries would block each call for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}


def open_client(uri: str) -> Any:
    """MLflow takes no lock while it creates a database, so two sweeps that start together take turns here."""
    os.environ.update(MLFLOW_ENVIRONMENT)
    from mlflow import MlflowClient

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with _database_lock(uri):
        client = MlflowClient(uri, uri)
        client.search_experiments(max_results=1)
    return client


@contextlib.contextmanager
def _database_lock(uri: str) -> Iterator[None]:
    if not uri.startswith(SQLITE):
        yield
        return
    path = Path(uri.removeprefix(SQLITE))
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not path.exists():
            _create_database(path)
        yield


def _create_database(path: Path) -> None:
    """Built aside and moved into place, since a half-migrated database would be refused ever after."""
    import sqlite3

    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".mlflow-") as folder, contextlib.chdir(folder):
        new = Path(folder, "new.db")
        MlflowClient(f"{SQLITE}{new}").search_experiments(max_results=1)
        with contextlib.closing(sqlite3.connect(new)) as connection, connection:
            default = (path.parent / "mlflow-artifacts" / "0").as_uri()
            connection.execute("UPDATE experiments SET artifact_location = ?", (default,))
        new.rename(path)


@dataclass
class _Known:
    """What a run already holds."""

    id: str
    status: str
    params: dict[str, str]
    tags: dict[str, str]
    figures: dict[str, float]


class Mirror:
    def __init__(self, folder: SweepFolder, uri: str) -> None:
        self.folder, self.uri, self.client = folder, uri, open_client(uri)
        self.manifest = folder.require_manifest()
        self.experiment = self._experiment()
        self.runs: dict[str, _Known] = {}
        self.recall()

    def _experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        name = self.manifest["experiment"]
        if (found := self.client.get_experiment_by_name(name)) is not None:
            if found.lifecycle_stage == "deleted":
                self.client.restore_experiment(found.experiment_id)
            return found.experiment_id
        # A server chooses for itself. A database would choose the working directory.
        beside = Path(self.uri.removeprefix(SQLITE)).parent if self.uri.startswith(SQLITE) else None
        root = Location(str(beside)) if beside else Location(self.folder.root.uri.partition("?")[0].rpartition("/")[0])
        artifacts = None if self.uri.startswith("http") else (root / "mlflow-artifacts").uri
        try:
            return self.client.create_experiment(name, artifacts, {"mlflow.experimentKind": "custom_model_development"})
        except MlflowException:
            if (found := self.client.get_experiment_by_name(name)) is None:
                raise
            return found.experiment_id  # another sweep was faster

    def recall(self) -> None:
        """Find this sweep's runs. After a failed call, that also finds a run that it created nonetheless."""
        self.runs, token = {}, None
        while True:
            query = f"tags.`sweep.id` = '{self.manifest['id']}'"
            page = self.client.search_runs([self.experiment], query, max_results=1000, page_token=token)
            for run in page:
                data = run.data
                known = _Known(run.info.run_id, run.info.status, data.params, data.tags, data.metrics)
                self.runs[data.tags["sweep.key"]] = known
            if not (token := page.token):
                return

    def names(self) -> list[str]:
        """Every record, parents first."""
        trials = [f"trials/{int(name)}" for name in (self.folder / "trials").names() if name.isdigit()]
        return ["sweep", *trials, *(f"pruning/{name}" for name in self.folder.experiment_names())]

    def sync(self, name: str, state: str | None = None) -> None:
        """`state` replaces "running", for a driver that died without saying how it ended."""
        if name == "sweep":
            self.manifest = self.folder.require_manifest()
        if state and self.manifest["state"] == "running":
            self.manifest["state"] = state
        over = self.manifest["state"] != "running"
        kind, _, rest = name.partition("/")
        if kind == "sweep":
            self._write(views.sweep_view(self.folder, self.manifest))
        elif kind == "trials" and (trial := self.folder.read_trial(int(rest))):
            trial.state = "paused" if over and trial.state == "running" else trial.state
            self._write(
                views.trial_view(self.folder, self.manifest, trial, self.folder.read_summary() if over else None)
            )
        elif kind == "pruning" and (record := self.folder.read_experiment(rest)):
            for view in views.experiment_views(self.folder, self.manifest, record):
                self._write(view)

    def _write(self, view: RunView) -> None:
        from mlflow.entities import Metric, Param, RunTag

        known = self.runs.get(view.key) or self._create(view)
        tags = {"state": view.state, "sweep.points": len(view.curve), **view.tags}
        params = {safe_key(key): safe_text(value) for key, value in view.params.items()}
        # A parameter cannot change once it is logged, so an extension's new value shows as a tag.
        tags |= {f"now.{key}": text for key, text in params.items() if known.params.get(key, text) != text}
        written = int(known.tags.get("sweep.points", 0))
        points = view.curve[written:] if written == len(view.curve) or view.ordered else view.curve
        stamp = int(time.time() * 1000)
        figures = {
            safe_key(k): v for k, v in view.figures.items() if v is not None and known.figures.get(safe_key(k)) != v
        }
        metrics = [Metric(safe_key(name), value, when, step) for name, value, when, step in points]
        metrics += [Metric(name, value, stamp, 0) for name, value in figures.items()]
        if view.artifacts is not None:
            tags["sweep.artifacts"] = self._write_artifacts(known, view.artifacts)
        texts = {safe_key(key): safe_text(value) for key, value in tags.items() if value not in (None, "")}
        texts = {key: text for key, text in texts.items() if known.tags.get(key) != text}
        params = {key: text for key, text in params.items() if key not in known.params}
        if len(metrics) > 800:
            # The client splits a large batch, and the tag that counts the points must not arrive before them.
            self.client.log_batch(known.id, metrics)
            metrics = []
        if metrics or params or texts:
            self.client.log_batch(
                known.id, metrics, [Param(*p) for p in params.items()], [RunTag(*t) for t in texts.items()]
            )
        known.params, known.tags, known.figures = known.params | params, known.tags | texts, known.figures | figures
        if view.status != known.status:
            if view.status == "RUNNING":
                self.client.update_run(known.id, "RUNNING")
            else:
                self.client.set_terminated(known.id, view.status, int(view.ended * 1000) if view.ended else stamp)
            known.status = view.status

    def _create(self, view: RunView) -> _Known:
        tags = {"sweep.id": self.manifest["id"], "sweep.key": view.key, "sweep": self.manifest["name"]}
        if view.parent:
            tags["mlflow.parentRunId"] = self.runs[view.parent].id
        run = self.client.create_run(self.experiment, int((view.started or time.time()) * 1000), tags, view.name)
        self.runs[view.key] = _Known(run.info.run_id, "RUNNING", {}, tags, {})
        return self.runs[view.key]

    def _write_artifacts(self, known: _Known, files: dict[str, Location]) -> str | None:
        """Replace the run's artifacts if they differ, so that MLflow's copies are bounded like the folder's."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        before = known.tags.get("sweep.artifacts")
        if not files and before in (None, "none"):
            return before
        hasher = hashlib.sha256()
        with tempfile.TemporaryDirectory() as staging:
            for name, file in sorted(files.items()):
                with contextlib.suppress(FileNotFoundError):  # a later command may be rewriting the folder
                    content = file.read()
                    hasher.update(name.encode() + content)
                    (Location(staging) / name).write(content, durable=False)
            if (mark := hasher.hexdigest()[:16] if files else "none") == before:
                return mark
            repository = get_artifact_repository(self.client.get_run(known.id).info.artifact_uri, self.uri)
            for old in repository.list_artifacts() if before else ():
                if old.path in ("checkpoint", "best", "pruned"):
                    repository.delete_artifacts(old.path)
            if files:
                self.client.log_artifacts(known.id, staging)
        return mark
