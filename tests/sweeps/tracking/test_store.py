import json
import os
import sqlite3
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest

from sweeps.tracking.store import check_store, known_schemas, open_client
from tests.support import InlinePool, sweep_inline, write_space
from tests.tracking import new_store
from trainables import SettingError


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def with_schema(folder, revision):
    uri = new_store(folder)
    with sqlite3.connect(folder / "mlflow.db") as database:
        database.execute("UPDATE alembic_version SET version_num = ?", (revision,))
    return uri


def foreign(folder):
    sqlite3.connect(folder / "own.db").execute("CREATE TABLE orders (id)")
    return f"sqlite:///{folder}/own.db"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: f"sqlite:///{folder}/toy.py/mlflow.db", "cannot be written"),
        (lambda folder: f"sqlite:///{folder}/toy.py", "not a database"),
        (lambda folder: "sqlite:///:memory:", "must be sqlite:///FILE"),
        (lambda folder: "mlruns", "must be sqlite:///FILE"),
        (lambda folder: "databricks", "Databricks is not supported"),
        (foreign, "other program's"),
        (lambda folder: with_schema(folder, "451aebb31d03"), "mlflow db upgrade"),
        (lambda folder: with_schema(folder, "0123456789ab"), "Upgrade MLflow"),
        (lambda folder: "postgresql://me:hunter2@127.0.0.1:1/runs", r"me:\*\*\*@.*'postgres' extra"),
    ],
)
def test_a_store_that_can_never_work_is_refused_before_training(make, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    space, pool = write_space(tmp_path), InlinePool()
    with pytest.raises(SettingError, match=message):
        sweep_inline(space, f"tracking.uri={make(tmp_path)}", pool=pool)
    assert not pool.jobs


def test_the_latest_schema_is_the_one_that_mlflow_creates(tmp_path):
    check_store(new_store(tmp_path))
    created = sqlite3.connect(tmp_path / "mlflow.db").execute("SELECT version_num FROM alembic_version").fetchone()
    assert created == (known_schemas()[0],)


def test_checking_a_store_leaves_it_as_it_is(tmp_path):
    uri = new_store(tmp_path)
    before = (tmp_path / "mlflow.db").read_bytes()
    check_store(uri)
    assert (tmp_path / "mlflow.db").read_bytes() == before


@pytest.mark.parametrize(
    ("version", "artifacts", "message"),
    [("2.22.1", "mlflow-artifacts:/0", "runs MLflow 2.22.1"), ("3.1.0", "wasbs://a@b/0", "needs azure-storage-blob")],
)
def test_a_server_that_is_too_old_or_needs_a_missing_library_is_refused(version, artifacts, message):
    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()
            experiments = json.dumps({"experiments": [{"artifact_location": artifacts}]})
            self.wfile.write((version if self.path == "/version" else experiments).encode())

    with HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(SettingError, match=message):
            check_store(f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


def test_the_users_own_patience_with_a_server_is_kept():
    os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "600"
    os.environ.pop("MLFLOW_HTTP_REQUEST_MAX_RETRIES", None)
    open_client("http://127.0.0.1:5000")  # which asks nothing yet
    assert (os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"], os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"]) == ("600", "0")


@pytest.mark.parametrize(("words", "lines"), [(["tracking.uri=null"], 1), (["tracking.uri=sqlite:///chosen.db"], 0)])
def test_one_line_says_that_the_runs_do_not_follow_mlflows_variable(tmp_path, monkeypatch, capsys, words, lines):
    monkeypatch.chdir(tmp_path)
    idle = subprocess.Popen(["true"], stdin=subprocess.PIPE, bufsize=0)
    monkeypatch.setattr("sweeps.tracking.launch.mirror_process", lambda *_: idle)  # the mirror itself is not at issue
    os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///theirs.db"
    sweep_inline(write_space(tmp_path, train={"epochs": 1}), "trials=1", *words)
    said = [line for line in capsys.readouterr().out.splitlines() if "MLFLOW_TRACKING_URI" in line]
    assert len(said) == lines and all(f"{tmp_path}/results/mlflow.db" in line for line in said)
