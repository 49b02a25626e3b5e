"""The `sweeps` command. `sweeps COMMAND` does what `python -m sweeps.COMMAND` does."""

import os
import shlex
import sys
from importlib import metadata

from sweeps.commands import execute
from trainables.errors import nearest

COMMANDS = {
    "run": "run a sweep, or carry it on",
    "compare": "compare finished sweeps",
    "submit": "run it as a Slurm job, or as a job on a Ray cluster",
    "steer": "change it while it runs",
    "report": "write its report again",
    "predict": "use its model",
    "clean": "free the disk that it takes",
    "ui": "open MLflow",
}
PACKAGES = ("sweeps", "trainables", "search_spaces")
EXAMPLES = """\
  sweeps run train.py               draft a space for your script
  sweeps run sweep.yaml trials=40   search it; the same command resumes
  sweeps run --help                 each command has examples of its own"""


def main() -> int:
    name, *words = sys.argv[1:] or [""]
    if name in ("help", "-h", "--help") and words:
        name, *words = [*words, "--help"]
    if name in COMMANDS:
        if hiding := next(filter(os.path.isfile, (f"{package}.py" for package in PACKAGES)), None):
            print(f"Error: the workers would import your {hiding} in place of this tool. Rename it.", file=sys.stderr)
            return 2
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())  # as `python -m` does, so that a module here can be named
        execute(name, words)
    if name == "--version":
        print(metadata.version("sweep-and-prune"))
        return 0
    if name not in ("", "help", "-h", "--help"):
        is_space = name.startswith("space=") or os.path.isfile(name)
        way_out = f"To run it: sweeps run {shlex.quote(name)}" if is_space else nearest(name, COMMANDS)
        print(f"Error: {name} is not a command. {way_out}", file=sys.stderr)
        return 2
    print("usage: sweeps COMMAND [key=value ...]\n")
    print("\n".join(f"  {command:<10}{meaning}" for command, meaning in COMMANDS.items()))
    print(f"\nExamples:\n{EXAMPLES}")
    return 0 if name else 2


if __name__ == "__main__":
    sys.exit(main())
