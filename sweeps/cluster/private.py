"""Everything that touches Ray's private interfaces. tests/sweeps/cluster/test_private.py fails if Ray changes one."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants, utils, worker

UNUSED_CALLBACKS = {"DatasetsCallback", "PlacementGroupCleanerCallback"}


@contextlib.contextmanager
def lean_head() -> Iterator[None]:
    """Start a head without the API server and the autoscaler's monitor, for which `ray.init` has no options.

    The API server is what probes cloud metadata addresses, even with the dashboard and usage statistics off. Each of
    the two also costs seconds of imports. The constant is read from the environment on import, which is too early if
    the user's program imported Ray first.
    """
    with (
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(node.Node, "start_monitor"),
        mock.patch.object(node.Node, "start_log_monitor"),  # no worker's log is shown
        # This gives the node Ray's minimal agent. On a busy machine the full one can miss the raylet's 15 s deadline.
        mock.patch.object(utils, "get_dashboard_dependency_error", ImportError),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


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
    return mock.patch.object(worker, "_worker_logs_enabled", False)


def without_helper_actors(trainer: Any) -> Any:
    """Drop the two Train callbacks that start an actor each, at seconds of imports per slot.

    A slot has no Ray dataset to shard. The placement group's cleaner needs the dashboard, and guards against a killed
    controller in a job that lives on; a slot's group ends with its driver.
    """
    create = trainer._create_default_callbacks
    trainer._create_default_callbacks = lambda: [one for one in create() if type(one).__name__ not in UNUSED_CALLBACKS]
    return trainer
