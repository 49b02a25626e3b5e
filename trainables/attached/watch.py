"""What every kind of run of an attached script has: its model, its answer, and a way to refuse."""

import contextlib
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainables.attached.order import ANSWER_FILE, CALLS, REFUSAL_FILE, Answer, write_pickle
from trainables.attached.recorded import RecordedTask, recorded_task
from trainables.errors import SettingError
from trainables.own_loop import ask, random_state, set_random_state
from trainables.probe.sweeps_probe import speaks
from trainables.storage import Location

PULSE_SECONDS = 5


class Watch:
    """`scratch` is the private folder that the run shares with its slot. `undo` takes back all that was hooked."""

    def __init__(self, model: nn.Module, scratch: Path, tokenizer: Any) -> None:
        self.model = model
        self.scratch = scratch
        self.answer = Answer()
        self.undo = contextlib.ExitStack()
        self.pid = os.getpid()
        self._tokenizer = tokenizer
        self._pulsed_at = time.monotonic()

    def begin(self) -> None:
        """Carry out the order, or hook what will."""

    def end(self) -> None:
        """Let go of the model, once the script has ended."""
        self.undo.close()
        self.tell()

    def tell(self) -> None:
        if speaks() and os.getpid() == self.pid:
            write_pickle(self.answer, self.scratch / ANSWER_FILE)

    def end_run(self) -> None:
        """End the script, since the order is carried out."""
        self.answer.has_ended_run = True
        self.tell()
        raise SystemExit(0)

    def give_up(self, problem: str) -> None:
        """Stop holding the model. `problem` is a clause that says why."""
        raise SettingError(
            f"The sweep cannot hold the model: {problem}.", way_out="See docs/pruning.md, under Your own loop."
        )

    def task(self) -> RecordedTask:
        return recorded_task(self.model, self.scratch / CALLS, self._tokenizer, self._pulse)

    def _pulse(self) -> None:
        if time.monotonic() > self._pulsed_at + PULSE_SECONDS:
            self._pulsed_at = time.monotonic()
            ask({"kind": "pulse"})

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """End the script at a refusal, which it must not be able to catch as an error, and pass the refusal on."""
        try:
            yield
        except SettingError as error:
            Location(str(self.scratch / REFUSAL_FILE)).write(str(error), durable=False)
            raise SystemExit(1) from None

    @contextlib.contextmanager
    def unnoticed(self) -> Iterator[None]:
        """Work on copies of the model, leaving the script's random numbers as they were. Warnings become notes."""
        state = random_state()
        with warnings.catch_warnings(record=True, action="always") as caught, torch.compiler.set_stance("force_eager"):
            try:
                yield
            finally:
                set_random_state(state)
        ours = [one for one in caught if one.filename.startswith(str(Path(__file__).parent.parent))]
        self.answer.notes += [str(one.message) for one in ours if one.category is UserWarning]
