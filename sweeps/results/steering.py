"""`steering/`: one file for each call of `sweeps.steer`. The driver writes its answer into the same file."""

import time
import uuid
from typing import Literal, TypedDict

from sweeps.results.folder import SweepFolder
from sweeps.results.trial import Trial
from trainables.errors import SettingError
from trainables.storage import Location


class Request(TypedDict):
    """`commanded` is the manifest's at that time. A change holds for as long as the command says the same."""

    time: float
    words: list[str]
    commanded: dict[str, str]
    state: Literal["waiting", "accepted", "refused"]
    answer: str


def request_names(folder: SweepFolder) -> list[str]:
    """Oldest first."""
    return [name for name in (folder / "steering").names() if name.endswith(".json")]


def write_request(folder: SweepFolder, words: list[str]) -> Location:
    count, commanded = len(request_names(folder)), folder.require_manifest().get("commanded", {})
    file = folder / "steering" / f"{count:04d}-{uuid.uuid4().hex[:8]}.json"
    file.write_json(Request(time=time.time(), words=words, commanded=commanded, state="waiting", answer=""), indent=2)
    return file


def refuse_unstoppable(number: int, trial: Trial | None) -> None:
    if trial is None:
        raise SettingError(f"stop={number}: the sweep has no such trial.")
    if trial.final:
        raise SettingError(f"stop={number}: that trial has already ended, as {trial.state}.")
