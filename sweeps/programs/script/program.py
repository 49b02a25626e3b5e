"""A script as a program: where it lies, and the options that it declares."""

import os
from pathlib import Path
from typing import Any

from sweeps.config.code import script_files
from sweeps.config.compose import absolute_path
from sweeps.config.script_options import command_words, read_options
from sweeps.programs.own_loop.program import OwnLoopJob, OwnLoopProgram
from trainables.errors import SettingError, nearest


class ScriptJob(OwnLoopJob):
    runner = "sweeps.programs.script.runner:ScriptRunner"


class ScriptProgram(OwnLoopProgram):
    """A Python file, which gets its `args` on the command line."""

    key = code_key = "script"
    job_class = ScriptJob

    def code_folder(self) -> str:
        """A script that lies outside the space's folder runs in its own."""
        folder = super().code_folder()
        path = self._words()[0]
        if self.composed.tree.get("code") or Path(path).is_relative_to(folder):
            return folder
        return os.path.dirname(path)

    def _words(self) -> list[str]:
        """The script's absolute path, and the fixed words that follow it."""
        script = self.composed.tree["script"]
        path, *words = map(str, script if isinstance(script, list) else [script])
        return [absolute_path(path, Path(super().code_folder())), *words]

    @property
    def named(self) -> dict[str, Any]:
        path, *words = self._words()
        return {"script": [os.path.relpath(path, self.code_folder()), *words]}

    def source_files(self) -> dict[str, Path]:
        return script_files(Path(self.code, self.named["script"][0]), Path(self.code))

    def read_arguments(self, fresh: bool) -> None:
        name = self.named["script"][0]
        path = Path(self.code, name)
        if path.suffix != ".py" or not path.is_file():
            beside = [file.name for file in path.parent.glob("*.py")]
            raise SettingError(
                f"script={name} is not a Python file in {self.code}. "
                f"{nearest(path.name, beside)} Its arguments go in `args`."
            )
        try:
            self.options = read_options(self.source_files().values())
        except SyntaxError as error:
            raise SettingError(f"{error.filename}, line {error.lineno}, cannot be read: {error.msg}.") from None

    def refuse_arguments(self, args: dict[str, Any], style: str) -> None:
        command_words(args, style, self.options)

    def code_root(self) -> str | None:
        return self.code

    def folder_to_upload(self) -> str | None:
        return self.code_folder()
