"""Everything that touches Ray's private interfaces. tests/sweeps/cluster/test_private.py fails if Ray changes one."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from ray._private import node, ray_constants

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
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


def without_helper_actors(trainer: Any) -> Any:
    """Drop the two Train callbacks that start an actor each, at seconds of imports per slot.

    A slot has no Ray dataset to shard. The placement group's cleaner needs the dashboard, and guards against a killed
    controller in a job that lives on; a slot's group ends with its driver.
    """
    create = trainer._create_default_callbacks
    trainer._create_default_callbacks = lambda: [one for one in create() if type(one).__name__ not in UNUSED_CALLBACKS]
    return trainer
