"""The report's tables, and the task's own tables and figures."""

import base64
import contextlib
import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from search_spaces.ranges import is_number
from sweeps.reporting.snapshot import Snapshot
from sweeps.results.exports import ExportFolder, ModelRecord
from sweeps.results.records import ExperimentRecord
from sweeps.results.trial import Trial
from sweeps.results.verdict import value_text
from trainables.storage import Location

MOST_TASK_ROWS = 200


@dataclass(frozen=True)
class Table:
    """A cell is its text and, if it is a number, the exact value to sort by. `left_out` counts hidden rows."""

    columns: list[str]
    rows: list[list[tuple[str, float | None]]]
    left_out: int = 0
    marked: int | None = None

    @classmethod
    def of(cls, columns: Sequence[str], rows: Iterable[Sequence[Any]], **options: Any) -> "Table":
        return cls(list(columns), [list(map(_cell, row)) for row in rows], **options)

    @property
    def numeric(self) -> list[bool]:
        return [any(row[index][1] is not None for row in self.rows) for index in range(len(self.columns))]


def _cell(value: Any) -> tuple[str, float | None]:
    if is_number(value):
        return f"{value:.0f}" if value == int(value) and abs(value) < 1e15 else f"{value:.5g}", value
    return "" if value in (None, "") else value_text(value), None


def trial_table(snapshot: Snapshot) -> Table:
    """The winner, the other complete trials from best to worst, and then the rest."""
    keys = list(snapshot.manifest["search"])
    others = [one.metric for one in snapshot.objectives[1:]]
    confirmation = snapshot.summary.get("confirmation")
    figures: dict[str, Callable[[Trial], Any]] = {snapshot.objectives[0].metric: lambda trial: trial.score}
    if snapshot.manifest["folds"] > 1:
        figures["sd over folds"] = lambda trial: trial.spread
    if confirmation and (confirmed := {one["trial"]: one["mean"] for one in confirmation["finalists"]}):
        figures["on fresh seeds"] = lambda trial: confirmed.get(trial.number)

    def row(trial: Trial) -> list[Any]:
        scores = [*(figure(trial) for figure in figures.values()), *(trial.metrics().get(name) for name in others)]
        values = ["null" if trial.values.get(key, "") is None else trial.values.get(key) for key in keys]
        return [trial.number, trial.state, *scores, trial.epochs, round(trial.seconds, 2), *values, trial.reason]

    place = {trial.number: index for index, trial in enumerate(snapshot.ranked)}
    trials = sorted(
        snapshot.trials, key=lambda t: (t is not snapshot.winner, t.state != "complete", place.get(t.number, math.inf))
    )
    columns = ["trial", "state", *figures, *others, "epochs", "seconds", *keys, "reason"]
    return Table.of(columns, map(row, trials), marked=0 if snapshot.winner else None)


def command_table(snapshot: Snapshot) -> Table | None:
    """The command that started each trial, if the program has one."""
    rows = [
        [(str(trial.number), float(trial.number)), (trial.command, None)] for trial in snapshot.trials if trial.command
    ]
    return Table(["trial", "command"], rows) if rows else None


def winner_table(snapshot: Snapshot) -> Table | None:
    winner = snapshot.winner
    baseline = snapshot.baseline
    if winner is None or not winner.values:
        return None
    trials = {"winner": winner} | ({"baseline": baseline} if baseline and baseline is not winner else {})
    rows = [
        [key, *(value_text(trial.values[key]) if key in trial.values else "inactive" for trial in trials.values())]
        for key in snapshot.manifest["search"]
    ]
    return Table.of(["setting", *trials], rows)


def objective_table(snapshot: Snapshot) -> Table | None:
    """The objective for the winner and the baseline: in the search, on fresh seeds and on the test set."""
    if not (best := snapshot.summary.get("best")):
        return None
    trials: dict[str, Any] = {"winner": best}
    if (baseline := snapshot.summary.get("baseline")) and baseline["trial"] != best["trial"]:
        trials["baseline"] = baseline
    fields = {"on fresh seeds": "confirmed_score", "on the test set": "test_score", "in the search": "score"}
    rows = [
        [label, *(trial.get(name) for trial in trials.values())]
        for label, name in fields.items()
        if best.get(name) is not None
    ]
    return Table.of([snapshot.objectives[0].metric, *trials], rows)


def metric_table(snapshot: Snapshot) -> Table | None:
    if not (best := snapshot.summary.get("best")):
        return None
    names = [name.removeprefix("val/") for name in best["metrics"] if name.startswith("val/")]
    names.sort(key=lambda name: f"val/{name}" != snapshot.objectives[0].metric)
    if not names:  # a script names its metrics as it likes
        return Table.of(["metric", "at the report that is its score"], [list(pair) for pair in best["metrics"].items()])
    sets = {"validation": ("val", best["metrics"])}
    sets |= {"test": ("test", best["test_metrics"])} if best["test_metrics"] else {}
    rows = [[name, *(metrics.get(f"{prefix}/{name}") for prefix, metrics in sets.values())] for name in names]
    return Table.of(["metric", *sets], rows)


def level_table(record: ExperimentRecord) -> Table:
    columns = ["schedule", "control", "seed", "level", "sparsity", "score", "nonzeros", "bytes", "latency_ms", "state"]
    if record["name"] == "search":
        columns.insert(0, "trial")
    return Table.of(columns, ([row.get(column) for column in columns] for row in record["rows"]))


def failures(snapshot: Snapshot) -> list[list[Trial]]:
    """The failed and diverged trials, grouped by their message without its numbers. The largest group is first."""
    groups = defaultdict(list)
    for trial in snapshot.trials:
        if trial.state in ("failed", "diverged"):
            groups[trial.state, re.sub(r"\d[\d.e+-]*", "", trial.reason)].append(trial)
    return sorted(groups.values(), key=len, reverse=True)


def task_items(export: Location) -> list[tuple[str, Table | str]]:
    """The task's own report in `best/` or `pruned/`: titles, each with a table or the data URI of a figure."""
    items: list[tuple[str, Table | str]] = []
    for name, title in (ExportFolder[ModelRecord](export).record() or {}).get("report", {}).items():
        with contextlib.suppress(FileNotFoundError):  # a running sweep may be replacing its winner
            content = (export / "report" / name).read()
            picture = name.endswith(".png") and f"data:image/png;base64,{base64.b64encode(content).decode()}"
            items.append((title, picture or _task_table(content.decode())))
    return items


def _task_table(text: str) -> Table:
    header, *rows = list(csv.reader(io.StringIO(text))) or [[]]
    shown = [[_read_cell(cell) for cell in row] for row in rows[:MOST_TASK_ROWS] if len(row) == len(header)]
    return Table([_unguarded(name) for name in header], shown, left_out=len(rows) - len(shown))


def _unguarded(text: str) -> str:
    """A CSV cell without the apostrophe that keeps a spreadsheet from running it as a formula."""
    return re.sub(r"^'(?=[=+\-@\t\r])", "", text)


def _read_cell(text: str) -> tuple[str, float | None]:
    with contextlib.suppress(ValueError):
        if is_number(number := float(text)):
            return f"{number:.5g}" if "." in text and len(text) > 7 else text, number  # a label like 007 stays
    return _unguarded(text), None
