"""What one run of a program is given: its arguments, variables and configuration file, and the command that says so."""

import copy
import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sweeps.config import keys
from sweeps.programs.own_loop import config_file
from sweeps.programs.own_loop.options import Option, command_words
from sweeps.redaction import redact
from trainables.probe.sweeps_probe import WANDB_VARIABLE

TRIAL_FOLDER = "<trial_folder>"
TRIAL_CONFIG = "<trial_config>"
"""What `${trial_folder}` and `${trial_config}` stand for until a slot knows the paths."""
WANDB_FILE = "wandb.yaml"
"""In a run's folder: the values that `wandb.config` was given."""
SECTIONS = ("args", "env", "config")


@dataclass(frozen=True)
class Invocation:
    """`program` is a recipe's, with the run's own paths and seed filled in."""

    program: dict[str, Any]

    @classmethod
    def of(
        cls, program: Mapping[str, Any], seed: int | None, files: object, config: object = "", tree: str = ""
    ) -> "Invocation":
        """With `tree`, each private path leads to its image below that folder."""

        def filled(text: str) -> str:
            return text.replace(TRIAL_FOLDER, str(files)).replace(TRIAL_CONFIG, str(config))

        found = copy.deepcopy(dict(program))
        images = {text: tree + path for text, path in private_paths(program).items()} if tree else {}
        for key in program.get("private", ()):
            if (value := keys.get(found, key)) is not None:
                keys.put(found, key, keys.map_texts(value, lambda text: images.get(text, text)))
        found = keys.map_texts(found, filled)
        if seed is not None and program["seed_arg"]:
            keys.put(found, seed_key(program["seed_arg"]), seed)
        return cls(found)

    @property
    def args(self) -> dict[str, Any]:
        return self.program["args"]

    @property
    def python(self) -> str:
        return self.program.get("python") or sys.executable

    @property
    def variables(self) -> dict[str, str]:
        """Those of `env`. A switch is written `true` or `false`, and one that is null is left as it is."""
        given = self.program.get("env") or {}
        return {name: _variable_text(value) for name, value in given.items() if value is not None}

    def config_text(self) -> str:
        return config_file.trial_text(self.program["config"])

    def arguments(self, options: Mapping[str, Option]) -> list[str]:
        """The words that pass `args`."""
        if self.program["args_style"] == "equals":
            given = keys.flatten(self.args).items()
            return [f"--{name.removeprefix('--')}={value}" for name, value in given if value is not None]
        return command_words(self.args, self.program["args_style"], options)

    def words(self, arguments: list[str]) -> list[str]:
        """The program's own words, followed by these."""
        if script := self.program.get("script"):
            path, *fixed = script
            return [self.python, f"./{path}" if path.startswith("-") else path, *fixed, *arguments]
        first, *rest = self.program["command"]
        return [os.path.expanduser(first), *rest, *arguments]

    def command(self, options: Mapping[str, Option]) -> list[str]:
        """The whole command with `args`. An option that the parser wants ahead of a subcommand is put there."""
        if self.program["args_style"] == "argparse":
            return command_words(self.args, "argparse", options, self.words([]))
        return self.words(self.arguments(options))

    def command_line(self, code: str, options: Mapping[str, Option], folder: object) -> str:
        """A line for a shell that does what the run in `folder` did, or the call of a function. Secrets are hidden."""
        if function := self.program.get("function"):
            keywords = ", ".join(f"{name}={value!r}" for name, value in redact(self.args).items())
            return redact(f"{function}({keywords})")
        settings = [f"{name}={shlex.quote(value)}" for name, value in redact(self.variables).items()]
        if "command" in self.program and (bin_folder := _python_folder(self.python)) and "PATH" not in self.variables:
            settings.append(f'PATH={shlex.quote(bin_folder)}:"$PATH"')
        if os.sep in self.program.get("script", [""])[0]:
            settings.append("PYTHONPATH=.")
        if any(option.parser == "wandb" for option in options.values()):
            settings.append(f"{WANDB_VARIABLE}={shlex.quote(f'{folder}/{WANDB_FILE}')}")
        words = shlex.join(redact(self.command(options)))
        return redact(" ".join(["cd", shlex.quote(redact(code)), "&&", *settings, words]))


def private_paths(program: Mapping[str, Any]) -> dict[str, str]:
    """The absolute paths in the `private` arguments, by their text. A link to a file keeps its own name."""
    values = [keys.get(program, key) for key in program.get("private", ())]
    texts = [text for value in values for text in (value if isinstance(value, list) else [value])]
    found = {}
    for text in texts:
        if isinstance(text, str) and os.path.isabs(path := os.path.expanduser(text)):
            folder, name = (path, "") if os.path.isdir(path) else os.path.split(path)
            found[text] = os.path.normpath(os.path.join(os.path.realpath(folder), name))
    return found


def seed_key(seed_arg: str) -> str:
    """The setting that gets the seeds: an argument, unless it is named as `env.NAME` or `config.NAME`."""
    return seed_arg if seed_arg.startswith(("env.", "config.")) else f"args.{seed_arg}"


def search_path(python: str | None, variables: Mapping[str, Any]) -> str:
    """The PATH of a run, on which `python` is the space's Python, or else the sweep's own."""
    if variables.get("PATH"):
        return str(variables["PATH"])
    folders = [_python_folder(python or sys.executable), os.environ.get("PATH", os.defpath)]
    return os.pathsep.join(filter(None, folders))


def _python_folder(python: str) -> str | None:
    """The folder of this Python, unless PATH leads there already."""
    folder, name = os.path.split(python)
    return None if os.path.dirname(shutil.which(name) or "") == folder else folder


def _variable_text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_variable_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
