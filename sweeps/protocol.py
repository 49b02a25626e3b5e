"""What the driver and a slot say to each other. It is plain data, so the processes between them import little."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from sweeps.redaction import Secrets

if TYPE_CHECKING:
    from trainables.data.settings import FoldSettings
    from trainables.settings import Objective


@dataclass(frozen=True)
class Setup:
    """What all the jobs of one recipe share.

    `program` and `train` are the recipe's. The marks are the hashes that the code's modules and the data files had when
    the command began, so that a slot can tell an edit since.
    """

    code: str
    code_marks: dict[str, str]
    data_marks: list[dict[str, Any]]
    program: dict[str, Any]
    train: dict[str, Any]
    objective: "Objective"
    folds: "FoldSettings"
    secrets: Secrets = field(default_factory=Secrets)


class RefitPlan(NamedTuple):
    """How to train without validation: for so many `epochs`, with these learning `rates` from the given epochs on."""

    epochs: float
    rates: tuple[tuple[float, float], ...]


class RerunPlan(NamedTuple):
    """How to train a trial again, if the program lets us choose its rows: for this `length`, to read these `metrics`.

    With `keeps_validation`, the validation rows do not train in place of those that are held out.
    """

    length: RefitPlan
    metrics: tuple[str, ...]
    keeps_validation: bool


@dataclass(frozen=True, kw_only=True)
class Job:
    """One piece of work for one slot. Running it again after a crash is always safe.

    At each of `pauses`, a number of examples, the run saves itself and asks whether to go on. At the `deadline`, a Unix
    time, it pauses unasked.
    """

    kind: ClassVar[str]
    runner: ClassVar[str]
    """The class that does such jobs, as `module:Class`. Only a slot imports it."""
    uses_device: ClassVar[bool] = True
    """If not, the slot opens no CUDA context for it, which a GPU in exclusive mode would then deny to its processes."""

    label: str
    setup: Setup
    pauses: tuple[int, ...] = ()
    deadline: float | None = None

    @property
    def position(self) -> dict[str, Any]:
        """Which of its trial's runs the job trains, such as `{"fold": 2}`, for Tune's callbacks."""
        return {}

    def relocated(self, code: str | None, move: Callable[[Any], Any]) -> Self:
        """The job for another node, where the code lies in `code`, and `move` finds the paths within any value."""
        setup = self.setup
        moved = replace(setup, code=code or setup.code, program=move(setup.program), train=move(setup.train))
        return replace(self, setup=replace(moved, data_marks=move(setup.data_marks)))


@dataclass(frozen=True)
class Yardstick:
    """How a program's models are scored, as far as that can be seen before training. None is for what cannot be seen.

    `rows` has the hashes of each set of rows, and `targets` a number that stands for its targets. The rest is only
    looked at if the objective `is_loss`: its value for made-up outputs, and for the untrained model.
    """

    rows: dict[str, Any]
    is_stream: bool
    targets: dict[str, float | None]
    is_loss: bool = False
    loss_of_fixed_outputs: float | None = None
    untrained_loss: float | None = None
    untrained_weights: float | None = None
    untrained_outputs: float | None = None


@dataclass(frozen=True)
class Failure:
    """Why a job failed. Most kinds are exceptions.

    `lost` means that the worker died or hung, `killed` that only a script's process was killed, and `cancelled` that
    the driver is leaving.
    """

    kind: Literal[
        "setting", "memory", "device", "storage", "edited", "unreported", "bug", "lost", "killed", "cancelled"
    ]
    message: str
    traceback: str = ""


WRITING_JOBS = ("check", "export", "export_pruned")
"""The kinds of job in which a task first writes its logs and figures. A named file that changes then is an output."""
SLOT_FAULTS = ("memory", "device")
"""Failures that a full GPU, a leak or an earlier CUDA error can cause. The worker's process is replaced after one."""


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    failure: Failure | None = None


class Event(NamedTuple):
    """Something that a running job tells the driver.

    reports   a list of validations
    updates   a point of the training curve
    note      a warning for the user
    rung      the run has saved itself at one of its `pauses`, and waits to hear whether it goes on
    end       the job's `Outcome`
    """

    kind: Literal["reports", "updates", "note", "rung", "end"]
    content: Any = None
