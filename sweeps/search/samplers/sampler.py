"""Choosing the next trial's values. A suggestion depends only on the seed, its number and the trials so far.

To add a sampler, write a `Proposer`, enter it in `SAMPLERS`, and allow its name in the setting `sampler`. `Sampler`
does what all of them share: it passes over points that were tried or are not allowed, and knows when a space is used
up.
"""

import dataclasses
import math
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from search_spaces import Space, SpaceError
from search_spaces.ranges import Choices, Interval, plain
from sweeps.config.checked import Config
from sweeps.search.curves import TrialSummary
from sweeps.search.samplers.guided import Guided

if TYPE_CHECKING:
    from sweeps.search.samplers.optuna_study import OptunaStudy

MAX_DRAWS = 50_000
MAX_CHECKS = 3_000
MAX_WALK = 220_000
"""The search for an allowed point gives up after this many random draws, checks of the settings or grid points."""
MAX_SHUFFLED = 20_000
"""A grid of up to this many points is listed and shuffled. From a larger one, points are drawn at random."""
BATCHES = 200
BATCH_SIZE = 100


class Proposer(Protocol):
    """One way to pick points. A position has a number from 0 to 1 for each of the space's keys."""

    def propose(
        self, number: int, trials: Sequence[TrialSummary], chance: np.random.Generator
    ) -> Iterable[list[float]]:
        """Give positions for trial `number`, in order of preference. All randomness must come from its seeds."""


class Unguided:
    """Prefers no position, so `Sampler` takes a random one or, for `grid`, the grid's next point."""

    def __init__(self, space: Space, seed: int) -> None:
        pass

    def propose(self, number: int, trials: Sequence[TrialSummary], chance: np.random.Generator) -> list[list[float]]:
        return []


class Sobol:
    """Proposes the trial's own point of a scrambled Sobol sequence."""

    def __init__(self, space: Space, seed: int) -> None:
        self._size = len(space.keys)
        self._seed = seed

    def propose(self, number: int, trials: Sequence[TrialSummary], chance: np.random.Generator) -> list[list[float]]:
        from scipy.stats import qmc

        engine = qmc.Sobol(self._size, rng=np.random.default_rng([self._seed, 2]))
        if number:
            engine.fast_forward(number)
        with warnings.catch_warnings(action="ignore"):  # about counts that are no power of two
            return engine.random().tolist()


SAMPLERS: dict[str, Callable[[Space, int], Proposer]] = {
    "tpe": partial(Guided, model="tpe"),
    "random": Unguided,
    "qmc": Sobol,
    "gp": partial(Guided, model="gp"),
    "grid": Unguided,
}
"""How to build each sampler's proposer from the space and the seed, by the name that `sampler=` takes."""


def sampler_for(config: Config, allows: Callable[[dict[str, Any]], bool] = lambda values: True) -> "Sampler":
    """Build the sweep's sampler, which passes over what `allows` does not. One that cannot work here is refused."""
    settings = config.settings
    if isinstance(settings.sampler, Mapping) and config.code not in sys.path:
        sys.path.append(config.code)  # a user's own class may lie beside the space
    signs = [int(objective.cost(1)) for objective in settings.objective]

    def feasible(values: dict[str, Any]) -> bool:
        return config.feasible(values) and allows(values)

    return Sampler(config.space, settings.sampler, settings.seed, feasible, signs)


class Sampler:
    """Suggests points that are new and allowed.

    `name` is one of `SAMPLERS`, or a mapping whose `_target_` names an Optuna sampler.

    `feasible(values)` is asked about a point that meets the space's constraints. `signs` has 1 for each objective that
    is minimised and -1 for each that is maximised.
    """

    def __init__(
        self,
        space: Space,
        name: str | Mapping[str, Any],
        seed: int,
        feasible: Callable[[dict[str, Any]], bool],
        signs: Sequence[int] = (1,),
    ) -> None:
        if isinstance(name, str) and name not in SAMPLERS:
            raise SpaceError(f"sampler={name!r} is unknown. Use one of {', '.join(SAMPLERS)}.")
        continuous = space.continuous()
        if name == "grid" and continuous:
            raise SpaceError(
                f"sampler=grid cannot list the values of {continuous[0]}. Give that range a step or choices, "
                "or use another sampler."
            )
        self._space = space
        self._name = name
        self._seed = seed % 2**63
        self._feasible = feasible
        self._proposer = SAMPLERS[name if isinstance(name, str) else "random"](space, self._seed)
        self._grid = None if continuous else Grid(space, self._seed)
        self._study: OptunaStudy | None = None
        if isinstance(name, Mapping):
            from sweeps.search.samplers import optuna_study

            optuna_study.OptunaStudy(space, name, seed, signs).rehearse()
            self._study = optuna_study.OptunaStudy(space, name, seed, signs)
        # These are caches: all of it could be worked out again from the trials.
        self._noted: list[TrialSummary] = []
        self._tried: dict[Hashable, int] = {}  # the first trial at each point
        self._refused: set[Hashable] = set()

    def suggest(self, number: int, trials: Sequence[TrialSummary]) -> dict[str, Any] | None:
        """The active values of trial `number`, or None once the space is used up."""
        self._note(trials)
        # An Optuna sampler is only asked once it is known that some point is left.
        values = self._first_new(self._candidates(number, trials))
        if values is None or self._study is None:
            return values
        return self._study.suggest(trials, lambda point: self._accepts(point, math.inf), self._accepts)

    def _first_new(self, candidates: Iterator[dict[str, Any]]) -> dict[str, Any] | None:
        """Take the first candidate that is new and allowed. Return None if only tried ones are allowed."""
        repeats = 0
        checks = 0
        for values in candidates:
            identity = _identity(values)
            if identity in self._tried:
                repeats += 1
                continue
            if identity not in self._refused and self._space.violated(values) is None:
                if self._feasible(plain(values)):
                    return plain(values)
                checks += 1
            if self._grid:
                self._refused.add(identity)
            elif checks >= MAX_CHECKS:
                break
        if repeats:
            return None
        raise self._no_point()

    def _accepts(self, values: dict[str, Any], number: float) -> bool:
        """Whether a point is allowed, and no trial before `number` has tried it."""
        if self._tried.get(_identity(values), math.inf) < number:
            return False
        return self._space.violated(values) is None and self._feasible(values)

    def _no_point(self) -> SpaceError:
        """Build the error for a space in which no point is allowed."""
        broken = next(filter(None, map(self._space.violated, self._space.examples())), None)
        cause = f"the constraint {broken!r}" if broken else "the checks on the settings"
        return SpaceError(f"no point of the search space was found that passes {cause}. Change the ranges to fit.")

    def _note(self, trials: Sequence[TrialSummary]) -> None:
        """Bring the caches up to date. Usually only the last trials are new."""
        trials = list(trials)
        if trials[: len(self._noted)] != self._noted:
            self._noted = []
            self._tried = {}
        for trial in trials[len(self._noted) :]:
            if trial.number >= 0:
                self._tried.setdefault(_identity(self._space.active(trial.values)), trial.number)
        self._noted = trials

    def _candidates(self, number: int, trials: Sequence[TrialSummary]) -> Iterator[dict[str, Any]]:
        """Points in order of preference: the sampler's own, random ones, and then the whole of a finite space."""
        chance = np.random.default_rng([self._seed, 0, number])
        if self._name != "grid" and self._space.keys:
            count = 100 if self._grid else MAX_DRAWS
            draws = (chance.random(len(self._space.keys)).tolist() for _ in range(count))
            for position in chain(self._proposer.propose(number, trials, chance), draws):
                if (values := self._space.point(position)) is not None:
                    yield values
        if self._grid:
            for index, values in enumerate(self._grid.points(chance)):
                if index > MAX_WALK + len(trials):
                    raise self._no_point()
                yield values


class Grid:
    """The points of a finite space in random order, so that a sweep which ends early has still varied every key."""

    def __init__(self, space: Space, seed: int) -> None:
        self._space = space
        self._seed = seed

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
        """All points in this seed's order, or None if there are too many to list."""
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


def _identity(value: Any) -> Hashable:
    """Turn a point into a key that is the same for equal values, whether lists or tuples hold them."""
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, Mapping):
        return frozenset((key, _identity(item)) for key, item in value.items())
    return tuple(map(_identity, value)) if isinstance(value, list | tuple) else str(value)
