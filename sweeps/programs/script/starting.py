"""Starting a script or a command in its working folder, with its own environment and a terminal that gives no input."""

import contextlib
import fcntl
import os
import struct
import subprocess
import termios
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeps.programs.own_loop import guard
from sweeps.programs.own_loop.invocation import Invocation
from sweeps.programs.own_loop.runner import give_config, nearby_paths
from sweeps.programs.own_loop.workplace import Site, Workplace
from sweeps.programs.script.environment import own_variables
from trainables.own_loop import FOLDER_VARIABLE

TERMINAL_SIZE = (24, 120)


def spawn(
    words: list[str], site: Site, variables: Mapping[str, str], more: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Start a process in a session of its own, with pipes for its output. A PYTHONPATH in `more` goes in front."""
    paths = filter(None, [more.get("PYTHONPATH"), variables.get("PYTHONPATH")])
    environment = {**variables, **more, "PYTHONPATH": os.pathsep.join(paths), "PWD": site.folder}
    pipe = subprocess.PIPE
    with _terminal() as (keyboard, held):
        return subprocess.Popen(
            [*site.launcher, *words], cwd=site.folder, env=environment, stdin=keyboard, stdout=pipe, stderr=pipe,
            pass_fds=held, start_new_session=True,
        )  # fmt: skip


@contextlib.contextmanager
def _terminal() -> Iterator[tuple[int, list[int]]]:
    """A terminal that has a size, and at which reading finds the end at once. The process must hold its other end."""
    try:
        held, keyboard = os.openpty()
    except OSError:  # a container may have none
        yield subprocess.DEVNULL, []
        return
    try:
        fcntl.ioctl(keyboard, termios.TIOCSWINSZ, struct.pack("4H", *TERMINAL_SIZE, 0, 0))
        modes = termios.tcgetattr(keyboard)
        modes[3] &= ~(termios.ICANON | termios.ECHO)
        modes[6][termios.VMIN] = modes[6][termios.VTIME] = 0
        termios.tcsetattr(keyboard, termios.TCSANOW, modes)
        yield keyboard, [held]
    finally:
        os.close(held)
        os.close(keyboard)


@dataclass(frozen=True)
class Start:
    """A way to run a program outside any trial. `files` is its trial folder."""

    invocation: Invocation
    workplace: Workplace
    files: Path

    def spawn(self, words: list[str], more: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Start this command, with `more` variables."""
        site = self.workplace.site
        variables = own_variables(self.invocation, self.workplace.code, site)
        variables |= {FOLDER_VARIABLE: str(self.files), guard.RUN_VARIABLE: self.workplace.scratch}
        return spawn(words, site, variables, more)

    def written(self) -> list[str]:
        """The files that it has written, as they would be named in a trial's `files/`."""
        self.workplace.collect(self.files)
        return sorted(str(path.relative_to(self.files)) for path in self.files.rglob("*") if not path.is_dir())


@contextlib.contextmanager
def throwaway(program: Mapping[str, Any], code: str) -> Iterator[Start]:
    """A working folder for short runs of a recipe's `program`. Afterwards their processes and files are gone."""
    workplace = Workplace(code, program.get("shared", ()), nearby_paths(program, []))
    with contextlib.closing(workplace):
        files = Path(workplace.scratch, "files")
        files.mkdir()
        workplace.prepare()
        config = give_config(Invocation.of(program, None, files), workplace)
        yield Start(Invocation.of(program, None, files, config, workplace.site.tree), workplace, files)
