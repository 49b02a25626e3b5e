"""The rows on which a rerun is judged: wherever there are any, rows that the search never scored.

Which rows those are follows from the seed and the split alone, so trials that share a seed share them.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from trainables.data.held_out import class_labels, refuse_absent_classes
from trainables.data.parts import Data, DrawnPart, Fold, Part, RowPart, draw_rows
from trainables.data.splits import Splits
from trainables.errors import SettingError
from trainables.task import Stream, Task, overrides

FEWEST_TURNS = 3
FEWEST_TURNS_BESIDE_VALIDATION = 5
"""If the validation rows cannot take the place of the held-out ones, a run loses at most a fifth of its rows."""
MOST_TURNS = 100
DRAWN_FACTOR = 3
"""A stream draws this many times its validation rows. A rerun scores them once, and the search did at every epoch."""
ENDLESS = 10**9

Block = tuple[np.ndarray, np.ndarray]
"""The rows that train, and the set that is held out from them."""


@dataclass(frozen=True)
class RerunRows:
    """A rerun trains on `fold`, which has no validation. It is scored on `new` rows, on the `searched` ones, or both.

    Seeds take `turns` on that many sets of new rows, which share no row.
    """

    fold: Fold
    new: Part | None = None
    searched: Part | None = None
    turns: int = 1


def rerun_rows(task: Task, data: Data, index: int, metric: str, seed: int, keeps_validation: bool) -> RerunRows | None:
    """Choose the rows for a rerun of a fold that is ranked on `metric`. None if that is of no validation set.

    The validation rows usually train in place of the new ones. A validation set of the user's own never does, nor any
    with `keeps_validation`. It is scored too, since only that can show whether the training rows are like it.
    """
    fold = data.fold(index)
    if (searched := fold.rows_of(metric)) is None:
        return None
    training = dataclasses.replace(fold, sets={})
    if isinstance(fold.train, Stream) and isinstance(searched, DrawnPart):
        drawn = draw_rows(fold.train, DRAWN_FACTOR * len(searched), seed, "new")
        return RerunRows(training, new=drawn, turns=ENDLESS)

    reused = RerunRows(training, searched=searched)
    splits = data.splits
    is_extra = searched is not fold.sets.get("val")
    if is_extra or splits is None or len(splits.folds) > 1 or not isinstance(fold.train, RowPart):
        return reused  # with folds, the search has scored every row
    assert isinstance(searched, RowPart)
    is_own = splits.is_val_marked or "val" in data.sets
    if keeps_validation or is_own:
        trains_on_them = "val" in data.sets and searched.dataset is fold.train.dataset
        if trains_on_them or splits.cutter.kind == "time":
            return reused
    blocks = _blocks(splits, len(searched), keeps_validation or is_own)
    labels = _labels(data)
    if labels is not None and overrides(task, "prepare"):
        blocks = _with_trained_classes(labels, splits, blocks)
    if len(blocks) < 2 or (labels is not None and not _holds_every_class(task, labels, splits, blocks)):
        return reused

    train, held = blocks[(seed - 1) % len(blocks)]
    if splits.copies is not None:
        train = train[~np.isin(splits.copies[train], splits.copies[held])]
    training = dataclasses.replace(training, train=dataclasses.replace(fold.train, indices=train))
    new = RowPart(fold.train.dataset, held, fold.train.collate, units=splits.units)
    return RerunRows(training, new, searched if keeps_validation or is_own else None, len(blocks))


def _blocks(splits: Splits, size: int, keeps_validation: bool) -> list[Block]:
    """Cut the training rows into sets of about `size`. Returns for each the rows that train, and the set."""
    train, val = splits.folds[0]
    units = splits.units[train]
    if splits.cutter.kind == "time":
        return _earlier_periods(train, units, size)
    fewest = FEWEST_TURNS_BESIDE_VALIDATION if keeps_validation else FEWEST_TURNS
    count = min(max(fewest, round(len(train) / size)), MOST_TURNS, len(np.unique(units)))
    if splits.cutter.kind == "grouped":
        sets = _grouped_sets(splits, train, count)
    else:
        # Dealing the rows class after class gives each set its share of each. A row's copies follow it.
        _, first, unit = np.unique(units, return_index=True, return_inverse=True)
        classes = splits.cutter.classes(train)[first] * (splits.cutter.kind == "stratified")
        turn = np.argsort(np.argsort(classes, kind="stable")) % count
        sets = [train[turn[unit] == one] for one in range(count)]
    pool = train if keeps_validation else np.union1d(train, val)
    return [(np.setdiff1d(pool, held), held) for held in sets]


def _grouped_sets(splits: Splits, train: np.ndarray, count: int) -> list[np.ndarray]:
    """As many sets of whole groups as the rows allow, up to `count`."""
    for tried in range(count, 1, -1):
        try:
            return [held for _, held in splits.cutter.folds(train, tried)]
        except SettingError:
            continue
    return []


def _earlier_periods(train: np.ndarray, moments: np.ndarray, size: int) -> list[Block]:
    """Cut the later half of the training rows into periods, the latest first. Each trains on what came before it."""
    count = min(max(FEWEST_TURNS, len(train) // 2 // size), MOST_TURNS)
    size = max(1, min(size, len(train) // 2 // count))
    starts = np.unique(np.sort(moments)[::-1][size - 1 :: size][:count])[::-1]
    ends = [np.inf, *starts[:-1]]
    return [
        (train[moments < start], train[(start <= moments) & (moments < end)])
        for start, end in zip(starts, ends, strict=True)
        if start > moments.min()
    ]


def _labels(data: Data) -> np.ndarray | None:
    assert data.splits is not None and not isinstance(data.source, Stream)
    labels = data.splits.cutter.labels
    return class_labels(data.source.dataset) if labels is None else labels


def _with_trained_classes(labels: np.ndarray, splits: Splits, blocks: list[Block]) -> list[Block]:
    """Leave out each set that has a class which its training rows lack, since `prepare` would not know that class.

    All stay if the search's own validation rows have such a class, which shows that the task copes with one.
    """

    def is_trained(train: np.ndarray, held: np.ndarray) -> bool:
        return bool(np.isin(labels[held], labels[train]).all())

    return [block for block in blocks if is_trained(*block)] if is_trained(*splits.folds[0]) else blocks


def _holds_every_class(task: Task, labels: np.ndarray, splits: Splits, blocks: list[Block]) -> bool:
    """Whether no set lacks a class in a way that would make its score wrong."""
    try:
        held = {str(turn): labels[rows] for turn, (_, rows) in enumerate(blocks)}
        refuse_absent_classes(task, labels[splits.folds[0][0]], held)
    except SettingError:
        return False
    return True
