"""Joining a Ray cluster, or starting one that stays on this machine.

A stock `ray.init()` asks cloud metadata addresses which cloud it is on, even with usage statistics off, listens on
every interface and writes a token into the home folder. The embedded Ray does none of these.
"""

import contextlib
import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sweeps.cluster.runtime.reaper import reaping
from sweeps.config.checked import Config
from sweeps.config.settings import SweepSettings
from sweeps.errors import SweepError
from sweeps.signals import sigterm_blocked
from trainables.errors import SettingError

ALWAYS = {
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a late call from a slot's thread would otherwise start a stock Ray
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",  # a slot that waits for resources then asks if it is still wanted
    "RAY_TRAIN_ENABLE_CONTROLLER_STRUCTURED_LOGGING": "0",  # a slot's controller runs in the driver
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    # The results folder is the record, so Tune keeps none of its own.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output ignores verbose=0
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}
EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this is what keeps Ray on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",
    "RAY_worker_niceness": "0",
    # Nothing reads these without a dashboard, and each call between actors would pay for them.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


@dataclass(frozen=True)
class Runtime:
    """An `embedded` Ray ends with the sweep. Ranks stay on loopback if `local`. `scratch` is for Ray's own files."""

    embedded: bool
    local: bool
    scratch: str


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def connected(config: Config | None = None) -> Iterator[Runtime]:
    settings = config.settings if config else SweepSettings()
    running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    address = settings.cluster.address or os.environ.get("RAY_ADDRESS")
    embedded = not running and address in (None, "", "local")
    if running and settings.cluster.address:
        raise SettingError("cluster.address would have no effect: this process is already connected to Ray.")
    with contextlib.ExitStack() as stack:
        scratch = tempfile.mkdtemp(prefix="sweep")
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        stack.enter_context(environment(ALWAYS | (_embedded_environment() if embedded else {})))
        import ray

        stack.enter_context(_quiet_logs())
        if not running:
            from sweeps.cluster.private import raylet_pid, stop_embedded_ray, without_raylet_messages

            stack.enter_context(without_raylet_messages())
            stack.callback(stop_embedded_ray if embedded else ray.shutdown)
            if embedded:
                _start(scratch)
                stack.enter_context(reaping(raylet_pid(), scratch, stop_embedded_ray))
            else:
                from sweeps.cluster.runtime.join import join

                join(str(address))
        yield Runtime(embedded, ray.util.get_node_ip_address() == "127.0.0.1", scratch)


def token_environment() -> dict[str, str]:
    """Without a token, Ray would refuse to try even a cluster that asks for none."""
    given = {"RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys()
    return {} if given or os.path.exists(os.path.expanduser("~/.ray/auth_token")) else {"RAY_AUTH_MODE": "disabled"}


_TOKEN = secrets.token_hex(32)
"""Ray remembers a token for the life of the process, so every embedded Ray that it starts gets the same one."""


def _embedded_environment() -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    sockets = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return EMBEDDED | sockets | {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}


def _start(scratch: str) -> None:
    import ray

    from sweeps.cluster.private import lean_head

    # Ray's socket paths must be short, and its logs go with the scratch folder.
    temporary = scratch if len(scratch) < 36 else None
    try:
        # `timeout` and systemd signal every process. Ray's must outlive the driver, which closes the records first.
        with lean_head(), sigterm_blocked():
            ray.init(
                address="local",
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
                object_store_memory=100 * 2**20,  # only messages pass through it
                _temp_dir=temporary,
            )
    except Exception as error:  # Ray raises a bare Exception when its processes are too slow to start
        raise SweepError(f"Ray did not start: {error} The same command tries again.") from error


@contextlib.contextmanager
def _quiet_logs() -> Iterator[None]:
    """Every failure that matters reaches the user through the sweep's own messages."""
    loggers = [logging.getLogger(name) for name in ("ray", "ray.tune", "ray.train", "ray.air")]

    def drop(_: logging.LogRecord) -> bool:
        return False

    import ray.train
    import ray.tune  # noqa: F401 - each sets up its handlers on import

    handlers = [handler for logger in loggers for handler in logger.handlers]
    for handler in handlers:
        handler.addFilter(drop)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(drop)
