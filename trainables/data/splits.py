"""Which rows train, validate and test."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainables.data.settings import FoldSettings
from trainables.errors import SettingError
from trainables.task import Rows

KINDS = {"random": None, "stratified": "labels", "grouped": "groups", "time": "times"}
PART_NAMES = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


@dataclass(frozen=True)
class Splits:
    """Row numbers: a (train, val) pair for each fold, and the test rows, which no fold sees."""

    kind: str
    folds: list[tuple[np.ndarray, np.ndarray]]
    test: np.ndarray


def split_rows(rows: Rows, settings: FoldSettings, val: float, test: float) -> Splits:
    """Hold out the `test` share of all rows, then cut the rest into folds, or hold out the `val` share."""
    size = len(rows.dataset)
    columns = {name: _column(rows, name, size) for name in ("labels", "groups", "times")}
    cutter = _Cutter(_kind(rows, settings, columns), settings.seed, **columns)
    everything = np.arange(size)
    if rows.split is None or isinstance(rows.split, str):
        kind, given_val = cutter.kind, everything[:0]
        pool, held = cutter.hold_out(everything, test, "test")
    else:
        kind, marks = "column", _marks(rows, size)
        pool, given_val, held = (everything[marks == name] for name in ("train", "val", "test"))
        for name, part in (("val", given_val), ("test", held)):
            if len(part) and settings.given(f"{name}_fraction"):
                raise SettingError(f"folds.{name}_fraction would have no effect: the split column marks {name} rows.")
        if not len(held):
            pool, held = cutter.hold_out(pool, test * size / max(1, len(pool)), "test")
    if settings.count > 1:
        folds = cutter.folds(np.union1d(pool, given_val), settings.count)
    elif len(given_val):
        folds = [(pool, given_val)]
    else:
        folds = [cutter.hold_out(pool, val * size / max(1, len(pool)), "val")]
    if not len(folds[0][0]):
        raise SettingError(f"No row is left to train on, of {size}.")
    return Splits(kind, folds, held)


def _column(rows: Rows, name: str, size: int) -> Any:
    if (values := getattr(rows, name)) is None:
        return None
    values = np.asarray(values)
    if values.shape not in ((size,), (size, 1)):
        raise SettingError(f"Rows.{name} needs one value for each of the {size} rows, but has shape {values.shape}.")
    return values.reshape(size)


def _marks(rows: Rows, size: int) -> np.ndarray:
    marks = [str(mark).strip().lower() for mark in _column(rows, "split", size)]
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
class _Cutter:
    kind: str
    seed: int
    labels: Any
    groups: Any
    times: Any

    def hold_out(self, pool: np.ndarray, share: float, name: str) -> tuple[np.ndarray, np.ndarray]:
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
                order = order[np.argsort(self._classes(pool)[order], kind="stable")]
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
        classes = self._classes(pool)
        target = np.bincount(classes) * wanted / len(pool)
        rng, choices = np.random.default_rng(self.seed), []
        for _ in range(20):
            order = rng.permutation(len(sizes))
            count = np.abs(np.cumsum(sizes[order])[: max(1, len(sizes) - 1)] - wanted).argmin() + 1
            choices.append(np.isin(group, order[:count]))
        return min(
            choices, key=lambda held: np.abs(np.bincount(classes[held], minlength=len(target)) / target - 1).sum()
        )

    def _classes(self, pool: np.ndarray) -> np.ndarray:
        if self.labels is None:
            return np.zeros(len(pool), dtype=int)
        labels = self.labels[pool]
        if labels.dtype.kind == "f" and len(np.unique(labels)) > 20:
            labels = np.digitize(labels, np.nanquantile(labels, [0.2, 0.4, 0.6, 0.8]))
        return np.unique(labels, return_inverse=True)[1]

    def folds(self, pool: np.ndarray, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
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
                    pool, self._classes(pool), groups
                )
                folds = [(pool[train], pool[val]) for train, val in pairs]
            if not all(len(val) for _, val in folds):
                raise ValueError("there are too few groups.")
        except ValueError as error:
            raise SettingError(f"folds.count={count} does not fit a {self.kind} split of these rows: {error}") from None
        return folds
