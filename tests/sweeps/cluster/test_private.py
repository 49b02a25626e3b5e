"""These fail when Ray changes a private interface that sweeps/cluster/private.py relies on."""

import inspect

import pytest

pytestmark = pytest.mark.slow


def test_a_head_starts_its_api_server_and_monitor_through_the_methods_that_are_replaced():
    from ray._private import node, services

    source = inspect.getsource(node.Node.start_head_processes)
    assert "self.start_api_server(" in source
    assert "self.start_monitor(" in source
    assert "self.start_log_monitor(" in inspect.getsource(node.Node.start_ray_processes)
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services.get_node_ip_address)


def test_the_raylets_messages_can_be_switched_off(capsys):
    from ray._private import worker

    from sweeps.cluster.private import without_raylet_messages

    with without_raylet_messages():
        worker.print_to_stdstream({"lines": ["hidden"], "pid": "raylet", "is_err": False}, ignore_prefix=False)
    worker.print_to_stdstream({"lines": ["shown"], "pid": "raylet", "is_err": False}, ignore_prefix=False)
    printed = capsys.readouterr().out
    assert ("hidden" in printed, "shown" in printed) == (False, True)
