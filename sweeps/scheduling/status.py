"""What the terminal shows besides the trials."""

import time
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sweeps.redaction import redact
from sweeps.results.trial import Trial


class Line(NamedTuple):
    """A live table makes the lines of a `stage` and of a `trial` needless, but not that of a `failure`."""

    text: str
    kind: Literal["plain", "stage", "trial", "failure"] = "plain"


@dataclass
class Status:
    """`done` is the finished share of the present stage. `lines` wait to be printed."""

    stage: str = "starting"
    done: float | None = None
    since: float = field(default_factory=time.monotonic)
    done_before: float = 0.0
    leader: Trial | None = None
    lines: list[Line] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def begin(self, stage: str, done: float | None = None) -> None:
        """Start a stage, of which the share `done` is finished already."""
        self.stage = stage
        self.done = done
        self.done_before = done or 0.0
        self.since = time.monotonic()
        self.lines.append(Line(f"{stage[0].upper()}{stage[1:]} ...", "stage"))

    def advance(self, done: float) -> None:
        """Set the stage's finished share. If it began without one, the first is taken for earlier work."""
        if self.done is None:
            self.done_before = done
        self.done = done

    def say(self, text: str) -> None:
        self.lines.append(Line(redact(text)))

    def note(self, text: str) -> None:
        """Show a fact once, and keep it for the summary."""
        text = redact(text)
        if text not in self.notes:
            self.notes.append(text)
            self.say(f"Note: {text}")

    def seconds_left(self) -> float | None:
        if self.done is None or self.done - self.done_before < 0.02:
            return None
        return (time.monotonic() - self.since) * max(0.0, 1 - self.done) / (self.done - self.done_before)
