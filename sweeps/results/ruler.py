"""Measuring the progress of a loop of the user's own by its epochs or steps, in units of the baseline's reports."""

import itertools
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import TypedDict

from trainables.training.history import Report

COUNTERS = ("epoch", "step")
"""The numbers that say how far a run is. Epochs come first, since they mean the same at every batch size."""
MOST_MARKS = 200


class Ruler(TypedDict):
    """At each of the `counts` of its `counter`, the baseline had made that many of its `reports`."""

    counter: str
    counts: list[float]
    reports: list[int]


def ruler_of(history: Sequence[Report]) -> Ruler | None:
    """Make the ruler of the baseline's reports, if they all hold a counter that tells most of them apart."""
    for counter in COUNTERS:
        counts = [report["metrics"][counter] for report in history if counter in report["metrics"]]
        reports = {count: number for number, count in enumerate(counts, 1)}
        is_rising = all(earlier <= later for earlier, later in itertools.pairwise(counts))
        if len(counts) == len(history) and is_rising and len(reports) > max(1, 0.8 * len(counts)):
            marks = list(reports)
            marks = sorted({*marks[:: len(marks) // MOST_MARKS + 1], marks[-1]})
            return Ruler(counter=counter, counts=marks, reports=[reports[mark] for mark in marks])
    return None


def position(ruler: Ruler | None, metrics: Mapping[str, float], last: Report | None) -> float:
    """Return how many reports the baseline had made when it was as far as these metrics. `last` came before them."""
    before = last["examples"] if last else 0
    if ruler is None or (count := metrics.get(ruler["counter"])) is None:
        return before + 1
    if last and count < last["metrics"].get(ruler["counter"], count):
        return before + 1  # the counter has begun again, as for a second phase
    counts = ruler["counts"]
    reports = ruler["reports"]
    above = min(max(bisect_left(counts, count), 1), len(counts) - 1)
    slope = (reports[above] - reports[above - 1]) / (counts[above] - counts[above - 1])
    place = round(reports[above] + slope * (count - counts[above]), 6)
    place = max(place, before, 1e-6)
    return int(place) if place == int(place) else place
