"""The way into this package. Ray reads parts of its environment on import, so it is imported only once that is set."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from sweeps.cluster.connection import Runtime, connected
from sweeps.config.checked import Config
from sweeps.errors import SweepError
from sweeps.redaction import redact
from sweeps.results.folder import SweepFolder
from sweeps.scheduling.stage import Pool, Supervisor

OpenPool = Callable[[Config, SweepFolder, Supervisor], contextlib.AbstractContextManager[Pool]]


@contextlib.contextmanager
def open_pool(
    config: Config,
    folder: SweepFolder,
    supervisor: Supervisor,
    connect: Callable[[Config], contextlib.AbstractContextManager[Runtime]] = connected,
) -> Iterator[Pool]:
    """Connect to Ray, and yield the pool of slots on which the sweep's stages run."""
    with connect(config) as runtime:
        from sweeps.cluster.pool import RayPool
        from sweeps.cluster.slots.private import without_barrier_actor
        from sweeps.cluster.tune.named import named_scheduler
        from sweeps.cluster.tune.tuner import UserCallbacks

        if config.settings.stopping.scheduler:
            named_scheduler(config)  # a bad one is refused before any training
        with contextlib.closing(UserCallbacks(config, supervisor.note)) as callbacks, without_barrier_actor():
            pool = RayPool(config, folder, supervisor, runtime, callbacks)
            try:
                yield pool
            except SweepError:
                _keep_ray_logs(runtime, folder)
                raise
            finally:
                pool.close()
                pool.wait()


@contextlib.contextmanager
def open_pools(config: Config) -> Iterator[OpenPool]:
    """Connect to Ray once, and yield an `open_pool` for one sweep after another. Each gets new worker processes."""
    with connected(config) as runtime:
        yield functools.partial(open_pool, connect=lambda _: contextlib.nullcontext(runtime))


def _keep_ray_logs(runtime: Runtime, folder: SweepFolder) -> None:
    """Copy an embedded Ray's error logs to the sweep's folder. They may be all that explains a worker's death."""
    logs = Path(runtime.logs)
    with contextlib.suppress(OSError):
        for file in (*logs.glob("*.err"), *logs.glob("raylet.out")):
            (folder / "logs" / "ray" / file.name).write(redact(file.read_text(errors="replace")), durable=False)
