"""Where an arm's search starts: in the middle of its ranges or, if the program fails there, at another point.

The checks and the length of a run come from the start, so the search cannot do without one that works.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

from sweeps.arms import Arm, naming
from sweeps.comparing.searches import Values, middle_of
from sweeps.config.checked import Config
from sweeps.errors import StartFailed
from sweeps.identity import digest
from sweeps.redaction import redact
from sweeps.results.folder import SweepFolder, readable_record
from sweeps.results.trial import Trial
from sweeps.results.verdict import settings_text
from sweeps.search.curves import TrialSummary
from sweeps.search.samplers.sampler import Sampler

T = TypeVar("T")

OTHER_STARTS = 4


def starts_of(config: Config) -> Iterator[Values]:
    """The middle, then points of an even sequence, and last the user's own values, which could favour the arm."""
    tried = [TrialSummary(0, middle_of(config))]
    yield tried[0].values
    sampler = Sampler(config.space, "qmc", config.settings.seed, config.feasible)
    while len(tried) <= OTHER_STARTS and (values := sampler.suggest(len(tried), tried)):
        tried.append(TrialSummary(len(tried), values))
        yield values
    if all(one.values != config.baseline for one in tried):
        yield config.baseline


class Start:
    """An arm at the first of its starts that has not failed. `starts.json` keeps those that have, for a resume.

    `config` has the values that the user wrote.
    """

    def __init__(self, arm: Arm, config: Config, sweep: SweepFolder, reruns: SweepFolder) -> None:
        self._arm = arm
        self._config = config
        self._sweep = sweep
        self._file = reruns / "starts.json"
        self._failed: list[str] = (readable_record(self._file) or {}).get("failed", [])
        with naming(arm.name):
            self.values = self._next() or middle_of(config)

    @property
    def arm(self) -> Arm:
        return self._arm.with_values(self.values)

    @property
    def has_moved(self) -> bool:
        return self.values != middle_of(self._config)

    def attempt(self, step: Callable[[Config], T]) -> T:
        """Do a step with the arm loaded, from one start after another. If all fail, the last one's error is raised."""
        while True:
            self._clear_other_start()
            with self.arm.loaded() as config:
                try:
                    return step(config)
                except StartFailed as failed:
                    if not self._move_on(failed):
                        raise failed.error from None

    def _next(self) -> Values | None:
        return next(itertools.dropwhile(lambda one: digest(one) in self._failed, starts_of(self._config)), None)

    def _move_on(self, failed: StartFailed) -> bool:
        if any(trial.values == self.values and trial.state == "complete" for trial in self._trials()):
            return False  # it has worked before, so its values are not the cause
        self._failed.append(digest(self.values))
        if (values := self._next()) is None:
            self._file.delete()  # the cause is another, and once it is mended the first start gets its turn again
            return False
        self._file.write_json({"failed": self._failed})
        place = settings_text(redact(self.values))
        print(f"Arm {self._arm.name} cannot start at {place}, and tries another point. {failed.reason}", flush=True)
        self.values = values
        return True

    def _clear_other_start(self) -> None:
        """Delete a search that failed at another start before any result, so that all arms keep an equal budget."""
        trials = self._trials()
        is_only_a_start = len(trials) == len(self._sweep.trial_numbers()) == 1
        if is_only_a_start and trials[0].state in ("failed", "diverged") and trials[0].values != self.values:
            self._sweep.root.delete()

    def _trials(self) -> list[Trial]:
        """Those whose record can be read. The arm's own command repairs the others."""
        files = (self._sweep.trial(number) / "trial.json" for number in self._sweep.trial_numbers())
        return [Trial.from_json(record) for file in files if (record := readable_record(file))]
