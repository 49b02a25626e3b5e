"""The uses of Ray Core's private interfaces. tests/sweeps/cluster/test_private.py fails if Ray changes one."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from typing import Any

import ray
from ray._private import node, ray_constants, state, utils, worker


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def lean_head() -> Iterator[None]:
    """Start a head without the API server and the autoscaler's monitor, for which `ray.init` has no options.

    The API server is what probes cloud metadata addresses, even with the dashboard and usage statistics off. Each of
    the two also costs seconds of imports. The constant is read from the environment on import, which is too early if
    the user's program imported Ray first.
    """

    def skip(*arguments: Any, **options: Any) -> None:
        pass

    with (
        replaced(node.Node, "start_api_server", skip),
        replaced(node.Node, "start_monitor", skip),
        replaced(node.Node, "start_log_monitor", skip),  # no worker's log is shown
        # This gives the node Ray's minimal agent. On a busy machine the full one can miss the raylet's 15 s deadline.
        replaced(utils, "get_dashboard_dependency_error", ImportError),
        replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


def stop_embedded_ray() -> None:
    """Its processes ignore SIGTERM and hold nothing worth saving, so they are killed without being asked first."""
    if (started := worker._global_node) is not None:
        kill = started.kill_all_processes
        with replaced(started, "kill_all_processes", lambda **options: kill(**options | {"allow_graceful": False})):
            ray.shutdown()


def autoscaler_limits() -> dict[str, float]:
    """The most of each resource that the cluster can grow to. Empty if it has no autoscaler."""
    return dict(state.state.get_max_resources_from_cluster_config() or {})


def raylet_pid() -> int:
    """Of the Ray that this process has started."""
    started: Any = worker._global_node
    return started.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid


def lengthen_job_stop(seconds: int) -> None:
    """Give this Ray job longer than 3 s between `ray job stop` and SIGKILL, unless its submitter chose a time.

    The job's supervisor reads that time from its own environment, when the stop arrives.
    """
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("metadata", {}).get("job_submission_id")
    if job is None or "RAY_JOB_STOP_WAIT_TIME_S" in os.environ:
        return

    def lengthen(_: Any) -> None:
        import os

        os.environ["RAY_JOB_STOP_WAIT_TIME_S"] = str(seconds)

    with contextlib.suppress(ValueError):
        supervisor = ray.get_actor(f"_ray_internal_job_actor_{job}", "SUPERVISOR_ACTOR_RAY_NAMESPACE")
        supervisor.__ray_call__.remote(lengthen)


def job_client(address: str) -> Any:
    """Ray's own client has no timeout, and logs each upload."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, *arguments: Any, **options: Any) -> Any:
            return super()._do_request(method, *arguments, timeout=30 if method == "GET" else 300, **options)

    logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.WARNING)
    return Client(address)


def without_raylet_messages() -> contextlib.AbstractContextManager[Any]:
    """The raylet's report of a dead worker is printed in spite of `log_to_driver=False`. The sweep gives its own."""
    return replaced(worker, "_worker_logs_enabled", False)
