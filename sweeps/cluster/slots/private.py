"""The uses of Ray Train's private interfaces. The tests on real Ray fail if it changes one.

A stock `TorchTrainer.fit()` starts up to five helper actors beside its workers. Each is a new process that imports Ray
Train and Ray Data, at about 3 CPU-seconds and 0.2 GB on the driver's node. A slot needs none of them, so users gain
that time before their first trial, and that memory, for every slot.
"""

import asyncio
import contextlib
import types
from collections.abc import Iterator
from typing import Any

import ray
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2._internal.execution.controller.controller import TrainController
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import state, worker_group

from sweeps.cluster.private import replaced

UNUSED_CALLBACKS = {"DatasetsCallback", "PlacementGroupCleanerCallback"}
"""A slot has no Ray dataset to shard, and its placement group ends with the driver."""


class LeanTrainer(TorchTrainer):
    """A TorchTrainer without helper actors. Use it inside `without_barrier_actor`.

    Its controller runs on the thread that calls `fit()`. Users gain three processes less for each slot.
    """

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [callback for callback in callbacks if type(callback).__name__ not in UNUSED_CALLBACKS]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        arguments["scaling_policy"] = _Scaling(arguments["scaling_policy"].scaling_config)
        controller = _Controller(**arguments)
        asyncio.run(controller.run())
        return controller.get_result()


class _Scaling(FixedScalingPolicy):
    """Sends no requests to the autoscaling coordinator, so users gain one process less.

    The autoscaler sees the slot's placement group anyway.
    """

    def _send_resource_request(self) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass

    def _cancel_resource_request(self) -> None:
        pass


class _WorkerGroup(worker_group.WorkerGroup):
    """Starts workers without handles to the controller and the barrier, which are no actors here."""

    def _init_train_context_on_workers(self, workers: Any, sync_actor: Any, train_context_args: Any) -> None:
        """There are no actors to hand over. Only `ray.train.report` and its kin use them, and slots never do."""
        shared = {
            "train_run_context": self._train_run_context,
            "storage_context": self._storage_context,
            "worker_callbacks": self._worker_callbacks_to_propagate,
            "synchronization_actor": None,
            "controller_actor": None,
        }
        calls = []
        for rank, worker in enumerate(workers):
            own = {name: values[rank] for name, values in train_context_args.items()}
            calls.append(
                worker.actor.init_train_context.remote(distributed_context=worker.distributed_context, **shared, **own)
            )
        ray.get(calls)


class _Controller(TrainController):
    """Train's controller, with our worker group."""

    worker_group_cls = _WorkerGroup


@contextlib.contextmanager
def without_barrier_actor() -> Iterator[None]:
    """Start no actor for `ray.train.report`, which slots never call. Users gain one process less for each slot.

    This changes nothing for the user's own trainers, whose controllers are other processes.
    """
    nothing = types.SimpleNamespace()
    nothing.options = nothing.remote = lambda **_: nothing
    with (
        replaced(worker_group, "SynchronizationActor", nothing),
        replaced(state, "_shutdown_sync_actor", lambda _: None),
    ):
        yield


def train_environment() -> dict[str, str]:
    """Return the variables that a controller actor would pass on. Users' `RAY_TRAIN_*` settings so reach workers."""
    return get_env_vars_to_propagate()


def found_no_resources(error: Exception) -> bool:
    """Whether a trainer failed only because its resources did not come in time.

    Users gain a slot that waits for a busy or growing cluster, where it would be given up as broken.
    """
    return isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError)
