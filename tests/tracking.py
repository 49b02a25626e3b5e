"""What the tests of MLflow share. They read a store through MLflow's own client."""

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

from sweeps.results.folder import SweepFolder
from sweeps.tracking.process import Tracker
from sweeps.tracking.store import open_client
from tests.support import ROOT, read_json
from trainables.storage import Location

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}


@functools.cache
def _empty_database():
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        open_client(f"sqlite:///{folder}/mlflow.db")
        return Path(folder, "mlflow.db").read_bytes()


def new_store(folder):
    """Creating a database takes seconds, so it is done once."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "mlflow.db").write_bytes(_empty_database())
    return f"sqlite:///{folder}/mlflow.db"


def client(uri):
    with mock.patch.dict(os.environ):
        return open_client(uri)


def mirror_inline(folder, uri):
    """What the mirror's process does at the end of a command, in this one. Returns its exit status."""
    tracker = Tracker(SweepFolder(Location(str(folder))), uri, once=True)
    tracker.over.set()
    with mock.patch.dict(os.environ):
        return tracker.run()


def runs_of(uri, folder):
    """A sweep's runs by their key, none of which may be there twice."""
    manifest, reader = read_json(folder / "sweep.json"), client(uri)
    if (experiment := reader.get_experiment_by_name(manifest["experiment"])) is None:
        return {}
    found = reader.search_runs([experiment.experiment_id], f"tags.`sweep.id` = '{manifest['id']}'")
    runs = {run.data.tags["sweep.key"]: run for run in found}
    assert len(runs) == len(found)
    return runs


def series(uri, run, metric):
    return sorted((point.step, point.value) for point in client(uri).get_metric_history(run.info.run_id, metric))


def assert_mirrored(uri, folder):
    """Every trial has one closed run, holding each step of its curves once."""
    runs, trials = runs_of(uri, folder), [read_json(file) for file in folder.glob("trials/*/trial.json")]
    assert trials
    assert {key for key in runs if not key.startswith("pruning")} == {
        "sweep",
        *(f"trials/{t['number']}" for t in trials),
    }
    assert "RUNNING" not in {run.info.status for run in runs.values()}
    for trial in trials:
        for fold, run in enumerate(trial["runs"]):
            prefix = f"fold-{fold}/" if read_json(folder / "sweep.json")["folds"] > 1 else ""
            expected = [(report["step"], report["metrics"]["val/loss"]) for report in run["history"]]
            assert series(uri, runs[f"trials/{trial['number']}"], f"{prefix}val/loss") == expected
    return runs


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=200):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.05)


def wait_for_port(process, port):
    def listens():
        assert process.poll() is None, "the server ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(listens)


@contextlib.contextmanager
def running(*arguments, **options):
    """A process that is ended afterwards, with its children. `python` is this interpreter."""
    program = sys.executable if arguments[0] == "python" else shutil.which(arguments[0])
    with subprocess.Popen([program, *map(str, arguments[1:])], text=True, **{"env": ENVIRONMENT} | options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
                process.kill()
                for child in family:
                    child.kill()
