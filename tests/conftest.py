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

ON_RAY = ("test_example.py", "test_installed.py", "test_on_ray.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` runs two lanes of about the same length. Most tests that start Ray share one, and take turns."""
    for item in items:
        on_ray = item.path.parent.name == "cluster" or item.path.name in ON_RAY
        item.add_marker(pytest.mark.xdist_group("ray" if on_ray else "others"))


@pytest.fixture(scope="module")
def shared_ray():
    """One embedded Ray with two CPUs for a whole module. `sweeps.sweep` uses it and leaves it running."""
    from sweeps.cluster.connection import connected, environment

    with environment({"RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 0}'}), connected() as runtime:
        yield runtime
