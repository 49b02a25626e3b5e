"""A pruning experiment's table and plot. Each has a subfolder, and the latest is copied to the top of the sweep."""

import io
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from sweeps.results.records import ExperimentRecord, LevelRow, ObjectiveRecord
from sweeps.results.writer import ResultsWriter
from trainables.csv_text import rows_csv
from trainables.pruning.settings import PruningSettings

COLUMNS = [
    "trial",
    "schedule",
    "control",
    "seed",
    "level",
    "sparsity",
    "score",
    "nonzeros",
    "bytes",
    "latency_ms",
    "state",
]


def write_experiment(writer: ResultsWriter, record: ExperimentRecord) -> None:
    folder = writer.folder / "pruning" / record["name"]
    table = rows_csv(
        COLUMNS, ([row.get(column) for column in COLUMNS] for row in record["rows"] if row["state"] != "running")
    )
    for place in (folder, writer.folder.root):
        (place / "pruning.csv").write(table, durable=False)
    writer.save(f"pruning/{record['name']}", lambda: (folder / "experiment.json").write_json(record))


def publish_experiment(writer: ResultsWriter, record: ExperimentRecord) -> None:
    """Draw the finished experiment, and put its choice into the summary."""
    chosen = record["chosen"]
    assert chosen is not None
    plot = pruning_png(record, writer.manifest["objective"][0])
    for place in (writer.folder / "pruning" / record["name"], writer.folder.root):
        (place / "pruning.png").write(plot, durable=False)
    writer.summary["pruning"] = shown = chosen | {"name": record["name"]}
    del shown["layers"]


STYLES = {"none": ("-", "o", ""), "random": (":", "x", ", random mask"), "reinit": ("--", "s", ", re-initialised")}
X_LABEL = "non-zero parameters left"


@dataclass(frozen=True)
class Curve:
    """One schedule and control, level by level. `left` is the percent of weights left; `scores` is by seed."""

    schedule: str
    control: str
    left: list[float]
    scores: list[list[float]]

    @property
    def label(self) -> str:
        return self.schedule + STYLES[self.control][2]


def curves(record: ExperimentRecord) -> list[Curve]:
    rows = [row for row in record["rows"] if row["state"] == "complete"]
    dense = {(row["trial"], row["seed"]): row["nonzeros"] for row in rows if row["level"] == 0}
    lines: dict[tuple[Any, ...], dict[int, list[LevelRow]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        lines[row["trial"], row["schedule"], row["control"]][row["level"]].append(row)
    found = []
    for (_, schedule, control), by_number in lines.items():
        levels = [by_number[number] for number in sorted(by_number)]
        left = [fmean(_percent(row["nonzeros"], dense[row["trial"], row["seed"]]) for row in one) for one in levels]
        found.append(Curve(schedule, control, left, [_scores(one) for one in levels]))
    return found


def _scores(rows: Iterable[LevelRow]) -> list[float]:
    return [row["score"] for row in rows if row["state"] == "complete" and row["score"] is not None]


def _percent(nonzeros: float | None, dense: float | None) -> float:
    return 100 * (nonzeros or 1) / (dense or 1)  # never 0, since the axis is logarithmic


def tolerance_edge(record: ExperimentRecord, objective: ObjectiveRecord) -> float | None:
    """The worst score that still counts as no loss. A search over pruning settings has none."""
    dense = _scores({row["seed"]: row for row in record["rows"] if row["level"] == 0}.values())
    if not dense or record["name"] == "search":
        return None
    score = fmean(dense)
    allowance = PruningSettings(**record["settings"]).allowance(score)
    return score + (allowance if objective["mode"] == "min" else -allowance)


def chosen_point(record: ExperimentRecord) -> tuple[float, float] | None:
    if not (chosen := record["chosen"]) or (score := chosen.get("score")) is None:
        return None
    return _percent(chosen["nonzeros"], chosen["dense_nonzeros"]), score


def score_label(objective: ObjectiveRecord) -> str:
    return f"{objective['metric']} ({'lower' if objective['mode'] == 'min' else 'higher'} is better)"


def pruning_png(record: ExperimentRecord, objective: ObjectiveRecord) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    lines = curves(record)
    schedules = sorted({curve.schedule for curve in lines})
    labelled = set()
    for curve in lines:
        colour = f"C{schedules.index(curve.schedule)}"
        (line, marker, _) = STYLES[curve.control]
        label = None if curve.label in labelled else curve.label
        labelled.add(curve.label)
        means, lows, highs = ([pick(seeds) for seeds in curve.scores] for pick in (fmean, min, max))
        axes.plot(curve.left, means, line, marker=marker, ms=4, color=colour, label=label)
        axes.fill_between(curve.left, lows, highs, color=colour, alpha=0.15, lw=0)
    if (edge := tolerance_edge(record, objective)) is not None:
        axes.axhline(edge, color="grey", lw=1, label="edge of the tolerance")
    if point := chosen_point(record):
        axes.plot(*point, "*", ms=15, mfc="gold", mec="black", label="chosen")
    axes.set(xscale="log", xlabel=X_LABEL)
    axes.set_ylabel(score_label(objective), parse_math=False)
    narrow = axes.get_xlim()[0] > 30
    axes.xaxis.set_major_locator(LogLocator(subs=range(1, 10) if narrow else (1, 2, 3, 5), numticks=20))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}%"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.invert_xaxis()
    axes.grid(alpha=0.25)
    seeds = len({row["seed"] for row in record["rows"]})
    axes.legend(title=f"mean and range of {seeds} seeds" if seeds > 1 else None, fontsize=9)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()
