"""Timing calls of models and of exported files."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainables.data.parts import Fold, RowPart
from trainables.seeds import Purpose, derive, generator, seed_all
from trainables.task import Stream

MOST_TURNS = 60
TURN_SECONDS = 0.005

Call = Callable[[], Any]


def batch_of(fold: Fold, rows: int) -> Any:
    """Return a validation batch of exactly this many rows. Those of a small set are repeated."""
    seed_all(derive(Purpose.EVALUATE))
    if isinstance(fold.train, Stream):
        return fold.train.sample(rows, generator(Purpose.EVALUATE))
    part = fold.sets.get("val") or fold.sample(rows)
    assert isinstance(part, RowPart)
    return dataclasses.replace(part, indices=np.resize(part.indices, rows)).batch(0, rows)


def time_in_turns(
    openers: Sequence[Callable[[], Call]], seconds: float, fewest_turns: int, pulse: Callable[[], None]
) -> list[list[float]]:
    """Time several calls in turns, so that other load hits them alike. Return each one's milliseconds in each turn.

    An opener returns the call to time. It is asked in every turn, so calls need not fit into memory together.
    """
    turns: list[list[float]] = [[] for _ in openers]
    deadline = time.perf_counter() + seconds
    while len(turns[0]) < (MOST_TURNS if time.perf_counter() < deadline else fewest_turns):
        for opener, own_turns in zip(openers, turns, strict=True):
            own_turns.append(_turn_ms(opener()))
            pulse()
    return turns


def _turn_ms(call: Call) -> float:
    """Return the median of as many calls as fit into a turn."""
    seconds: list[float] = []
    end = time.perf_counter() + TURN_SECONDS
    while (before := time.perf_counter()) < end or not seconds:
        call()
        seconds.append(time.perf_counter() - before)
    # The first call meets the processor's caches as the others left them.
    return 1000 * statistics.median(seconds[1:] or seconds)
