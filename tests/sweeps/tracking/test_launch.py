"""The mirror's own process, against real stores."""

import contextlib
import http.client
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from sweeps.results.folder import SweepFolder
from sweeps.tracking.launch import rebuild_mirror
from sweeps.tracking.store import ENVIRONMENT as QUIET
from sweeps.tracking.store import check_store
from tests.support import InlinePool, command, read_json, sweep_inline, write_space
from tests.tracking import (
    ENVIRONMENT,
    assert_mirrored,
    client,
    free_port,
    new_store,
    running,
    runs_of,
    wait_for_port,
    wait_until,
)
from trainables import SettingError
from trainables.storage import Location

pytestmark = pytest.mark.slow

KILLED = """
import os, sys
from tests.support import InlinePool, sweep_inline
def die(job, event):
    if os.path.exists(sys.argv[3]):
        os.kill(os.getpid(), 9)
sweep_inline(sys.argv[1], "name=s", "tracking.uri=" + sys.argv[2], pool=InlinePool(1, die))
"""


def test_a_killed_driver_leaves_no_open_run_and_the_next_command_uses_the_same_ones(tmp_path):
    space, uri, folder = write_space(tmp_path), new_store(tmp_path), tmp_path / "results/s"
    with running("python", "-c", KILLED, space, uri, folder / "trials/0003/trial.json") as driver:
        assert driver.wait() == -9
    wait_until(lambda: (run := runs_of(uri, folder).get("trials/3")) and run.info.status == "KILLED")
    before = assert_mirrored(uri, folder)
    assert before["sweep"].data.tags["state"] == "interrupted"
    after = assert_mirrored(uri, sweep_inline(space, "name=s", f"tracking.uri={uri}"))
    assert len(after) == 7 and all(after[key].info.run_id == run.info.run_id for key, run in before.items())


def test_a_rebuild_in_mid_sweep_restores_a_deleted_database_and_doubles_nothing(tmp_path):
    space, uri, folder, seen = write_space(tmp_path), new_store(tmp_path), tmp_path / "results/s", {}

    def rebuild(job, event):
        if not seen and (folder / "trials/0002").exists():
            wait_until(lambda: "trials/2" in runs_of(uri, folder))
            (tmp_path / "mlflow.db").unlink()
            rebuild_mirror(SweepFolder(Location(str(folder))), None)
            seen.update(runs_of(uri, folder))

    sweep_inline(space, "name=s", f"tracking.uri={uri}", pool=InlinePool(1, rebuild))
    assert [seen[key].info.status for key in ("sweep", "trials/0", "trials/2")] == ["RUNNING", "FINISHED", "RUNNING"]
    assert assert_mirrored(uri, folder)["sweep"].info.run_id == seen["sweep"].info.run_id


def test_the_report_command_rebuilds_the_page_and_fills_another_store(tmp_path):
    folder, uri = sweep_inline(write_space(tmp_path, trials=2)), new_store(tmp_path)
    (folder / "report.html").unlink()
    done = command("report", folder, f"tracking.uri={uri}")
    assert done.returncode == 0, done.stderr
    assert (folder / "report.html").exists() and len(assert_mirrored(uri, folder)) == 3


def test_a_server_that_never_answers_does_not_hang_the_command(tmp_path):
    folder = sweep_inline(write_space(tmp_path, trials=1))
    impatient = "from sweeps.tracking import process; process.STALL_SECONDS = 4; process.main()"
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        uri = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        orders = {"folder": str(folder), "uri": uri, "once": False, "environment": {}, "directory": str(tmp_path)}
        with running("python", "-c", impatient, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert "has not answered for 4 s" in process.communicate(f"{json.dumps(orders)}\n", timeout=60)[1]
            assert process.returncode == 1


LONGEST_OUTAGE = 30


class Flaky(BaseHTTPRequestHandler):
    """Adds 20 ms to each call. It goes down just after passing on a trial's first curve, unanswered.

    It comes back a second after the sweep has finished, or after `LONGEST_OUTAGE`.
    """

    def relay(self):
        body, proxy = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        if proxy.down_since and not proxy.up_since:
            manifest = proxy.manifest
            is_over = read_json(manifest)["state"] == "finished" and time.time() > manifest.stat().st_mtime + 1
            if not is_over and time.monotonic() < proxy.down_since + LONGEST_OUTAGE:
                return
            proxy.up_since = time.monotonic()
        time.sleep(0.02)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.target)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            answer = connection.getresponse()
            content = answer.read()
        if not proxy.down_since and b"val/loss" in body and b"sweep.points" in body and b"objective" not in body:
            proxy.down_since = time.monotonic()
            return
        self.send_response_only(answer.status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay


def test_a_slow_server_that_goes_down_holds_up_nothing_and_loses_nothing(tmp_path):
    store, port, events = new_store(tmp_path), free_port(), []
    words = [
        "--backend-store-uri",
        store,
        "--port",
        port,
        "--workers",
        1,
        "--artifacts-destination",
        tmp_path / "files",
    ]
    environment = ENVIRONMENT | QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}

    def until_it_is_down(job, event):
        if event[0] == "end" and (tmp_path / "results/s/trials/0000").exists():
            wait_until(lambda: proxy.down_since)
        events.append(time.monotonic())

    with (
        running("python", "-m", "mlflow", "server", *words, env=environment, cwd=tmp_path) as server,
        ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as proxy,
    ):
        proxy.target, proxy.down_since, proxy.up_since = port, None, None
        proxy.manifest = tmp_path / "results/s/sweep.json"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        wait_for_port(server, port)
        uri, pool = f"tracking.uri=http://127.0.0.1:{proxy.server_port}", InlinePool(1, until_it_is_down)
        folder = sweep_inline(write_space(tmp_path, trials=3), "name=s", uri, pool=pool)
        proxy.shutdown()
    assert events[-1] < proxy.up_since, "the other trials and the export ran while it was down"
    assert_mirrored(store, folder)
    assert client(store).get_model_version_by_alias("toy", "best").source.startswith("mlflow-artifacts:")
    assert list((tmp_path / "files").rglob("checkpoint/model.safetensors"))
    assert list((tmp_path / "files").rglob("data/model.safetensors"))


@pytest.fixture
def postgres():
    programs = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    if programs[-1] is None or importlib.util.find_spec("psycopg") is None:
        pytest.skip("needs the PostgreSQL server (Debian: postgresql) and the postgres extra")
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()  # it refuses to run as root
    with tempfile.TemporaryDirectory() as home:
        Path(home, "password").write_text("hunter2")
        if user:
            shutil.chown(home, user)
        options = {"user": user, "cwd": home, "stdout": subprocess.DEVNULL}
        setup = ["-D", "data", "-U", "me", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--no-sync"]
        subprocess.run([programs[-1], *setup, "--no-locale"], check=True, **options)
        words = ["-D", "data", "-F", "-h", "127.0.0.1", "-p", port, "-k", home]
        with running(str(Path(programs[-1]).with_name("postgres")), *words, **options) as server:
            wait_for_port(server, port)
            ready = [Path(programs[-1]).with_name("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(port)]
            wait_until(lambda: subprocess.run(ready).returncode == 0)
            yield f"postgresql://me:hunter2@127.0.0.1:{port}/postgres"
            server.send_signal(2)
            server.wait()


def test_postgresql_takes_a_sweep_and_its_password_is_written_nowhere(postgres, tmp_path, capfd):
    with pytest.raises(SettingError, match="password authentication failed"):
        check_store(postgres.replace("hunter2", "wrong"))
    folder = sweep_inline(write_space(tmp_path, trials=3), f"tracking.uri={postgres}")
    runs = assert_mirrored(postgres, folder)
    assert client(postgres).get_model_version_by_alias("toy", "best").run_id == runs["sweep"].info.run_id
    files = [file for file in (tmp_path / "results").rglob("*") if file.is_file()]
    assert "hunter2" not in f"{runs}{capfd.readouterr()}" and not any(b"hunter2" in f.read_bytes() for f in files)
    with pytest.raises(SettingError, match="password"):
        rebuild_mirror(SweepFolder(Location(str(folder))), None)
