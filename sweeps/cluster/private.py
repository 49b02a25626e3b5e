"""The uses of Ray Core's private interfaces, each with what users gain. The tests on real Ray fail if one changes."""

import contextlib
import logging
import socket
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray._private import node, parameter, ray_constants, state, utils, worker
from ray._raylet import persist_port  # type: ignore[attr-defined]  # Ray's stub leaves it out


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute another value for the length of the block."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def lean_head() -> Iterator[None]:
    """Start a head without the API server and the monitors, for which `ray.init` has no options.

    Users gain a Ray that contacts nobody: the API server probes cloud metadata addresses, even with the dashboard and
    usage statistics off. They also gain the seconds that each of these processes spends on imports. If the user's
    program imported Ray before the environment was set, the constant keeps it on loopback, and it rereads its settings.
    """

    def skip(*arguments: Any, **options: Any) -> None:
        pass

    ray._config.initialize("")  # among them is whether to ask for a token
    with (
        replaced(node.Node, "start_api_server", skip),
        replaced(node.Node, "start_monitor", skip),
        replaced(node.Node, "start_log_monitor", skip),  # no worker's log is shown
        # This gives the node Ray's minimal agent. On a busy machine the full one can miss the raylet's 15 s deadline.
        replaced(utils, "get_dashboard_dependency_error", ImportError),
        replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


@contextlib.contextmanager
def patient_raylet() -> Iterator[None]:
    """Within `lean_head`, tell the raylet its agents' ports. It would wait 15 s to hear them, and then abort.

    Users gain a sweep that also starts on a busy machine, and does not wait for agents that it has no use for.
    """
    start_raylet = node.Node.start_raylet

    def start_with_ports(started: Any, *arguments: Any, **options: Any) -> None:
        host = started.node_ip_address
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
            started._ray_params.runtime_env_agent_port = listener.getsockname()[1]
        for unused in ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port"):
            persist_port(started.get_session_dir_path(), started.node_id, unused, -1)  # as the minimal agent will
        start_raylet(started, *arguments, **options)

    with replaced(node.Node, "start_raylet", start_with_ports):
        yield


def joined_node(**options: Any) -> tuple[int, Callable[[], None]]:
    """Start a node as lean as the head, and join it to a running Ray. Return its raylet's id, and how to stop it.

    Users gain a Slurm job that is as quiet as the embedded Ray. `ray start` only joins if it may look for a route to
    the internet, and takes fixed ports, which two jobs on one machine cannot share.
    """
    with lean_head(), patient_raylet():
        started: Any = node.Node(parameter.RayParams(**options), head=False, shutdown_at_exit=False, spawn_reaper=True)
    raylet = started.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid
    return raylet, lambda: started.kill_all_processes(check_alive=False, allow_graceful=False)


def stop_embedded_ray() -> None:
    """Shut the embedded Ray down, and kill its processes without asking them first.

    Users gain a command that ends at once. Those processes have SIGTERM blocked, and Ray would wait for each.
    """
    if (started := worker._global_node) is not None:
        kill = started.kill_all_processes
        with replaced(started, "kill_all_processes", lambda **options: kill(**options | {"allow_graceful": False})):
            ray.shutdown()


def autoscaler_limits() -> dict[str, float]:
    """Return the most of each resource that the cluster can grow to, or nothing if it has no autoscaler.

    Users gain trials on GPUs when a cluster's GPU nodes have yet to be started.
    """
    return dict(state.state.get_max_resources_from_cluster_config() or {})


def raylet_pid() -> int:
    """Return the process id of the raylet that this process has started.

    Users gain the reaper, which ends every worker that still holds a GPU after the driver was killed.
    """
    started: Any = worker._global_node
    return started.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid


def job_client(address: str) -> Any:
    """Connect a client of the Jobs API whose requests have a time limit, and which does not log its uploads.

    Users gain an error where Ray's own client would wait for ever on a cluster that has gone.
    """
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, *arguments: Any, **options: Any) -> Any:
            return super()._do_request(method, *arguments, timeout=30 if method == "GET" else 300, **options)

    logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.WARNING)
    return Client(address)


def without_raylet_messages() -> contextlib.AbstractContextManager[Any]:
    """Hide the raylet's report of a dead worker, which is printed in spite of `log_to_driver=False`.

    Users gain one note from the sweep that names the trial, in place of a page of Ray's.
    """
    return replaced(worker, "_worker_logs_enabled", False)
