"""Starting Ray, the Tune adapter and the TorchTrainer slots: the only importers of Ray."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sweeps.cluster.slots.pool import RayPool
    from sweeps.config.load import Config
    from sweeps.results.folder import SweepFolder


@contextlib.contextmanager
def open_pool(config: "Config", folder: "SweepFolder") -> Iterator["RayPool"]:
    """Ray reads some of its environment on import, so nothing here imports it before `connected` has set that."""
    from sweeps.cluster.runtime.start import connected

    with connected(config) as runtime:
        from sweeps.cluster.slots.pool import RayPool

        pool = RayPool(config, folder, runtime)
        try:
            yield pool
        finally:
            pool.wait()
