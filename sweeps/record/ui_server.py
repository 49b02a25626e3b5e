"""MLflow's own server, as one process on loopback, without its job runner, telemetry or model catalogue."""

import json
import os
import socket
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from sweeps.record.client import open_client
from sweeps.record.store import database_file
from sweeps.record.views import safe_key


def latest_runs(client: Any) -> str:
    """The end of an address that shows the latest sweep's trials: searched settings and score, best first."""
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    query, order = "tags.`sweep.key` = 'sweep'", ["attributes.start_time DESC"]
    if not (found := experiments and client.search_runs(experiments, query, max_results=1, order_by=order)):
        return ""
    tags = found[0].data.tags
    columns = ["metrics.`score`", "metrics.`epochs`", "tags.`state`"]
    columns += [f"params.`{safe_key(key)}`" for key in _parsed(tags.get("search")) or ()]
    objective = (_parsed(tags.get("objective")) or [{"mode": "min"}])[0]
    view = {
        "searchFilter": f"tags.`sweep.id` = '{tags['sweep.id']}'",
        "orderByKey": "metrics.`score`",
        "orderByAsc": str(objective["mode"] == "min").lower(),
        "selectedColumns": ",".join(columns),
    }
    return f"#/experiments/{found[0].info.experiment_id}/runs?{urlencode(view)}"


def _parsed(text: str | None) -> Any:
    try:
        return json.loads(text or "null")
    except ValueError:  # a very long tag is cut short
        return None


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
    import uvicorn
    from mlflow.server.fastapi_app import app

    listener.listen()
    print(f"MLflow: http://127.0.0.1:{listener.getsockname()[1]}/{page}\nCtrl-C ends it.", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2)).run([listener])
