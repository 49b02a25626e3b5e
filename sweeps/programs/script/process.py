"""A script's process: starting it, reading its output and the probe's messages, and ending it."""

import codecs
import contextlib
import json
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from sweeps.programs.own_loop import guard
from sweeps.programs.own_loop.listener import Listener
from sweeps.redaction import holds_secret
from trainables.probe import sweeps_probe
from trainables.probe.sweeps_probe import CHANNEL_VARIABLE, GO_ON, STOP, WANDB_VARIABLE

EXIT_SECONDS = 10
"""A script that was told to stop has this long to clean up."""
SAVE_SECONDS = 120
"""A resumable script that is writing a checkpoint has this long to finish it."""
QUESTIONS = ("validation", "pulse")
LOG_SUFFIXES = (".log", ".txt", ".csv", ".jsonl", ".out", ".err", ".wandb")


class ScriptProcess:
    """`is_waiting` says that the script is inside `trainables.log`, and needs an `answer`."""

    def __init__(self, spawn: Callable[[dict[str, str]], subprocess.Popen[bytes]], listener: Listener) -> None:
        self._listener = listener
        self.is_waiting = False
        self._question: dict[str, Any] | None = None
        self.heard_at = time.monotonic()
        with contextlib.ExitStack() as stack:
            self._scratch = stack.enter_context(guard.guarded())
            self._reports, self._answers = (self._pipe(name, stack) for name in ("reports", "answers"))
            self._others = self._pipe("others", stack)
            self._process = spawn(self._probe_variables() | {guard.RUN_VARIABLE: self._scratch})
            stack.enter_context(self._process)
            stack.callback(self._signal, signal.SIGKILL)
            self._selector = stack.enter_context(selectors.DefaultSelector())
            for stream in (self._process.stdout, self._process.stderr):
                assert stream is not None
                self._selector.register(stream, selectors.EVENT_READ, codecs.getincrementaldecoder("utf-8")("replace"))
            self._selector.register(self._reports, selectors.EVENT_READ)
            self._selector.register(self._others, selectors.EVENT_READ)
            self._logged = b""
            self.close = stack.pop_all().close

    def _probe_variables(self) -> dict[str, str]:
        """The variables that load the probe into each Python that the run starts, and give it the trial's values."""
        variables = {CHANNEL_VARIABLE: self._scratch, "PYTHONPATH": os.path.dirname(sweeps_probe.__file__)}
        # These go into `wandb.config`, which is uploaded.
        given = {name: one for name, one in self._listener.arrival.given.items() if not holds_secret(one, name)}
        Path(self._scratch, "values.json").write_text(json.dumps(given), encoding="utf-8")
        wandb_file = Path(self._scratch, "wandb.yaml")
        wandb_file.write_text("wandb_version: 1\n", encoding="utf-8")  # the probe fills it in
        return variables | {WANDB_VARIABLE: str(wandb_file)}

    def _pipe(self, name: str, stack: contextlib.ExitStack) -> int:
        """Opened for both directions, a named pipe needs no peer to open, and never reads as closed."""
        os.mkfifo(path := os.path.join(self._scratch, name))
        stack.callback(os.close, descriptor := os.open(path, os.O_RDWR | os.O_NONBLOCK))
        return descriptor

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def read(self, seconds: float) -> bool:
        """Give the listener whatever arrives within this time. Returns whether anything did."""
        has_arrived = self._read_once(seconds)
        if question := self._question:
            self._question = None
            self._read_once(0)  # what was printed just before it
            os.write(self._answers, GO_ON if self._listener.asked(question) else STOP)
        return has_arrived

    def _read_once(self, seconds: float) -> bool:
        if len(self._selector.get_map()) == 2:  # the output has closed, so the script is about to end
            seconds = min(seconds, 0.005)
        events = self._selector.select(seconds)
        printed = []
        for key, _ in events:
            self.heard_at = time.monotonic()
            if key.fd == self._reports:
                continue
            if not (data := os.read(key.fd, 2**16)):
                self._selector.unregister(key.fileobj)
            elif key.fd == self._others:
                self._listener.printed_by_others(data.decode(errors="replace"))
            else:
                printed.append((key.fd, key.data.decode(data)))
        # The messages are read after the text and heard before it, so no line overtakes one that was sent earlier.
        for message in self._messages():
            if message["kind"] in QUESTIONS:
                self._question = message
                continue
            self.is_waiting = self.is_waiting or message["kind"] == "log"
            self._listener.told(message)
        for stream, text in printed:
            self._listener.printed(stream, text)
        return bool(events)

    def _messages(self) -> list[dict[str, Any]]:
        with contextlib.suppress(BlockingIOError):
            self._logged += os.read(self._reports, 2**20)
        *lines, self._logged = self._logged.split(b"\n")
        messages = []
        for line in lines:
            with contextlib.suppress(ValueError):  # a process was killed in the middle of a message
                messages.append(json.loads(line))
        return messages

    def answer(self, goes_on: bool) -> None:
        if self.is_waiting:
            self.is_waiting = False
            os.write(self._answers, GO_ON if goes_on else STOP)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """A script that only prints would train on while the driver decides."""
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)
            self.heard_at = time.monotonic()

    def _terminate(self, resumable_in: list[Path]) -> None:
        """Send SIGTERM, once the script has no file but a log open for writing in a folder that it resumes from."""
        deadline = time.monotonic() + SAVE_SECONDS
        while not self.is_waiting and self.exit_code is None:
            with self.frozen():  # so that no new file is begun before the signal
                if not resumable_in or time.monotonic() > deadline or not self._is_writing(resumable_in):
                    self._signal(signal.SIGTERM)
                    return
            self.read(0.05)

    def _is_writing(self, folders: list[Path]) -> bool:
        with contextlib.suppress(psutil.Error):
            script = psutil.Process(self._process.pid)
            opened = [file for one in (script, *script.children(recursive=True)) for file in one.open_files()]
            paths = [Path(file.path) for file in opened if getattr(file, "mode", "w") != "r"]
            paths = [path for path in paths if path.suffix not in LOG_SUFFIXES and "tfevents" not in path.name]
            return any(path.is_relative_to(folder.resolve()) for path in paths for folder in folders)
        return False

    def stop(self, resumable_in: list[Path]) -> None:
        """Ask the script to end, through `trainables.log` if it is waiting there, and give it a moment to do so."""
        self._terminate(resumable_in)
        deadline = time.monotonic() + EXIT_SECONDS
        while self.exit_code is None and time.monotonic() < deadline:
            self.answer(goes_on=False)
            self.read(0.02)

    def drain(self) -> None:
        """Read what is left. A child that outlives the script may hold the pipes open, so it is killed first."""
        self._signal(signal.SIGKILL)
        if self.read(0) and self.read(0):
            guard.kill_run(self._scratch)
            deadline = time.monotonic() + EXIT_SECONDS
            while self.read(0) and time.monotonic() < deadline:
                pass
        self._listener.close()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)
