"""The samplers `tpe` and `gp`, which are guided by the results so far.

Trials are ranked at equal progress, and one of Optuna's models is fitted to the ranks of a selection of them. Some
trials ignore the model, and points near failed trials are passed over.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from search_spaces import Space
from search_spaces.ranges import Choices
from sweeps.search.curves import BROKEN, EARLY, HALTED, TrialSummary, standings, starts_flat

if TYPE_CHECKING:
    from sweeps.search.samplers.optuna_trials import OptunaModel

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
SPREADS = np.linspace(0, 0.6, 40)[:, None]
"""If a proposed point is taken or forbidden, others are tried at these growing distances from it."""
WINDOW = 64
"""The most trials that a model sees, so that a suggestion takes no longer in a long sweep."""
RISK_WIDTH = 0.15
"""How far a failure casts doubt on its neighbours, as a share of each range."""
LATEST = 400
LEADERS = 16


class Guided:
    """Proposes the point that a model of the results favours. `model` is "tpe" or "gp"."""

    def __init__(self, space: Space, seed: int, model: str) -> None:
        self._space = space
        self._seed = seed
        self._name = model
        self._positions: dict[int, tuple[dict[str, Any], list[float] | None]] = {}  # a cache, by trial number

    def propose(self, number: int, trials: Sequence[TrialSummary], chance: np.random.Generator) -> list[list[float]]:
        """Return the best position, then others ever further from it. Those where trials tend to break go last."""
        trials = informative(shortlist(trials))
        all_ranks = rank(trials, chance)
        all_positions = [self._cached_position(trial) for trial in trials]
        placed = np.flatnonzero([position is not None for position in all_positions])
        results = int(np.count_nonzero(all_ranks[placed] < 1))
        shown = window(placed, all_ranks, chance)
        positions = [all_positions[index] or [] for index in shown]
        ranks = all_ranks[shown]

        turn = 1 - number * GOLDEN % 1
        if results < STARTUP or turn < self._exploration(trials, results):
            best = self._opening(number, trials, chance)
        else:
            best = np.array(self._model.propose(positions, ranks, int(chance.integers(2**31))))

        candidates = mirror(best + SPREADS * chance.standard_normal((len(SPREADS), len(best))))
        if results and np.any(ranks == 1):
            risks = risk(candidates, np.array(positions)[ranks == 1], np.array(positions)[ranks < 1])
            candidates = candidates[np.argsort(np.maximum(risks, RISKY), kind="stable")]
        return candidates.tolist()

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

    def _cached_position(self, trial: TrialSummary) -> list[float] | None:
        """Return `_position`, which is worked out once for each trial."""
        values, position = self._positions.get(trial.number, (None, None))
        if values != trial.values:
            position = self._position(trial)
            self._positions[trial.number] = trial.values, position
        return position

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
        """Optuna is slow to import, and the first trials do without it."""
        from sweeps.search.samplers.optuna_trials import OptunaModel

        return OptunaModel(self._space, self._name)


def shortlist(trials: Sequence[TrialSummary]) -> Sequence[TrialSummary]:
    """The trials worth ranking. In a long sweep, those are the latest and the best complete ones on each objective."""
    if len(trials) <= LATEST + LEADERS:
        return trials
    done = [trial for trial in trials[:-LATEST] if trial.costs]
    best = set()
    for costs in zip(*(trial.costs or () for trial in done), strict=False):  # one objective at a time
        best.update(np.argsort(costs, kind="stable")[:LEADERS].tolist())
    return [*(done[index] for index in sorted(best)), *trials[-LATEST:]]


def informative(trials: Sequence[TrialSummary]) -> Sequence[TrialSummary]:
    """Leave out the trials that were paused early while all were flat. A model of their ranks would follow noise."""
    own = [trial for trial in trials if trial.number >= 0]
    ends = [trial.curve[-1][0] for trial in own if trial.curve and trial.state in HALTED]
    if not ends or not starts_flat(own, min(ends)):
        return trials
    return [trial for trial in trials if trial.number < 0 or trial.progress >= EARLY or trial.state not in HALTED]


def rank(trials: Sequence[TrialSummary], chance: np.random.Generator) -> np.ndarray:
    """Rank the trials from 0 (best) to 1.

    Another sweep's trials are ranked among themselves, as their costs need not compare.
    """
    ranks = np.empty(len(trials))
    objectives = 1 + max((len(_latest_other_costs(trial)) for trial in trials), default=0)
    weights = chance.dirichlet(np.ones(objectives))
    for foreign in (False, True):
        indices = [index for index, trial in enumerate(trials) if (trial.number < 0) == foreign]
        if group := [trials[index] for index in indices]:
            ranks[indices] = standings(group) if objectives == 1 else _blend(group, weights)
    return ranks


def _latest_other_costs(trial: TrialSummary) -> tuple[float, ...]:
    """A trial's costs on all objectives but the first, as far as it has trained."""
    if trial.costs:
        return trial.costs[1:]
    return trial.other_costs[-1][1] if trial.other_costs else ()


def _blend(trials: Sequence[TrialSummary], weights: np.ndarray) -> np.ndarray:
    """Several objectives as one, under weights that change with each suggestion, as in ParEGO."""
    first = standings(trials)
    ranks = np.ones((len(trials), len(weights)))  # (trial, objective); an unknown cost ranks last
    ranks[:, 0] = first
    costs = np.full(ranks.shape, np.nan)
    for index, trial in enumerate(trials):
        costs[index, 1:] = _latest_other_costs(trial) or np.nan
    for column in range(1, len(weights)):
        is_known = ~np.isnan(costs[:, column])
        known = costs[is_known, column]
        ranks[is_known, column] = np.searchsorted(np.sort(known), known) / max(len(known), 1)
    blended = 0.9 * (ranks * weights).max(axis=1) + 0.09 * (ranks @ weights)
    return np.where(first == 1, 1.0, blended)


def window(indices: np.ndarray, ranks: np.ndarray, chance: np.random.Generator) -> np.ndarray:
    """Choose the trials that the model sees: the best, the latest and a sample of the rest, best first."""
    if len(indices) > WINDOW:
        priority = chance.random(len(indices))
        priority[-WINDOW // 4 :] = -1
        priority[np.argsort(ranks[indices], kind="stable")[: WINDOW // 8]] = -2
        indices = indices[np.argsort(priority, kind="stable")[:WINDOW]]
    return indices[np.argsort(ranks[indices], kind="stable")]


def risk(candidates: np.ndarray, broken: np.ndarray, sound: np.ndarray) -> np.ndarray:
    """The chance that a trial breaks at each candidate position, by naive Bayes.

    Keys count one by one because a failure, such as running out of memory, usually has one or two of them to blame.
    """

    def log_likelihood(trials: np.ndarray) -> np.ndarray:
        gaps = (candidates[:, None] - trials) / RISK_WIDTH  # (candidate, trial, key)
        kernels = np.exp(-0.5 * gaps**2).sum(axis=1) / (RISK_WIDTH * np.sqrt(2 * np.pi))
        return np.log(len(trials) + 0.5) + np.log((kernels + 1) / (len(trials) + 1)).sum(axis=1)

    return np.exp(-np.logaddexp(0, log_likelihood(sound) - log_likelihood(broken)))


def mirror(position: np.ndarray) -> np.ndarray:
    """Mirror a position back into the unit cube."""
    return 1 - np.abs(1 - np.abs(position) % 2)
