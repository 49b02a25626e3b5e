"""Which level of an experiment is handed out: the sparsest within the tolerance. This module does not import torch."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainables.intervals import Reading, bare, worst_loss
from trainables.pruning.levels import Chain, Level
from trainables.pruning.settings import PruningSettings
from trainables.settings import Objective


class Candidate(NamedTuple):
    """A level that could be handed out. `shortfall` is how far it may lie outside the tolerance, if above 0."""

    chain: Chain
    level: Level
    shortfall: float

    def rank(self) -> tuple[float, float, float]:
        """The lowest is the sparsest level within the tolerance or, if there is none, the nearest."""
        return max(0.0, self.shortfall), -self.level.sparsity, self.shortfall


class LevelChoice:
    """`reading_of` gives the score of a level that is complete, and None for any other.

    `by_level` has each pruned level of each schedule, on all seeds, with the first seed's chain. Controls are left out.
    """

    def __init__(
        self,
        chains: Sequence[Chain],
        settings: PruningSettings,
        objective: Objective,
        reading_of: Callable[[Level], Reading | None],
    ) -> None:
        self._settings = settings
        self._objective = objective
        self._reading_of = reading_of
        self.by_level: list[tuple[Chain, list[Level]]] = []
        for schedule in settings.schedule:
            own = [chain for chain in chains if (chain.schedule, chain.control) == (schedule, "none")]
            levels = list(zip(*(chain.levels for chain in own), strict=True))
            self.by_level += [(own[0], list(seeds)) for seeds in levels[1:]]

    def wanted(self, chain: Chain) -> list[Level]:
        """With `stop_early`, a chain ends after its first level whose score is outside the tolerance."""
        if self._settings.stop_early and chain.control != "reinit":
            for index, level in enumerate(chain.levels):
                if self._reading_of(level) and self.shortfall([level], with_noise=False) > 0:
                    return chain.levels[: index + 1]
        return chain.levels

    def complete(self) -> list[tuple[Chain, list[Level]]]:
        """Return those of `by_level` that are complete on all seeds."""
        return [(chain, seeds) for chain, seeds in self.by_level if all(map(self._reading_of, seeds))]

    def best(self) -> Candidate | None:
        """Return the best of the complete levels, by their mean validation score.

        Its model is the first seed's, unless that one is outside the tolerance and another is not.
        """
        candidates = []
        for chain, seeds in self.complete():
            level = min(seeds, key=lambda level: max(0.0, self.shortfall([level])))
            candidates.append(Candidate(chain, level, self.shortfall(seeds)))
        return min(candidates, key=Candidate.rank, default=None)

    def shortfall(self, seeds: list[Level], with_noise: bool = True) -> float:
        """How far one level, averaged over these seeds, may lie outside the tolerance; 0 or less is inside."""
        dense = statistics.fmean(self._reading(level.dense)["score"] for level in seeds)
        return self.loss(seeds, with_noise) - self._settings.allowance(dense) - 1e-12

    def loss(self, seeds: list[Level], with_noise: bool = True) -> float:
        """How much worse than dense a level is, or `with_noise` may be, given that every level has its chance."""
        readings = [self._reading(one) for level in seeds for one in (level, level.dense)]
        if not with_noise:
            readings = [bare(reading["score"]) for reading in readings]
        return worst_loss(readings[::2], readings[1::2], self._objective, len(self.by_level))

    def _reading(self, level: Level) -> Reading:
        """A dense level whose weights were lost has no score until it has trained again."""
        return self._reading_of(level) or bare(0.0)
