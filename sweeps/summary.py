"""The search's part of `summary.json`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from sweeps.config.checked import Config
from sweeps.redaction import redact
from sweeps.results.exports import ModelRecord
from sweeps.results.records import AgainstBaseline, Confirmation, Contender, ParetoPoint, Summary, Winner
from sweeps.results.trial import Trial
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.status import Status
from sweeps.scheduling.trials import Trials
from sweeps.search.confirmation import Comparison
from sweeps.search.curves import nothing_learnt


@dataclass(frozen=True)
class Confirmed:
    """What a confirmation found. `may_be_untrained`: the rows' noise could explain all that the winner has learnt."""

    record: Confirmation
    comparison: Comparison | None
    may_be_untrained: bool


def objective_on_test(config: Config, test: Mapping[str, float]) -> float | None:
    """The objective's value among the metrics of the test set, where `val/fit/loss` is `test/fit/loss`."""
    return test.get("test/" + config.settings.objective[0].metric.partition("/")[2])


def search_summary(
    trials: Trials,
    writer: ResultsWriter,
    status: Status,
    winner: Trial,
    exported: ModelRecord,
    confirmed: Confirmed | None = None,
    baseline_test: dict[str, float] | None = None,
) -> Summary:
    config = trials.config
    confirmation = confirmed.record if confirmed else None
    comparison = confirmed.comparison if confirmed else None
    is_better = comparison is not None and comparison.outcome == "better"
    is_noise = confirmed is not None and confirmed.may_be_untrained and not is_better
    best: Winner = {
        **_contender(config, winner, confirmation, exported["test"]),
        "settings": redact(config.settings_of(winner.values)),
        "metrics": winner.metrics(),
        "test_of_fold_average": exported.get("test_of_fold_average"),
    }
    if scorings := writer.manifest["test_scorings"]:
        best["test_scorings"] = scorings
    baseline = trials.standings.baseline
    if winner is not baseline and winner.values not in config.picks:
        _note_values_out_of_range(config, status, winner)
    front = trials.standings.front() if len(config.settings.objective) > 1 else None
    return {
        "best": best,
        "baseline": _contender(config, baseline, confirmation, baseline_test or {}) if baseline else None,
        "against_baseline": _against_baseline(config, baseline, winner, confirmation, comparison),
        "confirmation": confirmation,
        "pareto": front,
        "pareto_points": [_pareto_point(config, writer.trials[number]) for number in front or ()],
        "counts": dict(Counter(trial.state for trial in writer.trials.values())),
        "notes": status.notes,
        "no_effect": trials.no_effect,
        "nothing_learnt": is_noise or nothing_learnt(trials.current()),
        "pruning": None,
    }


def _pareto_point(config: Config, trial: Trial) -> ParetoPoint:
    others = [trial.metrics().get(one.metric) for one in config.settings.objective[1:]]
    return {"trial": trial.number, "values": [trial.score, *others], "searched": redact(trial.values)}


def _against_baseline(
    config: Config,
    baseline: Trial | None,
    winner: Trial,
    confirmation: Confirmation | None,
    comparison: Comparison | None,
) -> AgainstBaseline | None:
    """None if the baseline has no score to compare. Without fresh seeds, the difference has no interval."""
    if baseline is None or baseline.score is None or baseline.state != "complete":
        return None
    seeds = len(confirmation["seeds"]) if confirmation else 0
    found: AgainstBaseline = {"outcome": "baseline", "difference": 0.0, "low": 0.0, "high": 0.0, "seeds": seeds}
    found["judged_on"] = confirmation["judged_on"] if confirmation else "seeds"
    if comparison is None:
        if winner is baseline:
            return found
        difference = (winner.score or 0.0) - baseline.score
        found |= {"outcome": "undecided", "difference": difference, "low": None, "high": None, "seeds": 0}
        found["judged_on"] = "seeds"
        return found
    cost = config.settings.objective[0].cost
    difference = cost(-comparison.gain)
    low, high = sorted((cost(-comparison.at_least), cost(-comparison.at_most)))
    if winner is baseline:
        found["runner_up"] = {"trial": comparison.challenger, "difference": difference, "low": low, "high": high}
        return found
    found |= {"outcome": comparison.outcome, "difference": difference, "low": low, "high": high}
    found |= {"margin": comparison.margin, "seeds_needed": comparison.seeds_needed}
    return found


def _contender(config: Config, trial: Trial, confirmation: Confirmation | None, test: dict[str, float]) -> Contender:
    confirmed = {one["trial"]: one["mean"] for one in confirmation["finalists"]} if confirmation else {}
    return {
        "trial": trial.number,
        "invented": config.invented_keys if trial.values == config.baseline else [],
        "score": trial.score,
        "confirmed_score": confirmed.get(trial.number),
        "state": trial.state,
        "score_std": trial.spread,
        "searched": redact(trial.values),
        "test_score": objective_on_test(config, test),
        "test_metrics": test,
    }


def _note_values_out_of_range(config: Config, status: Status, winner: Trial) -> None:
    space = config.space
    for key, place in zip(space.keys, space.positions(winner.values), strict=True):
        if key in winner.values and (place is None or not 0 <= place <= 1):
            status.note(f"The winner comes from an earlier command: its {key} is outside the present range.")
            return
