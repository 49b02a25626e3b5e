"""How a sweep's trials rank."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sweeps.results.trial import Trial
from trainables.settings import Objective


@dataclass(frozen=True)
class Standings:
    """A view of the `trials`, which follows them as they change.

    The `outdated` ones were made by an earlier command, no longer fit the space, and cannot win.
    """

    trials: Mapping[int, Trial]
    objectives: tuple[Objective, ...]
    baseline_values: Mapping[str, Any] | None = None
    outdated: frozenset[int] = frozenset()

    @property
    def baseline(self) -> Trial | None:
        return next((trial for trial in self.trials.values() if trial.values == self.baseline_values), None)

    def rank(self, trial: Trial) -> tuple[float, int]:
        """A key that sorts the best trial first."""
        return self.objectives[0].cost(trial.score or 0.0), trial.number

    def ranking(self) -> list[Trial]:
        """The trials that can win, best first."""
        complete = [trial for trial in self.trials.values() if trial.state == "complete"]
        return sorted((trial for trial in complete if trial.number not in self.outdated), key=self.rank)

    def front(self) -> list[int]:
        """The numbers of the trials that no other beats on every objective, best first on the first objective."""
        front: dict[int, tuple[float, ...]] = {}
        for costs, number in sorted((_ordered_costs(one, self.objectives), one.number) for one in self.ranking()):
            if not any(_dominates(other, costs) for other in front.values()):
                front[number] = costs
        return list(front)


def costs_of(trial: Trial, objectives: tuple[Objective, ...]) -> tuple[float, ...] | None:
    """A complete trial's value of each objective, with its sign set so that lower is better."""
    if trial.state != "complete" or trial.score is None:
        return None
    metrics = trial.metrics() if len(objectives) > 1 else {}
    others = (other.cost(metrics.get(other.metric, math.nan)) for other in objectives[1:])
    return objectives[0].cost(trial.score), *others


def _ordered_costs(trial: Trial, objectives: tuple[Objective, ...]) -> tuple[float, ...]:
    """A trial's costs, of which one that is not defined is the worst."""
    return tuple(math.inf if math.isnan(cost) else cost for cost in costs_of(trial, objectives) or ())


def _dominates(first: tuple[float, ...], second: tuple[float, ...]) -> bool:
    return first != second and all(one <= other for one, other in zip(first, second, strict=True))
