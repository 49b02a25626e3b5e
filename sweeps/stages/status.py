"""What the terminal shows besides the trials."""

import time
from dataclasses import dataclass, field

from sweeps.results.trial import Trial


@dataclass
class Status:
    """`done` is the finished share of the present stage. `lines` wait to be printed."""

    stage: str = "starting"
    done: float | None = None
    since: float = field(default_factory=time.monotonic)
    done_before: float = 0.0
    leader: Trial | None = None
    lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def begin(self, stage: str, done: float | None = None) -> None:
        self.stage, self.done, self.done_before, self.since = stage, done, done or 0.0, time.monotonic()
        self.lines.append(f"{stage[0].upper()}{stage[1:]} ...")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.lines.append(f"Note: {text}")

    def seconds_left(self) -> float | None:
        if self.done is None or self.done - self.done_before < 0.02:
            return None
        return (time.monotonic() - self.since) * max(0.0, 1 - self.done) / (self.done - self.done_before)
