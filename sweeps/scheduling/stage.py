"""What a stage offers to Ray Tune, and what it needs from the slots. Nothing here imports Ray."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from sweeps.config.checked import Config
from sweeps.errors import SweepError
from sweeps.protocol import Event, Job, Outcome
from sweeps.redaction import redact
from sweeps.scheduling.progress import ProgressScale
from sweeps.scheduling.status import Status
from sweeps.scheduling.stopping import Decision, Stopping
from trainables.errors import SettingError
from trainables.training.history import Report, Updates


class StageTrial(ABC):
    """One Tune trial: a configuration of the search, a confirmation run or a pruning chain. It runs jobs in turn.

    `config` is what Tune's callbacks see. Its `name` is unique within the stage.
    """

    reports_levels = False
    """Whether its Tune results are whole pruning levels, rather than validations."""
    stoppable = False
    """Whether a scheduler that the user names may stop it."""
    is_shown = True
    """Whether the user's Tune callbacks hear of it."""

    def __init__(self, status: Status, name: str, settings: dict[str, Any]) -> None:
        self.status = status
        self.name = name
        self.config = {"name": name} | redact(settings)
        self.failed = False

    @property
    def is_cancelled(self) -> bool:
        """Whether the user has stopped it. Its job is then ended wherever it is."""
        return False

    @abstractmethod
    def next_job(self) -> Job:
        """Called when the trial starts or resumes, and whenever it continues after the end of a job."""

    @abstractmethod
    def on_end(self, outcome: Outcome) -> Decision: ...

    def on_reports(self, reports: Sequence[Report]) -> None:  # noqa: B027 - not every trial keeps its curve
        """A run that resumes sends its earlier validations again."""

    def on_updates(self, updates: Updates) -> None:  # noqa: B027 - nor its training curve
        """Take a point between two validations. It decides nothing."""

    def on_rung(self) -> Decision:
        return "CONTINUE"

    def on_halt(self, decision: Decision) -> None:  # noqa: B027 - only a stoppable trial is ever halted
        """A scheduler that the user named has stopped the trial while it decided on another."""

    def on_event(self, event: Event) -> Decision:
        if self.is_cancelled:
            return "STOP"
        match event.kind:
            case "reports":
                self.on_reports(event.content)
            case "updates":
                self.on_updates(event.content)
            case "note":
                self.status.note(event.content)
            case "rung":
                return self.on_rung()
            case "end":
                raise_if_fatal(event.content)
                self.failed = event.content.failure is not None
                return self.on_end(event.content)
        return "CONTINUE"


class Stage(Protocol):
    """Tune asks whenever a slot is free. The stage is over when it has no trial to give and none is running."""

    def promote(self) -> StageTrial | None:
        """For Tune's scheduler: a paused trial that should go on now. It may be one of an earlier command."""

    def suggest(self) -> StageTrial | None:
        """For Tune's searcher, if nothing is promoted: a new trial."""


class Pool(Protocol):
    """The slots of a sweep."""

    slots: int
    device: str

    def run(self, job: Job, on_event: Callable[[Event], None]) -> None:
        """Run a job that involves no decision, such as an export."""

    def named_scheduler(self, config: Config, scale: ProgressScale) -> AbstractContextManager[Stopping]:
        """Yield the scheduler of `stopping._target_`, for the search that runs meanwhile."""

    def tune(self, stage: Stage) -> None:
        """Run a stage as a Tune experiment."""

    def ask_again(self) -> None:
        """The running stage may now have work for a slot that it had left idle."""

    def close(self) -> None:
        """There is no more work, so the slots can start to end."""


@dataclass(frozen=True)
class Supervisor:
    """The driver, as a pool sees it. `tick` must be called often. `trials_ahead` have yet to be started."""

    tick: Callable[[], None]
    note: Callable[[str], None]
    trials_ahead: int


def raise_if_fatal(outcome: Outcome) -> None:
    """These failures are no fault of a trial, and would fail every other one too."""
    failure = outcome.failure
    if failure and failure.kind == "storage":
        raise SweepError(f"{failure.message} Nothing is lost: once that is mended, the same command carries on.")
    if failure and failure.kind == "edited":
        raise SweepError(f"{failure.message} Undo the edit or add accept_changes=true, and run the command again.")


def result_of(label: str, outcome: Outcome) -> Any:
    """The result of a job that the sweep cannot do without."""
    raise_if_fatal(outcome)
    if (failure := outcome.failure) is None:
        return outcome.result
    if failure.kind == "setting":
        raise SettingError(failure.message)
    raise SweepError(f"{label.capitalize()} failed: {failure.message}", failure.traceback)
