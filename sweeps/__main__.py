"""sweeps COMMAND [key=value ...], which does what `python -m sweeps.COMMAND` does."""

import os
import sys

from sweeps.commands import execute
from trainables.errors import nearest

COMMANDS = {
    "run": "run a sweep, or carry it on",
    "submit": "run it as a Ray job",
    "steer": "change it while it runs",
    "report": "write its report again",
    "predict": "use its model",
    "clean": "free the disk that it takes",
    "ui": "open MLflow",
}


def main() -> int:
    name, *words = sys.argv[1:] or [""]
    if name in COMMANDS:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())  # as `python -m` does, so that a module here can be named
        execute(name, words)
    if name and name not in ("-h", "--help"):
        print(f"Error: {name} is not a command. {nearest(name, COMMANDS)}", file=sys.stderr)
        return 2
    print("usage: sweeps COMMAND [key=value ...]\n")
    print("\n".join(f"  {command:<10}{meaning}" for command, meaning in COMMANDS.items()))
    print("\nEach command has a --help of its own.")
    return 0 if name else 2


if __name__ == "__main__":
    sys.exit(main())
