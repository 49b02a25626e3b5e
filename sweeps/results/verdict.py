"""A sweep's outcome in plain sentences, for the terminal and the report."""

from typing import Any

from sweeps.config.words import as_word


def _short(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value


def value_text(value: Any) -> str:
    """Text as it is, and anything else as an override would spell it, with floats cut to four digits."""
    return value if isinstance(value, str) and value else as_word("", _short(value))[1:]


def settings_text(values: dict[str, Any]) -> str:
    return " ".join(as_word(key, _short(value)) for key, value in values.items())


def search_verdict(summary: dict[str, Any]) -> list[str]:
    best, baseline, metric = summary["best"], summary.get("baseline"), summary["objective"][0]["metric"]
    if best is None:
        return []
    spread = f" (sd {best['score_std']:.2g} over folds)" if best["score_std"] is not None else ""
    text = f"Winner: trial {best['trial']}, {metric} {best['score']:.5g}{spread}"
    if baseline and baseline["trial"] == best["trial"]:
        text += ". That is the baseline: your own values."
    elif baseline and baseline["state"] == "complete":
        text += f", against {baseline['score']:.5g} for the baseline."
    else:
        text += f". The baseline {baseline['state']}." if baseline else "."
    lines = [text, *_confirmation(summary)]
    if best["test_score"] is not None:
        lines.append(f"On the test set, scored once: {best['test_score']:.5g}.")
    if summary["pareto"]:
        names = " and ".join(objective["metric"] for objective in summary["objective"])
        lines.append(f"The Pareto front of {names}: trials {', '.join(map(str, summary['pareto']))}.")
    return lines


def _confirmation(summary: dict[str, Any]) -> list[str]:
    if not (confirmation := summary["confirmation"]):
        return []
    baseline = summary["baseline"] and summary["baseline"]["trial"]
    finalists = confirmation["finalists"]

    def name(finalist: dict[str, Any]) -> str:
        return "the baseline" if finalist["trial"] == baseline else f"trial {finalist['trial']}"

    figures = "; ".join(f"{name(one)} {one['mean']:.5g} ({one['low']:.4g} to {one['high']:.4g})" for one in finalists)
    lines = [f"On {len(confirmation['seeds'])} fresh seeds (mean and 95% interval): {figures}."]
    if behind := [name(one) for one in finalists[1:] if one["behind"]]:
        lines.append(f"The winner is better than {' and '.join(behind)}, beyond chance.")
    if level := [name(one) for one in finalists[1:] if not one["behind"]]:
        more = 2 * len(confirmation["seeds"]) + 1
        lines.append(
            f"The winner cannot be told apart from {' or '.join(level)}. For more evidence: finalist_seeds={more}"
        )
    lines += [f"Trial {number} broke on a fresh seed, so it cannot win." for number in confirmation["broken"]]
    return lines


def _milliseconds(value: float) -> str:
    return f"{value:.3g} ms" if value < 100 else f"{value:,.0f} ms"


def pruning_verdict(summary: dict[str, Any]) -> list[str]:
    if not (chosen := summary.get("pruning")):
        return []
    metric = summary["objective"][0]["metric"]
    lines = [
        f"Pruned: {chosen['sparsity']:.1%} sparse ({chosen['schedule']}, level {chosen['level']}), "
        f"{metric} {chosen['score']:.5g}, against {chosen['dense_score']:.5g} dense."
    ]
    if chosen["within_tolerance"] is not None:
        within = "That is the sparsest level within the tolerance."
        lines.append(within if chosen["within_tolerance"] else "No level is within the tolerance; that is the nearest.")
    if chosen["test_score"] is not None:
        lines.append(
            f"On the test set, scored once: {chosen['test_score']:.5g}, against {chosen['dense_test_score']:.5g} dense."
        )
    ratio = chosen["dense_bytes"] / chosen["bytes"]
    size = f"{ratio:.1f}x smaller" if ratio >= 1.05 else f"against {chosen['dense_bytes']:,} dense"
    lines.append(
        f"Non-zeros {chosen['nonzeros']:,} of {chosen['dense_nonzeros']:,}; file {chosen['bytes']:,} bytes, "
        f"{size}; latency {_milliseconds(chosen['latency_ms'])} against "
        f"{_milliseconds(chosen['dense_latency_ms'])}, a speed-up of {chosen['speed_up']:.1f}x."
    )
    return lines
