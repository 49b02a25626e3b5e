"""A comparison's `report.html`: the outcome, and each arm's best score against the budget that it has spent."""

import os
from typing import Any, Literal
from urllib.parse import quote

from sweeps.redaction import redact
from sweeps.reporting.drawing import Chart, Scale
from sweeps.reporting.page import template
from sweeps.reporting.tables import Table
from sweeps.results.comparisons import ComparisonFolder, ComparisonSummary, Spent, best_by_budget, comparison_verdict
from sweeps.results.experiments import score_label
from sweeps.results.folder import SweepFolder
from sweeps.results.records import ObjectiveRecord
from sweeps.results.verdict import settings_text, value_text
from trainables.settings import Objective

UNFINISHED = {
    "running": "The comparison was still running, or had been killed, when this was written. What follows may change.",
    "interrupted": "The comparison was interrupted. The same command carries on, and what follows may then change.",
    "failed": "The comparison's last command ended with an error. The same command carries on.",
}
COLOURS = 8


def write_comparison_report(folder: ComparisonFolder) -> None:
    """Write the page from the comparison's folder and those of its arms."""
    manifest = folder.require_manifest()
    summary = folder.read_summary()
    objective = manifest["objective"][0]
    arms = folder.arms()
    styles = {name: f"series{index % COLOURS}" for index, name in enumerate(arms)}
    curves = {name: best_by_budget(sweep.read_trials(), Objective(**objective)) for name, sweep in arms.items()}
    page = template("comparison.html").render(
        manifest=manifest,
        unfinished=UNFINISHED.get(manifest["state"]),
        verdict=comparison_verdict(summary) if summary else ["No outcome yet."],
        claims=len(summary["comparison"]) if summary else 1,
        notes=summary["notes"] if summary else [],
        differences=summary and _differences(summary, styles),
        seeds=summary and _seeds(summary, styles),
        arms=summary and _arm_table(summary),
        contestants=summary and _contestant_table(summary),
        changes=summary and _change_table(summary),
        by_epochs=_best_by(curves, "epochs", objective, styles),
        by_seconds=_best_by(curves, "seconds", objective, styles),
        reports={name: _link(folder, sweep) for name, sweep in arms.items()},
        places={name: redact(sweep.root.uri) for name, sweep in arms.items()},
    )
    (folder / "report.html").write(page.encode(errors="replace"), durable=False)


def _link(folder: ComparisonFolder, sweep: SweepFolder) -> str | None:
    """The way from this page to an arm's own report, where a browser can follow it."""
    report = sweep / "report.html"
    if not (folder.root.local and report.local and report.exists()):
        return None
    return f"./{quote(os.path.relpath(report.uri, folder.root.uri))}"


def _rows(names: list[str], x: Scale) -> tuple[Chart, list[float]]:
    """A chart with a row for each name, and the height of each row."""
    labels = {-float(index): name if len(name) <= 18 else f"{name[:17]}…" for index, name in enumerate(names)}
    left = max(68, 16 + 7 * max(map(len, labels.values())))
    chart = Chart(x, Scale(0.4 - len(names), 0.6, names=labels), height=70 + 44 * len(names), left=left)
    return chart, list(labels)


def _differences(summary: ComparisonSummary, styles: dict[str, str]) -> Chart | None:
    """Each arm's difference from the control, with its interval and the part of it that rows and seeds make."""
    found: list[Any] = [one for one in summary["comparison"] if one["low"] is not None]
    if not found:
        return None
    objective = summary["objective"][0]
    side = "left" if objective["mode"] == "min" else "right"
    ends = [0.0, *(one[end] for one in found for end in ("low", "high"))]
    x = Scale.over(ends, f"difference in {objective['metric']} ({side} is better)", log=False)
    chart, heights = _rows([one["arm"] for one in found], x)
    chart.add("line", [(0, chart.y.start), (0, chart.y.end)], "baseline", legend=summary["control"])
    for y, one in zip(heights, found, strict=True):
        style = styles[one["arm"]]
        chart.add("line", [(one["low"], y), (one["high"], y)], style, f"{one['low']:+.3g} to {one['high']:+.3g}")
        chart.add("line", [(one["winners_low"], y), (one["winners_high"], y)], f"{style} bold")
        chart.add("dots", [(one["difference"], y)], f"{style} large", f"{one['outcome']}: {one['difference']:+.3g}")
    return chart


def _seeds(summary: ComparisonSummary, styles: dict[str, str]) -> Chart | None:
    """The score of each arm's winner on each fresh seed, and their mean."""
    scores = {
        arm["arm"]: [score for score in one["scores"] if score is not None]
        for arm in summary["arms"]
        for one in arm["contestants"]
        if one["role"] == "winner"
    }
    if not scores:
        return None
    means = {arm["arm"]: arm["score"] or 0.0 for arm in summary["arms"]}
    x = Scale.over([score for each in scores.values() for score in each], score_label(summary["objective"][0]), False)
    chart, heights = _rows(list(scores), x)
    for y, (name, each) in zip(heights, scores.items(), strict=True):
        chart.add("dots", [(score, y - 0.27) for score in each], "partial", legend="one seed")
        chart.add("dots", [(means[name], y)], f"{styles[name]} large", f"mean {means[name]:.5g}")
    return chart


def _best_by(
    curves: dict[str, list[Spent]],
    unit: Literal["epochs", "seconds"],
    objective: ObjectiveRecord,
    styles: dict[str, str],
) -> Chart | None:
    """Each arm's best complete trial so far, against what all its trials had spent."""
    if not (points := [point for curve in curves.values() for point in curve]):
        return None
    longest = max(getattr(point, unit) for point in points)
    size, name = 1, str(unit)
    if unit == "seconds" and longest > 300:
        size, name = (3600, "hours") if longest > 7200 else (60, "minutes")
    x = Scale(0, 1.03 * longest / size or 1, f"{name} of training, over all trials of an arm")
    chart = Chart(x, Scale.over([point.best for point in points], score_label(objective)))
    for arm, curve in reversed(curves.items()):
        steps: list[tuple[float, float]] = []
        for point in curve:
            spent = getattr(point, unit) / size
            steps += [(spent, steps[-1][1]), (spent, point.best)] if steps else [(spent, point.best)]
        chart.add("line", steps, f"{styles[arm]} thick", arm, arm)
        chart.add("dots", steps[-1:], styles[arm], f"{arm}: {steps[-1][1]:.5g}" if steps else "")
    return chart


def _arm_table(summary: ComparisonSummary) -> Table:
    outcomes = {one["arm"]: one["outcome"] for one in summary["comparison"]}
    columns = ["arm", "outcome", "on fresh seeds", "in the search", "trials", "epochs", "seconds", "winner", "settings"]
    rows = [
        [
            one["arm"],
            outcomes.get(one["arm"], "control"),
            one["score"],
            one["search_score"],
            one["trials"],
            one["epochs"],
            round(one["seconds"], 1),
            one["trial"],
            settings_text(one["searched"]),
        ]
        for one in summary["arms"]
    ]
    return Table.of(columns, rows)


def _contestant_table(summary: ComparisonSummary) -> Table:
    seeds = summary["seeds"]
    rows = [
        [arm["arm"], one["role"], one["trial"], *one["scores"], settings_text(one["searched"])]
        for arm in summary["arms"]
        for one in arm["contestants"]
    ]
    return Table.of(["arm", "role", "trial", *(f"seed {seed}" for seed in seeds), "settings"], rows)


def _change_table(summary: ComparisonSummary) -> Table:
    """A row for each setting in which the arms differ."""
    arms = summary["arms"]
    rows = [
        [key, *(None if one["changes"][key] is None else value_text(one["changes"][key]) for one in arms)]
        for key in arms[0]["changes"]
    ]
    return Table.of(["setting", *(one["arm"] for one in arms)], rows)
