"""Ranges and trials in Optuna's terms, for a user's own sampler and for the journal."""

import contextlib
import json
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from search_spaces.ranges import Choices, Interval, plain
from sweeps.search.summary import TrialSummary

STEPS_PER_TRAINING = 10_000
"""Optuna's steps are whole numbers, so progress is given in these parts of a full training."""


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
    """Optuna's choices are scalars, so a list or a mapping stands there as its JSON text."""
    if isinstance(value, int | float | str | None):
        return value
    return json.dumps(plain(value), sort_keys=True, default=str)


def distribution(found: Choices | Interval) -> BaseDistribution:
    if isinstance(found, Choices):
        return CategoricalDistribution([label(item) for item in found.items])
    if found.integer:
        return IntDistribution(int(found.low), int(found.high), log=found.log, step=int(found.step or 1))
    return FloatDistribution(found.low, found.high, log=found.log, step=found.step)


def directions(signs: Sequence[int]) -> list[optuna.study.StudyDirection]:
    kinds = optuna.study.StudyDirection
    return [kinds.MINIMIZE if sign > 0 else kinds.MAXIMIZE for sign in signs]


def intermediate_values(trial: TrialSummary, signs: Sequence[int]) -> dict[int, float]:
    return {round(progress * STEPS_PER_TRAINING): signs[0] * cost for progress, cost in trial.curve}


def state_and_values(trial: TrialSummary, signs: Sequence[int]) -> tuple[TrialState, list[float] | None]:
    """A paused or stopped trial is PRUNED, with its latest score. One that lacks an objective's value is FAIL."""
    if trial.state == "running":
        return TrialState.RUNNING, None
    if trial.state in ("paused", "stopped"):
        return TrialState.PRUNED, [signs[0] * trial.curve[-1][1]] if trial.curve and len(signs) == 1 else None
    if trial.state == "complete" and trial.costs and not any(map(math.isnan, trial.costs)):
        return TrialState.COMPLETE, [sign * cost for sign, cost in zip(signs, trial.costs, strict=True)]
    return TrialState.FAIL, None
