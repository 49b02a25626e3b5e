"""Which of an attached model's validations each report belongs to, and so which weights are worth a file.

The script announces each validation of new weights, and waits while the slot reads all that it has said so far. So a
report that is heard later is of that validation or of a later one.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sweeps.results.folder import readable_record
from trainables.settings import Objective
from trainables.storage import Location
from trainables.training.history import Report

VALIDATIONS_FILE = "validations.json"

Scores = dict[str, list[tuple[float, float]]]
"""By source: when each value of the objective was heard, and that value."""


@dataclass(frozen=True)
class Validation:
    """`name` is the file that its weights would get. They do not count while a gradual run is still cutting."""

    time: float
    name: str
    counts: bool


@dataclass(frozen=True)
class Match:
    """A report, and the files of the weights that were validated for it. If it `is_certain`, there was one set."""

    source: str
    time: float
    score: float
    names: list[str]
    is_certain: bool


class Validations:
    """Keeps in a run's `folder` the files of its best or last report, for each source that may be its voice.

    `updates` counts those up to the latest validation, over all of the run's jobs. `seen` counts the validations.
    """

    def __init__(self, folder: Path, objective: Objective, keeps_last: bool) -> None:
        self._folder = folder
        self._objective = objective
        self._keeps_last = keeps_last
        stored = readable_record(Location(str(folder / VALIDATIONS_FILE))) or {}
        self._matches = [Match(**match) for match in stored.get("matches", ())]
        self.updates: int = stored.get("updates", 0)
        self.seen: int = stored.get("seen", 0)
        self._earlier_updates = self.updates
        self._round: list[Validation] = []
        self._latest: dict[str, Match] = {}  # by source

    def told(self, message: dict[str, Any], scores_since: Callable[[float], Scores]) -> bool:
        """Take in a message of the script. Returns whether it is to write the weights of its round so far."""
        wanted = self.match(scores_since)
        is_wanted = any(one.name in wanted and not (self._folder / one.name).exists() for one in self._round)
        if message["starts_round"]:
            self._round = []
        if message["name"]:
            self._round.append(Validation(time.time(), message["name"], message["counts"]))
            self.updates = self._earlier_updates + message["updates"]
            self.seen += 1
        if is_wanted:
            self.save()
        return is_wanted

    def match(self, scores_since: Callable[[float], Scores]) -> set[str]:
        """Match the new reports, and delete the files of those that are beaten. Returns the names that are wanted."""
        if not self._round:
            return set()
        count = len(self._matches)
        for source, scores in scores_since(self._round[0].time).items():
            for heard_at, score in scores:
                if source not in self._latest or heard_at > self._latest[source].time:
                    self._add(source, heard_at, score)
        if len(self._matches) > count:
            self._drop_beaten()
        return {name for match in self._matches for name in match.names}

    def _add(self, source: str, heard_at: float, score: float) -> None:
        """A report is of the validations since the one before it. If there were none, it repeats that one's."""
        before = [one for one in self._round if one.time <= heard_at]
        latest = self._latest.get(source)
        own = [one for one in before if latest is None or one.time > latest.time]
        if own or latest is None:
            match = Match(source, heard_at, score, [one.name for one in own if one.counts], len(own) == 1)
        else:
            match = Match(source, heard_at, score, latest.names, latest.is_certain)
        self._latest[source] = match
        if match.names and math.isfinite(score):
            self._matches.append(match)

    def _drop_beaten(self) -> None:
        """Keep each source's best match, and the best whose files are written, in case the script never writes more."""
        kept = []
        for source in {match.source for match in self._matches}:
            own = [match for match in self._matches if match.source == source]
            kept += [self._best(own), self._best(list(filter(self._is_written, own)))]
        self._matches = [match for match in self._matches if match in kept]
        names = {name for match in self._matches for name in match.names} | {one.name for one in self._round}
        for file in self._folder.glob("validated-*.safetensors"):
            if file.name not in names:
                file.unlink()

    def _best(self, matches: Sequence[Match]) -> Match | None:
        if self._keeps_last:
            return max(matches, key=lambda match: match.time, default=None)
        return min(matches, key=lambda match: (self._objective.cost(match.score), match.time), default=None)

    def _is_written(self, match: Match) -> bool:
        return all((self._folder / name).exists() for name in match.names)

    def save(self) -> None:
        if self.seen:
            stored = {"matches": list(map(asdict, self._matches)), "updates": self.updates, "seen": self.seen}
            Location(str(self._folder / VALIDATIONS_FILE)).write_json(stored)

    def chosen(self, reports: Sequence[Report]) -> Match | None:
        """Return the best of these reports that has its files."""
        times = {report["time"] for report in reports}
        return self._best([match for match in self._matches if match.time in times and self._is_written(match)])

    def clear(self) -> None:
        for file in (self._folder / VALIDATIONS_FILE, *self._folder.glob("validated-*.safetensors")):
            file.unlink(missing_ok=True)
