"""`mlflow server` on loopback, with one worker and without its job runner, telemetry or model catalogue."""

import contextlib
import io
import os
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import psutil

from sweeps.tracking.store import database_file, mlflow_uri, open_client

HOST = "127.0.0.1"


def latest_runs(client: Any) -> str:
    """The end of an address that shows the latest sweep's trials, or the arms of a comparison that ended since."""
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    query = "tags.`sweep.key` = 'sweep'"
    order = ["attributes.start_time DESC"]
    if not (found := experiments and client.search_runs(experiments, query, max_results=1, order_by=order)):
        return ""
    query = f"tags.`sweep.key` = 'comparison' AND attributes.end_time >= {found[0].info.start_time}"
    found = client.search_runs(experiments, query, max_results=1, order_by=["attributes.end_time DESC"]) or found
    view = f"viewStateShareKey={found[0].data.tags['sweep.id']}&workflowType=machine_learning"
    return f"#/experiments/{found[0].info.experiment_id}/runs?{view}"


def serve(uri: str, port: int) -> None:
    """Serve until interrupted, and print the address once it answers."""
    warnings.simplefilter("ignore")  # the user can do nothing about MLflow's own deprecations
    threading.Thread(target=_announce, args=(port, latest_runs(open_client(uri)), sys.stdout), daemon=True).start()
    # The URI goes in the environment, where `ps` does not show its password.
    os.environ.update(MLFLOW_BACKEND_STORE_URI=mlflow_uri(uri), MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    os.environ.update(PYTHONWARNINGS="ignore", MLFLOW_LOGGING_LEVEL="ERROR")
    # Which of these two servers MLflow runs depends on its release.
    os.environ.update(UVICORN_LOG_LEVEL="error", UVICORN_TIMEOUT_GRACEFUL_SHUTDOWN="2")
    os.environ.update(GUNICORN_CMD_ARGS="--log-level error --graceful-timeout 2")
    artifacts = (database_file(uri) or Path.cwd() / "mlflow.db").with_name("mlflow-artifacts")
    words = ["server", f"--host={HOST}", f"--port={port}", "--workers=1", "--no-serve-artifacts"]
    words += [f"--default-artifact-root={artifacts.as_uri()}"]
    from mlflow.cli import cli  # the `mlflow` command, run in this process to save importing MLflow once more

    # Its own messages are advice on flags that `sweeps ui` does not take. The worker's errors are still shown.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()), _ending_on_ctrl_c():
        cli(words, standalone_mode=False)


@contextlib.contextmanager
def _ending_on_ctrl_c() -> Iterator[None]:
    """Keep Ctrl-C from the worker that the block starts, and end that worker when it comes.

    The terminal and MLflow would each pass it on, and the worker answers a second one, or one while it starts, with a
    traceback. It inherits this thread's blocked signals, so another thread listens.
    """
    is_interrupted = threading.Event()
    signals, wakeup = os.pipe()

    def end_worker() -> None:
        for worker in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.terminate()

    def listen() -> None:
        while True:
            if signal.SIGINT in os.read(signals, 64):
                is_interrupted.set()
                end_worker()

    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    threading.Thread(target=listen, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    except SystemExit:  # some releases of MLflow take a worker that was ended for one that has failed
        if not is_interrupted.is_set():
            raise
    finally:
        end_worker()


def _announce(port: int, page: str, output: TextIO) -> None:
    """Print the address once the server answers."""
    while True:
        with contextlib.suppress(OSError), socket.create_connection((HOST, port)):
            print(f"MLflow: http://{HOST}:{port}/{page}\nCtrl-C ends it.", file=output, flush=True)
            return
        time.sleep(0.1)
