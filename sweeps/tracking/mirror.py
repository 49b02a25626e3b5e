"""Making MLflow show what the folder holds. Writing a record twice changes nothing, so any write can be retried."""

import contextlib
import hashlib
import math
import os
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

from sweeps.results.folder import SweepFolder
from sweeps.tracking import views
from sweeps.tracking.links import link_staged, stage
from sweeps.tracking.runs import Known, open_runs
from sweeps.tracking.store import database_file, is_database, open_client, results_of
from sweeps.tracking.views import Point, RunView, safe_key, safe_text
from trainables.storage import Location


class RunWriter(ABC):
    """The runs of one folder in one store. After an error, make a new one, which reads what the failed call has left.

    `owner` is the id of the sweep or the comparison, by which its runs are found.
    """

    def __init__(self, folder: SweepFolder, uri: str, owner: str, name: str, experiment: str) -> None:
        self.folder = folder
        self.uri = uri
        self.client = open_client(uri)
        self.experiment = self._experiment(experiment)
        self.store = open_runs(self.client, self.experiment, uri)
        self.runs = {run.tags["sweep.key"]: run for run in self.store.find(owner)}
        self._owner_tags = {"sweep.id": owner, "sweep": name}

    @abstractmethod
    def names(self) -> list[str]:
        """List the names of all the folder's records, parents first."""

    @abstractmethod
    def sync(self, names: Sequence[str], abandoned: bool = False) -> None:
        """Write these records. `abandoned` says that the driver is gone, even if the manifest says `running`."""

    def write(self, found: Sequence[RunView]) -> None:
        """Make the store show these views."""
        if not found:
            return
        with self.store.together():
            for view in found:
                self._write(view)
        for view in found:
            if view.artifacts is not None:
                self._write_artifacts(view.key, view.artifacts)

    def set_tags(self, key: str, tags: dict[str, str]) -> None:
        """Set tags on the run of this key."""
        with self.store.together():
            self.store.log(self.runs[key].id, [], {}, tags)
        self.runs[key].tags |= tags

    def _experiment(self, name: str) -> str:
        """Find, restore or create the experiment, and return its id."""
        from mlflow.exceptions import MlflowException

        if (found := self.client.get_experiment_by_name(name)) is not None:
            if found.lifecycle_stage == "deleted":
                self.client.restore_experiment(found.experiment_id)
            return found.experiment_id
        # A server chooses where artifacts go. For a database, MLflow would choose the working directory.
        path = database_file(self.uri)
        root = path.parent if path else Path(results_of(self.folder))
        artifacts = (root / "mlflow-artifacts").as_uri() if is_database(self.uri) else None
        try:
            return self.client.create_experiment(name, artifacts, {"mlflow.experimentKind": "custom_model_development"})
        except MlflowException:
            if (found := self.client.get_experiment_by_name(name)) is None:
                raise
            return found.experiment_id  # another sweep was faster

    def _write(self, view: RunView) -> None:
        """Give the view's run whatever it lacks."""
        known = self.runs.get(view.key) or self._create(view)
        params, tags = _new_texts(view, known)
        figures = self._new_figures(view, known)
        points = _new_points(view, known) + figures
        if points or params or tags:
            self.store.log(known.id, points, params, tags)
        known.params |= params
        known.tags |= tags
        known.figures |= {name: value for name, value, _, _ in figures}
        self._write_status(view, known)

    def _write_status(self, view: RunView, known: Known) -> None:
        """End the run, or open it again, if its status or its end has changed."""
        is_over = view.status != "RUNNING"
        ended = int(view.ended * 1000) if view.ended and is_over else None
        if view.status == known.status and ended in (None, known.ended):
            return
        if is_over and ended is None:
            ended = int(time.time() * 1000)
        self.store.set_status(known.id, view.status, ended)
        known.status = view.status
        known.ended = ended

    def _new_figures(self, view: RunView, known: Known) -> list[Point]:
        """The single values that are new or have changed. A change is logged at the next step, which MLflow shows."""
        given = {safe_key(name): float(v) for name, v in view.figures.items() if v is not None and math.isfinite(v)}
        now = int(time.time() * 1000)
        return [
            (name, value, now, self.store.count(known.id, name) if name in known.figures else 0)
            for name, value in given.items()
            if known.figures.get(name) != value
        ]

    def _create(self, view: RunView) -> Known:
        """Start the view's run, under its parent."""
        tags = self._owner_tags | {"sweep.key": view.key}
        if view.parent:
            tags["mlflow.parentRunId"] = self.runs[view.parent].id
        run = self.store.create(view.name[:250], int((view.started or time.time()) * 1000), tags)
        self.runs[view.key] = Known(run, tags=tags)
        return self.runs[view.key]

    def _write_artifacts(self, key: str, files: dict[str, Location]) -> None:
        """Replace the run's artifacts if they differ.

        The client cannot delete artifacts, so this uses MLflow's repository class, which is not a public interface.
        Users gain back the disk space of the checkpoints that the folder has let go.
        """
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        known = self.runs[key]
        before = known.tags.get("sweep.artifacts", "none")
        stamps = [(name, _stamp(file) or _hash(file)) for name, file in sorted(files.items())]
        digest = hashlib.sha256(repr(stamps).encode()).hexdigest()[:16] if files else "none"
        if digest == before:
            return
        place = self.client.get_run(known.id).info.artifact_uri
        if before != "none":
            repository = get_artifact_repository(place)
            for old in repository.list_artifacts():
                if old.path in ("checkpoint", "best", "pruned"):
                    repository.delete_artifacts(old.path)
        with tempfile.TemporaryDirectory() as staging:
            for name, file in files.items():
                with contextlib.suppress(FileNotFoundError):  # a later command may be rewriting the folder
                    stage(file, Path(staging, name))
            link_staged(staging, place)
            self.client.log_artifacts(known.id, staging)
        self.set_tags(key, {"sweep.artifacts": digest})


class Mirror(RunWriter):
    """A sweep's runs in one store."""

    def __init__(self, folder: SweepFolder, uri: str) -> None:
        self.manifest = folder.require_manifest()
        self.summary = folder.read_summary()
        self._settled: dict[str, tuple[str, list[Location]]] = {}  # each ended trial's file stamp and weights
        super().__init__(folder, uri, self.manifest["id"], self.manifest["name"], self.manifest["experiment"])

    def names(self) -> list[str]:
        trials = sorted(int(name) for name in (self.folder / "trials").names() if name.isdigit())
        return ["sweep", *(f"trials/{n}" for n in trials), *(f"pruning/{n}" for n in self.folder.experiment_names())]

    def sync(self, names: Sequence[str], abandoned: bool = False) -> None:
        if "sweep" in names:
            self.manifest = self.folder.require_manifest()
            self.summary = self.folder.read_summary()
        if abandoned and self.manifest["state"] == "running":
            self.manifest["state"] = "interrupted"
        if "sweep" in names and "sweep" not in self.runs:
            self.client.set_experiment_tag(self.experiment, *views.table_view(self.manifest))
        self.write([view for name in names for view in self._views(name)])

    def _views(self, name: str) -> Iterator[RunView]:
        """Read one record, and give the runs that show it."""
        kind, _, rest = name.partition("/")
        if kind == "sweep":
            yield views.sweep_view(self.folder, self.manifest, self.summary)
        elif kind == "trials":
            yield from self._trial_views(name, int(rest))
        elif kind == "pruning" and (record := self.folder.read_experiment(rest)):
            done = {key for key, run in self.runs.items() if run.status == "FINISHED"}
            yield from views.experiment_views(self.folder, self.manifest, record, done)

    def _trial_views(self, name: str, number: int) -> Iterator[RunView]:
        """The trial's view, or none if it has ended, is unchanged, has no weights and is no finalist or winner."""
        stamp = _stamp(self.folder.trial(number) / "trial.json")
        known = self.runs.get(name)
        before, weights = self._settled.pop(name, (None, []))
        tags = known.tags if known else {}
        plain = not ({"winner", "sweep.artifacts"} & tags.keys() or number in views.finalist_scores(self.summary))
        if stamp and stamp == before and plain and not any(file.exists() for file in weights):
            self._settled[name] = stamp, weights
            return
        if (trial := self.folder.read_trial(number)) is None:
            return
        if stamp and trial.state not in ("running", "paused"):
            self._settled[name] = stamp, list(views.checkpoints(self.folder, trial).values())
        view = views.trial_view(self.folder, self.manifest, trial, self.summary)
        if "winner" in tags and view.artifacts is not None:
            view.tags.setdefault("winner", False)
        yield view


def _new_texts(view: RunView, known: Known) -> tuple[dict[str, str], dict[str, str]]:
    """Return the parameters that the run lacks, and the tags that are new or have changed."""
    params = {safe_key(key): safe_text(value) for key, value in view.params.items()}
    counts = ",".join(str(len(curve)) for curve in view.curves)
    given = {"state": view.state, "sweep.points": counts, **view.tags}
    tags = {safe_key(key): "" if value is None else safe_text(value) for key, value in given.items()}
    # A parameter cannot change once it is logged, so an extension's new value shows as a tag.
    for key, text in params.items():
        if known.params.get(key, text) != text or safe_key(f"now.{key}") in known.tags:
            tags[safe_key(f"now.{key}")] = text
    new_params = {key: text for key, text in params.items() if key not in known.params}
    new_tags = {key: text for key, text in tags.items() if known.tags.get(key, "") != text}
    return new_params, new_tags


def _new_points(view: RunView, known: Known) -> list[Point]:
    """Return the points that the run lacks. Its tag `sweep.points` counts those already written, for each curve."""
    counts = [int(count) for count in known.tags.get("sweep.points", "").split(",") if count]
    points: list[Point] = []
    for index, curve in enumerate(view.curves):
        written = counts[index] if index < len(counts) else 0
        if len(curve) != written:
            points += curve[written:] if view.ordered else curve
    return [(safe_key(name), value, when, step) for name, value, when, step in points]


def _stamp(file: Location) -> str | None:
    """Text that changes whenever a local file is written. None for a remote or missing file."""
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(file.uri) if file.local else None
        return status and f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
    return None


def _hash(file: Location) -> str | None:
    """Hash a file's content. None for a missing file."""
    with contextlib.suppress(FileNotFoundError):
        return hashlib.sha256(file.read()).hexdigest()
    return None
