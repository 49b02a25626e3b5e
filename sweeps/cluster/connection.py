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

from sweeps.cluster.machine import gpu_count, gpu_variables, refuse_unusable_gpus, usable_cores
from sweeps.cluster.reaper import reaping
from sweeps.config.checked import Config
from sweeps.config.settings import SweepSettings
from sweeps.errors import SweepError
from sweeps.redaction import redact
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
    # A busy machine or a cold network disk makes a new process slow, not dead.
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    # Ray would start an idle process for each core. Slots and Tune cannot use those, as they bring their own variables.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Nothing reads these without a dashboard, and each call between actors would pay for them.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
OBJECT_STORE_BYTES = 100 * 2**20
"""Only messages pass through it."""
LONGEST_SCRATCH_BYTES = 36
"""Ray keeps its sockets below the scratch folder, and a socket's whole path may have only about 100 bytes."""


@dataclass(frozen=True)
class Runtime:
    """The Ray that a sweep is connected to.

    An `embedded` one ends with the sweep. If it is `local`, it is all on this machine, and ranks meet on loopback.
    `scratch` is a temporary folder that only this user can enter, and an embedded Ray keeps its `logs` there.
    """

    embedded: bool
    local: bool
    scratch: str

    @property
    def logs(self) -> str:
        return os.path.join(_ray_folder(self.scratch), "session_latest", "logs")


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables for the length of the block."""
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
def connected(config: Config | None = None, host: str | None = None) -> Iterator[Runtime]:
    """Connect to Ray for the block: to the one in this process, the one that is named, or else an embedded one.

    With a `host`, the embedded one listens on that address, so that other nodes can join it.
    """
    settings = config.settings if config else SweepSettings()
    running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    address = settings.cluster.address or os.environ.get("RAY_ADDRESS")
    embedded = not running and address in (None, "", "local")
    if running and settings.cluster.address:
        raise SettingError("cluster.address would have no effect: this process is already connected to Ray.")
    with contextlib.ExitStack() as stack:
        scratch = _make_scratch()
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        stack.enter_context(environment(ALWAYS))
        if embedded:
            stack.enter_context(environment(EMBEDDED | OWN_TOKEN if host else _embedded_environment()))
        elif not running:
            stack.enter_context(environment(token_environment()))
        import ray

        stack.enter_context(_quiet_logs())
        if not running:
            from sweeps.cluster.private import raylet_pid, stop_embedded_ray, without_raylet_messages

            stack.enter_context(without_raylet_messages())
            stack.callback(stop_embedded_ray if embedded else ray.shutdown)
            if embedded:
                stack.enter_context(environment(gpu_variables()))
                refuse_unusable_gpus(settings.gpus, settings.workers)
                _start(scratch, host)
                with sigterm_blocked():  # it must outlive Ray's processes
                    stack.enter_context(reaping(raylet_pid(), scratch, stop_embedded_ray))
            else:
                _join(str(address))
        yield Runtime(embedded, ray.util.get_node_ip_address() == "127.0.0.1", scratch)


@contextlib.contextmanager
def lending_this_node(head: str, host: str, name: str) -> Iterator[None]:
    """For the block, make this machine a node of the embedded Ray at `head`. Its token must be in the environment."""
    with contextlib.ExitStack() as stack:
        scratch = _make_scratch()
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        stack.enter_context(environment(ALWAYS | EMBEDDED | gpu_variables()))
        from sweeps.cluster.private import joined_node

        try:
            with sigterm_blocked():
                raylet, stop = joined_node(
                    gcs_address=head,
                    node_ip_address=host,
                    node_name=name,
                    num_cpus=usable_cores(),
                    num_gpus=gpu_count(),
                    object_store_memory=OBJECT_STORE_BYTES,
                    temp_dir=_ray_folder(scratch),
                )
        except Exception as error:
            raise SweepError(f"Ray did not start on {name}: {redact(str(error))}") from error
        with sigterm_blocked():
            stack.enter_context(reaping(raylet, scratch, stop))
        yield


def own_address(peer: str) -> str:
    """Return the address of this machine from which another one is reached. Nothing is sent to it."""
    family, kind, _, _, address = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def token_environment() -> dict[str, str]:
    """Switch authentication on if the user has a token, and off if not. Ray's releases differ in their default."""
    given = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys()
    has_token = given or os.path.exists(os.path.expanduser("~/.ray/auth_token"))
    return {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token" if has_token else "disabled")}


OWN_TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
"""Ray remembers a token for the life of the process, so every embedded Ray that it starts gets the same one."""


def _embedded_environment() -> dict[str, str]:
    """Return the variables that keep an embedded Ray on loopback, and give it a token."""
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    sockets = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return EMBEDDED | sockets | {name: os.environ.get(name, value) for name, value in OWN_TOKEN.items()}


def _make_scratch() -> str:
    """Make a folder that only this user can enter: in TMPDIR, or in /tmp if Ray's sockets would not fit there."""
    scratch = tempfile.mkdtemp(prefix="sweep")
    if len(os.fsencode(scratch)) <= LONGEST_SCRATCH_BYTES:
        return scratch
    os.rmdir(scratch)
    return tempfile.mkdtemp(prefix="sweep", dir="/tmp")


def _ray_folder(scratch: str) -> str:
    """Name the embedded Ray's own folder. Ray opens that to every user, so it lies within the private one."""
    return os.path.join(scratch, "r")


def _join(address: str) -> None:
    """Connect to a running Ray, or say why that cannot be done."""
    import ray

    if address.startswith(("http", "ray://")):
        raise SettingError(
            f"cluster.address={redact(address)} is not a head node's HOST:PORT. "
            "To run on a cluster from outside it: sweeps submit SPACE address=http://HOST:8265"
        )
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit():
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()  # Ray would retry for minutes
        ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)
    except OSError as error:
        raise SettingError(f"There is no Ray at cluster.address={address}: {error}.") from None
    except ray.exceptions.AuthenticationError:
        raise SettingError(
            f"The Ray at {address} needs its own token. Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH, "
            "or RAY_AUTH_MODE=disabled if it was started without one."
        ) from None
    except ray.exceptions.RayError as error:
        raise SweepError(f"Cannot join the Ray at {address}: {error}") from None
    except (RuntimeError, ValueError) as error:  # another release of Ray or Python, or no node on this machine
        raise SettingError(f"Cannot join the Ray at cluster.address={address}: {error}") from None


def _start(scratch: str, host: str | None) -> None:
    """Start the embedded Ray.

    `_temp_dir` is a private option of Ray's. Users gain logs that others cannot read, and that go when the sweep ends.
    So is `_node_ip_address`, without which Ray would take the address of the route to the internet, if there is one.
    """
    import ray

    from sweeps.cluster.private import lean_head, patient_raylet

    try:
        # `timeout` and systemd signal every process. Ray's must outlive the driver, which closes the records first.
        with lean_head(), patient_raylet(), sigterm_blocked():
            ray.init(
                address="local",
                num_cpus=usable_cores(),
                num_gpus=gpu_count(),
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
                object_store_memory=OBJECT_STORE_BYTES,
                _temp_dir=_ray_folder(scratch),
                _node_ip_address=host,
            )
    except Exception as error:  # Ray raises a bare Exception when its processes are too slow to start
        raise SweepError(f"Ray did not start: {error} The same command tries again.") from error


@contextlib.contextmanager
def _quiet_logs() -> Iterator[None]:
    """Silence Ray's loggers. Every failure that matters reaches the user through the sweep's own messages."""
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
