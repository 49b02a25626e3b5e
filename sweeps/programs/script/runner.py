"""Starting a script and following it to its end, on each of a slot's workers."""

import contextlib
import functools
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path

from sweeps.programs.failures import Cancelled, ScriptFailed, kind_of_crash, with_original_paths
from sweeps.programs.own_loop.holding import HoldingRunner
from sweeps.programs.own_loop.listener import Listener
from sweeps.programs.own_loop.runner import Run
from sweeps.programs.script.environment import own_variables, slot_variables
from sweeps.programs.script.process import ScriptProcess
from sweeps.programs.script.starting import spawn
from trainables.training.parallel import Ranks
from trainables.training.spec import Callbacks

TICK_SECONDS = 0.1
RANK_PREFIX = r"(?:\[rank\d+\]: ?)?"
FRAME = re.compile(rf'{RANK_PREFIX}\s+File ".*", line \d')
EXCEPTION = re.compile(rf"{RANK_PREFIX}[A-Za-z_][\w.]*(:|$)")
CHILD_FAILED = re.compile(r"\b(CalledProcessError|ChildFailedError)\b")
ERROR_WORD = re.compile(r"(?<!_)error(?!_)", re.I)
"""Not as part of a name, such as that of the variable which Hydra advises to set."""


class ScriptRunner(HoldingRunner):
    def start(self, run: Run, listener: Listener, callbacks: Callbacks) -> None:
        job = run.job
        invocation = run.invocation
        words = invocation.command(job.options)
        with slot_variables(self.ranks, self.host, job.cpus) as of_slot:
            of_slot = {name: value for name, value in of_slot.items() if name not in invocation.variables}
            variables = own_variables(invocation, job.setup.code, run.site) | of_slot | run.variables
            process = ScriptProcess(functools.partial(spawn, words, run.site, variables), listener)
            with contextlib.closing(process):
                followed = ScriptRun(process, listener, self.ranks, callbacks.pulse, run.silences)
                try:
                    followed.follow(job.timeout_s, run.resumes_from)
                except Cancelled:
                    process.stop(run.resumes_from())
                    process.drain()
                    raise


class ScriptRun:
    """Each rank follows its own process. Only the leader's is heard, and the ranks meet at every tick.

    A rank that raises ends the slot's process group, so the others fail at their next meeting and kill their scripts.
    """

    def __init__(
        self, process: ScriptProcess, listener: Listener, ranks: Ranks, pulse: Callable[[], None], silences: list[float]
    ) -> None:
        self._process = process
        self._listener = listener
        self._ranks = ranks
        self._pulse = pulse
        self._silences = silences
        self._met_at = 0.0

    def follow(self, timeout_s: float, resumes_from: Callable[[], list[Path]]) -> None:
        """Returns once the script has ended by itself or was stopped. `resumes_from` gives where it saves itself."""
        process = self._process
        curve = self._listener.curve
        while True:
            self._pulse()
            has_exited = self._listen(timeout_s)
            with process.frozen() if curve.is_at_rung and not process.is_waiting else contextlib.nullcontext():
                goes_on = not self._ranks.leads or curve.send()
            if goes_on:
                process.answer(goes_on=True)
            goes_on, have_exited = self._meet(goes_on, has_exited)
            if not goes_on:
                process.stop(resumes_from())
                process.drain()
            if have_exited and not curve.has_ended and curve.reports:
                curve.end()
            if have_exited or not goes_on:
                return

    def _listen(self, timeout_s: float) -> bool:
        """Read for a moment. Returns whether the script has ended well, and raises if it has crashed or hangs."""
        process = self._process
        listener = self._listener
        code = process.exit_code
        if code is None:
            now = time.time()
            if not process.read(0):
                self._silences.append(now)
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
    last_lines = with_original_paths(last_lines)
    if code < 0:
        # A kill from outside, as for want of memory, says nothing about a configuration's quality.
        reason = f"the script was ended by signal {-code} ({signal.strsignal(-code)})"
        return ScriptFailed(reason, last_lines, "killed" if code == -signal.SIGKILL else "bug")
    if code == 128 + signal.SIGKILL:  # as a shell tells it
        return ScriptFailed(f"the script's program was killed (status {code})", last_lines, "killed")
    error = _error_in(last_lines.splitlines())
    reason = f"the script exited with status {code}: {error[:300]}"
    return ScriptFailed(reason, last_lines, kind_of_crash(error, last_lines))


def _error_in(lines: list[str]) -> str:
    """The exception that ended a script. Advice and logs may follow it, so it is found by the frames above it."""
    below_frames = []
    is_in_traceback = False
    for line in lines:
        if FRAME.match(line):
            is_in_traceback = True
        elif is_in_traceback and EXCEPTION.match(line):
            below_frames.append(line)
            is_in_traceback = False
    # A launcher's own exception only says that the real program failed.
    causes = [line for line in below_frames if not CHILD_FAILED.search(line)]
    errors = [line for line in lines if ERROR_WORD.search(line) and not line.startswith(" ")]
    return (causes or errors or lines or ["it printed nothing"])[-1].strip()
