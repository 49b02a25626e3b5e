"""Calling a training function in the slot's own process, which has already paid for its imports."""

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TextIO

import torch

from sweeps.config.code import file_marks
from sweeps.programs.failures import Edited, ScriptFailed
from sweeps.programs.function.program import function_files, import_function
from sweeps.programs.own_loop import guard
from sweeps.programs.own_loop.holding import HoldingRunner
from sweeps.programs.own_loop.listener import Listener
from sweeps.programs.own_loop.runner import EDITED, Run
from sweeps.programs.script.environment import is_of_launcher
from sweeps.redaction import redact
from trainables.own_loop import listening
from trainables.probe.sweeps_probe import numbers_in
from trainables.seeds import seed_all
from trainables.training.parallel import Ranks
from trainables.training.precision import restored_flags
from trainables.training.spec import Callbacks

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Output:
    """Stands for stdout or stderr. A logging handler keeps its stream, so one object serves all of a slot's runs."""

    def __init__(self) -> None:
        self.stream: TextIO = sys.stderr
        self.hear: Callable[[Output, str], None] | None = None

    def write(self, text: str) -> int:
        if self.hear is None:
            return self.stream.write(text)
        self.hear(self, text)
        return len(text)

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class FunctionRunner(HoldingRunner):
    def __init__(self, ranks: Ranks, host: str) -> None:
        super().__init__(ranks, host)
        self._stdout = Output()
        self._stderr = Output()
        self._has_imported = False

    def start(self, run: Run, listener: Listener, callbacks: Callbacks) -> None:
        """Processes that the function starts live on between runs, as its modules do, until the slot ends."""
        workplace = self.workplace
        assert workplace is not None
        variables = run.invocation.variables | run.variables | {guard.RUN_VARIABLE: workplace.scratch}
        with _environment(variables), _without_input(), _without_signals(), self.capturing():
            workplace.call(functools.partial(self._import_and_call, run, listener, callbacks.pulse))
        run.silences.extend(report["time"] for report in listener.curve.reports)  # each was heard as it was made

    def _import_and_call(self, run: Run, listener: Listener, pulse: Callable[[], None]) -> None:
        job = run.job
        target = job.setup.program["function"]
        pulse()
        if self.ranks.device.type == "cuda":
            torch.cuda.set_device(self.ranks.device)
        with contextlib.chdir(run.site.folder):
            function = functools.partial(import_function(target, run.site.folder), **run.invocation.args)
            if not self._has_imported:  # an imported module stays as it was read
                if not file_marks(function_files(target)).items() <= job.setup.code_marks.items():
                    raise Edited(EDITED)
                self._has_imported = True
            seed_all(job.seed, self.ranks.device)
            self.call(function, job.metrics[0], listener, pulse)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Also for the import, during which a module may set up its logging."""
        self._stdout.stream = sys.stdout
        self._stderr.stream = sys.stderr
        # a `parse_args()` must not find the options of Ray's worker
        words = sys.argv
        sys.argv = sys.argv[:1]
        try:
            with contextlib.redirect_stdout(self._stdout), contextlib.redirect_stderr(self._stderr):
                yield
        finally:
            sys.argv = words

    def call(
        self,
        function: Callable[[], Any],
        metric: str,
        listener: Listener,
        pulse: Callable[[], None],
    ) -> None:
        """A run is stopped by a `SystemExit` out of the `print` or `trainables.log` that made its last report."""
        curve = listener.curve
        caller = (os.getpid(), threading.get_ident())
        lock = threading.RLock()

        def logged(numbers: dict[str, float]) -> bool:
            with lock:
                pulse()
                listener.logged(numbers)
                return curve.send()

        def asked(message: dict[str, Any]) -> bool:
            with lock:
                pulse()
                return listener.asked(message)

        def printed(stream: Output, text: str) -> None:
            if os.getpid() != caller[0] or curve.halted:  # a stopped function may print while it cleans up
                return
            with lock:
                pulse()
                listener.printed(stream, text)
                listener.release()
                if threading.get_ident() == caller[1] and not curve.send():
                    raise SystemExit(0)

        returned = None
        with restored_flags():
            self._stdout.hear = self._stderr.hear = printed
            try:
                with listening(logged, asked):
                    returned = function()
            except SystemExit as ending:
                if ending.code and not curve.halted:
                    reason = f"the function called sys.exit({ending.code!r})"
                    raise ScriptFailed(redact(reason), listener.last_lines, "bug") from None
            finally:
                self._stdout.hear = self._stderr.hear = None
        listener.close()
        if curve.halted:
            return
        # After reports, a whole number is an exit status or a count, and no score.
        if not (curve.reports and isinstance(returned, int)):
            listener.returned(numbers_in(returned if isinstance(returned, Mapping) else {metric: returned}))
        if curve.reports:
            curve.end()
        curve.send()


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set these variables for a while, and hide those of the job in which the sweep runs."""
    hidden = list(filter(is_of_launcher, os.environ))
    before = {name: os.environ.pop(name) for name in {*variables, *hidden} if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def _without_input() -> Iterator[None]:
    """Nobody can answer a question, so reading finds the end at once, also in a process that the function starts."""
    stream = sys.stdin
    with open(os.devnull, encoding="utf-8") as empty:
        keyboard = os.dup(0)
        os.dup2(empty.fileno(), 0)
        sys.stdin = empty
        try:
            yield
        finally:
            sys.stdin = stream
            os.dup2(keyboard, 0)
            os.close(keyboard)


@contextlib.contextmanager
def _without_signals() -> Iterator[None]:
    """Only the main thread may set a signal handler. One for a request to end is not needed, so it is let pass."""
    real = signal.signal

    def set_handler(number: int, handler: Any) -> Any:
        if threading.current_thread() is threading.main_thread():  # as in a process that the function has forked
            return real(number, handler)
        if number in ENDING_SIGNALS or not callable(handler):
            return signal.getsignal(number)
        name = signal.Signals(number).name
        raise ValueError(f"A function shares its process, so it cannot handle {name}. Sweep it with `script:`.")

    signal.signal = set_handler  # type: ignore[assignment]
    try:
        yield
    finally:
        signal.signal = real
