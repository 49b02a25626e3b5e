"""Writing on other threads, so that a slow disk or store does not keep the driver from its slots."""

from collections.abc import Callable
from concurrent import futures

THREADS = 32


class Background:
    """Actions under one name run in order, and none runs after one that failed. Different names run side by side."""

    def __init__(self) -> None:
        self._threads = futures.ThreadPoolExecutor(THREADS, thread_name_prefix="results")
        self._last: dict[str, futures.Future[None]] = {}

    def submit(self, name: str, action: Callable[[], None]) -> None:
        before = self._last.get(name)

        def run() -> None:
            if before:
                before.result()  # it was submitted earlier, so it already has a thread
            action()

        self._last[name] = self._threads.submit(run)

    def wait(self, name: str | None = None) -> None:
        """Wait for the actions under this name, or for all. Raises what one of them raised."""
        if name is None:
            futures.wait(self._last.values())
            self.check()
        elif name in self._last and self._last[name].exception():
            self.wait()

    def check(self) -> None:
        """Raise what an action has raised. The others end first, so that none outlives the driver's lock."""
        for name, future in list(self._last.items()):
            if not future.done():
                continue
            if error := future.exception():
                futures.wait(self._last.values())
                self._last.clear()
                raise error
            del self._last[name]
