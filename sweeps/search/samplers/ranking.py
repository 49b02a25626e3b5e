"""What the trials so far tell a sampler: how they rank, which are worth showing it, and where trials break."""

from collections.abc import Sequence

import numpy as np

from sweeps.search.curves import standings
from sweeps.search.learning import EARLY, starts_flat
from sweeps.search.summary import TrialSummary

WINDOW = 64
"""The most trials that a model sees, so that a suggestion takes no longer in a long sweep."""
RISK_WIDTH = 0.15
"""How far a failure casts doubt on its neighbours, as a share of each range."""
LATEST, LEADERS = 400, 16


def shortlist(trials: Sequence[TrialSummary]) -> Sequence[TrialSummary]:
    """The trials worth ranking. In a long sweep, those are the latest and the best complete ones on each objective."""
    if len(trials) <= LATEST + LEADERS:
        return trials
    done = [trial for trial in trials[:-LATEST] if trial.costs]
    best = set()
    for objective in range(len(done[0].costs or ()) if done else 0):
        costs = [trial.costs[objective] for trial in done]  # type: ignore[index]
        best.update(np.argsort(costs, kind="stable")[:LEADERS].tolist())
    return [*(done[index] for index in sorted(best)), *trials[-LATEST:]]


def informative(trials: Sequence[TrialSummary]) -> Sequence[TrialSummary]:
    """Leave out the trials that were paused early while all were flat. A model of their ranks would follow noise."""
    own = [trial for trial in trials if trial.number >= 0]
    ends = [trial.curve[-1][0] for trial in own if trial.curve and trial.state in ("paused", "stopped")]
    if not ends or not starts_flat(own, min(ends)):
        return trials
    return [
        trial
        for trial in trials
        if trial.number < 0 or trial.progress >= EARLY or trial.state not in ("paused", "stopped")
    ]


def rank(trials: Sequence[TrialSummary], chance: np.random.Generator) -> np.ndarray:
    """From 0 (best) to 1. Another sweep's trials are ranked among themselves, as their costs need not compare."""
    ranks = np.empty(len(trials))
    objectives = max((len(trial.costs) for trial in trials if trial.costs), default=1)
    weights = chance.dirichlet(np.ones(objectives))
    for foreign in (False, True):
        indices = [index for index, trial in enumerate(trials) if (trial.number < 0) == foreign]
        if group := [trials[index] for index in indices]:
            ranks[indices] = standings(group) if objectives == 1 else _blend(group, weights)
    return ranks


def _blend(trials: Sequence[TrialSummary], weights: np.ndarray) -> np.ndarray:
    """Several objectives as one, under weights that change with each suggestion, as in ParEGO."""
    first = standings(trials)
    ranks = np.ones((len(trials), len(weights)))  # (trial, objective); only a complete trial has all objectives
    ranks[:, 0] = first
    done = [index for index, trial in enumerate(trials) if len(trial.costs or ()) == len(weights)]
    if done:
        costs = np.array([trials[index].costs for index in done])
        for column in range(1, len(weights)):
            ranks[done, column] = np.searchsorted(np.sort(costs[:, column]), costs[:, column]) / len(done)
    blended = 0.9 * (ranks * weights).max(axis=1) + 0.09 * (ranks @ weights)
    return np.where(first == 1, 1.0, blended)


def window(indices: np.ndarray, ranks: np.ndarray, chance: np.random.Generator) -> np.ndarray:
    """The best trials, the latest and a sample of the rest, best first."""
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
