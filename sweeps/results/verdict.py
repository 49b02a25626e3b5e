"""A sweep's outcome in plain sentences, for the terminal and the report."""

from decimal import ROUND_CEILING, Context
from typing import Any

from sweeps.config.words import as_word
from sweeps.results.records import (
    AgainstBaseline,
    ChosenLevel,
    Confirmation,
    Contender,
    Deployed,
    JudgedOn,
    ObjectiveDifference,
    RowKind,
    RunnerUp,
    Summary,
    Winner,
    candidate_name,
)

MOST_SEEDS_ADVISED = 100
MOST_PARETO_LINES = 20
NO_TEST_SET = (
    "There is no test score, as the sweep has no test set. Expect somewhat worse scores on new rows than on those that "
    "chose the winner."
)
NOISE_UNKNOWN = "That holds on the validation rows. Their noise was not measured, so it may not hold on others."
ON_ALL_ROWS = "That score is from the last fold. The model was then trained in the same way on all rows, as best/ was."


def _short(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value


def value_text(value: Any) -> str:
    """Text as it is, and anything else as an override would spell it, with floats cut to four digits."""
    return value if isinstance(value, str) and value else as_word("", _short(value))[1:]


def settings_text(values: dict[str, Any]) -> str:
    return " ".join(as_word(key, _short(value)) for key, value in values.items())


def search_verdict(summary: Summary) -> list[str]:
    """The lines that say who won the search, and how sure that is."""
    if (best := summary["best"]) is None:
        return []
    lines = [_headline(summary, best)]
    if summary.get("nothing_learnt"):
        lines.append(
            "Nothing seems to have learnt: training gained less than 1.5%, or no more than the noise of the rows. "
            "Unless the score is already good, check the data and the ranges, or train for longer."
        )
    if (baseline := summary["baseline"]) and (invented := baseline.get("invented")):
        middles = settings_text({key: baseline["searched"][key] for key in invented})
        lines.append(f"The baseline took the middle of the range where no value of yours was known: {middles}.")
    if against := summary.get("against_baseline"):
        lines += _against_baseline(summary, against)
    if confirmation := summary["confirmation"]:
        lines.append(
            f"{judged_on_text(confirmation['judged_on'], confirmation['rows'])} best/ is the search's own run, "
            f"which scored {best['score']:.5g} in validation."
        )
        lines += _finalists(confirmation, summary["baseline"]["trial"] if summary["baseline"] else None)
    if best["test_score"] is not None:
        lines.append(_test_scores(best, summary["baseline"]))
    elif not best["test_metrics"]:
        lines.append(NO_TEST_SET)
    if refit := summary.get("refit"):
        text = f"refit/ holds the winner, trained on the validation rows too, for {refit['epochs']:.4g} epochs."
        lines.append(text if refit["test_score"] is None else f"{text} On the test set: {refit['test_score']:.5g}.")
    if summary["pareto"]:
        names = " and ".join(objective["metric"] for objective in summary["objective"])
        lines.append(f"The Pareto front of {names}: trials {', '.join(map(str, summary['pareto']))}.")
        lines += _pareto_points(summary)
        lines += _confirmed_points(confirmation) if confirmation else []
    return lines


def judged_on_text(judged_on: JudgedOn, rows: RowKind) -> str:
    """The sentence that says what an interval has tested."""
    if judged_on == "new_rows":
        return "The reruns were scored on rows that the search never scored, and the intervals cover rows and seeds."
    if rows == "searched":
        return (
            "The reruns were scored on the search's own validation rows, as no others can stand in for them. The "
            "intervals cover rows and seeds, and allow for the luck of the best of many trials."
        )
    return (
        "Only the seeds were fresh: the intervals leave out the luck of the validation rows, so on new rows a "
        "difference may be smaller, or gone."
    )


def _confirmed_points(confirmation: Confirmation) -> list[str]:
    lines = []
    for finalist in confirmation["finalists"]:
        if found := finalist.get("objectives"):
            figures = "; ".join(f"{one['metric']} {_difference(one)}, {one['outcome']}" for one in found)
            lines.append(f"Trial {finalist['trial']} less the baseline, with all objectives tested at once: {figures}.")
    return lines


def _pareto_points(summary: Summary) -> list[str]:
    points = summary.get("pareto_points", [])
    lines = []
    for point in points[:MOST_PARETO_LINES]:
        pairs = zip(summary["objective"], point["values"], strict=True)
        figures = ", ".join(f"{one['metric']} {_figure(value)}" for one, value in pairs if value is not None)
        lines.append(f"  trial {point['trial']}: {figures} ({settings_text(point['searched']) or 'the baseline'})")
    if len(points) > MOST_PARETO_LINES:
        lines.append(f"  and {len(points) - MOST_PARETO_LINES} more, which trials.csv has.")
    return lines


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.5g}"


def _headline(summary: Summary, best: Winner) -> str:
    """Scores on fresh seeds where there are any, since the search's own are partly luck."""
    baseline = summary.get("baseline")
    confirmation = summary["confirmation"]
    text = f"Winner: trial {best['trial']}, {summary['objective'][0]['metric']} "
    if confirmation:
        text += f"{confirmation['finalists'][0]['mean']:.5g} on {len(confirmation['seeds'])} fresh seeds"
        text += " and new rows" if confirmation["judged_on"] == "new_rows" else ""
    else:
        text += f"{best['score']:.5g}"
        if best["score_std"] is not None:
            text += f" (sd {best['score_std']:.2g} over folds)"
    if baseline is None:
        return f"{text}."
    if baseline["trial"] == best["trial"]:
        return f"{text}. That is the baseline{'' if baseline.get('invented') else ': your own values'}."
    if baseline["state"] != "complete":
        return f"{text}. The baseline {baseline['state']}."
    score = baseline["confirmed_score"] if confirmation else baseline["score"]
    return f"{text}." if score is None else f"{text}, against {score:.5g} for the baseline."


def _difference(found: AgainstBaseline | RunnerUp | ObjectiveDifference) -> str:
    return f"{found['difference']:+.3g} (interval {found['low']:+.3g} to {found['high']:+.3g})"


def _against_baseline(summary: Summary, against: AgainstBaseline) -> list[str]:
    if against["outcome"] == "baseline":
        if not (other := against.get("runner_up")):
            return []
        text = f"The best other finalist, trial {other['trial']}, differs by {_difference(other)}."
        return [text + _gain_at_most(summary, other)]
    if against["low"] is None:
        return [f"Undecided: the difference from the baseline, {against['difference']:+.3g}, is not confirmed."]
    confirmation = summary["confirmation"]
    knows_rows = confirmation is not None and confirmation["rows"] != "unknown"
    if against["outcome"] == "better":
        claim = ", beyond chance" if knows_rows else " on the rows that chose it, beyond the noise of seeds"
        return [f"The winner is better than the baseline{claim}. The difference is {_difference(against)}."]
    advises = not (summary.get("no_effect") or summary.get("nothing_learnt"))
    if against["outcome"] == "same":
        text = f"The winner is the same as the baseline to within {against['margin']:.3g}"
        if advises:
            text += ", so you can stop tuning these settings"
        return [f"{text}. The difference is {_difference(against)}."]
    text = f"Undecided: the difference from the baseline is {_difference(against)}.{_gain_at_most(summary, against)}"
    needed = against.get("seeds_needed")
    if not advises:
        return [text]
    if needed is None:
        return [f"{text} More seeds are unlikely to settle it: that takes more rows."]
    if needed > MOST_SEEDS_ADVISED:
        return [f"{text} It is so small beside the noise that about {needed:,} seeds would be needed."]
    return [f"{text} This would probably settle it: finalist_seeds={needed}"]


def _gain_at_most(summary: Summary, found: AgainstBaseline | RunnerUp) -> str:
    """The kinder end of the interval, also as a share of the baseline's score."""
    gain = (found["high"] or 0.0) if summary["objective"][0]["mode"] == "max" else -(found["low"] or 0.0)
    if gain <= 0:
        return ""
    score = summary["baseline"]["confirmed_score"] if summary["baseline"] else None
    share = f", or {gain / abs(score):.1%} of the baseline's score" if score else ""
    return f" The gain is at most {gain:.3g}{share}."


def _finalists(confirmation: Confirmation, baseline: int | None) -> list[str]:
    def name(number: int) -> str:
        return "the baseline" if number == baseline else f"trial {number}"

    figures = []
    for one in confirmation["finalists"]:
        text = f"{name(one['trial'])} {one['mean']:.5g} ({one['low']:.4g} to {one['high']:.4g})"
        if len(one["scores"]) < len(confirmation["seeds"]):
            text += f", dropped after {len(one['scores'])} seeds"
        figures.append(f"{text}, behind beyond chance" if one["behind"] else text)
    lines = [f"Each finalist's mean and 95% interval: {'; '.join(figures)}."]
    return lines + [f"Trial {number} broke on a fresh seed, so it cannot win." for number in confirmation["broken"]]


def _test_scores(best: Winner, baseline: Contender | None) -> str:
    count = best.get("test_scorings")
    text = "On the test set"
    if count:
        text += ", scored once" if count == 1 else f", scored {count} times as the sweep went on"
    text += f": {best['test_score']:.5g}"
    if baseline and baseline["trial"] != best["trial"] and baseline["test_score"] is not None:
        text += f", against {baseline['test_score']:.5g} for the baseline"
    return f"{text}."


def _milliseconds(value: float) -> str:
    return f"{value:.3g} ms" if value < 100 else f"{value:,.0f} ms"


def _tolerance_of_level(chosen: ChosenLevel) -> list[str]:
    if "worst_loss" not in chosen:
        if chosen["within_tolerance"]:
            return [f"That is the sparsest level within the tolerance. {NOISE_UNKNOWN}"]
        return ["No level is within the tolerance; that is the nearest. A larger pruning.tolerance allows more."]
    bound = _at_worst(chosen["worst_loss"], "dense")
    if chosen["within_tolerance"]:
        lines = [f"That is the sparsest level within the tolerance, allowing for the noise of the rows. {bound}"]
    else:
        lines = [f"No level is within the tolerance, allowing for the noise of the rows; that is the nearest. {bound}"]
    if sparser := chosen.get("sparser"):
        risk = _rounded_up(sparser["worst_loss"])
        lines.append(
            f"At {sparser['sparsity']:.1%} sparse the score is within it too, but the validation rows are too few to "
            f"be sure. Hold out more, or accept that risk with pruning.tolerance_abs={risk}"
        )
    return lines


def _at_worst(loss: float, reference: str) -> str:
    return f"On new rows it is {f'at most {loss:.3g}' if loss > 0 else 'no'} worse than {reference} (95%)."


def _rounded_up(value: float) -> str:
    return f"{Context(prec=3, rounding=ROUND_CEILING).create_decimal(value):f}"


def pruning_verdict(summary: Summary) -> list[str]:
    if not (chosen := summary.get("pruning")):
        return []
    metric = summary["objective"][0]["metric"]
    lines = [
        f"Pruned: {chosen['sparsity']:.1%} sparse ({chosen['schedule']}, level {chosen['level']}), "
        f"{metric} {chosen['score']:.5g}, against {chosen['dense_score']:.5g} dense."
    ]
    if chosen["within_tolerance"] is not None:
        lines += _tolerance_of_level(chosen)
    if chosen.get("on_all_rows"):
        lines.append(ON_ALL_ROWS)
    if chosen["test_score"] is not None:
        lines.append(f"On the test set: {chosen['test_score']:.5g}, against {chosen['dense_test_score']:.5g} dense.")
    left = chosen["nonzeros"] / max(1, chosen["dense_nonzeros"])
    ratio = chosen["dense_bytes"] / chosen["bytes"]
    size = f"{ratio:.1f}x smaller" if ratio >= 1.05 else f"against {chosen['dense_bytes']:,} dense"
    lines.append(
        f"Non-zeros {chosen['nonzeros']:,} of {chosen['dense_nonzeros']:,}, so {left:.1%} of the parameters are left; "
        f"file {chosen['bytes']:,} bytes, "
        f"{size}; in PyTorch {_milliseconds(chosen['latency_ms'])} against "
        f"{_milliseconds(chosen['dense_latency_ms'])}, a speed-up of {chosen['speed_up']:.1f}x."
    )
    return lines


def _ratio(dense: float, own: float, better: str, worse: str) -> str:
    return f"{dense / own:.1f}x {better}" if own <= dense else f"{own / dense:.1f}x {worse}"


def _tolerance_of_file(deployed: Deployed) -> list[str]:
    if "worst_loss" not in deployed:
        return [] if deployed["chosen"]["file"] == deployed["dense"]["file"] else [NOISE_UNKNOWN]
    is_best = deployed["chosen"]["score"] == deployed["best_score"] and not deployed["worst_loss"]
    lines = [] if is_best else [_at_worst(deployed["worst_loss"], "that candidate")]
    if deployed["unsure"]:
        lines.append(
            f"{deployed['unsure']} more file(s) score within the tolerance, but the validation rows are too few to be "
            "sure of them. Hold out more, or raise deploy.tolerance."
        )
    return lines


def holds_part(file: str, part: str) -> str:
    return f"{file} holds the model's `{part}`, which the script validates: give it what the script gives that part."


def deploy_verdict(summary: Summary) -> list[str]:
    if not (deployed := summary.get("deploy")):
        return []
    chosen = deployed["chosen"]
    dense = deployed["dense"]
    metric = summary["objective"][0]["metric"]
    assert chosen["latency_ms"] is not None and dense["latency_ms"] is not None
    claims = [f"fits deploy.{name}={limit:.12g}" for name, limit in deployed.get("limits", {}).items()]
    claim = f"It is the {deployed['goal']} file" + (f" that {' and '.join(claims)}" if claims else "")
    if deployed["goal"] != "best":
        claim += f" within {deployed['allowance']:.3g} of the best candidate's {deployed['best_score']:.5g}"
    lines = [
        f"Deployed: deploy/{deployed['file']} is {candidate_name(chosen)}, with {metric} {chosen['score']:.5g}.",
        f"{claim}.",
    ]
    if part := deployed.get("part"):
        lines.append(holds_part("It", part))
    if deployed["goal"] != "best":
        lines += _tolerance_of_file(deployed)
    if summary.get("pruning") and not chosen["sparsity"] and deployed["goal"] != "best":
        lines.append("It is not pruned, since no pruned file did better within that. deploy.tolerance sets the margin.")
    if deployed.get("on_all_rows"):
        lines.append(ON_ALL_ROWS)
    threads = "1 thread" if deployed["threads"] == 1 else f"{deployed['threads']} threads"
    latency = f"{_milliseconds(chosen['latency_ms'])} at batch {deployed['batch_size']} on {threads}"
    cost = f"It has {chosen['bytes']:,} bytes and takes {latency}"
    test = chosen.get("test_score")
    dense_test = dense.get("test_score")
    if chosen["file"] == dense["file"]:
        return [*lines, f"{cost}.", *([] if test is None else [f"On the test set: {test:.5g}."])]
    lines.append(
        f"{cost}: {_ratio(dense['bytes'], chosen['bytes'], 'smaller', 'larger')} and "
        f"{_ratio(dense['latency_ms'], chosen['latency_ms'], 'faster', 'slower')} than {candidate_name(dense)}."
    )
    if test is not None and dense_test is not None:
        lines.append(f"On the test set: {test:.5g}, against {dense_test:.5g} dense.")
    return lines
