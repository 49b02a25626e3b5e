"""A command as a program: its words, and the files in the code's folder that it runs."""

import itertools
import os
import re
import shutil
from pathlib import Path
from typing import Any

from sweeps.config import environment
from sweeps.config.code import script_files, walk_imports
from sweeps.programs.own_loop.invocation import search_path
from sweeps.programs.own_loop.program import OwnLoopProgram
from sweeps.programs.script.program import ScriptProgram
from trainables.errors import SettingError

SOURCE_BYTES = 2**20
SOURCE_SUFFIXES = (".py", ".sh", ".bash", ".zsh", ".r", ".jl", ".js", ".lua", ".pl", ".rb", ".m")
WORD = re.compile(r"[\w./-]+")


class CommandProgram(ScriptProgram):
    """A list of words that is started without a shell. Its `args` follow them, as a script's do."""

    key = code_key = "command"

    def code_folder(self) -> str:
        return OwnLoopProgram.code_folder(self)

    @property
    def named(self) -> dict[str, Any]:
        """Nothing is to be located: the words are settings like any other, and may hold interpolations."""
        return {}

    @property
    def _command(self) -> list[str]:
        command = self.composed.tree["command"]
        return list(map(str, command if isinstance(command, list) else [command]))

    def refuse_foreign_keys(self) -> None:
        super().refuse_foreign_keys()
        if environment.variables_in(self._command):
            problem = "The words of `command` are stored as they stand, so ${oc.env:...} is refused there."
            raise SettingError(problem, "command", "Put it in `args` or `env`.")

    def read_arguments(self, fresh: bool) -> None:
        """See the options of the parser that the command reaches. A wrapper may take arguments that no parser has."""
        self._refuse_unstartable()
        if any(key.startswith("args.") for key in self.given_keys()):
            self.observe_options(refuses_others=False)

    def _refuse_unstartable(self) -> None:
        first = self._command[0]
        if os.sep in first:
            is_found = shutil.which(os.path.join(self.code, os.path.expanduser(first)))
        else:
            is_found = shutil.which(first, path=search_path(self.python, self.composed.tree.get("env") or {}))
        if is_found or "${" in first:
            return
        if " " in first:
            way_out = f"It is a list of words, and no shell reads it: command=[{','.join(first.split())}]."
        elif Path(self.code, first).is_file():
            way_out = f"Name what runs it, as in command=[bash,{first}], or make it executable and write ./{first}."
        else:
            way_out = f"It is looked for on PATH or, if it holds a slash, from {self.code}."
        raise SettingError(f"command={first} is no program that can be run.", "command", way_out)

    def source_files(self) -> dict[str, Path]:
        """The sources that the words name, those that a wrapper names in turn, and the local modules of each."""
        code = Path(self.code)
        found: dict[str, Path] = {}
        waiting = [self._command]
        while waiting:
            words = [part for word in waiting.pop() for part in WORD.findall(word)]
            for option, module in itertools.pairwise(words):
                if option == "-m":
                    found |= walk_imports(code, module)[0] | walk_imports(code, f"{module}.__main__")[0]
            # After a variable, as in `$HERE/train.py`, a path starts with a slash or with the variable's name.
            names = {name for word in words for name in (word, word.partition("/")[2])}
            for name in sorted(names - found.keys()):
                file = code / name
                if not _is_source(file, code):
                    continue
                if file.suffix == ".py":
                    found |= script_files(file, code)
                else:
                    found[name] = file
                    waiting.append(file.read_text(errors="replace").splitlines())
        return found


def _is_source(file: Path, code: Path) -> bool:
    if not (file.is_relative_to(code) and os.path.isfile(file) and file.stat().st_size <= SOURCE_BYTES):
        return False
    return file.suffix.lower() in SOURCE_SUFFIXES or file.read_bytes().startswith(b"#!")
