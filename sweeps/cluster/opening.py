"""The way into this package. Ray reads parts of its environment on import, so it is imported only once that is set."""

import contextlib
from collections.abc import Iterator

from sweeps.cluster.runtime.start import connected
from sweeps.config.load import Config
from sweeps.results.folder import SweepFolder
from sweeps.stages.stage import Pool, Supervisor


@contextlib.contextmanager
def open_pool(config: Config, folder: SweepFolder, supervisor: Supervisor) -> Iterator[Pool]:
    with connected(config) as runtime:
        from sweeps.cluster.pool import RayPool
        from sweeps.cluster.tune.callbacks import UserCallbacks
        from sweeps.cluster.tune.schedulers import named_scheduler

        if config.settings.stopping.scheduler:
            named_scheduler(config)  # a bad one is refused before any training
        with contextlib.closing(UserCallbacks(config, supervisor.note)) as callbacks:
            pool = RayPool(config, folder, supervisor, runtime, callbacks)
            try:
                yield pool
            finally:
                pool.close()
                pool.wait()
