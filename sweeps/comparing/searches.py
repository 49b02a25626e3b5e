"""An arm's search: giving it the same start as the others, and reading what it has found.

A well-tuned baseline is tuning that the budget does not count. It would win its own search, and it draws the sampler
to its neighbourhood. So under `compare:` every search starts in the middle of its ranges. In a finished sweep, the
values that the user gave cannot lead. In both cases they can still keep an arm from being called worse.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sweeps.arms import Arm
from sweeps.config.checked import Config
from sweeps.results.folder import SweepFolder
from sweeps.results.records import Manifest
from sweeps.results.standings import Standings
from sweeps.results.trial import Trial
from sweeps.scheduling.costs import over_cost_limits
from sweeps.search.luck import LEADERS
from sweeps.search.samplers.sampler import Sampler

Values = dict[str, Any]


def middle_of(config: Config) -> Values:
    """The point in the middle of all ranges or, if that is not allowed, the first allowed one of an even sequence."""
    space = config.space
    middle = space.point([0.5] * len(space.keys))
    if middle is not None and not space.violated(middle) and config.feasible(middle):
        return middle
    return Sampler(space, "qmc", config.settings.seed, config.feasible).suggest(0, []) or config.baseline


def given_values(config: Config) -> list[Values]:
    """The configurations that the user chose: the space's own values, and the hand-picked trials."""
    is_chosen = config.baseline != middle_of(config) and len(config.invented_keys) < len(config.baseline)
    return [config.baseline, *config.picks] if is_chosen else list(config.picks)


@dataclass(frozen=True)
class Search:
    """An arm whose search is over. If its code is gone, it cannot train, and has only the reruns that it stored."""

    arm: Arm
    config: Config
    folder: SweepFolder
    manifest: Manifest
    trials: Sequence[Trial]
    can_train: bool = True
    too_costly: frozenset[int] = frozenset()

    @classmethod
    def read(cls, arm: Arm, config: Config, folder: SweepFolder, can_train: bool = True) -> "Search":
        manifest = folder.require_manifest()
        trials = folder.read_trials()
        return cls(arm, config, folder, manifest, trials, can_train, over_cost_limits(config, folder, manifest, trials))

    @cached_property
    def is_exhaustive(self) -> bool:
        """Whether it has tried every point of its space. Then it had neither luck nor a head start."""
        space = self.config.space
        if space.continuous():
            return False
        tried = [trial.values for trial in self.trials]
        allowed = (point for point in space.grid() if not space.violated(point) and self.config.feasible(point))
        return all(point in tried for point in itertools.islice(allowed, len(tried) + 1))

    @cached_property
    def leaders(self) -> list[Trial]:
        """The best complete trials, best first.

        Places that are left go to the stopped trials that got furthest, and only then to those that the user gave.
        """
        admitted = (trial for trial in self.trials if self.config.admits(trial.values))
        fitting = {trial.number: trial for trial in admitted if trial.number not in self.too_costly}
        standings = Standings(fitting, self.config.settings.objective)
        ranking = standings.ranking()
        if self.is_exhaustive:
            return ranking[:LEADERS]
        found = [trial for trial in ranking if trial.values not in self.arm.given]
        if found and self.can_train:
            stopped = [trial for trial in fitting.values() if trial.state == "stopped" and trial.score is not None]
            found += sorted(stopped, key=lambda trial: (-trial.epochs, standings.rank(trial)))
        return [*found, *(trial for trial in ranking if trial.values in self.arm.given)][:LEADERS]

    def trial_with(self, values: Values) -> Trial | None:
        """The complete trial that has these values, if the search has one."""
        return next((trial for trial in self.trials if trial.values == values and trial.state == "complete"), None)

    def own_values(self) -> list[Values]:
        """The configurations that the user gave, if they lie within the arm's ranges."""
        return list(filter(self._allows, self.arm.given))

    def borrowed(self, own: Values, other: Mapping[str, Any]) -> Values | None:
        """The `own` values, with each of the `other` arm's that this arm's ranges hold. None if that is not allowed."""
        space = self.config.space
        taken = {key: value for key, value in other.items() if key in space.keys and space.holds(key, value)}
        values = space.active(self.config.baseline | own | taken)
        return values if self._allows(values) else None

    def _allows(self, values: Values) -> bool:
        """Whether the search could have tried a point. A limit on size or speed cannot be told from its values."""
        space = self.config.space
        is_within = all(space.holds(key, value) for key, value in values.items())
        return is_within and not space.constrained_costs and self.config.admits(values)
