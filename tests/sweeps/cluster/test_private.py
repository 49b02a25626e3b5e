"""What the embedded Ray gains from Ray's private interfaces. These fail when Ray changes one of them."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT
from tests.sweeps.cluster.test_command import assert_all_end

pytestmark = [pytest.mark.slow, pytest.mark.every_version]

LOOK_AROUND = """
import json, os, psutil, subprocess, sys
from sweeps.cluster.connection import connected
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
with connected() as runtime:
    import ray
    start = lambda: subprocess.Popen(["sleep", "100"], start_new_session=True, stdout=subprocess.DEVNULL).pid
    seen = {"stuck": ray.get(ray.remote(start).remote()), "scratch": runtime.scratch}
    seen["commands"] = [child.cmdline() for child in psutil.Process().children()]
    seen["cpus"] = ray.cluster_resources()["CPU"]
    seen["mode"] = os.stat(runtime.scratch).st_mode & 0o777
    seen["logs"] = [os.path.realpath(runtime.logs), os.listdir(runtime.logs)]
    join = f"import ray; ray.init({ray.get_runtime_context().gcs_address!r})"
    tokenless = os.environ | {"RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": ""}
    seen["stranger"] = subprocess.run([sys.executable, "-c", join], env=tokenless, capture_output=True).stderr.decode()
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What a program saw of its embedded Ray, which has ended since. It had one core, and too long a TMPDIR."""
    home = tmp_path_factory.mktemp("a-folder-with-a-name-that-is-far-too-long")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # should the API server start after all, it asks nobody
    environment = os.environ | {"HOME": str(home), "TMPDIR": str(home)}
    command = [sys.executable, "-c", LOOK_AROUND]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, cwd=ROOT, check=True).stdout)


def test_the_head_runs_no_api_server_and_no_monitor(seen):
    programs = {Path(word).name for command in seen["commands"] for word in command[:3]}
    assert {"gcs_server", "raylet"} <= programs
    assert {name for name in programs if name.endswith(".py")} == {"reaper.py"}


def test_a_process_without_the_token_cannot_join(seen):
    assert "AuthenticationError" in seen["stranger"]


def test_it_has_only_the_cores_that_its_process_may_use(seen):
    assert seen["cpus"] == 1


def test_rays_files_lie_in_a_folder_that_no_other_user_can_enter_and_go_with_it(seen):
    logs, names = seen["logs"]
    assert seen["mode"] == 0o700
    assert Path(logs).is_relative_to(os.path.realpath(seen["scratch"])) and "raylet.out" in names
    assert not os.path.exists(seen["scratch"])


def test_a_process_that_the_raylet_does_not_end_still_goes_with_the_embedded_ray(seen):
    with contextlib.suppress(psutil.NoSuchProcess):
        assert_all_end([psutil.Process(seen["stuck"])])


def test_the_head_is_on_loopback_also_if_ray_was_imported_before_the_environment_was_set(monkeypatch):
    from ray._private import ray_constants, services

    from sweeps.cluster.private import lean_head

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda address: "the outward address")
    with lean_head():
        assert services.get_node_ip_address() == "127.0.0.1"
    assert services.get_node_ip_address() == "the outward address"


def test_the_raylets_messages_can_be_switched_off(capsys):
    from ray._private import worker

    from sweeps.cluster.private import without_raylet_messages

    with without_raylet_messages():
        worker.print_to_stdstream({"lines": ["hidden"], "pid": "raylet", "is_err": False}, ignore_prefix=False)
    worker.print_to_stdstream({"lines": ["shown"], "pid": "raylet", "is_err": False}, ignore_prefix=False)
    printed = capsys.readouterr().out
    assert ("hidden" in printed, "shown" in printed) == (False, True)
