"""Calling a training function in the slot's own process, which has already paid for its imports."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from sweeps.programs.failures import ScriptFailed
from sweeps.programs.function.program import function_files, import_function
from sweeps.programs.own_loop import guard
from sweeps.programs.own_loop.listener import Listener
from sweeps.programs.own_loop.program import OwnLoopJob
from sweeps.programs.own_loop.runner import OwnLoopRunner, run_arguments, run_variables
from sweeps.redaction import redact
from trainables.own_loop import listening, numbers_in
from trainables.seeds import seed_all
from trainables.training.precision import restored_flags
from trainables.training.ranks import Ranks
from trainables.training.spec import Callbacks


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


class FunctionRunner(OwnLoopRunner):
    def __init__(self, ranks: Ranks, host: str) -> None:
        super().__init__(ranks, host)
        self._stdout = Output()
        self._stderr = Output()
        self._has_imported = False

    def start(self, job: OwnLoopJob, files: Path, listener: Listener, callbacks: Callbacks) -> None:
        target = job.setup.program["function"]
        with contextlib.chdir(job.setup.code), self.capturing():
            function = functools.partial(import_function(target, job.setup.code), **run_arguments(job, files))
            if not self._has_imported:  # an imported module stays as it was read
                self.refuse_edits(job, lambda: function_files(target))
                self._has_imported = True
            seed_all(job.seed, self.ranks.device)
            self.call(function, job.metrics[0], run_variables(job, files), listener, callbacks.pulse)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Also for the import, during which a module may set up its logging."""
        self._stdout.stream, self._stderr.stream = sys.stdout, sys.stderr
        words, sys.argv = sys.argv, sys.argv[:1]  # a `parse_args()` must not find the options of Ray's worker
        try:
            with contextlib.redirect_stdout(self._stdout), contextlib.redirect_stderr(self._stderr):
                yield
        finally:
            sys.argv = words

    def call(
        self,
        function: Callable[[], Any],
        metric: str,
        variables: dict[str, str],
        listener: Listener,
        pulse: Callable[[], None],
    ) -> None:
        """A run is stopped by a `SystemExit` out of the `print` or `trainables.log` that made its last report."""
        curve, caller, lock = listener.curve, (os.getpid(), threading.get_ident()), threading.RLock()

        def logged(numbers: dict[str, float]) -> bool:
            with lock:
                pulse()
                listener.logged(numbers)
                return curve.send()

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
        with guard.guarded() as scratch, _environment(variables | {guard.RUN_VARIABLE: scratch}), restored_flags():
            self._stdout.hear = self._stderr.hear = printed
            try:
                with listening(logged):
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
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
