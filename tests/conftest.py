import gc
import os

# Before anything imports Ray or MLflow: the tests stay on this machine, with or without a network.
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_ENABLE_AUTO_CONNECT="0",
    RAY_USAGE_STATS_ENABLED="0",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
)
if not os.environ.get("TEST_GPU"):  # `make test-gpu` sets it. All other tests expect a CPU's numbers.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    collect_ignore = ["gpu"]

import pytest

SLOWEST = ("tests/sweeps/cluster/", "tests/zoo/", "tests/stored/", "tests/docs/")


def pytest_collection_modifyitems(items):
    """`make test` hands out whole files. With the slowest first, its workers end at about the same time."""
    items.sort(key=lambda item: not item.nodeid.startswith(SLOWEST))


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Spare every later collection of garbage the walk through all that the libraries' imports have made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def shared_ray():
    """One embedded Ray with two CPUs for a whole module. `sweeps.sweep` uses it and leaves it running."""
    from sweeps.cluster.connection import connected, environment

    with environment({"RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 0}'}), connected() as runtime:
        yield runtime
