"""A sweep written as an Optuna journal, for `optuna.load_study`, its plots and its dashboard."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from search_spaces import Space
from search_spaces.ranges import Choices, is_number, plain
from sweeps.search.summary import TrialSummary

# Optuna's own storage syncs to disk for each trial, so the lines are written here. A test reads them back with Optuna.
_CREATE_STUDY, _CREATE_TRIAL = 0, 4
_MINIMIZE, _MAXIMIZE = 1, 2
_STATES = {"running": 0, "complete": 1, "paused": 2, "stopped": 2, "diverged": 3, "failed": 3}
STEPS_PER_TRAINING = 10_000
"""Optuna's steps are whole numbers, so progress is written in these parts of a full training."""


def journal_bytes(space: Space, summaries: Sequence[TrialSummary], signs: Sequence[int], name: str) -> bytes:
    """One trial per entry, under its number. A missing number becomes a failed trial; negative ones are left out."""
    own = {summary.number: summary for summary in summaries if summary.number >= 0}
    values = {number: space.active(summary.values) for number, summary in own.items()}
    columns = {key: _Column(space, key, [each[key] for each in values.values() if key in each]) for key in space.keys}
    directions = [_MINIMIZE if sign > 0 else _MAXIMIZE for sign in signs]
    lines = [{"op_code": _CREATE_STUDY, "worker_id": "sweep", "study_name": name, "directions": directions}]
    now = datetime.now(UTC).isoformat(timespec="microseconds")
    for number in range(max(own, default=-1) + 1):
        line = _trial(own.get(number) or TrialSummary(number, {}, "failed"), signs, now)
        line["params"] = {key: columns[key].stored(value) for key, value in values.get(number, {}).items()}
        line["distributions"] = {key: columns[key].distribution for key in line["params"]}
        lines.append(line)
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()


def _trial(summary: TrialSummary, signs: Sequence[int], now: str) -> dict[str, Any]:
    line: dict[str, Any] = {"op_code": _CREATE_TRIAL, "worker_id": "sweep", "study_id": 0, "datetime_start": now}
    line["state"] = _STATES[summary.state]
    line["user_attrs"] = {"state": summary.state}
    line["intermediate_values"] = {round(at * STEPS_PER_TRAINING): signs[0] * cost for at, cost in summary.curve}
    if summary.state != "running":
        line["datetime_complete"] = now
    if summary.state == "complete" and summary.costs:
        line["values"] = [sign * cost for sign, cost in zip(signs, summary.costs, strict=True)]
    elif summary.state == "complete":  # Optuna cannot rank a complete trial that has no value
        line["state"] = _STATES["stopped"]
    elif summary.state in ("paused", "stopped") and summary.curve and len(signs) == 1:
        line["values"] = [signs[0] * summary.curve[-1][1]]
    return line


class _Column:
    """One key's distribution, widened to hold every value that was tried: Optuna wants it the same in all trials."""

    def __init__(self, space: Space, key: str, tried: list[Any]) -> None:
        found = space.written(key)
        self._indices: dict[Any, int] | None = None
        if isinstance(found, Choices) or not all(map(is_number, tried)):
            labels = dict.fromkeys(map(_label, [*(space.choices(key) or ()), *tried]))
            self._indices = {label: index for index, label in enumerate(labels)}
            kind, attributes = "Categorical", dict[str, Any](choices=list(labels))
        else:
            numbers = [*tried, *filter(is_number, (found.low, found.high))] or [1]
            integer = found.integer and all(number == int(number) for number in numbers)
            low, high = map(int if integer else float, (min(numbers), max(numbers)))
            kind = "Int" if integer else "Float"
            attributes = {"low": low, "high": high, "log": found.log and low > 0, "step": 1 if integer else None}
        self.distribution = json.dumps({"name": f"{kind}Distribution", "attributes": attributes})

    def stored(self, value: Any) -> float:
        return value if self._indices is None else self._indices[_label(value)]


def _label(value: Any) -> Any:
    """Optuna's choices are scalars, so a list or mapping stands there as its JSON text."""
    return (
        value if isinstance(value, int | float | str | None) else json.dumps(plain(value), sort_keys=True, default=str)
    )
