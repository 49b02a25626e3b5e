"""How a command ends."""

import sys
from collections.abc import Callable

from search_spaces import SpaceError
from sweeps.redaction import redact
from trainables.errors import SettingError
from trainables.storage import StorageError


class SweepError(RuntimeError):
    """The sweep ended without a winner, for a reason other than bad input. The same command carries on."""

    def __init__(self, reason: str, traceback: str = "") -> None:
        super().__init__(f"{traceback}\n{reason}".lstrip())
        self.reason = reason


class StartFailed(Exception):
    """An arm's program fails at the point where its search starts. `error` ends the command if no other point works."""

    def __init__(self, error: SettingError | SweepError) -> None:
        self.reason = error.reason if isinstance(error, SweepError) else str(error)
        super().__init__(self.reason)
        self.error = error


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command: 0 for success, 2 for bad input, 1 otherwise. An expected failure is one message."""
    try:
        return command() or 0
    except (SettingError, SpaceError) as error:
        print(f"Error: {redact(str(error))}", file=sys.stderr)
        return 2
    except (SweepError, StorageError) as error:
        print(redact(str(error)), file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    return 1
