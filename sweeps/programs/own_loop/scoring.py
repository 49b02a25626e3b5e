"""Which report is a run's score: its best one if its files were saved then, and otherwise its last."""

import math
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainables.training.history import Report

LOG_SUFFIXES = (".log", ".csv", ".jsonl", ".out", ".err", ".wandb", ".png", ".pdf", ".svg")
CLOCK_SECONDS = 0.01
"""A file's time of change may be this much too early."""
WEIGHTS_SHARE = 0.25
"""Weights are at least this share of a checkpoint that also holds the optimiser. A smaller file only describes them."""


@dataclass(frozen=True)
class _Saved:
    """`series` is the file's name without its numbers, which `epoch-1.pt` and `epoch-2.pt` share."""

    series: str
    time: float
    size: int


def saved_at_best(
    files: Path, reports: Sequence[Report], best: int, silences: Sequence[float], known: Collection[str]
) -> list[str]:
    """The files that were last written at the report with index `best`, by their series.

    A report is read some time after it is made. So only `silences`, the times at which none was waiting to be read, can
    show that a file is older than a report. `known` are the series that the baseline saved at its best report.
    """
    times = [report["time"] for report in reports]
    if best == len(times) - 1:
        return []
    before = times[best - 1] if best else -math.inf
    after = times[best + 1]
    # A file from between the last two reports may hold the last weights.
    surely_not_last = max((time for time in silences if time <= times[-2]), default=-math.inf) - CLOCK_SECONDS
    saved = _saved_files(files)
    later = [file for file in saved if file.time >= after]
    largest = max((file.size for file in later), default=0)
    found = set()
    for file in saved:
        if file.time >= after or any(other.series == file.series for other in later):
            continue
        may_be_settings = best == 0 and later and file.time < times[0] - CLOCK_SECONDS
        is_at_best = before < file.time < surely_not_last and not may_be_settings
        if file.series in known or (is_at_best and file.size >= WEIGHTS_SHARE * largest):
            found.add(file.series)
    return sorted(found)


def _saved_files(files: Path) -> list[_Saved]:
    found = []
    for parent, _, names in os.walk(files):
        for path in (Path(parent, name) for name in names):
            if path.suffix not in LOG_SUFFIXES and "tfevents" not in path.name and not path.is_symlink():
                state = path.stat()
                series = re.sub(r"\d+(\.\d+)?", "#", str(path.relative_to(files)))
                found.append(_Saved(series, state.st_mtime, state.st_size))
    return [file for file in found if file.size]


def with_score_of(record: dict[str, Any], report: Report, metric: str) -> dict[str, Any]:
    """The record of a complete run, with the score and metrics of this report. Its time stays that of the whole run."""
    metrics = {"seconds": record["metrics"]["seconds"]} | report["metrics"]
    return record | {"score": report["metrics"][metric], "metrics": metrics, "best_epoch": report["epoch"]}
