"""What the driver and a slot say to each other. Plain data: the processes in between import nothing heavy."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Job:
    """One piece of work for one slot. Running it again after a crash is always safe.

    `context` holds what all of a sweep's jobs share: `code`, `code_marks`, `objective` and `folds`.
    """

    kind: Literal["check", "train", "level", "export", "export_pruned"]
    label: str
    context: dict[str, Any]
    task: dict[str, Any]
    arguments: dict[str, Any]
    pauses: tuple[int, ...] = ()
    deadline: float | None = None


@dataclass(frozen=True)
class Failure:
    """`lost` means that the worker died or hung, `cancelled` that the driver is leaving; the rest are exceptions."""

    kind: Literal["setting", "memory", "storage", "edited", "bug", "lost", "cancelled"]
    message: str
    traceback: str = ""


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    failure: Failure | None = None
    notes: list[str] = field(default_factory=list)


Event = tuple[Literal["reports", "pause", "end"], Any]
"""Validations so far; a request for a verdict; or the `Outcome`."""
