"""The command as a user runs it, each time with an embedded Ray of its own."""

import contextlib
import ipaddress
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT, command, curve, read_csv, read_json, sweep_inline, write_space

pytestmark = pytest.mark.slow


def start(*words, prefix=(), **options):
    options.setdefault("env", os.environ | {"PYTHONPATH": str(ROOT)})
    arguments = [*prefix, sys.executable, "-m", "sweeps.run", *words]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def query(results, text):
    with sqlite3.connect(results / "mlflow.db", timeout=30) as connection:
        return connection.execute(text).fetchall()


def assert_all_end(processes):
    """A zombie has ended. Waiting for it would last until process 1 collects it, which in a container may be never."""

    def commands_left():
        found = []
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process.cmdline())
        return found

    deadline = time.monotonic() + 30
    while commands_left() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert commands_left() == []


@pytest.mark.every_version
def test_a_sweep_with_pruning_stays_on_loopback_asks_nobody_and_leaves_the_home_folder_alone(tmp_path):
    isolate = next(
        (
            words
            for words in (["unshare", "--net"], ["unshare", "--map-root-user", "--net"])
            if shutil.which("unshare")
            and shutil.which("ip")
            and subprocess.run([*words, "true"], capture_output=True).returncode == 0
        ),
        None,
    )
    if isolate is None:
        pytest.skip("needs unshare, ip and the right to make a network namespace")
    home, log = tmp_path / "home", tmp_path / "spy.log"
    home.mkdir()
    shutil.copy(Path(__file__).with_name("spy.py"), tmp_path / "sitecustomize.py")
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "PYTHONPATH": f"{tmp_path}:{ROOT}",
        "SPY_LOG": str(log),
        "MPLCONFIGDIR": str(tmp_path / "fonts"),  # matplotlib keeps a list of them, for pruning.png
    }
    space = write_space(tmp_path / "mine", task={"step_seconds": 0.02}, train={"epochs": 3})
    prefix = [*isolate, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    words = [f"space={space}", "workers=2", "trials=2", "pruning=oneshot", "pruning.sparsity=0.5", "name=s"]
    driver = start(*words, prefix=prefix, env=environment, cwd=space.parent)
    listening, family = set(), set()
    while driver.poll() is None:
        try:
            family.update(psutil.Process(driver.pid).children(recursive=True))
            tables = (
                [Path(f"/proc/{driver.pid}/net/{name}").read_text() for name in ("tcp", "tcp6")] if log.exists() else []
            )
        except (psutil.Error, OSError):
            continue
        rows = [line.split() for table in tables for line in table.splitlines()[1:]]
        listening |= {row[1] for row in rows if row[3] == "0A"}
        time.sleep(0.2)
    output = driver.stdout.read()
    assert driver.returncode == 0, output
    assert not [
        line for line in output.splitlines() if "WARNING" in line or "INFO" in line or "ERROR" in line or "pid=" in line
    ]

    results = space.parent / "results"
    assert read_json(results / "s/summary.json")["pruning"]["sparsity"] == pytest.approx(0.5, abs=0.01)
    assert query(results, "SELECT count(*) FROM model_versions") == [(2,)]  # the best and the pruned model

    hosts = {bytes.fromhex(address.partition(":")[0]) for address in listening}
    hosts = {ipaddress.ip_address(b"".join(raw[n : n + 4][::-1] for n in range(0, len(raw), 4))) for raw in hosts}
    assert len(listening) > 8
    assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts), hosts
    lines = log.read_text().splitlines()
    assert len(lines) > 8  # the spy ran in Ray's processes too
    assert [line for line in lines if line.startswith("outside")] == []
    assert list(home.rglob("*")) == []
    assert_all_end(list(family))


def test_the_spy_catches_an_attempt_before_it_is_made(tmp_path):
    shutil.copy(Path(__file__).with_name("spy.py"), tmp_path / "sitecustomize.py")
    # Only the audit event is raised, so nothing could be sent even if the spy let it pass.
    script = "import sys; sys.audit('socket.getaddrinfo', 'example.invalid', 80, 0, 0, 0)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "SPY_LOG": str(tmp_path / "log")}
    assert (
        b"blocked by the test"
        in subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True).stderr
    )
    assert "outside example.invalid" in (tmp_path / "log").read_text()


@pytest.mark.timeout(500)
def test_after_each_signal_no_run_stays_open_and_the_same_command_ends_with_ten_trials(tmp_path):
    space = write_space(
        tmp_path, task={"step_seconds": 0.02, "trace": str(tmp_path / "trace")}, trials=10, stopping="none"
    )
    words, results = [f"space={space}", "slots=1", "name=s"], tmp_path / "results"
    earlier_runs = set()
    for number, how in ((1, signal.SIGINT), (3, signal.SIGTERM), (5, signal.SIGKILL)):
        driver = start(*words, cwd=tmp_path, start_new_session=True)
        while not (results / f"s/trials/{number:04d}/fold-0/latest.pt").exists():
            assert driver.poll() is None, driver.stdout.read()
            time.sleep(0.05)
        family = psutil.Process(driver.pid).children(recursive=True)
        (os.kill if how == signal.SIGKILL else os.killpg)(driver.pid, how)  # Ctrl-C and `timeout` signal the group
        output = driver.communicate(timeout=90)[0]
        if how != signal.SIGKILL:
            assert (driver.returncode, "Traceback" in output) == (1, False), output
            assert output.endswith("the same command carries on.\n")
            assert "running" not in {row["state"] for row in read_csv(results / "s/trials.csv")}
        assert_all_end(family)
        assert query(results, "SELECT name FROM runs WHERE status = 'RUNNING'") == []
        earlier_runs |= set(query(results, "SELECT run_uuid FROM runs"))

    finished = command("run", *words, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert [row["state"] for row in read_csv(results / "s/trials.csv")] == ["complete"] * 10
    assert (tmp_path / "trace").read_text().count("train") == 10 + 4  # each trial once, and each command's first batch
    runs = query(results, "SELECT run_uuid FROM runs WHERE status = 'FINISHED'")
    assert len(runs) == len(query(results, "SELECT name FROM runs")) == 11
    assert earlier_runs <= set(runs)
    steps = query(
        results, "SELECT count(*), count(DISTINCT step) FROM metrics WHERE key = 'val/loss' GROUP BY run_uuid"
    )
    assert steps == [(9, 9)] * 10

    best = read_json(results / "s/summary.json")["best"]["trial"]
    again = sweep_inline(results / "s/best/space.yaml", "name=again", results=results)
    assert curve(again, 0) == curve(results / "s", best)


@pytest.mark.every_version
def test_python_can_run_two_sweeps_in_one_process_also_if_it_imported_ray_first(tmp_path):
    spaces = [write_space(tmp_path / name, trials=2, results="out", tracking={"uri": "none"}) for name in ("a", "b")]
    source = spaces[1].with_name("toy.py")
    source.write_text(source.read_text().replace("nn.Linear(width, 2)", "nn.Linear(width, 3)"))
    script = (
        "import sys, ray, sweeps\n"
        "for result in [sweeps.sweep(space, {'train.epochs': 2}, slots=1) for space in sys.argv[1:]]:\n"
        "    print('got', len(result.trials), result.model.head.out_features, ray.is_initialized())"
    )
    finished = subprocess.run([sys.executable, "-c", script, *spaces], capture_output=True, text=True, cwd=ROOT)
    assert [line for line in finished.stdout.splitlines() if line.startswith("got")] == [
        "got 2 2 False",
        "got 2 3 False",
    ], finished.stderr
