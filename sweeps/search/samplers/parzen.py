"""The density that Optuna's TPE fits to the good trials and to the rest.

Optuna's own takes about 5 ms a suggestion, nearly all of it in truncated normals, and draws its bandwidths from the
gaps between trials. This one is vectorised and follows Scott's rule. `_parzen_estimator_cls` is private, but is the
hook that Optuna names for this, and a test fails if it stops being used.
"""

from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import TPESampler
from optuna.samplers._tpe.parzen_estimator import _ParzenEstimator
from scipy.special import ndtr

from sweeps.search.samplers.ranking import mirror

CANDIDATES = 48
BREADTH = 1.6
"""Bandwidths in units of Scott's rule. Narrower ones lock on to a lucky early trial."""
NARROWEST, WIDEST = 0.03, 0.3
LEADERS = 8
"""A set of at most this many trials is taken for the good one, in which better trials weigh more."""


def tpe_sampler(seed: int) -> TPESampler:
    sampler = TPESampler(seed=seed, n_startup_trials=0, n_ei_candidates=CANDIDATES, multivariate=True)
    sampler._parzen_estimator_cls = Density  # type: ignore[assignment]
    return sampler


class Density(_ParzenEstimator):
    """A kernel on each trial, which come best first, and one uniform kernel. Numbers lie between 0 and 1."""

    def __init__(self, observations: dict[str, np.ndarray], search_space: dict[str, BaseDistribution], *_: Any) -> None:
        self._keys = list(search_space)
        self._centres = np.array([observations[key] for key in self._keys], float).T  # (trial, key)
        count, size = self._centres.shape
        self._choices = np.array(
            [len(each.choices) if isinstance(each, CategoricalDistribution) else 0 for each in search_space.values()]
        )
        weights = np.append(np.linspace(1.5, 0.5, count) if 1 < count <= LEADERS else np.ones(count), 1.0)
        self._weights = weights / weights.sum()
        # The uniform kernel's variance counts as one trial, so that a single trial has a width too.
        spread = np.sqrt(((self._centres.var(axis=0) * count if count else np.zeros(size)) + 1 / 12) / (count + 1))
        self._widths = np.clip(BREADTH * spread * max(count, 1) ** (-1 / (size + 4)), NARROWEST, WIDEST)
        self._switch = 1 / (1 + np.sqrt(max(count, 1)))  # the chance that a kernel draws its choice afresh

    def sample(self, rng: np.random.RandomState, size: int) -> dict[str, np.ndarray]:
        shape = (size, len(self._keys))
        kernels = np.searchsorted(np.cumsum(self._weights[:-1]), rng.random_sample(size))
        centres = np.vstack([self._centres, np.zeros(shape[1])])[kernels]
        uniform, flat = rng.random_sample(shape), (kernels == len(self._centres))[:, None]
        numbers = np.where(flat, uniform, mirror(centres + self._widths * rng.standard_normal(shape)))
        choices = np.where(flat | (rng.random_sample(shape) < self._switch), np.floor(uniform * self._choices), centres)
        return dict(zip(self._keys, np.where(self._choices > 0, choices, numbers).T, strict=True))

    def log_pdf(self, samples_dict: dict[str, np.ndarray]) -> np.ndarray:
        points = np.array([samples_dict[key] for key in self._keys]).T
        numeric, counts = self._choices == 0, self._choices[self._choices > 0]
        widths, centres = self._widths[numeric], self._centres[:, numeric]
        mass = widths * np.sqrt(2 * np.pi) * (ndtr((1 - centres) / widths) - ndtr(-centres / widths))
        gaps = (points[:, None, numeric] - centres) / widths  # (point, trial, key)
        logs = -0.5 * np.einsum("ptk,ptk->pt", gaps, gaps) - np.log(mass).sum(axis=1)
        if len(counts):  # relative to the uniform kernel
            same = points[:, None, ~numeric] == self._centres[:, ~numeric]
            logs += np.log(self._switch + same * (1 - self._switch) * counts).sum(axis=2)
        return np.log(np.exp(logs) @ self._weights[:-1] + self._weights[-1])
