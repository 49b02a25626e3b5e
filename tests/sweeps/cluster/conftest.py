"""Slots that stay warm between sweeps, and a Ray cluster of three machines.

Beside the cluster, a laptop runs S3 and MLflow. Only `shared` is on all their disks.
"""

import contextlib
import json
import os
import secrets
import shutil
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.sweeps.cluster.machines import Machine, wait_for, why_not

RAY = (sys.executable, "-m", "ray.scripts.scripts")
LEAN_RAY = (
    sys.executable,
    "-c",
    "import ray._private.utils as utils; utils.get_dashboard_dependency_error = ImportError\n"
    "import ray.scripts.scripts as scripts; scripts.main()",
)
"""As if installed without the dashboard. On a busy machine its agent can take over 15 s to start, and the node dies."""
JOINING_RAY = (
    *LEAN_RAY[:2],
    "import ray._private.ray_constants as constants; constants.ENABLE_RAY_CLUSTER = True\n"
    "import ray._private.services as services; services.get_node_ip_address = lambda address=None: '127.0.0.1'\n"
    + LEAN_RAY[2],
)
"""For a node that joins the embedded Ray. The switch that keeps Ray on loopback also forbids a second node."""
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",
    "AWS_EC2_METADATA_DISABLED": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
QUICK = {
    "OMP_NUM_THREADS": "1",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
    # No test reads the dashboard's figures, which every process would gather all the time.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "5000",
    "RAY_health_check_failure_threshold": "3",
}
PATIENT = {
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "300",
}
"""Four machines share this one's cores."""
SECRETS = ("RAY_AUTH_TOKEN", "AWS_SECRET_ACCESS_KEY", "MLFLOW_PASSWORD")
"""Every machine has these in its environment."""


@dataclass
class Cluster:
    """`home` has the user's files on the laptop alone, and `disk` is each node's own."""

    laptop: Machine
    nodes: dict[str, Machine]
    home: Path
    disk: Path
    shared: Path

    def __post_init__(self):
        self.head = self.nodes["head"]
        self.dashboard, self.gcs = f"http://{self.head.address}:8265", f"{self.head.address}:6379"
        self.mlflow, self.s3 = (f"http://{self.laptop.address}:{port}" for port in (5000, 9000))
        self.results = f"s3://sweeps/all?region=us-east-1&scheme=http&endpoint_override={self.laptop.address}:9000"

    def request(self, url, body=None, method=None):
        headers = {"Content-Type": "application/json"}
        if url.startswith(self.dashboard):
            headers["Authorization"] = f"Bearer {self.laptop.environment['RAY_AUTH_TOKEN']}"
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers, method=method)
        with self.laptop.network(), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.read()

    def ray(self, *words, **options):
        return self.laptop.run(*RAY, *words, RAY_API_SERVER_ADDRESS=self.dashboard, **options)

    def start_node(self, name):
        node = self.nodes[name]
        head = ("--head", "--dashboard-host", node.address, "--temp-dir", self.disk / "ray")
        sizes = ("--num-cpus=2", f"--num-gpus={int(name == 'gpu')}", f"--object-store-memory={80 * 2**20}")
        role = head if node is self.head else ("--address", self.gcs)
        ray = RAY if node is self.head else LEAN_RAY
        node.run(*ray, "start", *role, *sizes, "--node-ip-address", node.address, check=True)

    def start(self):
        laptop, store = self.laptop, f"sqlite:///{self.home}/mlflow.db"
        laptop.start("s3", sys.executable, "-m", "moto.server", "-H", laptop.address, "-p", 9000)
        options = ("--workers", 1, "--backend-store-uri", store, "--artifacts-destination", self.home / "artifacts")
        laptop.start("mlflow", sys.executable, "-m", "mlflow", "server", "--host", laptop.address, *options)
        self.start_node("head")
        with ThreadPoolExecutor() as threads:
            list(threads.map(self.start_node, self.nodes.keys() - {"head"}))
        wait_for(lambda: laptop.listens(9000) and laptop.listens(5000), "S3 and MLflow")
        self.request(f"{self.s3}/sweeps", method="PUT")


@contextlib.contextmanager
def kept_slots():
    """Every sweep in the block trains in the slots of the first, which spares new workers and their imports.

    All must ask for the same slots, and have their code in the same folder.
    """
    from sweeps.cluster.pool import RayPool
    from sweeps.cluster.slots.private import without_barrier_actor

    started, start = [], RayPool._start_slots

    def start_once(pool, eager):
        if not started:
            started.append(start(pool, eager))
        return started[0]

    with without_barrier_actor(), pytest.MonkeyPatch.context() as patch:  # the slots end outside any sweep
        patch.setattr(RayPool, "_start_slots", start_once)
        patch.setattr(RayPool, "close", lambda pool: None)
        patch.setattr(RayPool, "wait", lambda pool: None)
        yield
        for slots in started:
            slots.close()
            slots.wait()


@pytest.fixture(scope="module")
def warm_slots(shared_ray):
    with kept_slots():
        yield


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("moto", reason="needs moto's S3 server, from the dev extra")
    if reason := why_not():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        base = Path(tempfile.mkdtemp(prefix="c"))  # Ray's socket paths must be short
        stack.callback(shutil.rmtree, base)
        home, disk, shared, settings = (base / name for name in ("home", "d", "shared", "settings"))
        for folder in (home, disk, shared, settings):
            folder.mkdir()
        (settings / "ray_bootstrap_config.yaml").write_text("{}")  # without it, a head asks which cloud it is on
        environment = QUIET | QUICK | PATIENT | {"PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
        environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(Path(__file__).with_name("logical_gpu"))])
        environment |= {"HOME": str(settings), "TMPDIR": str(disk), "SHARED": str(shared), "AWS_ACCESS_KEY_ID": "test"}
        environment |= {name: secrets.token_hex(16) for name in SECRETS}
        laptop, nodes = Machine("laptop", 1, environment, base, [disk]), {}
        stack.callback(laptop.power_off)
        for number, name in enumerate(("head", "cpu", "gpu"), 2):
            nodes[name] = Machine(name, number, environment, base, [home, disk], switch=laptop)
            stack.callback(nodes[name].power_off)
        started = Cluster(laptop, nodes, home, disk, shared)
        started.start()
        yield started
