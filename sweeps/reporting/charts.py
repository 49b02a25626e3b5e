"""The report's charts. Each function returns None where the folder has nothing to draw."""

import dataclasses
import itertools
import math
from statistics import fmean
from typing import Any, Literal

from search_spaces.ranges import Choices
from sweeps.reporting.drawing import Chart, Scale
from sweeps.reporting.importance import ranks
from sweeps.reporting.snapshot import Snapshot
from sweeps.results import experiments
from sweeps.results.experiments import score_label
from sweeps.results.records import DeployRecord, ExperimentRecord, ObjectiveRecord, candidate_name
from sweeps.results.trial import Trial
from sweeps.results.verdict import settings_text, value_text

MOST_LINES = 200
MOST_POINTS = 80


def _role(snapshot: Snapshot, trial: Trial) -> str:
    if trial is snapshot.winner or trial is snapshot.baseline:
        return "winner" if trial is snapshot.winner else "baseline"
    return "complete" if trial.state == "complete" else "partial"


def _legend(role: str) -> str:
    return "not trained to the end" if role == "partial" else role


def _title(trial: Trial) -> str:
    score = "" if trial.score is None else f", {trial.score:.5g}"
    return f"trial {trial.number} ({trial.state}{score}) {settings_text(trial.values)}"


def _shown(snapshot: Snapshot, trials: list[Trial]) -> list[Trial]:
    """The trials to draw, in drawing order: the leaders, and an even sample of the rest. `trials` is best first."""
    lead = MOST_LINES // 4
    kept = trials[:lead] + trials[lead :: max(1, math.ceil((len(trials) - lead) / (MOST_LINES - lead)))]
    special = [trial for trial in trials if trial is snapshot.baseline or trial is snapshot.winner]
    order = ("partial", "complete", "baseline", "winner")
    unique = {trial.number: trial for trial in [*reversed(kept), *special]}
    return sorted(unique.values(), key=lambda trial: order.index(_role(snapshot, trial)))


def _score_scale(snapshot: Snapshot, values: list[float], keep: list[float]) -> Scale:
    """A scale that leaves out the few worst scores, which would flatten the rest. It always covers `keep`."""
    cost = snapshot.objectives[0].cost
    costs = sorted(cost(value) for value in values if math.isfinite(value)) or [0.0]
    bulk = costs[int(0.8 * len(costs))]
    limit = bulk + 2 * (bulk - costs[0]) if bulk > costs[0] else costs[-1]
    inside = [cost(one) for one in costs if one <= limit]
    return Scale.over([*inside, *keep], score_label(snapshot.manifest["objective"][0]))


def finalists(snapshot: Snapshot) -> Chart | None:
    """Each finalist's scores on fresh seeds, with their mean and its interval."""
    if not (confirmation := snapshot.summary.get("confirmation")):
        return None
    rows = confirmation["finalists"]
    baseline = snapshot.baseline and snapshot.baseline.number
    names = {
        -float(i): "baseline" if one["trial"] == baseline else f"trial {one['trial']}" for i, one in enumerate(rows)
    }
    values = [value for one in rows for value in (one["low"], one["high"], *one["scores"])]
    x = Scale.over(values, score_label(snapshot.manifest["objective"][0]), log=False)
    chart = Chart(x, Scale(0.4 - len(rows), 0.6, names=names), height=60 + 36 * len(rows))
    for y, one in zip(names, rows, strict=True):
        style = "winner" if y == 0 else "baseline" if one["trial"] == baseline else "complete"
        chart.add("line", [(one["low"], y), (one["high"], y)], f"{style} thick")
        chart.add("dots", [(one["mean"], y)], f"{style} large", f"mean {one['mean']:.5g}")
        chart.add("dots", [(score, y - 0.27) for score in one["scores"]], "partial", legend="one seed")
    return chart


def progress(snapshot: Snapshot) -> Chart | None:
    """Each trial's score, at the training time that all trials had used by its last report."""
    steps = []
    for trial in snapshot.trials:
        for run in trial.runs:
            seconds = itertools.pairwise([0.0, *(report["seconds"] for report in run.history)])
            steps += [(r["time"], b - a, trial.number) for r, (a, b) in zip(run.history, seconds, strict=True)]
    spent = 0.0
    reached = {}
    for _, seconds_taken, number in sorted(steps):
        spent = reached[number] = spent + seconds_taken
    unit, name = (3600, "hours") if spent > 7200 else (60, "minutes") if spent > 300 else (1, "seconds")
    scored = [
        (reached[t.number] / unit, t.score, t) for t in snapshot.trials if t.number in reached and t.score is not None
    ]
    if len(scored) < 2:
        return None
    scored.sort(key=lambda row: row[0])
    best: list[tuple[float, float]] = []
    cost = snapshot.objectives[0].cost
    for x, score, trial in scored:
        if trial.state == "complete" and (not best or cost(score) < cost(best[-1][1])):
            best += [(x, best[-1][1]), (x, score)] if best else [(x, score)]
    y = _score_scale(snapshot, [score for _, score, _ in scored], [score for _, score in best])
    chart = Chart(Scale(0, 1.03 * spent / unit or 1, f"{name} of training, over all trials"), y)
    for x, score, trial in sorted(scored, key=lambda row: _role(snapshot, row[2]) in ("winner", "baseline")):
        role = _role(snapshot, trial)
        chart.add("dots", [(x, score)], role, _title(trial), _legend(role))
    chart.add("line", [*best, (spent / unit, best[-1][1])] if best else [], "best", legend="best complete so far")
    return chart


def learning_curves(snapshot: Snapshot) -> Chart | None:
    metric = snapshot.objectives[0].metric
    lines = []
    running = [trial for trial in snapshot.trials if trial.state == "running"]
    for trial in _shown(snapshot, [*running, *snapshot.ranked]):
        history = trial.runs[0].history if trial.runs else []
        points = [(r["epoch"], r["metrics"][metric]) for r in history if r["metrics"].get(metric) is not None]
        if points:
            lines.append((trial, [*points[: -1 : len(points) // MOST_POINTS + 1], points[-1]]))
    if not lines:
        return None
    keep = [y for trial, points in lines if trial is snapshot.winner for _, y in points]
    x = Scale(0, 1.02 * max(points[-1][0] for _, points in lines) or 1, "epoch")
    chart = Chart(x, _score_scale(snapshot, [y for _, points in lines for _, y in points], keep))
    for trial, points in lines:
        role = _role(snapshot, trial)
        chart.add("line", points, role, _title(trial), _legend(role))
    return chart


def _column(snapshot: Snapshot, key: str) -> Scale:
    axis = snapshot.axes[key]
    if isinstance(axis, Choices):
        items = list(axis)[:: len(axis.items) // 14 + 1]
        return Scale(0, 1, key, names={axis.position(item) or 0.0: value_text(item) for item in items})
    scale = Scale(axis.low, axis.high, key, axis.log)
    whole = {at: text for at, text in scale.ticks() if not axis.integer or float(text).is_integer()}
    return Scale(0, 1, key, names=whole)


def parallel(snapshot: Snapshot) -> Chart | None:
    """A line for each trial, across its settings to its score. It passes below the axis of an inactive one."""
    keys = list(snapshot.axes)
    scores = [trial.score for trial in snapshot.ranked if trial.score is not None]
    if not keys or len(scores) < 2:
        return None
    score = dataclasses.replace(_score_scale(snapshot, scores, []), label=snapshot.objectives[0].metric)
    width = max(1080, 95 * len(keys))
    chart = Chart(Scale(0, len(keys)), Scale(-0.08, 1), width, 350, left=110, top=46, bottom=12, right=70)
    chart.columns = dict(enumerate([*(_column(snapshot, key) for key in keys), score]))
    standing = dict(zip((trial.number for trial in snapshot.ranked), ranks(snapshot.costs), strict=True))
    worst = 1.0 if snapshot.objectives[0].mode == "min" else 0.0
    shown = _shown(snapshot, snapshot.ranked)
    for trial in sorted(shown, key=lambda trial: (trial is snapshot.winner, -standing[trial.number])):
        places = [snapshot.position(trial, key) for key in keys]
        places.append(worst if trial.score is None else min(max(score.share(trial.score), 0), 1))
        quarter = int(4 * standing[trial.number])
        style = f"quarter{quarter}"
        legend = ("best quarter", "second", "third", "worst quarter")[quarter]
        if trial is snapshot.winner or trial.score is None:
            style, legend = ("winner", "winner") if trial is snapshot.winner else ("broken", "diverged")
        chart.add("line", [(x, -0.08 if y is None else y) for x, y in enumerate(places)], style, _title(trial), legend)
    return chart


def pareto(snapshot: Snapshot) -> list[Chart]:
    """The first objective against each of the others."""
    objectives = snapshot.objectives
    if len(objectives) < 2:
        return []
    rows = []
    for trial in snapshot.ranked:
        metrics = trial.metrics()
        if trial.state == "complete" and all(
            math.isfinite(metrics.get(one.metric, math.nan)) for one in objectives[1:]
        ):
            values = [trial.score or 0.0, *(metrics[one.metric] for one in objectives[1:])]
            rows.append(([one.cost(value) for one, value in zip(objectives, values, strict=True)], values, trial))
    front: dict[int, list[float]] = {}
    for costs, _, trial in sorted(rows, key=lambda row: row[0]):
        if not any(other != costs and all(map(lambda a, b: a <= b, other, costs)) for other in front.values()):
            front[trial.number] = costs
    charts = []
    if rows:
        for index in range(1, len(objectives)):
            x = Scale.over([values[index] for _, values, _ in rows], score_label(snapshot.manifest["objective"][index]))
            keep = [values[0] for _, values, trial in rows if trial.number in front]
            chart = Chart(x, _score_scale(snapshot, [values[0] for _, values, _ in rows], keep))
            if len(objectives) == 2:
                chart.add("line", sorted((v[1], v[0]) for _, v, trial in rows if trial.number in front), "best")
            for _, values, trial in reversed(rows):
                style, legend = ("complete", "on the front") if trial.number in front else ("partial", "beaten")
                style, legend = ("winner", "winner") if trial is snapshot.winner else (style, legend)
                chart.add("dots", [(values[index], values[0])], style, _title(trial), legend)
            charts.append(chart)
    return charts


def pruning(record: ExperimentRecord, objective: ObjectiveRecord) -> Chart | None:
    if not (curves := experiments.curves(record)):
        return None
    edge = experiments.tolerance_edge(record, objective)
    scores = [score for curve in curves for seeds in curve.scores for score in seeds]
    x = Scale.over([left for curve in curves for left in curve.left], experiments.X_LABEL, log=True)
    y = Scale.over(scores if edge is None else [*scores, edge], score_label(objective))
    chart = Chart(dataclasses.replace(x, start=x.end, end=x.start, unit="%"), y)
    schedules = sorted({curve.schedule for curve in curves})
    if edge is not None:
        chart.add("line", [(x.start, edge), (x.end, edge)], "partial", legend="edge of the tolerance")
    for curve in curves:
        style = f"series{schedules.index(curve.schedule)} {curve.control}"
        levels = list(zip(curve.left, curve.scores, strict=True))
        means = [(left, fmean(seeds)) for left, seeds in levels]
        lows = [(left, min(seeds)) for left, seeds in levels]
        highs = [(left, max(seeds)) for left, seeds in levels]
        chart.add("area", lows + highs[::-1], style)
        chart.add("line", means, style, legend=curve.label)
        for left, score in means:
            chart.add("dots", [(left, score)], style, f"{curve.label}: {left:.3g}% left, {score:.5g}")
    if point := experiments.chosen_point(record):
        chart.add("dots", [point], "winner large", legend="chosen")
    return chart


def candidates(record: DeployRecord, objective: ObjectiveRecord, cost: Literal["latency_ms", "bytes"]) -> Chart:
    """The score of each exported file against one of its costs."""
    rows: list[Any] = [row for row in record["candidates"] if row[cost] is not None] or [record["chosen"]]
    best = record["best_score"]
    allowance = record["allowance"]
    edge = best + allowance if objective["mode"] == "min" else best - allowance
    unit, label = (1000, "file size, kB") if cost == "bytes" else (1, f"latency at batch {record['batch_size']}, ms")
    x = Scale.over([row[cost] / unit for row in rows], label)
    chart = Chart(x, Scale.over([edge, *(row["score"] for row in rows)], score_label(objective)))
    chart.add("line", [(x.start, edge), (x.end, edge)], "partial", legend="edge of the tolerance")
    for row in sorted(rows, key=lambda row: row["chosen"]):
        style = "series0" if row["precision"] in ("fp32", "fp64") else "series1"
        legend = "quantised" if style == "series1" else row["precision"]
        if row["chosen"] or row["file"] == record["dense"]["file"]:
            style, legend = ("winner large", "chosen") if row["chosen"] else ("baseline", "dense")
        title = f"{candidate_name(row)}: {row['score']:.5g}, {row['bytes']:,} bytes"
        title += "" if row["latency_ms"] is None else f", {row['latency_ms']:.4g} ms"
        chart.add("dots", [(row[cost] / unit, row["score"])], style, title, legend)
    return chart
