"""A script as a program: where it lies, and the options that its parser has."""

import os
from pathlib import Path
from typing import Any

from sweeps.config.code import script_files
from sweeps.config.compose import absolute_path
from sweeps.config.recipes import Recipe
from sweeps.config.settings import SweepSettings
from sweeps.programs.own_loop.options import command_words, plain_name
from sweeps.programs.own_loop.program import OwnLoopJob, OwnLoopProgram
from sweeps.programs.script import short_runs
from trainables.errors import SettingError, nearest
from trainables.settings import Objective, listed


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
        self.observe_options(refuses_others=True)

    def observe_options(self, refuses_others: bool) -> None:
        """Fill `options` from a start of the script. Refuse an argument that it lacks, if only its parser gets them."""
        tree = self.composed.tree
        given = [key.removeprefix("args.") for key in self.given_keys() if key.startswith("args.")]
        needs_seed = any(tree.get(key) for key in ("seed", "finalists", "finalist_seeds"))
        if not (given or self.composed.search or needs_seed):
            return
        objective = Objective.model_validate(listed(self.resolve({}).get("objective") or {})[0])
        wanted = {*map(plain_name, given), plain_name(tree.get("seed_arg") or "seed")}
        found = short_runs.describe(self.recipe({}).program, self.code, objective, wanted)
        self.options = found.options
        unknown = [name for name in given if plain_name(name) not in found.options]
        if unknown and refuses_others and found.is_complete and tree.get("args_style") != "hydra":
            problem = f"args.{unknown[0]} is no option of the script."
            raise SettingError(problem, f"args.{unknown[0]}", nearest(plain_name(unknown[0]), found.options))

    def debug(self, settings: SweepSettings, recipe: Recipe) -> None:
        short_runs.debug(recipe.program, self.code, self.options, settings.objective)

    def refuse_arguments(self, args: dict[str, Any], style: str) -> None:
        command_words(args, style, self.options)

    def code_root(self) -> str | None:
        return self.code

    def folder_to_upload(self) -> str | None:
        return self.code_folder()
