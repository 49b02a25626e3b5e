"""One driver per sweep."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Callable, Iterator

from sweeps.results.lease import leased
from trainables.errors import SettingError
from trainables.storage import Location


@contextlib.contextmanager
def exclusive(folder: Location) -> Iterator[Callable[[], None]]:
    """Lock the folder, and yield a function that raises if another driver has taken it over.

    That can only happen in an object store. On a disk, the system holds the lock until this process ends.
    """
    holder = f"process {os.getpid()} on {socket.gethostname()}"
    if not folder.local:
        with leased(folder, holder) as check:
            yield check
        return
    try:
        os.makedirs(folder.uri, exist_ok=True)
        file = open((folder / "driver.lock").uri, "a+")  # noqa: SIM115
    except OSError as error:
        raise SettingError(f"Cannot write to {folder}: {error.strerror}. Choose another results=.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            raise SettingError(f"{folder} is in use by {file.read()}. Wait for it, or choose another name=.") from None
        file.truncate(0)
        file.write(holder)
        file.flush()
        yield lambda: None


def may_be_held(folder: Location) -> bool:
    """Whether a driver has the lock. In an object store, a killed driver's lease looks like a living one's."""
    if not folder.local:
        return bool((folder / "driver.lock").names())
    try:
        with open((folder / "driver.lock").uri) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
