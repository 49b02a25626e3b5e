"""The search's part of `summary.json`."""

from collections import Counter

from sweeps.redaction import redact
from sweeps.results.records import AgainstBaseline, Confirmation, Contender, ParetoPoint, Summary, Winner
from sweeps.results.trial import Trial
from sweeps.search.confirmation import Comparison
from sweeps.search.learning import nothing_learnt
from sweeps.stages.context import Context
from sweeps.stages.export import objective_on_test
from sweeps.stages.pareto import pareto_front
from sweeps.stages.trials import Trials


def search_summary(
    context: Context,
    trials: Trials,
    winner: Trial,
    confirmation: Confirmation | None = None,
    comparison: Comparison | None = None,
    baseline_test: dict[str, float] | None = None,
) -> Summary:
    exported = (context.folder / "best" / "export.json").read_json()
    best: Winner = {
        **_contender(context, winner, confirmation, exported["test"]),
        "settings": redact(context.settings_of(winner)),
        "metrics": winner.metrics(),
        "test_of_fold_average": exported.get("test_of_fold_average"),
    }
    if scorings := context.writer.manifest.get("test_scorings"):
        best["test_scorings"] = scorings
    baseline = context.baseline()
    if winner is not baseline and winner.values not in context.config.picks:
        _note_values_out_of_range(context, winner)
    front = pareto_front(context) if len(context.config.settings.objective) > 1 else None
    return {
        "best": best,
        "baseline": _contender(context, baseline, confirmation, baseline_test or {}) if baseline else None,
        "against_baseline": _against_baseline(context, winner, confirmation, comparison),
        "confirmation": confirmation,
        "pareto": front,
        "pareto_points": [_pareto_point(context, context.writer.trials[number]) for number in front or ()],
        "counts": dict(Counter(trial.state for trial in context.writer.trials.values())),
        "notes": context.status.notes,
        "no_effect": trials.no_effect,
        "nothing_learnt": nothing_learnt(trials.current()),
        "pruning": None,
    }


def _pareto_point(context: Context, trial: Trial) -> ParetoPoint:
    others = [trial.metrics().get(one.metric) for one in context.config.settings.objective[1:]]
    return {"trial": trial.number, "values": [trial.score, *others], "searched": redact(trial.values)}


def _against_baseline(
    context: Context, winner: Trial, confirmation: Confirmation | None, comparison: Comparison | None
) -> AgainstBaseline | None:
    """None if the baseline has no score to compare. Without fresh seeds, the difference has no interval."""
    baseline = context.baseline()
    if baseline is None or baseline.score is None or baseline.state != "complete":
        return None
    seeds = len(confirmation["seeds"]) if confirmation else 0
    found: AgainstBaseline = {"outcome": "baseline", "difference": 0.0, "low": 0.0, "high": 0.0, "seeds": seeds}
    if comparison is None:
        if winner is baseline:
            return found
        difference = (winner.score or 0.0) - baseline.score
        return {"outcome": "undecided", "difference": difference, "low": None, "high": None, "seeds": 0}
    difference = context.objective.cost(-comparison.gain)
    low, high = difference - comparison.reach, difference + comparison.reach
    if winner is baseline:
        found["runner_up"] = {"trial": comparison.challenger, "difference": difference, "low": low, "high": high}
        return found
    found |= {"outcome": comparison.outcome, "difference": difference, "low": low, "high": high}
    found |= {"margin": comparison.margin, "seeds_needed": comparison.seeds_needed}
    return found


def _contender(context: Context, trial: Trial, confirmation: Confirmation | None, test: dict[str, float]) -> Contender:
    confirmed = {one["trial"]: one["mean"] for one in confirmation["finalists"]} if confirmation else {}
    return {
        "trial": trial.number,
        "score": trial.score,
        "confirmed_score": confirmed.get(trial.number),
        "state": trial.state,
        "score_std": trial.spread,
        "searched": redact(trial.values),
        "test_score": test.get(objective_on_test(context)),
        "test_metrics": test,
    }


def _note_values_out_of_range(context: Context, winner: Trial) -> None:
    space = context.config.space
    for key, place in zip(space.keys, space.positions(winner.values), strict=True):
        if key in winner.values and (place is None or not 0 <= place <= 1):
            context.status.note(f"The winner comes from an earlier command: its {key} is outside the present range.")
            return
