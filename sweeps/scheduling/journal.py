"""A sweep written as an Optuna journal, for `optuna.load_study`, its plots and its dashboard."""

import json
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages.journal import BaseJournalBackend, JournalStorage

from search_spaces import Space
from search_spaces.ranges import Choices, Interval, is_number
from sweeps.search.curves import TrialSummary
from sweeps.search.samplers import optuna_trials


class _InMemory(BaseJournalBackend):
    """Collects a journal's lines. Optuna's file backend would sync the disk once for each trial."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.lines += [json.dumps(log, separators=(",", ":")) + "\n" for log in logs]

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.lines[log_number_from:]]


def journal_bytes(space: Space, summaries: Sequence[TrialSummary], signs: Sequence[int], name: str) -> bytes:
    """Each trial under its own number. A missing number becomes a failed trial, and negative ones are left out."""
    own = {summary.number: summary for summary in summaries if summary.number >= 0}
    active = {number: space.active(summary.values) for number, summary in own.items()}
    widened = {key: _widened(space, key, [each[key] for each in active.values() if key in each]) for key in space.keys}
    backend = _InMemory()
    storage = JournalStorage(backend)
    with optuna_trials.quiet_optuna():
        study_id = storage.create_new_study(optuna_trials.directions(signs), name)
    for number in range(max(own, default=-1) + 1):
        summary = own.get(number) or TrialSummary(number, {}, "failed")
        state, values = optuna_trials.state_and_values(summary, signs)
        params = {key: optuna_trials.label(value) for key, value in active.get(number, {}).items()}
        trial = optuna.trial.create_trial(
            state=state,
            values=values,
            params=params,
            distributions={key: widened[key] for key in params},
            user_attrs={"state": summary.state},
            intermediate_values=optuna_trials.intermediate_values(summary, signs),
        )
        storage.create_new_trial(study_id, trial)
    return "".join(backend.lines).encode()


def _widened(space: Space, key: str, tried: list[Any]) -> BaseDistribution:
    """A key's distribution, widened to hold every value that was tried, since Optuna wants one for all trials."""
    found = space.written(key)
    if isinstance(found, Choices) or not all(map(is_number, tried)):
        labels = dict.fromkeys(map(optuna_trials.label, [*(space.choices(key) or ()), *tried]))
        return optuna_trials.distribution(Choices(tuple(labels)))
    numbers: list[Any] = [*tried, *filter(is_number, (found.low, found.high))] or [1]
    integer = found.integer and all(number == int(number) for number in numbers)
    low = min(numbers)
    high = max(numbers)
    return optuna_trials.distribution(Interval(low, high, log=found.log and low > 0, integer=integer))
