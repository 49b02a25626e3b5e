"""Which rows train, validate and test."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from trainables.data.settings import FoldSettings
from trainables.errors import SettingError
from trainables.task import Rows

KINDS = {"random": None, "stratified": "labels", "grouped": "groups", "time": "times"}
PART_NAMES = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
MOST_LEFT_OUT = 0.1
"""The share of training rows that may be left out for having a held-out copy."""


@dataclass(frozen=True)
class Splits:
    """Row numbers: a (train, val) pair for each fold, and the test rows, which no fold sees.

    The `cutter` made them, unless a column marks them. `copies` numbers the rows so that copies share a number.
    """

    kind: str
    folds: list[tuple[np.ndarray, np.ndarray]]
    test: np.ndarray
    cutter: "Cutter"
    is_val_marked: bool = False
    copies: np.ndarray | None = None

    @cached_property
    def units(self) -> np.ndarray:
        """A number for each row, which rows share if no cut may part them. They are in time order, or else in none."""
        cutter = self.cutter
        if cutter.kind == "time":
            return np.unique(cutter.times, return_inverse=True)[1]
        shared = cutter.groups if cutter.kind == "grouped" else self.copies
        numbers = np.arange(cutter.size) if shared is None else np.unique(shared, return_inverse=True)[1]
        return np.random.default_rng([cutter.seed, 1]).permutation(numbers.max() + 1)[numbers]


def split_rows(rows: Rows, settings: FoldSettings, val: float, test: float, copies: np.ndarray | None = None) -> Splits:
    """Hold out the `test` share of all rows, then cut the rest into folds, or hold out the `val` share.

    `copies` is what `find_copies` gave for the dataset, followed by the task's own held-out sets. No row then trains
    whose copy is held out.
    """
    size = len(rows.dataset)
    columns = {name: row_values(rows, name) for name in ("labels", "groups", "times")}
    cutter = Cutter(_kind(rows, settings, columns), settings.seed, size, **columns)
    if rows.split is not None and not isinstance(rows.split, str):
        splits = _split_as_marked(_marks(rows), cutter, settings, val, test)
    elif copies is not None and cutter.kind in ("random", "stratified"):
        splits = _split_with_copies(copies[:size], cutter, settings.count, val, test)
    else:
        splits = _split(np.arange(size), cutter, settings.count, val, test)
    if not len(splits.folds[0][0]):
        raise SettingError(f"No row is left to train on, of {size}.")
    return splits if copies is None else _without_held_copies(splits, copies, size)


def _split(everything: np.ndarray, cutter: "Cutter", count: int, val: float, test: float) -> Splits:
    pool, held = cutter.hold_out(everything, test, "test")
    if count > 1:
        return Splits(cutter.kind, cutter.folds(pool, count), held, cutter)
    return Splits(cutter.kind, [cutter.hold_out(pool, val * len(everything) / len(pool), "val")], held, cutter)


def _split_with_copies(copies: np.ndarray, cutter: "Cutter", count: int, val: float, test: float) -> Splits:
    """Split the distinct rows, and send each copy where its first row went."""
    distinct = _split(np.unique(copies), cutter, count, val, test)

    def with_copies(part: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(copies, part))

    folds = [(with_copies(train), with_copies(held)) for train, held in distinct.folds]
    return Splits(distinct.kind, folds, with_copies(distinct.test), cutter)


def _split_as_marked(marks: np.ndarray, cutter: "Cutter", settings: FoldSettings, val: float, test: float) -> Splits:
    """Follow a column of train, val and test. A part that it does not mark is held out from the training rows."""
    pool, marked_val, held = (np.flatnonzero(marks == name) for name in ("train", "val", "test"))
    for name, part in (("val", marked_val), ("test", held)):
        if len(part) and settings.given(f"{name}_fraction"):
            raise SettingError(f"folds.{name}_fraction would have no effect: the split column marks {name} rows.")
    if not len(held):
        pool, held = cutter.hold_out(pool, test * len(marks) / max(1, len(pool)), "test")
    if settings.count > 1:
        folds = cutter.folds(np.union1d(pool, marked_val), settings.count)
    elif len(marked_val):
        folds = [(pool, marked_val)]
    else:
        folds = [cutter.hold_out(pool, val * len(marks) / max(1, len(pool)), "val")]
    return Splits("column", folds, held, cutter, is_val_marked=len(marked_val) > 0)


def _without_held_copies(splits: Splits, copies: np.ndarray, size: int) -> Splits:
    """Where times, groups or the user chose the sides, leave out the rows whose copy lies on a later side."""
    tested = np.concatenate([copies[splits.test], copies[size:]])
    folds = []
    for train, val in splits.folds:
        leaks = np.isin(copies[train], np.concatenate([copies[val], tested]))
        if leaks.mean() > MOST_LEFT_OUT:
            raise SettingError(
                f"{leaks.sum()} of the {len(train)} training rows, such as row {train[leaks][0]} counting from 0, have "
                "a copy among the held-out rows, which would be scored from memory. Remove the copies, and oversample "
                "only after splitting. If equal rows are independent observations, set folds.copies=apart."
            )
        if leaks.any():
            warnings.warn(f"{leaks.sum()} training row(s) have a held-out copy, and are left out.", stacklevel=2)
        is_tested = np.isin(copies[val], tested)
        folds.append((train[~leaks], val if is_tested.all() else val[~is_tested]))
    return replace(splits, folds=folds, copies=copies[:size])


def row_values(rows: Rows, name: str) -> Any:
    """The field of `Rows` that holds a value for each row, as an array, or None."""
    values = getattr(rows, name)
    if values is None:
        return None
    values = np.asarray(values)
    size = len(rows.dataset)
    if values.shape not in ((size,), (size, 1)):
        raise SettingError(f"Rows.{name} needs one value for each of the {size} rows, but has shape {values.shape}.")
    return values.reshape(size)


def _marks(rows: Rows) -> np.ndarray:
    marks = [str(mark).strip().lower() for mark in row_values(rows, "split")]
    if unknown := set(marks) - set(PART_NAMES):
        raise SettingError(f"The split column holds {min(unknown)!r}. Each row must say train, val or test.")
    return np.array([PART_NAMES[mark] for mark in marks])


def _kind(rows: Rows, settings: FoldSettings, columns: dict[str, Any]) -> str:
    kind = settings.split or (rows.split if isinstance(rows.split, str) else None)
    if kind is None:
        return next(name for name, need in reversed(KINDS.items()) if need is None or columns[need] is not None)
    if kind not in KINDS:
        raise SettingError(f"Rows.split={kind!r} is not one of {', '.join(KINDS)}.")
    if (need := KINDS[kind]) and columns[need] is None:
        raise SettingError(f"A {kind} split needs the task's data to be Rows(..., {need}=...).")
    return kind


@dataclass(frozen=True)
class Cutter:
    """Cuts a pool of row numbers in two, or into folds, by one kind of split."""

    kind: str
    seed: int
    size: int
    labels: Any
    groups: Any
    times: Any

    def hold_out(self, pool: np.ndarray, share: float, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The rows that stay, and the `share` of them that becomes the part `name`."""
        if share == 0:
            return pool, pool[:0]
        wanted = max(1, round(share * len(pool)))
        if self.kind == "time":
            # Rows of one moment stay on one side.
            held = self.times[pool] >= np.sort(self.times[pool])[-min(wanted, len(pool))]
        elif self.kind == "grouped":
            held = self._whole_groups(pool, wanted)
        else:
            # Evenly spaced picks from rows sorted by class give each class its share, however rare it is.
            order = np.random.default_rng(self.seed).permutation(len(pool))
            if self.kind == "stratified":
                order = order[np.argsort(self.classes(pool)[order], kind="stable")]
            held = np.zeros(len(pool), dtype=bool)
            held[order[((np.arange(wanted) + 0.5) * len(pool) / wanted).astype(int)]] = True
        if held.all():
            raise SettingError(
                f"A {self.kind} split of {len(pool)} rows leaves none to train on. "
                f"Lower folds.{name}_fraction, or choose another folds.split."
            )
        return pool[~held], pool[held]

    def _whole_groups(self, pool: np.ndarray, wanted: int) -> np.ndarray:
        """Of several random choices of groups, the one whose class counts come nearest to their share."""
        _, group, sizes = np.unique(self.groups[pool], return_inverse=True, return_counts=True)
        classes = self.classes(pool)
        target = np.bincount(classes) * wanted / len(pool)
        rng = np.random.default_rng(self.seed)
        choices = []
        for _ in range(20):
            order = rng.permutation(len(sizes))
            count = np.abs(np.cumsum(sizes[order])[: max(1, len(sizes) - 1)] - wanted).argmin() + 1
            choices.append(np.isin(group, order[:count]))
        return min(
            choices, key=lambda held: np.abs(np.bincount(classes[held], minlength=len(target)) / target - 1).sum()
        )

    def classes(self, pool: np.ndarray) -> np.ndarray:
        """A class number for each row. Continuous labels count by quintile."""
        if self.labels is None:
            return np.zeros(len(pool), dtype=int)
        labels = self.labels[pool]
        if labels.dtype.kind == "f" and len(np.unique(labels)) > 20:
            labels = np.digitize(labels, np.nanquantile(labels, [0.2, 0.4, 0.6, 0.8]))
        return np.unique(labels, return_inverse=True)[1]

    def folds(self, pool: np.ndarray, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The training and validation rows of each fold."""
        from sklearn import model_selection

        try:
            if self.kind == "time":
                moments, moment = np.unique(self.times[pool], return_inverse=True)
                pairs = model_selection.TimeSeriesSplit(count).split(moments)
                return [(pool[np.isin(moment, past)], pool[np.isin(moment, future)]) for past, future in pairs]
            by_group = model_selection.GroupKFold if self.labels is None else model_selection.StratifiedGroupKFold
            kinds = {
                "random": model_selection.KFold,
                "stratified": model_selection.StratifiedKFold,
                "grouped": by_group,
            }
            groups = self.groups[pool] if self.kind == "grouped" else None
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The number of unique classes")
                pairs = kinds[self.kind](count, shuffle=True, random_state=self.seed).split(
                    pool, self.classes(pool), groups
                )
                folds = [(pool[train], pool[val]) for train, val in pairs]
            if not all(len(val) for _, val in folds):
                raise ValueError("there are too few groups.")
        except ValueError as error:
            raise SettingError(f"folds.count={count} does not fit a {self.kind} split of these rows: {error}") from None
        return folds
