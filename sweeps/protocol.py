"""What the driver and a slot say to each other. It is plain data, so the processes between them import little."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True)
class Job:
    """One piece of work for one slot. Running it again after a crash is always safe.

    `context` holds what all of a sweep's jobs share: `code`, `code_marks`, `objective` and `folds`. `pauses` are the
    numbers of examples at which the run saves itself and asks whether to go on. For a script or function,
    `task` says what to run, `context` also holds `script`, and each report counts as one example.
    """

    kind: Literal["check", "train", "level", "export", "test", "export_pruned", "deploy", "costs"]
    label: str
    context: dict[str, Any]
    task: dict[str, Any]
    arguments: dict[str, Any]
    pauses: tuple[int, ...] = ()
    deadline: float | None = None


@dataclass(frozen=True)
class Failure:
    """`lost` means that the worker died or hung, `cancelled` that the driver is leaving; the rest are exceptions."""

    kind: Literal["setting", "memory", "device", "storage", "edited", "unreported", "bug", "lost", "cancelled"]
    message: str
    traceback: str = ""


SLOT_FAULTS = ("memory", "device")
"""Failures that a full GPU, a leak or an earlier CUDA error can cause. The worker's process is replaced after one."""


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    failure: Failure | None = None


class Event(NamedTuple):
    """Something that a running job tells the driver.

    reports   a list of validations
    note      a warning for the user
    rung      the run has saved itself at one of its `pauses`, and waits to hear whether it goes on
    end       the job's `Outcome`
    """

    kind: Literal["reports", "note", "rung", "end"]
    content: Any = None
