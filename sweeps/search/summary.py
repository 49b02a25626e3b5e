"""A trial as the sampler and the stopping rule see it."""

from dataclasses import dataclass, field
from typing import Any

from sweeps.results.trial import State


@dataclass
class TrialSummary:
    """Costs are scores with their sign set so that lower is better. Progress is in the baseline's full trainings.

    `curve` holds (progress, best cost so far) for each validation past the warm-up, in order. `costs` holds every
    objective of a complete trial. `length` is what this trial costs in full, which is 1 unless its epochs are searched.
    A `protected` trial, the baseline, is never stopped.
    """

    number: int
    values: dict[str, Any]
    state: State = "running"
    progress: float = 0.0
    curve: list[tuple[float, float]] = field(default_factory=list)
    costs: tuple[float, ...] | None = None
    length: float = 1.0
    protected: bool = False
