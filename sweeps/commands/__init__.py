"""One module for each command. Each has a `main` that takes the command's words."""

import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from sweeps.errors import exit_status


def execute(name: str, words: Sequence[str] | None = None) -> NoReturn:
    """Run a command on `words`, or on this process's arguments, and exit with its status."""
    given = sys.argv[1:] if words is None else words
    gc.set_threshold(20_000)  # imports make a million objects and no garbage, and looking through them takes a second
    sys.exit(exit_status(lambda: import_module(f"sweeps.commands.{name}").main(given)))
