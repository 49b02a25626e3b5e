"""Ranges and trials in Optuna's terms, and Optuna's TPE and Gaussian process fitted to them."""

import contextlib
import json
import math
import warnings
from collections.abc import Container, Iterator, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from search_spaces import Space
from search_spaces.ranges import Choices, Interval, plain
from sweeps.search.curves import HALTED, TrialSummary

STEPS_PER_TRAINING = 10_000
"""Optuna's steps are whole numbers, so progress is given in these parts of a full training."""
TPE_CANDIDATES = 48


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    """Keep Optuna's notices, such as those about experimental classes, off the terminal."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(level)


def label(value: Any) -> Any:
    """Write a value as one of Optuna's choices. Those are scalars, so a list or a mapping becomes JSON text."""
    if isinstance(value, int | float | str | None):
        return value
    return json.dumps(plain(value), sort_keys=True, default=str)


def distribution(found: Choices | Interval) -> BaseDistribution:
    """Write a range as Optuna's distribution."""
    if isinstance(found, Choices):
        return CategoricalDistribution([label(item) for item in found.items])
    if found.integer:
        return IntDistribution(int(found.low), int(found.high), log=found.log, step=int(found.step or 1))
    return FloatDistribution(found.low, found.high, log=found.log, step=found.step)


def directions(signs: Sequence[int]) -> list[StudyDirection]:
    """Write each objective's sign, 1 to minimise and -1 to maximise, as Optuna's direction."""
    return [StudyDirection.MINIMIZE if sign > 0 else StudyDirection.MAXIMIZE for sign in signs]


def intermediate_values(trial: TrialSummary, signs: Sequence[int]) -> dict[int, float]:
    """Write a trial's curve as Optuna's scores by step."""
    return {round(progress * STEPS_PER_TRAINING): signs[0] * cost for progress, cost in trial.curve}


def state_and_values(trial: TrialSummary, signs: Sequence[int]) -> tuple[TrialState, list[float] | None]:
    """Return a trial's state and scores in Optuna's terms.

    A paused or stopped trial is PRUNED, with its latest score. One that lacks an objective's value is FAIL.
    """
    if trial.state == "running":
        return TrialState.RUNNING, None
    if trial.state in HALTED and trial.curve and len(signs) == 1:
        return TrialState.PRUNED, [signs[0] * trial.curve[-1][1]]
    if trial.state in HALTED:
        return TrialState.PRUNED, None
    if trial.state == "complete" and trial.costs and not any(map(math.isnan, trial.costs)):
        return TrialState.COMPLETE, [sign * cost for sign, cost in zip(signs, trial.costs, strict=True)]
    return TrialState.FAIL, None


class _View(optuna.storages.InMemoryStorage):
    """A study's storage that shows the trials it is handed, without copying them, and records nothing."""

    trials: Sequence[FrozenTrial] = ()

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        return [trial for trial in self.trials if states is None or trial.state in states]

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        """Drop the notes that a sampler leaves for other processes, since no other process reads this study."""


class OptunaModel:
    """The model behind `sampler=tpe` or `gp`.

    It works on positions in the unit cube, which stay comparable when a bound follows another setting.
    """

    def __init__(self, space: Space, name: str) -> None:
        self._name = name
        self._distributions: dict[str, BaseDistribution] = {}
        self._counts: dict[str, int] = {}  # of the choices of each key whose choices have no order
        for key in space.keys:
            found = space.written(key)
            if isinstance(found, Choices) and not found.ordered and len(found.items) > 1:
                self._counts[key] = len(found.items)
                self._distributions[key] = CategoricalDistribution(range(len(found.items)))
            else:
                self._distributions[key] = FloatDistribution(0.0, 1.0)
        self._view = _View()
        with quiet_optuna():
            self._view.create_new_study([StudyDirection.MINIMIZE], "view")

    def propose(self, positions: Sequence[Sequence[float]], ranks: np.ndarray, seed: int) -> list[float]:
        """A promising position, given each trial's position and rank, best first. NaN marks a running trial."""
        if self._name == "gp":  # a Gaussian process expects roughly normal values
            quantile = NormalDist().inv_cdf
            ranks = np.array([rank if np.isnan(rank) else quantile(0.005 + 0.99 * rank) for rank in ranks])
        self._view.trials = [
            self._trial(number, position, float(ranks[number])) for number, position in enumerate(positions)
        ]
        with quiet_optuna():
            sampler = self._sampler(seed)
            study = optuna.Study("view", self._view, sampler)
            asked = self._trial(len(positions), None, np.nan)
            params = sampler.sample_relative(study, asked, self._distributions)
        for key, count in self._counts.items():
            params[key] = (params[key] + 0.5) / count
        return [params[key] for key in self._distributions]

    def _sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        if self._name == "gp":
            return optuna.samplers.GPSampler(seed=seed, n_startup_trials=1)
        return optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=0, n_ei_candidates=TPE_CANDIDATES, multivariate=True, constant_liar=True
        )

    def _trial(self, number: int, position: Sequence[float] | None, rank: float) -> FrozenTrial:
        """Write a position as an Optuna trial, whose value is its rank."""
        params: dict[str, Any] = {}
        if position:
            params = dict(zip(self._distributions, position, strict=True))
            for key, count in self._counts.items():
                params[key] = min(int(params[key] * count), count - 1)
        running = math.isnan(rank)
        return FrozenTrial(
            number=number,
            trial_id=number,
            state=TrialState.RUNNING if running else TrialState.COMPLETE,
            value=None if running else rank,
            datetime_start=None,
            datetime_complete=None,
            params=params,
            distributions=self._distributions,
            user_attrs={},
            system_attrs={},
            intermediate_values={},
        )
