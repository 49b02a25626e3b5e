"""The search's part of `summary.json`."""

from collections import Counter

from sweeps.redaction import redact
from sweeps.results.records import Confirmation, Contender, Summary, Winner
from sweeps.results.trial import Trial
from sweeps.stages.context import Context
from sweeps.stages.export import objective_on_test
from sweeps.stages.pareto import pareto_front


def search_summary(context: Context, winner: Trial, confirmation: Confirmation | None, no_effect: list[str]) -> Summary:
    exported = (context.folder / "best" / "export.json").read_json()
    best: Winner = {
        **_contender(winner, confirmation),
        "test_score": exported["test"].get(objective_on_test(context)),
        "settings": redact(context.settings_of(winner)),
        "metrics": winner.metrics(),
        "test_metrics": exported["test"],
        "test_of_fold_average": exported.get("test_of_fold_average"),
    }
    if scorings := context.writer.manifest.get("test_scorings"):
        best["test_scorings"] = scorings
    baseline = context.baseline()
    if winner is not baseline:
        _note_values_out_of_range(context, winner)
    return {
        "best": best,
        "baseline": _contender(baseline, confirmation) if baseline else None,
        "confirmation": confirmation,
        "pareto": pareto_front(context) if len(context.config.settings.objective) > 1 else None,
        "counts": dict(Counter(trial.state for trial in context.writer.trials.values())),
        "notes": context.status.notes,
        "no_effect": no_effect,
        "pruning": None,
    }


def _contender(trial: Trial, confirmation: Confirmation | None) -> Contender:
    confirmed = {one["trial"]: one["mean"] for one in confirmation["finalists"]} if confirmation else {}
    return {
        "trial": trial.number,
        "score": trial.score,
        "confirmed_score": confirmed.get(trial.number),
        "state": trial.state,
        "score_std": trial.spread,
        "searched": redact(trial.values),
    }


def _note_values_out_of_range(context: Context, winner: Trial) -> None:
    space = context.config.space
    for key, place in zip(space.keys, space.positions(winner.values), strict=True):
        if key in winner.values and (place is None or not 0 <= place <= 1):
            context.status.note(f"The winner comes from an earlier command: its {key} is outside the present range.")
            return
