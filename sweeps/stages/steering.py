"""The driver's side of `sweeps.steer`: taking up the recorded changes, and answering new ones."""

import time

from search_spaces import SpaceError
from sweeps.config.load import Config
from sweeps.config.steered import Changes, commanded, read_changes, steered
from sweeps.redaction import redact
from sweeps.results.folder import SweepFolder
from sweeps.results.manifest import search_fields
from sweeps.results.spaces import sweep_space
from sweeps.results.steering import Request, refuse_unstoppable, request_names
from sweeps.search.samplers.sampler import sampler_for
from sweeps.stages.context import Context
from sweeps.stages.status import Status
from trainables.errors import SettingError

LOOK_SECONDS = 1.0
REMOTE_LOOK_SECONDS = 5.0


class Steering:
    """`config` is the command's own, with the changes that have been accepted so far."""

    def __init__(self, folder: SweepFolder, config: Config, status: Status) -> None:
        self.config, self.commanded = config, commanded(config)
        self._folder, self._status = folder, status
        self._seen: set[str] = set()
        self._next_look = 0.0
        for name, request in self._new_requests():
            if request["state"] == "waiting":
                self._seen.remove(name)
            elif request["state"] == "accepted":
                self._replay(request)

    def answer_requests(self, context: Context) -> None:
        """Call this often. It looks into the folder only when that is due."""
        if time.monotonic() < self._next_look:
            return
        for name, request in self._new_requests():
            if request["state"] == "waiting":
                self._answer(request, context)
                (self._folder / "steering" / name).write_json(request, indent=2)
        self._next_look = time.monotonic() + (LOOK_SECONDS if self._folder.root.local else REMOTE_LOOK_SECONDS)

    def _new_requests(self) -> list[tuple[str, Request]]:
        found = []
        for name in (name for name in request_names(self._folder) if name not in self._seen):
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
        """Where the command has been given another value since, that is the later wish."""
        changes = read_changes(request["words"], self.config.template.composed.search)
        request["commanded"] = request["commanded"] or self.commanded  # an earlier release's manifest has none
        for override in list(changes.overrides):
            if request["commanded"].get(override.key) != self.commanded[override.key]:
                changes.overrides.remove(override)
                self._status.lines.append(f"{override.key} follows this command, which has changed since steering.")
        return changes

    def _replay(self, request: Request) -> None:
        """A trial that was stopped says so in its own record."""
        try:
            before, self.config = self.config, steered(self.config, self._read(request))
        except (SettingError, SpaceError) as error:
            self._status.note(f"The steering by {_words(request)} no longer holds: {error}")
            return
        if self.config is not before:
            self._status.lines.append(f"Steered earlier: {_words(request)}")

    def _answer(self, request: Request, context: Context) -> None:
        """A request is taken whole or not at all, and a bad one never ends the sweep."""
        try:
            changes = self._read(request)
            config = steered(self.config, changes)
            sampler_for(config)
            _check_stops(changes.stop, context)
        except (SettingError, SpaceError) as error:
            request["state"], request["answer"] = "refused", redact(str(error))
            self._status.lines.append(f"Not steered by {_words(request)}: {request['answer']}")
            return
        self.config = context.config = config
        for number in changes.stop:
            trial = context.writer.trials[number]
            trial.stop_for_good("stopped by hand")
            context.writer.save_trial(trial)
        context.writer.manifest.update(search_fields(config))  # type: ignore[typeddict-item]
        context.writer.save_manifest()
        (self._folder / "config.yaml").write(sweep_space(config))
        context.take_up_steering()
        request["state"], request["answer"] = "accepted", f"Steered: {_words(request)}"
        if context.has_searched:
            request["answer"] += "\nThe search is over, so this takes effect when the sweep's command is run again."
        self._status.lines.append(request["answer"])


def _check_stops(numbers: list[int], context: Context) -> None:
    for number in numbers:
        refuse_unstoppable(number, trial := context.writer.trials.get(number))
        if trial is context.baseline():
            raise SettingError(f"stop={number}: that is the baseline, which the winner is compared with.")
        if context.config.searches_pruning:
            raise SettingError(f"stop={number}: trials that search pruning.* share levels, and always run to the end.")


def _words(request: Request) -> str:
    return redact(" ".join(request["words"]))
