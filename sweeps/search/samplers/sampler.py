"""Choosing the next trial's values. A suggestion depends only on the seed, its number and the trials so far."""

import math
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from search_spaces import Space, SpaceError
from search_spaces.ranges import Choices, plain
from sweeps.config.load import Config
from sweeps.search.curves import BROKEN
from sweeps.search.samplers.grid import Grid
from sweeps.search.samplers.ranking import informative, mirror, rank, risk, shortlist, window
from sweeps.search.summary import TrialSummary

if TYPE_CHECKING:
    from sweeps.search.samplers.optuna_model import OptunaModel
    from sweeps.search.samplers.optuna_study import OptunaStudy


SAMPLERS = ("tpe", "random", "qmc", "gp", "grid")

STARTUP = 6
"""Results needed before a model is fitted."""
RISKY = 0.3
"""A position at which a trial is more likely than this to fail or diverge is passed over."""
GOLDEN = 0.6180339887
"""Multiples of this spread evenly between 0 and 1, so that exploring trials are spread evenly among the others."""
NEARBY = 0.15
"""How far the first trials stray from the user's own values, as a share of each range."""
FAR_OUTSIDE = 0.25
"""An earlier trial further outside a range than this share of it says nothing about the range."""
MAX_DRAWS, MAX_CHECKS, MAX_WALK = 50_000, 3_000, 220_000
"""The search for an allowed point gives up after this many random draws, checks of the settings or grid points."""
_SPREADS = np.linspace(0, 0.6, 40)[:, None]


def sampler_for(config: Config, allows: Callable[[dict[str, Any]], bool] = lambda values: True) -> "Sampler":
    """The sweep's sampler, which passes over what `allows` does not. One that cannot work here is refused."""
    settings = config.settings
    if isinstance(settings.sampler, Mapping) and config.code not in sys.path:
        sys.path.append(config.code)  # a user's own class may lie beside the space
    signs = [int(objective.cost(1)) for objective in settings.objective]
    return Sampler(config.space, settings.sampler, settings.seed, lambda v: config.feasible(v) and allows(v), signs)


class Sampler:
    """`name` is one of `SAMPLERS`, or a mapping whose `_target_` names an Optuna sampler.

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
        self._space, self._name, self._seed, self._feasible = space, name, seed % 2**63, feasible
        self._grid = None if continuous else Grid(space, self._seed)
        self._study: OptunaStudy | None = None
        if isinstance(name, Mapping):
            from sweeps.search.samplers import optuna_study

            optuna_study.OptunaStudy(space, name, seed, signs).rehearse()
            self._study = optuna_study.OptunaStudy(space, name, seed, signs)
        # These are caches: all of it could be worked out again from the trials.
        self._noted: list[TrialSummary] = []
        self._tried: dict[Hashable, int] = {}  # the first trial at each point
        self._positions: dict[int, list[float] | None] = {}
        self._refused: set[Hashable] = set()

    def suggest(self, number: int, trials: Sequence[TrialSummary]) -> dict[str, Any] | None:
        """The active values of trial `number`, or None once the space is used up."""
        self._note(trials)
        # An Optuna sampler is only asked once it is known that some point is left.
        values = self._first_new(self._candidates(number, shortlist(trials), len(trials)))
        if values is None or self._study is None:
            return values
        return self._study.suggest(trials, lambda point: self._accepts(point, math.inf), self._accepts)

    def _first_new(self, candidates: Iterator[dict[str, Any]]) -> dict[str, Any] | None:
        repeats = checks = 0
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
        broken = next(filter(None, map(self._space.violated, self._space.examples())), None)
        cause = f"the constraint {broken!r}" if broken else "the checks on the settings"
        return SpaceError(f"no point of the search space was found that passes {cause}. Change the ranges to fit.")

    def _note(self, trials: Sequence[TrialSummary]) -> None:
        """Bring the caches up to date. Usually only the last trials are new."""
        trials = list(trials)
        if trials[: len(self._noted)] != self._noted:
            self._noted, self._tried, self._positions = [], {}, {}
        for trial in trials[len(self._noted) :]:
            self._positions[trial.number] = self._position(trial)
            if trial.number >= 0:
                self._tried.setdefault(_identity(self._space.active(trial.values)), trial.number)
        self._noted = trials

    def _candidates(self, number: int, trials: Sequence[TrialSummary], count: int) -> Iterator[dict[str, Any]]:
        """Points in order of preference: the sampler's own, random ones, and then the whole of a finite space."""
        chance = np.random.default_rng([self._seed, 0, number])
        if self._name != "grid" and self._space.keys:
            draws = (chance.random(len(self._space.keys)).tolist() for _ in range(100 if self._grid else MAX_DRAWS))
            for position in chain(self._proposals(number, trials, chance), draws):
                if (values := self._space.point(position)) is not None:
                    yield values
        if self._grid:
            for index, values in enumerate(self._grid.points(chance)):
                if index > MAX_WALK + count:
                    raise self._no_point()
                yield values

    def _proposals(
        self, number: int, trials: Sequence[TrialSummary], chance: np.random.Generator
    ) -> Iterator[list[float]]:
        """Positions in order of preference. Random ones follow if none will do."""
        if self._name == "qmc":
            yield self._sobol(number)
        if self._name not in ("tpe", "gp"):
            return
        trials = informative(trials)
        ranks, known = rank(trials, chance), [self._positions[trial.number] for trial in trials]
        placed = np.flatnonzero([position is not None for position in known])
        results = int(np.count_nonzero(ranks[placed] < 1))
        shown = window(placed, ranks, chance)
        positions, ranks = [known[index] or [] for index in shown], ranks[shown]
        if results < STARTUP or 1 - number * GOLDEN % 1 < self._exploration(trials, results):
            best = self._opening(number, trials, chance)
        else:
            best = np.array(self._model.propose(positions, ranks, int(chance.integers(2**31))))
        # If that point is taken or forbidden, look ever further around it.
        candidates = mirror(best + _SPREADS * chance.standard_normal((len(_SPREADS), len(best))))
        if np.any(ranks == 1) and results:
            risks = risk(candidates, np.array(positions)[ranks == 1], np.array(positions)[ranks < 1])
            candidates = candidates[np.argsort(np.maximum(risks, RISKY), kind="stable")]
        yield from candidates.tolist()

    def _exploration(self, trials: Sequence[TrialSummary], results: int) -> float:
        """The share of trials that ignore the model.

        Partial curves favour trials that start fast, and a model that follows them alone never tries the slow ones
        that end better. So the share is half while most curves are partial, and more while there are few results.
        """
        if self._name == "gp":  # a Gaussian process explores by itself
            return 0.0
        caution = 1 - 0.5 * min(sum(trial.state == "complete" for trial in trials) / results, 1)
        return max(2 * STARTUP * caution / results, 0.5 * caution**2)

    def _opening(self, number: int, trials: Sequence[TrialSummary], chance: np.random.Generator) -> np.ndarray:
        """A position that ignores all results. It comes from a Latin hypercube, or lies near the baseline."""
        size = len(self._space.keys)
        block, row = divmod(number, STARTUP)
        strata = np.random.default_rng([self._seed, 1, block]).random((STARTUP, size)).argsort(axis=0)
        position = (strata[row] + chance.random(size)) / STARTUP
        own = next((trial for trial in trials if trial.protected and trial.number >= 0), None)
        if own is not None and number in (1, 4) and own.state not in BROKEN:
            for index, place in enumerate(self._space.positions(own.values)):
                if place is not None:
                    position[index] = min(max(place, 0), 1) + NEARBY * chance.standard_normal()
        return mirror(position)

    def _sobol(self, number: int) -> list[float]:
        from scipy.stats import qmc

        engine = qmc.Sobol(len(self._space.keys), rng=np.random.default_rng([self._seed, 2]))
        with warnings.catch_warnings(action="ignore"):  # about counts that are no power of two
            return (engine.fast_forward(number) if number else engine).random()[0].tolist()

    def _position(self, trial: TrialSummary) -> list[float] | None:
        """A trial's place in the unit cube. An inactive key gets a random place, which favours none of its values."""
        places = self._space.positions(trial.values)
        for key, place in zip(self._space.keys, places, strict=True):
            dropped_choice = place is None and key in trial.values and isinstance(self._space.written(key), Choices)
            outside = place is not None and abs(place - 0.5) > 0.5 + FAR_OUTSIDE
            if (dropped_choice or outside) and not trial.protected:
                return None
        if None in places:
            filler = np.random.default_rng([self._seed, 3, abs(trial.number)]).random(len(places)).tolist()
            places = [other if place is None else place for place, other in zip(places, filler, strict=True)]
        return [min(max(place or 0.0, 0.0), 1.0) for place in places]

    @cached_property
    def _model(self) -> "OptunaModel":
        from sweeps.search.samplers.optuna_model import OptunaModel

        return OptunaModel(self._space, str(self._name))


def _identity(value: Any) -> Hashable:
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, Mapping):
        return frozenset((key, _identity(item)) for key, item in value.items())
    return tuple(map(_identity, value)) if isinstance(value, list | tuple) else str(value)
