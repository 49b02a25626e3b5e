"""The models behind `sampler=tpe` and `gp`: Optuna's, fitted to the ranks of a selection of the trials."""

import math
from collections.abc import Container, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from search_spaces import Space
from search_spaces.ranges import Choices
from sweeps.search.samplers.optuna_trials import quiet_optuna
from sweeps.search.samplers.parzen import tpe_sampler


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
    """Works on positions in the unit cube, which stay comparable when a bound follows another setting."""

    def __init__(self, space: Space, name: str) -> None:
        self._name = name
        self._distributions: dict[str, BaseDistribution] = {}
        self._counts: dict[str, int] = {}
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
            self._trial(n, *pair) for n, pair in enumerate(zip(positions, ranks.tolist(), strict=True))
        ]
        with quiet_optuna():
            sampler = self._sampler(seed)
            study = optuna.Study("view", self._view, sampler)
            asked = self._trial(len(positions), None, np.nan)
            params = sampler.sample_relative(study, asked, self._distributions)
        return [(params[k] + 0.5) / self._counts[k] if k in self._counts else params[k] for k in self._distributions]

    def _sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        if self._name == "gp":
            return optuna.samplers.GPSampler(seed=seed, n_startup_trials=1)
        return tpe_sampler(seed)

    def _trial(self, number: int, position: Sequence[float] | None, rank: float) -> FrozenTrial:
        params: dict[str, Any] = dict(zip(self._distributions, position, strict=True)) if position else {}
        for key, count in self._counts.items() if params else ():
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
