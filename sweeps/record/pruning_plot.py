"""Score against weights left, with the spread over seeds and the controls."""

import io
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from trainables.pruning.settings import PruningSettings

STYLES = {"none": ("-", "o", ""), "random": (":", "x", ", random mask"), "reinit": ("--", "s", ", re-initialised")}


def pruning_png(record: dict[str, Any], objective: dict[str, str]) -> bytes:
    rows = [row for row in record["rows"] if row["state"] == "complete"]
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    dense = {(row["trial"], row["seed"]): row for row in rows if row["level"] == 0}
    lines: dict[tuple[Any, ...], dict[int, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        left = 100 * row["nonzeros"] / dense[row["trial"], row["seed"]]["nonzeros"]
        lines[row["trial"], row["schedule"], row["control"]][row["level"]].append((left, row["score"]))
    schedules, labelled = sorted({row["schedule"] for row in rows}), set()
    for (_, schedule, control), levels in lines.items():
        points = [np.array(levels[level]) for level in sorted(levels)]  # each (seed, 2)
        left, colour = [point[:, 0].mean() for point in points], f"C{schedules.index(schedule)}"
        line, marker, suffix = STYLES[control]
        label = None if (schedule, control) in labelled else schedule + suffix
        labelled.add((schedule, control))
        axes.plot(left, [p[:, 1].mean() for p in points], line, marker=marker, ms=4, color=colour, label=label)
        axes.fill_between(
            left, *([end(p[:, 1]) for p in points] for end in (np.min, np.max)), color=colour, alpha=0.15, lw=0
        )
    if dense and record["name"] != "search":
        score = float(np.mean([row["score"] for row in dense.values()]))
        allowance = PruningSettings(**record["settings"]).allowance(score)
        edge = score + (allowance if objective["mode"] == "min" else -allowance)
        axes.axhline(edge, color="grey", lw=1, label="edge of the tolerance")
    if (chosen := record["chosen"]) and "score" in chosen:
        left = 100 * chosen["nonzeros"] / chosen["dense_nonzeros"]
        axes.plot(left, chosen["score"], "*", ms=15, mfc="gold", mec="black", label="chosen")
    better = "lower" if objective["mode"] == "min" else "higher"
    axes.set(xscale="log", xlabel="non-zero parameters left", ylabel=f"{objective['metric']} ({better} is better)")
    axes.yaxis.label.set_parse_math(False)
    narrow = axes.get_xlim()[0] > 30
    axes.xaxis.set_major_locator(LogLocator(subs=range(1, 10) if narrow else (1, 2, 3, 5), numticks=20))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}%"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.invert_xaxis()
    axes.grid(alpha=0.25)
    seeds = len({row["seed"] for row in rows})
    axes.legend(title=f"mean and range of {seeds} seeds" if seeds > 1 else None, fontsize=9)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()
