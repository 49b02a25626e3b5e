"""Starting a script and following it to its end, on each of a slot's workers."""

import contextlib
import functools
import signal
import time
from collections.abc import Callable
from pathlib import Path

from sweeps.config.code import script_files
from sweeps.config.script_options import Option, command_words, read_options
from sweeps.programs.failures import ScriptFailed
from sweeps.programs.own_loop.listener import Listener
from sweeps.programs.own_loop.program import OwnLoopJob
from sweeps.programs.own_loop.runner import OwnLoopRunner, run_arguments, run_variables
from sweeps.programs.script.environment import script_environment
from sweeps.programs.script.process import ScriptProcess
from trainables.training.ranks import Ranks
from trainables.training.spec import Callbacks

TICK_SECONDS = 0.1


class ScriptRunner(OwnLoopRunner):
    _options: dict[str, Option] | None = None

    def start(self, job: OwnLoopJob, files: Path, listener: Listener, callbacks: Callbacks) -> None:
        program = job.setup.program
        code = job.setup.code
        source_files = functools.partial(script_files, Path(code, program["script"][0]), Path(code))
        self.refuse_edits(job, source_files)  # every run reads the script anew
        if self._options is None:
            self._options = read_options(source_files().values())
        words = [*program["script"], *command_words(run_arguments(job, files), program["args_style"], self._options)]
        with script_environment(self.ranks, self.host, job.cpus, code) as variables:
            process = ScriptProcess(["--", *words], code, variables | run_variables(job, files), listener)
            with contextlib.closing(process):
                run = ScriptRun(process, listener, self.ranks, callbacks.pulse)
                run.follow(job.timeout_s, files if job.resumable else None)


class ScriptRun:
    """Each rank follows its own process. Only the leader's is heard, and the ranks meet at every tick.

    A rank that raises ends the slot's process group, so the others fail at their next meeting and kill their scripts.
    """

    def __init__(self, process: ScriptProcess, listener: Listener, ranks: Ranks, pulse: Callable[[], None]) -> None:
        self._process, self._listener, self._ranks, self._pulse = process, listener, ranks, pulse
        self._met_at = 0.0

    def follow(self, timeout_s: float, resumable_in: Path | None) -> None:
        """Returns once the script has ended by itself or was stopped. `resumable_in` is where it saves itself."""
        process, curve = self._process, self._listener.curve
        while True:
            self._pulse()
            has_exited = self._listen(timeout_s)
            with process.frozen() if curve.is_at_rung and not process.is_waiting else contextlib.nullcontext():
                goes_on = not self._ranks.leads or curve.send()
            if goes_on:
                process.answer(goes_on=True)
            goes_on, have_exited = self._meet(goes_on, has_exited)
            if not goes_on:
                process.stop(resumable_in)
                process.drain()
            if have_exited and not curve.has_ended and curve.reports:
                curve.end()
            if have_exited or not goes_on:
                return

    def _listen(self, timeout_s: float) -> bool:
        """Read for a moment. Returns whether the script has ended well, and raises if it has crashed or hangs."""
        process, listener = self._process, self._listener
        code = process.exit_code
        if code is None:
            process.read(TICK_SECONDS)
            listener.release()
            if self._ranks.leads and time.monotonic() - process.heard_at > timeout_s:
                process.drain()
                reason = f"it hung: it printed and logged nothing for timeout_minutes={timeout_s / 60:g}"
                raise ScriptFailed(reason, listener.last_lines, "lost")
            return False
        process.drain()
        if code == 0:
            return True
        if self._ranks.leads and not listener.curve.send():
            return False  # it was stopped at a rung that came before the crash
        raise _crash(code, listener.last_lines)

    def _meet(self, goes_on: bool, has_exited: bool) -> tuple[bool, bool]:
        """Whether the leader goes on, and whether every rank's script has ended."""
        if self._ranks.size == 1:
            return goes_on, has_exited
        if goes_on and (early := self._met_at + TICK_SECONDS - time.monotonic()) > 0:
            time.sleep(early if has_exited else 0)
            return True, False
        states = self._ranks.gather((goes_on, has_exited))
        self._met_at = time.monotonic()
        return states[0][0], all(exited for _, exited in states)


def _crash(code: int, last_lines: str) -> ScriptFailed:
    if code < 0:
        # A kill from outside, as for want of memory, says nothing about a configuration's quality.
        reason = f"the script was ended by signal {-code} ({signal.strsignal(-code)})"
        return ScriptFailed(reason, last_lines, "lost" if code == -signal.SIGKILL else "bug")
    errors = [line for line in last_lines.splitlines() if "error" in line.lower() and not line.startswith(" ")]
    last = (errors or last_lines.splitlines() or ["it printed nothing"])[-1].strip()[:300]
    kind = "memory" if "out of memory" in last.lower() or "MemoryError" in last else "bug"
    return ScriptFailed(f"the script exited with status {code}: {last}", last_lines, kind)
