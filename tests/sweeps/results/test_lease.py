"""Sweeps on a real S3 server, moto's."""

import select
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
import urllib.request

import pytest
import torch

import sweeps
from sweeps.commands import clean
from sweeps.results import lease
from sweeps.results.folder import SweepFolder
from sweeps.results.lock import exclusive
from tests.support import InlinePool, curve, sweep_inline, write_space
from tests.trainables.export.quick import short_timings  # noqa: F401
from trainables import SettingError
from trainables.storage import Location, StorageError

pytestmark = pytest.mark.slow
SMALL = ("trials=2", "train.epochs=2", "stopping=none")


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("moto", reason="needs moto's S3 server, from the dev extra")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            while True:
                try:
                    opener.open(urllib.request.Request(f"http://127.0.0.1:{port}/sweeps", method="PUT")).close()
                    break
                except OSError:
                    assert process.poll() is None
                    time.sleep(0.2)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture
def results(server, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2.0)
    return Location(f"s3://key:hush@sweeps/{tmp_path.name}?region=us-east-1&scheme=http&endpoint_override={server}")


def test_an_outage_of_a_store_that_has_answered_is_waited_out(server):
    class Gate(socketserver.BaseRequestHandler):
        """Passes bytes to the server and back, and answers 503 during the outage."""

        def handle(self):
            with socket.create_connection(("127.0.0.1", int(server.rpartition(":")[2]))) as upstream:
                while data := (source := select.select([self.request, upstream], [], [])[0][0]).recv(65536):
                    if time.monotonic() < outage_ends:
                        self.request.sendall(
                            b"HTTP/1.1 503 Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
                        )
                        return
                    (upstream if source is self.request else self.request).sendall(data)

    outage_ends = 0.0
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Gate) as gate:
        gate.daemon_threads = True
        threading.Thread(target=gate.serve_forever, daemon=True).start()
        endpoint = f"127.0.0.1:{gate.server_address[1]}"
        file = Location(f"s3://key:hush@sweeps/outage?region=us-east-1&scheme=http&endpoint_override={endpoint}")
        file.write("before")
        outage_ends = time.monotonic() + 9  # pyarrow's own retries end after 6 s
        file.write("after")
        assert file.read() == b"after"
        gate.shutdown()


def test_a_store_behaves_like_a_disk(results, tmp_path):
    for root in (results, Location(str(tmp_path))):
        (root / "a b" / "é.json").write_json([1])
        (root / "a b" / "deep" / "empty").write(b"")
        (root / "a b2").write("text")
        assert (root.names(), (root / "none").names(), (root / "none").read_json()) == (["a b", "a b2"], [], None)
        assert (root / "a b").files() == {"é.json": 3, "deep/empty": 0}
        assert (root / "a b" / "é.json").read_json() == [1]
        assert (root / "a b").is_folder() and not (root / "a b2").is_folder()
        for name in ("a b", "none"):
            (root / name).delete()
        assert root.files() == {"a b2": 4}


def test_a_sweep_resumes_from_another_machine(results, tmp_path, capsys):
    def crash(job, event):
        if job.label == "trial 1":
            raise KeyboardInterrupt

    words = (*SMALL, "pruning=oneshot")
    undisturbed = sweep_inline(write_space(tmp_path / "first"), *words)
    expected, weights = [curve(undisturbed, number) for number in range(2)], sweeps.load(undisturbed).model.state_dict()
    with pytest.raises(KeyboardInterrupt):
        sweep_inline(tmp_path / "first" / "toy.yaml", *words, results=results.uri, pool=InlinePool(on_event=crash))
    shutil.rmtree(tmp_path / "first")
    sweep_inline(write_space(tmp_path / "second"), *words, results=results.uri, pool=(pool := InlinePool()))

    folder = results / undisturbed.name
    assert [job.label for job in pool.jobs if job.kind == "train"] == ["trial 1"]
    trials = SweepFolder(folder).read_trials()
    assert [[one["metrics"]["val/loss"] for one in trial.runs[0].history] for trial in trials] == expected
    clean.main([folder.uri, "delete=true"])
    assert not any("best-" in name for name in (folder / "trials").files())
    torch.testing.assert_close(sweeps.load(folder.uri).model.state_dict(), weights, rtol=0, atol=0)
    assert "hush" not in capsys.readouterr().out
    assert [name for name in folder.files() if b"hush" in (folder / name).read()] == []


def test_a_second_driver_is_refused_until_the_first_has_left(results):
    with exclusive(results) as may_write:
        with pytest.raises(SettingError, match="is in use by process") as refusal, exclusive(results):
            pass
        may_write()
    assert "hush" not in str(refusal.value)
    assert (results / "driver.lock").files() == {}


def test_a_silent_driver_is_replaced_and_stops_when_it_wakes(results):
    silent = lease.Lease(results, "a driver that never renews")
    silent.acquire()
    with exclusive(results) as may_write:
        with pytest.raises(StorageError, match="Another driver took over"):
            silent.check()
        may_write()
    with pytest.raises(StorageError, match="Another driver took over"):
        silent.check()


def test_a_driver_that_lost_its_lease_writes_no_more_records(results, tmp_path):
    records = {}

    def read_records():
        return {name: (results / "one" / name).read() for name in ("sweep.json", "trials/0000/trial.json")}

    def take_over(job, event):
        if job.label == "trial 0" and not records:
            (results / "one" / "driver.lock" / "successor").write("process 1 on another machine")
            time.sleep(lease.EXPIRY_SECONDS)
            records.update(read_records())

    with pytest.raises(StorageError, match="Another driver took over"):
        sweep_inline(
            write_space(tmp_path), *SMALL, "name=one", results=results.uri, pool=InlinePool(on_event=take_over)
        )
    assert read_records() == records


@pytest.mark.parametrize("mistake", [("@sweeps/", "@no-such-bucket/"), ("region=", "regoin="), ("s3://", "s4://")])
def test_a_store_that_cannot_be_used_is_bad_input(results, tmp_path, mistake):
    with pytest.raises(SettingError, match="Check results=") as refusal:
        sweep_inline(write_space(tmp_path), results=results.uri.replace(*mistake))
    assert "hush" not in str(refusal.value)
