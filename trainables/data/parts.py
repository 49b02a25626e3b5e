"""A task's data, loaded and cut into the parts that a run trains on and scores."""

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from trainables.data.batches import Placement, map_leaves, own_copy, row_layout, slice_rows
from trainables.data.copies import find_copies, holds_plain_tensors
from trainables.data.held_out import class_labels, refuse_absent_classes, refuse_random_rows
from trainables.data.iterables import IterablePart, held_out_rows, is_iterable
from trainables.data.settings import FoldSettings
from trainables.data.splits import Splits, row_values, split_rows
from trainables.errors import SettingError
from trainables.graphs import collate_rows
from trainables.seeds import Purpose, derive, generator, seed_all
from trainables.task import Rows, Stream, Task

DEFAULT_VAL_FRACTION = 0.2
DEFAULT_DRAWN_ROWS = 256
DRAW_SIZE = 64
"""A stream's validation rows are drawn this many at a time, whatever a trial's batch size."""
COMPARED_ROWS = 256
MOST_SHARED = 0.05
"""Held-out rows are looked for among so many at the start of an iterable dataset, and this share may be found."""


class TrainRows(Subset):
    """What `Task.prepare` gets."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor[self.indices] for tensor in self.dataset.tensors)  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False)
class RowPart:
    """Some rows of a dataset. Only `fetch`, which training calls, applies the `transform`.

    `weights` and the split's `units` have an entry for each row of the dataset, and so stay right for any `indices`.
    """

    dataset: Any
    indices: np.ndarray
    collate: Any = None
    place: Callable[[Any], Any] = field(default_factory=Placement)
    transform: Callable[[Any], Any] | None = None
    weights: np.ndarray | None = None
    units: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def plain_tensors(self) -> bool:
        """Whether a batch is just an indexing of tensors, which is many times faster than collating rows."""
        return self.collate is None and self.transform is None and holds_plain_tensors(self.dataset)

    def fetch(self, rows: Tensor, seed: int = 0) -> Any:
        """A training batch of these rows of the dataset. `seed` is that of the first row's transform."""
        if self.transform is None:
            return self.read(rows)
        return training_batch(self, self._rows(rows), seed)

    def read(self, rows: Tensor | np.ndarray) -> Any:
        """A batch of these rows, as the dataset has them."""
        if self.collate is None and holds_plain_tensors(self.dataset):
            return [one.index_select(0, torch.as_tensor(rows, device=one.device)) for one in self.dataset.tensors]
        return (self.collate or collate_rows)(self._rows(rows))

    def _rows(self, rows: Tensor | np.ndarray) -> Any:
        if batched := getattr(self.dataset, "__getitems__", None):
            return batched(rows.tolist())
        return [self.dataset[row] for row in rows.tolist()]

    def spans(self, size: int) -> list[tuple[int, int]]:
        return [(start, min(start + size, len(self))) for start in range(0, len(self), size)]

    def batch(self, start: int, stop: int) -> Any:
        return self.place(self.read(self.indices[start:stop]))

    def batches(self, size: int = DRAW_SIZE) -> Iterator[Any]:
        return (self.batch(*span) for span in self.spans(size))


def training_batch(part: RowPart | IterablePart, rows: list[Any], seed: int) -> Any:
    """Transform and collate some of the part's rows.

    Each row's transform is seeded by its place, from `seed` on, so that it does not depend on how a batch is split.
    """
    collate = part.collate or collate_rows
    if part.transform is None:
        return collate(rows)
    changed = []
    for place, row in enumerate(rows):
        seed_all((seed + place) % 2**32)
        changed.append(part.transform(own_copy(row)))  # it may work in place, and the dataset's rows must stay clean
    return collate(changed)


@dataclass(frozen=True, eq=False)
class DrawnPart:
    """Rows drawn once from a stream."""

    draws: list[Any]
    rows: int
    layout: Any
    place: Callable[[Any], Any] = field(default_factory=Placement)
    indices: None = None
    origin: str = ""
    """Tells these draws from others of the stream."""

    def __len__(self) -> int:
        return self.rows

    def spans(self, size: int) -> list[tuple[int, int]]:
        ends = [(first, min(first + DRAW_SIZE, self.rows)) for first in range(0, self.rows, DRAW_SIZE)]
        return [(start, min(start + size, last)) for first, last in ends for start in range(first, last, size)]

    def batch(self, start: int, stop: int) -> Any:
        index, offset = divmod(start, DRAW_SIZE)
        drawn = min(DRAW_SIZE, self.rows - index * DRAW_SIZE)
        batch = slice_rows(self.draws[index], self.layout, drawn, offset, offset + stop - start)
        # A loss may work in place, and these rows serve every later trial.
        return self.place(map_leaves(batch, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf))

    def batches(self, size: int = DRAW_SIZE) -> Iterator[Any]:
        return (self.batch(*span) for span in self.spans(size))


Part = RowPart | DrawnPart


def some_rows(part: Part, count: int) -> Part:
    """At most `count` rows, evenly spread. Of a stream's draws, which are in no order, the first few serve."""
    if isinstance(part, DrawnPart):
        return dataclasses.replace(part, rows=min(part.rows, count, 4 * DRAW_SIZE))
    spread = np.linspace(0, len(part) - 1, min(len(part), count)).astype(int)
    return dataclasses.replace(part, indices=part.indices[spread])


@dataclass(frozen=True, eq=False)
class Fold:
    """The data of one run. `sets` holds "val", the extra sets and "test", where they exist."""

    train: RowPart | IterablePart | Stream
    sets: dict[str, Part]
    groups: Any = None
    val_alias: str | None = None

    @property
    def extras(self) -> list[str]:
        return [name for name in self.sets if name not in ("val", "test")]

    def rows_of(self, metric: str) -> Part | None:
        """The validation set on which this metric is taken, if there is one."""
        name = metric.partition("/")[0]
        return None if name == "test" else self.sets.get("val" if name == self.val_alias else name)

    def for_prepare(self) -> Any:
        """What `Task.prepare` takes."""
        train = self.train
        if isinstance(train, IterablePart):
            return train.dataset
        return train if isinstance(train, Stream) else TrainRows(train.dataset, train.indices.tolist())

    def sample(self, rows: int) -> Part:
        """Training rows to look at outside training, as in calibration. They are not transformed."""
        if isinstance(self.train, Stream):
            return draw_rows(self.train, rows, 0, "train")
        if isinstance(self.train, IterablePart):
            return _whole("training", self.train.first_rows(rows), self.train.collate)
        return dataclasses.replace(self.train, transform=None)

    def for_report(self, place: Callable[[Any], Any]) -> dict[str, Part]:
        """What `Task.report` takes."""
        parts = {"train": self.sample(DEFAULT_DRAWN_ROWS), **self.sets}
        if self.val_alias:
            parts[self.val_alias] = parts["val"]
        return {name: dataclasses.replace(part, place=place) for name, part in parts.items()}


@dataclass(frozen=True, eq=False)
class Data:
    """Everything that `Task.data` returned, split."""

    source: Rows | Stream
    sets: dict[str, Part]
    splits: Splits | None
    val_alias: str | None

    @cached_property
    def _unsplit(self) -> IterablePart | Stream:
        """The training data where there is no split. It is kept, so that an iterable is counted only once."""
        source = self.source
        return source if isinstance(source, Stream) else IterablePart(source.dataset, source.collate, source.transform)

    def training_rows(self, indices: np.ndarray) -> RowPart:
        """These rows of the dataset, with the transform and the weights that training applies."""
        rows = self.source
        assert isinstance(rows, Rows)
        weights = _sampling_weights(rows)
        if weights is not None and not weights[indices].any():
            raise SettingError(f"Rows.weights is 0 for all {len(indices)} training rows.")
        return RowPart(rows.dataset, indices, rows.collate, transform=rows.transform, weights=weights)

    def fold(self, index: int | None) -> Fold:
        """One fold; with None, all the rows that the folds share, and no validation."""
        if isinstance(self.source, Stream) or self.splits is None:
            return Fold(self._unsplit, self.sets, None, self.val_alias)
        rows = self.source
        train, val = self.splits.folds[-1 if index is None else index]
        if index is None:
            train = np.union1d(train, val)
            val = val[:0]
        held = {"val": val, "test": self.splits.test}
        units = self.splits.units
        cut = {name: RowPart(rows.dataset, part, rows.collate, units=units) for name, part in held.items() if len(part)}
        return Fold(self.training_rows(train), cut | self.sets, rows.groups, self.val_alias)


def load_data(task: Task, settings: FoldSettings) -> Data:
    """Call `task.data`, with the same randomness for every trial, and split and check what it returns."""
    seed_all(derive(settings.seed, Purpose.DRAW))
    source = task.data()
    if not isinstance(source, Rows | Stream):
        raise SettingError(f"{type(task).__name__}.data returned {type(source).__name__}. Return Rows or Stream.")
    named = _named_sets(source.val)
    alias = None
    if "val" not in named and getattr(source, "split", None) is None and settings.count == 1:
        alias = next(iter(named))
        named = {"val": named.pop(alias), **named}
    named = {"val": None, **named, "test": source.test}
    if isinstance(source, Stream):
        return Data(source, _stream_sets(source, named, settings), None, alias)
    if is_iterable(source.dataset):
        data = Data(source, _iterable_sets(source, named, settings), None, alias)
    else:
        data = Data(source, *_row_sets(source, named, settings), alias)
    _check_transform(source, data)
    if settings.check:
        _check_repeatable(source, data)
        _check_classes(task, source, data)
    return data


def _sampling_weights(rows: Rows) -> np.ndarray | None:
    """Return `Rows.weights` as an array, or refuse those that no draw can follow."""
    weights = row_values(rows, "weights")
    if weights is None:
        return None
    if weights.dtype.kind not in "biuf":
        raise SettingError(f"Rows.weights must be numbers, but has the type {weights.dtype}.")
    if len(wrong := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise SettingError(f"Rows.weights is {weights[wrong[0]]} for row {wrong[0]}. It must be finite, and 0 or more.")
    return weights.astype(np.float64)


def _check_transform(rows: Rows, data: Data) -> None:
    """Try the transform on a row. One that was written for the input alone fails on it, or drops the target."""
    if rows.transform is None:
        return
    way_out = "It gets a whole row and returns one, as in transform=lambda row: (augment(row[0]), row[1])."
    train = data.fold(0).train
    row = train.first_rows(1)[0] if isinstance(train, IterablePart) else own_copy(rows.dataset[0])
    try:
        changed = rows.transform(row)
    except Exception as error:
        raise SettingError(f"Rows.transform failed on row 0 ({type(error).__name__}: {error}). {way_out}") from error
    is_compound = [isinstance(one, tuple | list | Mapping) for one in (row, changed)]
    if changed is None or is_compound == [True, False]:
        raise SettingError(f"Rows.transform turned a {type(row).__name__} into {type(changed).__name__}. {way_out}")
    _refuse_unready_row(rows, data, changed)


def _refuse_unready_row(rows: Rows, data: Data, changed: Any) -> None:
    """Refuse a transform that rows need in order to form a batch, such as one from images to tensors."""
    collate = rows.collate or collate_rows
    try:
        collate([changed])
    except Exception:
        return  # that is not the transform's fault, and the first batch reports it
    try:
        next(data.fold(0).sample(1).batches(1))
    except Exception as error:
        raise SettingError(
            f"A row forms no batch without Rows.transform ({type(error).__name__}: {error}), but only training "
            "applies that.",
            way_out="Convert, resize and normalise in the dataset, and keep only the augmentation in the transform.",
        ) from error


def _check_repeatable(rows: Rows, data: Data) -> None:
    for name, part in data.fold(0).sets.items():
        if isinstance(part, RowPart) and not part.plain_tensors and not rows.noisy:
            refuse_random_rows(name, part.read, part.indices)


def _check_classes(task: Task, rows: Rows, data: Data) -> None:
    """Look for every class in the validation and test rows of each fold, wherever the labels are known."""
    if data.splits is None:
        return
    targets = class_labels(rows.dataset)
    labels = targets if rows.labels is None else row_values(rows, "labels")
    if labels is None:
        return
    own = {}
    if targets is not None and np.array_equal(labels, targets):
        own = {name: class_labels(part.dataset) for name, part in data.sets.items() if isinstance(part, RowPart)}
    for index, (train, val) in enumerate(data.splits.folds):
        in_fold = f" of fold {index}" if len(data.splits.folds) > 1 else ""
        held = {
            f"validation rows{in_fold}": own.get("val", labels[val]),
            "test rows": own.get("test", labels[data.splits.test]),
        }
        known = {where: found for where, found in held.items() if found is not None}
        refuse_absent_classes(task, labels[train], known, getattr(rows.dataset, "classes", None))


def _named_sets(val: Any) -> dict[str, Any]:
    if not isinstance(val, Mapping):
        return {"val": val}
    if taken := {"train", "test"} & set(val):
        raise SettingError(f"A validation set cannot be named {taken.pop()!r}.")
    return dict(val) or {"val": None}


def _whole(name: str, dataset: Any, collate: Any) -> RowPart:
    """All rows of a dataset. Refuses one whose rows cannot be read by their number, unless it is iterable."""
    kind = type(dataset).__name__
    if is_iterable(dataset):
        dataset = held_out_rows(name, dataset)
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise SettingError(f"The {name} data is a {kind}. Give a dataset with len and indexing, or an IterableDataset.")
    if not len(dataset):
        raise SettingError(f"The {name} data has no rows.")
    if hasattr(dataset, "keys") and 0 not in list(dataset.keys()):
        raise SettingError(
            f"The {name} data is a {kind}, which is indexed by name and not by row. Give a TensorDataset of its "
            "columns, or a list of rows."
        )
    return RowPart(dataset, np.arange(len(dataset)), collate)


def _row_sets(rows: Rows, named: dict[str, Any], settings: FoldSettings) -> tuple[dict[str, Part], Splits]:
    """The held-out sets that the task brings, and the split of its dataset into the others."""
    _whole("training", rows.dataset, None)
    shares = {}
    for name, default in (("val", DEFAULT_VAL_FRACTION), ("test", 0.0)):
        asked = getattr(settings, f"{name}_fraction")
        if named[name] is None or isinstance(named[name], int | float):
            own = named.pop(name)
            shares[name] = next(share for share in (asked, own, default) if share is not None)
            if not 0 <= shares[name] < 1:
                raise SettingError(f"Rows({name}={own}) must be a dataset, or a fraction below 1.")
        elif asked is not None or (name == "val" and settings.count > 1):
            key = "count" if asked is None else f"{name}_fraction"
            raise SettingError(f"folds.{key} would have no effect: the task brings its own {name} set.")
    if settings.split and not any(shares.values()) and settings.count == 1:
        raise SettingError("folds.split would have no effect: no rows are held out from the training data.")
    sets: dict[str, Part] = {name: _whole(name, dataset, rows.collate) for name, dataset in named.items()}
    own = [part.dataset for name, part in sets.items() if name in ("val", "test") and isinstance(part, RowPart)]
    copies = _copies(rows.dataset, own) if settings.copies == "together" else None
    return sets, split_rows(rows, settings, shares.get("val", 0.0), shares.get("test", 0.0), copies)


def _copies(dataset: Any, own_sets: list[Any]) -> np.ndarray | None:
    """The copies in the dataset and its held-out sets. A set of training rows alone is scored on purpose."""
    others = [one for one in own_sets if one is not dataset]
    copies = find_copies([dataset, *others])
    if copies is None:
        return None
    training, *held, _ = np.split(copies, np.cumsum([len(one) for one in (dataset, *others)]))
    return np.concatenate([training, *(numbers for numbers in held if not np.isin(numbers, training).all())])


def _iterable_sets(rows: Rows, named: dict[str, Any], settings: FoldSettings) -> dict[str, Part]:
    """The held-out sets that come with an iterable dataset. Refuses all that needs its rows by number."""
    cause = f"the training data ({type(rows.dataset).__name__}) is iterable, and its rows have no numbers"
    _refuse_splitting(settings, cause)
    for name in ("labels", "groups", "times", "split", "weights"):
        if getattr(rows, name) is not None:
            raise SettingError(f"Rows({name}=) cannot be used: {cause}.", way_out="Drop it, or give list(dataset).")
    sets: dict[str, RowPart] = {}
    for name, given in named.items():
        if not isinstance(given, int | float | None):
            sets[name] = _whole(name, given, rows.collate)
        elif given or (name == "val" and given is None):
            raise SettingError(
                f"No {name} rows can be split off: {cause}.",
                way_out=f"Give Rows({name}=) a dataset of other rows, or train on list(dataset).",
            )
    train = IterablePart(rows.dataset)
    if not train.first_rows(1):
        raise SettingError("The training data has no rows.")
    if settings.copies == "together":
        _refuse_held_copies(train, {name: sets[name] for name in ("val", "test") if name in sets})
    return dict(sets)


def _refuse_held_copies(train: IterablePart, sets: Mapping[str, RowPart]) -> None:
    """Refuse held-out rows that come up at the start of a pass, as after `shuffle().take()` and `shuffle().skip()`."""
    for epoch in range(2 if sets else 0):
        first = train.first_rows(COMPARED_ROWS, epoch)
        for name, part in sets.items():
            copies = find_copies([first, part.dataset])
            if copies is None:
                continue
            shared = np.intersect1d(copies[: len(first)], copies[len(first) :])
            if len(shared) > MOST_SHARED * min(len(first), len(part)):
                raise SettingError(
                    f"{len(shared)} of the first {len(first)} training rows of pass {epoch + 1} are also {name} rows, "
                    "which would be scored from memory.",
                    way_out="Hold them out before shuffling, as in dataset.take(n) and dataset.skip(n).shuffle(). "
                    "If equal rows are independent observations, set folds.copies=apart.",
                )


def _refuse_splitting(settings: FoldSettings, cause: str) -> None:
    for key in ("count", "split", "val_fraction", "test_fraction"):
        if getattr(settings, key) != FoldSettings.model_fields[key].default:
            raise SettingError(f"folds.{key} would have no effect: {cause}.")


def _stream_sets(stream: Stream, named: dict[str, Any], settings: FoldSettings) -> dict[str, Part]:
    """A stream's held-out sets: drawn from it, or the task's own."""
    _refuse_splitting(settings, "the task's data is a stream, with no rows to split")
    if stream.steps_per_epoch < 1:
        raise SettingError(f"Stream(steps_per_epoch={stream.steps_per_epoch}) must be at least 1.")
    if named["val"] is None:
        named["val"] = DEFAULT_DRAWN_ROWS
    return {
        name: draw_rows(stream, given, settings.seed, name) if isinstance(given, int) else _whole(name, given, None)
        for name, given in named.items()
        if given is not None and not (isinstance(given, int) and given == 0)
    }


def stream_layout(stream: Stream) -> Any:
    """Which items of the stream's batches have an entry for each row."""
    sizes = (4, 8)
    small, large = (stream.sample(size, generator(Purpose.DRAW)) for size in sizes)
    return row_layout(small, large, sizes)


def draw_rows(stream: Stream, rows: int, seed: int, name: str) -> DrawnPart:
    """Draw a set of rows. Sets of different names share none, whatever their seeds."""
    source = generator(seed, Purpose.DRAW, zlib.crc32(name.encode()))
    draws = [stream.sample(min(DRAW_SIZE, rows - done), source) for done in range(0, rows, DRAW_SIZE)]
    return DrawnPart(draws, rows, stream_layout(stream), origin=f"{name} {seed}")
