"""Changing a sweep while it runs.

`sweeps steer` writes each request into a file in `steering/`, and the driver writes its answer into the same file.
"""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from search_spaces import SpaceError
from search_spaces.dimension import read_dimension
from sweeps.config import keys
from sweeps.config.checked import Config
from sweeps.config.overrides import Override, parse_overrides
from sweeps.config.settings import SweepSettings
from sweeps.config.words import as_word
from sweeps.identity import digest
from sweeps.loading import refuse_unsearched, refuse_written_secret, with_overrides
from sweeps.redaction import redact, use_secrets
from sweeps.results.folder import SweepFolder
from sweeps.results.manifest import search_fields
from sweeps.results.spaces import sweep_space
from sweeps.results.trial import Trial
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.status import Status
from sweeps.search.samplers.sampler import sampler_for
from trainables.errors import SettingError, nearest
from trainables.settings import listed, parse
from trainables.storage import Location

LOOK_SECONDS = 1.0
REMOTE_LOOK_SECONDS = 5.0
LIMITS = ("trials", "budget.epochs", "budget.hours")


@dataclass
class Changes:
    """`overrides` are limits and ranges. `also` adds to the sweep's hand-picked trials."""

    overrides: list[Override] = field(default_factory=list)
    also: list[dict[str, Any]] = field(default_factory=list)
    stop: list[int] = field(default_factory=list)


def read_changes(words: Sequence[str], search: Mapping[str, Any]) -> Changes:
    """Refuses whatever can be judged without the task. `search` has the sweep's ranges."""
    changes = Changes()
    for given in parse_overrides(words):
        key = given.key.removeprefix("search.")
        if key == "stop":
            if not all(type(one) is int for one in listed(given.value) or [None]):
                raise SettingError("stop takes the numbers of trials, as in stop=7 or 'stop=[7,9]'.")
            changes.stop += listed(given.value)
        elif key == "also":
            picks = parse(SweepSettings, {"also": given.value}).also
            refuse_unsearched(picks, list(search))
            for name, value in (item for pick in picks for item in pick.items()):
                refuse_written_secret(name, value)
            changes.also += picks
        elif key in LIMITS:
            tree: dict[str, Any] = {}
            keys.put(tree, key, given.value)
            parse(SweepSettings, tree)
            changes.overrides.append(given)
        elif key in search:
            refuse_written_secret(key, given.value)
            changes.overrides.append(_new_range(key, given))
        else:
            known = [*LIMITS, "stop", "also", *search]
            raise SettingError(
                f"{key} cannot be steered: only trials, budget.*, stop, also and the searched ranges can. "
                f"{nearest(key, known)}"
            )
    return changes


def _new_range(key: str, given: Override) -> Override:
    if not (given.is_range or (given.key != key and isinstance(given.value, list | dict))):
        only = as_word("", given.value)[1:]
        raise SettingError(f"{key} is searched, so it takes a range. To try one value only: '{key}=choice({only})'.")
    if given.is_range:
        read_dimension(key, given.value, lambda name: None)
    return Override(key, given.value, is_range=True)


def commanded(config: Config) -> dict[str, str]:
    """A hash of what the command itself says about each setting that can be steered."""
    composed = config.program.composed
    values = {key: keys.get(composed.tree, key) for key in LIMITS} | composed.search
    return {key: digest(value) for key, value in values.items()}


def steered(config: Config, changes: Changes) -> Config:
    overrides = list(changes.overrides)
    if changes.also:
        overrides.append(Override("also", [*config.settings.also, *changes.also]))
    return with_overrides(config, overrides) if overrides else config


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
    count = len(request_names(folder))
    commanded = folder.require_manifest()["commanded"]
    file = folder / "steering" / f"{count:04d}-{uuid.uuid4().hex[:8]}.json"
    file.write_json(Request(time=time.time(), words=words, commanded=commanded, state="waiting", answer=""), indent=2)
    return file


def refuse_unstoppable(number: int, trial: Trial | None) -> None:
    if trial is None:
        raise SettingError(f"stop={number}: the sweep has no such trial.")
    if trial.final:
        raise SettingError(f"stop={number}: that trial has already ended, as {trial.state}.")


class Steering:
    """`config` is the command's own, with the changes that have been accepted so far. `revision` counts those."""

    def __init__(self, folder: SweepFolder, config: Config, status: Status) -> None:
        self.config = config
        self.commanded = commanded(config)
        self.revision = 0
        self.is_search_over = False
        self._folder = folder
        self._status = status
        self._seen: set[str] = set()
        self._next_look = 0.0
        for name, request in self._new_requests():
            if request["state"] == "waiting":
                self._seen.remove(name)
            elif request["state"] == "accepted":
                self._replay(request)

    def answer_requests(self, writer: ResultsWriter) -> bool:
        """Answer the waiting requests, if a look into the folder is due. Returns whether one was accepted."""
        if time.monotonic() < self._next_look:
            return False
        revision = self.revision
        for name, request in self._new_requests():
            if request["state"] == "waiting":
                self._answer(request, writer)
                (self._folder / "steering" / name).write_json(request, indent=2)
        self._next_look = time.monotonic() + (LOOK_SECONDS if self._folder.root.local else REMOTE_LOOK_SECONDS)
        return self.revision != revision

    def _new_requests(self) -> list[tuple[str, Request]]:
        found = []
        for name in request_names(self._folder):
            if name in self._seen:
                continue
            self._seen.add(name)
            try:
                request = (self._folder / "steering" / name).read_json()
            except ValueError:
                request = None
            if isinstance(request, dict) and request.keys() >= Request.__required_keys__:
                found.append((name, request))
            else:
                self._status.note(f"steering/{name} is damaged, so its change does not hold. Steer again.")
        return found  # type: ignore[return-value]

    def _read(self, request: Request) -> Changes:
        """Parse a request. Drop each key that the command line has changed since."""
        changes = read_changes(request["words"], self.config.program.composed.search)
        request["commanded"] = request["commanded"] or self.commanded  # an earlier release's manifest has none
        for override in list(changes.overrides):
            if request["commanded"].get(override.key) != self.commanded[override.key]:
                changes.overrides.remove(override)
                self._status.say(f"{override.key} follows this command, which has changed since steering.")
        return changes

    def _replay(self, request: Request) -> None:
        """Apply a request that an earlier command accepted. A trial that it stopped says so in its own record."""
        try:
            before = self.config
            self.config = steered(self.config, self._read(request))
        except (SettingError, SpaceError) as error:
            self._status.note(f"The steering by {_words(request)} no longer holds: {error}")
            return
        if self.config is not before:
            use_secrets(self.config.secrets)
            self._status.say(f"Steered earlier: {_words(request)}")

    def _answer(self, request: Request, writer: ResultsWriter) -> None:
        """Accept a request whole, or refuse it. A bad one never ends the sweep."""
        try:
            changes = self._read(request)
            config = steered(self.config, changes)
            sampler_for(config)
            _check_stops(changes.stop, config, writer)
        except (SettingError, SpaceError) as error:
            request["state"] = "refused"
            request["answer"] = redact(str(error))
            self._status.say(f"Not steered by {_words(request)}: {request['answer']}")
            return
        self.config = config
        use_secrets(config.secrets)
        self.revision += 1
        for number in changes.stop:
            trial = writer.trials[number]
            trial.stop_for_good("stopped by hand")
            writer.save_trial(trial)
        writer.manifest.update(search_fields(config))  # type: ignore[typeddict-item]
        writer.save_manifest()
        (self._folder / "config.yaml").write(sweep_space(config))
        request["state"] = "accepted"
        request["answer"] = f"Steered: {_words(request)}"
        if self.is_search_over:
            request["answer"] += "\nThe search is over, so this takes effect when the sweep's command is run again."
        self._status.say(request["answer"])


def _check_stops(numbers: list[int], config: Config, writer: ResultsWriter) -> None:
    for number in numbers:
        refuse_unstoppable(number, trial := writer.trials.get(number))
        if trial and trial.values == config.baseline:
            raise SettingError(f"stop={number}: that is the baseline, which the winner is compared with.")
        if config.searches_pruning:
            raise SettingError(f"stop={number}: trials that search pruning.* share levels, and always run to the end.")


def _words(request: Request) -> str:
    return redact(" ".join(request["words"]))
