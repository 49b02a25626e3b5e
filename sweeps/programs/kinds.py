"""The kinds of program that a sweep can run. Nothing outside this package asks which kind it has.

To add a kind, subclass `sweeps.config.program.Program`, give it a `Job` and a runner, and list it in `KINDS`.
"""

from pathlib import Path
from typing import Any

from sweeps.config.compose import Composed
from sweeps.config.first_attempts import ScriptDraft
from sweeps.config.program import Program
from sweeps.programs.command.program import CommandProgram
from sweeps.programs.function.program import FunctionProgram
from sweeps.programs.script import short_runs
from sweeps.programs.script.program import ScriptProgram
from sweeps.programs.task.program import TaskProgram

KINDS: list[type[Program]] = [ScriptProgram, CommandProgram, FunctionProgram, TaskProgram]


def open_program(composed: Composed, launch: dict[str, Any] | None = None) -> Program:
    """The program that a space names, with its code not yet read. A space that names none is asked for a task."""
    kind = next((kind for kind in KINDS if composed.tree.get(kind.key)), TaskProgram)
    return kind(composed, launch)


def draft_for(script: Path) -> ScriptDraft:
    """Draft a space for a script, from a short run of it."""
    return short_runs.draft(script)
