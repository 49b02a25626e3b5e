"""What a sweep asks of one run of a script, and what the script's `attach` answers. This does not import torch."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainables.pruning.levels import Level
from trainables.storage import Location

ORDER_FILE = "order.pickle"
ANSWER_FILE = "answer.pickle"
REFUSAL_FILE = "refusal.txt"
CALLS = "calls"
"""The subfolder with the recorded calls of the model."""


@dataclass(frozen=True)
class LevelStart:
    """Where a level's first weights come from.

    `levels` holds a folder for each level, and `weights` has by key the files of those that this one reads. `fresh`
    are the script's first weights under another seed. A whole run is expected to make `updates`.
    """

    level: Level
    levels: str
    weights: dict[str, str]
    fresh: str | None = None
    updates: int = 0


@dataclass(frozen=True)
class Train:
    """Let the script train, and offer the weights of each validation, to be written into `folder`.

    The weights after `snapshot_step` updates go into `snapshot`, or else into the folder's `rewind.safetensors`. With a
    `snapshot`, the script is then ended.
    """

    folder: str = ""
    start: LevelStart | None = None
    snapshot_step: int | None = None
    snapshot: str | None = None


@dataclass(frozen=True)
class Score:
    """Let the script validate these `weights`, or its own if there are none. A `file` stands in for the model's call.

    With a `start`, the weights are first made by its cut, and written there. A `draw` above 0 changes all that is
    random once the model is in use.
    """

    weights: str | None
    start: LevelStart | None = None
    file: str | None = None
    threads: int = 1
    records: bool = False
    draw: int = 0


@dataclass(frozen=True)
class Errand:
    """Call `work` with the model as a `RecordedTask`, and end the script."""

    work: Callable[[Any], Any]


Order = Train | Score | Errand


@dataclass
class Answer:
    """What `attach` has seen. `problem` is a clause that says why the model cannot be held.

    `rows` were validated, and `tolerance` is what rounding explains in their score. `misfit` names a tensor that was
    added, removed or resized after `attach`. `file_calls` and `model_calls` count who served the validation.

    The validation `is_of_changed_model` if the model as it was attached gives other outputs with the same weights. It
    `needs_training_mode` if it is made in that mode, and eval mode gives other outputs.
    """

    problem: str | None = None
    notes: list[str] = field(default_factory=list)
    updates: int = 0
    rows: int = 0
    tolerance: Any = None
    misfit: str | None = None
    is_of_changed_model: bool = False
    needs_training_mode: bool = False
    file_calls: int = 0
    model_calls: int = 0
    result: Any = None
    has_ended_run: bool = False


def write_pickle(value: Any, file: Path) -> None:
    """Write a file of the private folder that a run shares with its slot. A reader never finds half of one."""
    Location(str(file)).write(pickle.dumps(value), durable=False)


def read_pickle(file: Path) -> Any:
    return pickle.loads(file.read_bytes()) if file.exists() else None
