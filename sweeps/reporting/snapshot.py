"""A sweep's folder as it stands, read once for the report and the advice."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from search_spaces import SpaceError
from search_spaces.dimension import Bounds, read_dimension
from search_spaces.ranges import Choices, Interval, is_number
from sweeps.redaction import redact
from sweeps.results.folder import SweepFolder
from sweeps.results.records import Manifest, Summary
from sweeps.results.trial import Trial
from trainables.settings import Objective


@dataclass
class Snapshot:
    """`summary` is empty until the sweep has a winner or a pruned model."""

    manifest: Manifest
    summary: Summary
    trials: list[Trial]

    @classmethod
    def read(cls, folder: SweepFolder) -> "Snapshot":
        manifest = folder.require_manifest()
        summary = folder.read_summary() or {}
        trials = folder.read_trials()
        for trial in trials:
            trial.values = redact(trial.values)
        return cls(manifest, summary, trials)

    @cached_property
    def objectives(self) -> list[Objective]:
        return [Objective(**objective) for objective in self.manifest["objective"]]

    @cached_property
    def ranked(self) -> list[Trial]:
        """Best first: the trials that have a score, however long they trained, and then those that diverged."""
        scored = [trial for trial in self.trials if trial.score is not None and trial.state != "running"]
        scored.sort(key=lambda trial: self.objectives[0].cost(trial.score or 0.0))
        return scored + [trial for trial in self.trials if trial.state == "diverged"]

    @cached_property
    def costs(self) -> list[float]:
        """The scores of the ranked trials, signed so that lower is better."""
        return [float("inf") if t.score is None else self.objectives[0].cost(t.score) for t in self.ranked]

    @cached_property
    def winner(self) -> Trial | None:
        return self._named("best")

    @cached_property
    def baseline(self) -> Trial | None:
        return self._named("baseline") if self.summary else next(iter(self.trials), None)

    def _named(self, role: Literal["best", "baseline"]) -> Trial | None:
        named = self.summary.get(role)
        return next((trial for trial in self.trials if named and trial.number == named["trial"]), None)

    def written(self, key: str) -> Choices | Interval | Bounds | None:
        """A key's present range. None if hiding a secret has made it unreadable."""
        kind = self.manifest.get("room", {}).get(key, {}).get("kind")
        try:
            return read_dimension(key, self.manifest["search"][key], lambda name: kind if name == key else None).range
        except SpaceError:
            return None

    @cached_property
    def axes(self) -> dict[str, Choices | Interval]:
        """The range of each key that has varied, widened to hold the baseline and the trials of earlier ranges."""
        axes: dict[str, Choices | Interval] = {}
        for key in self.manifest["search"]:
            written = self.written(key)
            seen = [trial.values[key] for trial in self.trials if key in trial.values]
            if all(value == seen[0] for value in seen):
                continue
            numbers = [value for value in seen if is_number(value)]
            listed = isinstance(written, Choices) and (len(written.items) > 1 or len(set(numbers)) <= 8)
            if listed or len(set(numbers)) < 2:
                items = list(written) if isinstance(written, Choices) else []
                for value in seen:
                    if value not in items:
                        items.append(value)
                axes[key] = Choices(tuple(sorted(items) if all(map(is_number, items)) else items))
            else:
                own = written if isinstance(written, Interval) else Interval(min(numbers), max(numbers))
                low = min(own.low, *numbers)
                high = max(own.high, *numbers)
                log = low > 0 and getattr(written, "log", high > 100 * low)
                axes[key] = dataclasses.replace(own, low=low, high=high, log=log, step=None)
        return axes

    def position(self, trial: Trial, key: str) -> float | None:
        """From 0 to 1 on the key's axis, or None where the key is inactive."""
        return self.axes[key].position(trial.values[key]) if key in trial.values else None
