"""The points of a finite space in random order, so that a sweep which ends early has still varied every key."""

import dataclasses
import math
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from search_spaces import Space
from search_spaces.ranges import Choices, Interval

MAX_SHUFFLED = 20_000
"""A grid of up to this many points is listed and shuffled. From a larger one, points are drawn at random."""
BATCHES, BATCH_SIZE = 200, 100


class Grid:
    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._seed = space, seed

    def points(self, chance: np.random.Generator) -> Iterator[dict[str, Any]]:
        """Every point at least once. The caller takes the first that is new and allowed."""
        if self._shuffled is not None:
            yield from self._shuffled
            return
        for _ in range(BATCHES):
            yield from self._batch(chance)
        yield from self._space.grid()  # only a nearly used-up grid gets this far

    @cached_property
    def _shuffled(self) -> list[dict[str, Any]] | None:
        points = list(islice(self._space.grid(), MAX_SHUFFLED + 1))
        if len(points) > MAX_SHUFFLED:
            return None
        return [points[index] for index in np.random.default_rng([self._seed, 4]).permutation(len(points))]

    def _batch(self, chance: np.random.Generator) -> list[dict[str, Any]]:
        """Random points, in an order that makes each point of the grid about as likely to come first.

        Drawing key by key favours a point at which a condition leaves few values. So each point is weighted by the
        number of values that its keys could have taken, and the batch is shuffled by weight (the Gumbel trick).
        """
        counts: list[int] = []

        def draw(key: str, found: Choices | Interval) -> Any:
            counts.append(len(found.items) if isinstance(found, Choices) else found.count or 1)
            even = found if isinstance(found, Choices) else dataclasses.replace(found, log=False)
            return even.at(chance.random())

        weighted = []
        for _ in range(BATCH_SIZE):
            counts.clear()
            if (values := self._space.walk(draw)) is not None:
                weighted.append((math.log(math.prod(counts)) + chance.gumbel(), values))
        return [values for _, values in sorted(weighted, key=lambda pair: -pair[0])]
