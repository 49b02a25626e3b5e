"""One driver per sweep in an object store, which has no locks.

A driver keeps a file of its own in `driver.lock/` and rewrites it every few seconds. A new driver watches the files
there, and takes one that never changes to be a dead driver's, so clocks need not agree. Each driver writes its own
file before it reads the others, so if two start together, at least one sees the other and gives way. That needs a
store whose listings are up to date, as S3's are.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from trainables.errors import SettingError
from trainables.storage import Location, StorageError

EXPIRY_SECONDS = 10.0
RENEWALS = 5
"""How often a driver rewrites its file within `EXPIRY_SECONDS`."""


class Lease:
    """One driver's claim on a sweep's folder. `holder` describes the driver to any that is refused."""

    def __init__(self, folder: Location, holder: str) -> None:
        self._folder = folder
        self._holder = holder
        self._files = folder / "driver.lock"
        self._own = self._files / uuid.uuid4().hex
        self._lock = threading.Lock()
        self._renewed = 0.0
        self._lost = False

    def _others(self) -> dict[str, bytes]:
        """Read the other drivers' files."""
        found = {}
        for name in set(self._files.names()) - {self._own.name}:
            with contextlib.suppress(FileNotFoundError):
                found[name] = (self._files / name).read()
        return found

    def _write(self) -> None:
        """Write this driver's file, with content that it has never had."""
        self._own.write(f"{self._holder}\n{uuid.uuid4().hex}")

    def _unchanged(self, seen: dict[str, bytes]) -> dict[str, bytes]:
        """The other drivers' files. Raises if one is new or has changed since `seen`, as its driver then lives."""
        now = self._others()
        if alive := [content for name, content in now.items() if seen.get(name) != content]:
            holder = alive[0].decode().partition("\n")[0]
            raise SettingError(f"{self._folder} is in use by {holder}. Wait for it, or choose another name=.")
        return now

    def acquire(self) -> None:
        """Take the lease once every other driver's file has stood still for its term. Raise if one lives."""
        seen = self._others()
        deadline = time.monotonic() + EXPIRY_SECONDS
        while seen and time.monotonic() < deadline:
            time.sleep(EXPIRY_SECONDS / RENEWALS / 4)
            seen = self._unchanged(seen)
        self._renewed = time.time()
        self._write()
        for name in self._unchanged(seen):
            (self._files / name).delete()

    def renew(self) -> None:
        """Rewrite this driver's file, unless another driver has taken over."""
        with self._lock:
            started = time.time()
            self._lost = self._lost or not self._own.exists()
            if not self._lost:
                self._write()
                self._lost = bool(self._others())
                self._renewed = started

    def check(self) -> None:
        """Raise unless this driver may write. This reads the wall clock, which runs on while a machine is asleep."""
        if self._lost or abs(time.time() - self._renewed) > EXPIRY_SECONDS / 2:
            self.renew()
        if self._lost:
            raise StorageError(
                f"Another driver took over {self._folder} while this one was stalled, so it has stopped."
            )

    def release(self) -> None:
        """Give the lease up."""
        with self._lock, contextlib.suppress(StorageError):
            self._lost = True
            self._own.delete()


@contextlib.contextmanager
def leased(folder: Location, holder: str) -> Iterator[Callable[[], None]]:
    """Hold the lease, and renew it in a thread. Yields the check to call before each write."""
    lease = Lease(folder, holder)
    over = threading.Event()

    def keep() -> None:
        while not over.wait(EXPIRY_SECONDS / RENEWALS):
            with contextlib.suppress(StorageError):  # `check` tries again, and raises
                lease.renew()

    with contextlib.ExitStack() as stack:
        stack.callback(lease.release)
        try:
            lease.acquire()
        except StorageError as error:
            raise SettingError(f"{error} Check results=, and the store's credentials.") from None
        stack.callback(over.set)
        threading.Thread(target=keep, daemon=True, name="lease").start()
        yield lease.check
