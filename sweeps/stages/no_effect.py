"""Finding searched settings that change nothing, such as a task's `lr` field that no code reads."""

import itertools
from collections.abc import Iterable

from sweeps.results.trial import Trial

COMPARED = 60
"""Only the first trials are compared, since the pairs grow with the square of their number."""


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
