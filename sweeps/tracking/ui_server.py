"""MLflow's own server, as one process on loopback, without its job runner, telemetry or model catalogue."""

import os
import socket
import sys
import warnings
from pathlib import Path
from typing import Any

from sweeps.tracking.client import open_client
from sweeps.tracking.store import database_file


def latest_runs(client: Any) -> str:
    """The end of an address that shows the latest sweep's trials: searched settings and score, best first."""
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    query, order = "tags.`sweep.key` = 'sweep'", ["attributes.start_time DESC"]
    if not (found := experiments and client.search_runs(experiments, query, max_results=1, order_by=order)):
        return ""
    view = f"viewStateShareKey={found[0].data.tags['sweep.id']}&workflowType=machine_learning"
    return f"#/experiments/{found[0].info.experiment_id}/runs?{view}"


def serve(uri: str, listener: socket.socket) -> None:
    """Until interrupted."""
    path = database_file(uri)
    # What `mlflow server` hands its workers. Running that command would import MLflow twice, in two processes.
    os.environ.update(
        _MLFLOW_SERVER_FILE_STORE=uri,
        _MLFLOW_SERVER_REGISTRY_STORE=uri,
        _MLFLOW_SERVER_ARTIFACT_ROOT=str((path.parent if path else Path.cwd()) / "mlflow-artifacts"),
        _MLFLOW_SGI_NAME="uvicorn",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    page = latest_runs(open_client(uri))
    warnings.simplefilter("ignore")  # MLflow's deprecations, about which its user can do nothing
    # Handlers try to import the optional login plugin, which is not in use, and others trip over it half imported.
    sys.modules["mlflow.server.auth"] = None  # type: ignore[assignment]
    import uvicorn
    from mlflow.server.fastapi_app import app

    listener.listen()
    print(f"MLflow: http://127.0.0.1:{listener.getsockname()[1]}/{page}\nCtrl-C ends it.", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2)).run([listener])
