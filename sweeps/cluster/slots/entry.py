"""The function that a slot's TorchTrainer runs on each worker."""

import gc
import signal

from sweeps.cluster.slots.spec import SlotSpec


def serve_slot(config: dict[str, SlotSpec]) -> None:
    # An embedded Ray is started with SIGTERM blocked. Processes that the task starts must not inherit that.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    # Imports make many objects and no garbage. Once they are frozen, no later collection has to look at them.
    gc.disable()
    import torch._dynamo  # noqa: F401 - the first optimiser would import it, while a trial waits

    from sweeps.cluster.slots.worker import serve

    gc.freeze()
    gc.enable()
    serve(config["spec"])
