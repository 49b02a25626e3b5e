"""Finding searched settings that change nothing, such as a task's `lr` field that no code reads."""

import ast
import itertools
from collections.abc import Iterable

from sweeps.config.code import import_root, walk_imports
from sweeps.config.load import Config
from sweeps.results.trial import Trial
from trainables.task import Task

COMPARED = 60
"""Only the first trials are compared, since the pairs grow with the square of their number."""
INDIRECT_READS = {"asdict", "astuple", "fields", "getattr", "vars", "__dict__"}
"""Code that holds one of these may read a field without naming it."""


def unread_keys(config: Config) -> list[str]:
    """The searched fields of the task that its code never names. This needs no training, and no equal trials."""
    kind = config.template.task_class
    if kind is None or (root := import_root(kind)) is None:
        return []
    files, _ = walk_imports(root, kind.__module__)
    if any(base.__module__ not in files for base in kind.__mro__ if base not in Task.__mro__):
        return []  # a base class from elsewhere may read it
    nodes = [node for file in files.values() for node in ast.walk(ast.parse(file.read_bytes()))]
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    if INDIRECT_READS & (attributes | {node.id for node in nodes if isinstance(node, ast.Name)}):
        return []
    if any(isinstance(node, ast.Call) and _passes_self(node) for node in nodes):
        return []
    return [key for key in config.space.keys if key.startswith("task.") and key.split(".")[1] not in attributes]


def _passes_self(call: ast.Call) -> bool:
    """A library that is handed the whole task may read any field."""
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    is_super = isinstance(call.func, ast.Name) and call.func.id == "super"
    return not is_super and any(isinstance(one, ast.Name) and one.id == "self" for one in arguments)


def keys_without_effect(trials: Iterable[Trial]) -> list[str]:
    """The keys in which two complete trials with identical curves differ.

    All trials share one seed, so equal settings give equal curves. A key is cleared by any two trials that differ in
    it alone and do give different curves, since it then matters in a part of its range.
    """
    measured = [(trial, _curve(trial)) for trial in itertools.islice(trials, COMPARED) if trial.runs]
    suspected: set[str] = set()
    cleared: set[str] = set()
    for (first, first_curve), (second, second_curve) in itertools.combinations(measured, 2):
        differing = {key for key, value in first.values.items() if second.values.get(key, value) != value}
        both_complete = first.state == second.state == "complete"
        if both_complete and first_curve == second_curve:
            suspected |= differing
        elif len(differing) == 1 and first.values.keys() == second.values.keys():
            shared = min(len(first_curve), len(second_curve))
            if both_complete or first_curve[:shared] != second_curve[:shared]:
                cleared |= differing
    return sorted(suspected - cleared)


def _curve(trial: Trial) -> list[dict[str, float]]:
    """Every loss and score of every validation, and the model's size. Timings differ between any two runs."""
    curve = [
        {name: value for name, value in report["metrics"].items() if not name.startswith("speed/")}
        for run in trial.runs
        for report in run.history
    ]
    if trial.state == "complete":
        metrics = trial.metrics()
        curve.append({name: metrics[name] for name in ("parameters", "nonzeros") if name in metrics})
    return curve
