"""A task's data, loaded and cut into the parts that a run trains on and scores."""

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from trainables.data.batches import Placement, map_leaves, row_layout, slice_rows
from trainables.data.settings import FoldSettings
from trainables.data.splits import Splits, split_rows
from trainables.errors import SettingError
from trainables.seeds import Purpose, derive, generator, seed_all
from trainables.task import Rows, Stream, Task

DEFAULT_VAL_FRACTION = 0.2
DEFAULT_DRAWN_ROWS = 256
DRAW_SIZE = 64
"""A stream's validation rows are drawn this many at a time, whatever a trial's batch size."""


class TrainRows(Subset):
    """What `Task.prepare` gets."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor[self.indices] for tensor in self.dataset.tensors)  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False)
class RowPart:
    """Some rows of a dataset."""

    dataset: Any
    indices: np.ndarray
    collate: Any = None
    place: Callable[[Any], Any] = field(default_factory=Placement)

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def plain_tensors(self) -> bool:
        """Whether a batch is just an indexing of tensors, which is many times faster than collating rows."""
        return self.collate is None and type(self.dataset).__getitem__ is TensorDataset.__getitem__

    def fetch(self, rows: Tensor) -> Any:
        if self.plain_tensors:
            return [tensor.index_select(0, rows.to(tensor.device)) for tensor in self.dataset.tensors]
        if batched := getattr(self.dataset, "__getitems__", None):
            return (self.collate or default_collate)(batched(rows.tolist()))
        return (self.collate or default_collate)([self.dataset[row] for row in rows.tolist()])

    def spans(self, size: int) -> list[tuple[int, int]]:
        return [(start, min(start + size, len(self))) for start in range(0, len(self), size)]

    def batch(self, start: int, stop: int) -> Any:
        return self.place(self.fetch(torch.from_numpy(self.indices[start:stop])))

    def batches(self, size: int = DRAW_SIZE) -> Iterator[Any]:
        return (self.batch(*span) for span in self.spans(size))


@dataclass(frozen=True, eq=False)
class DrawnPart:
    """Rows drawn once from a stream."""

    draws: list[Any]
    rows: int
    layout: Any
    place: Callable[[Any], Any] = field(default_factory=Placement)
    indices: None = None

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

    train: RowPart | Stream
    sets: dict[str, Part]
    groups: Any = None
    val_alias: str | None = None

    @property
    def extras(self) -> list[str]:
        return [name for name in self.sets if name not in ("val", "test")]

    def for_prepare(self) -> Any:
        train = self.train
        return train if isinstance(train, Stream) else TrainRows(train.dataset, train.indices.tolist())

    def sample(self, rows: int) -> Part:
        """Training rows to look at, outside training."""
        return _draw(self.train, rows, 0, "train") if isinstance(self.train, Stream) else self.train

    def for_report(self, place: Callable[[Any], Any]) -> dict[str, Part]:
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

    def fold(self, index: int | None) -> Fold:
        """One fold; with None, all the rows that the folds share, and no validation."""
        if isinstance(self.source, Stream) or self.splits is None:
            assert isinstance(self.source, Stream)
            return Fold(self.source, self.sets, None, self.val_alias)
        rows = self.source
        train, val = self.splits.folds[-1 if index is None else index]
        if index is None:
            train, val = np.union1d(train, val), val[:0]
        held = {"val": val, "test": self.splits.test}
        cut = {name: RowPart(rows.dataset, part, rows.collate) for name, part in held.items() if len(part)}
        return Fold(RowPart(rows.dataset, train, rows.collate), cut | self.sets, rows.groups, self.val_alias)


def load_data(task: Task, settings: FoldSettings) -> Data:
    """Call `task.data`, with the same randomness for every trial, and split what it returns."""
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
    return Data(source, *_row_sets(source, named, settings), alias)


def _named_sets(val: Any) -> dict[str, Any]:
    if not isinstance(val, Mapping):
        return {"val": val}
    if taken := {"train", "test"} & set(val):
        raise SettingError(f"A validation set cannot be named {taken.pop()!r}.")
    return dict(val) or {"val": None}


def _whole(name: str, dataset: Any, collate: Any) -> RowPart:
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise SettingError(f"The {name} data is a {type(dataset).__name__}. Give a dataset, with len and indexing.")
    if not len(dataset):
        raise SettingError(f"The {name} data has no rows.")
    return RowPart(dataset, np.arange(len(dataset)), collate)


def _row_sets(rows: Rows, named: dict[str, Any], settings: FoldSettings) -> tuple[dict[str, Part], Splits]:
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
    return sets, split_rows(rows, settings, shares.get("val", 0.0), shares.get("test", 0.0))


def _stream_sets(stream: Stream, named: dict[str, Any], settings: FoldSettings) -> dict[str, Part]:
    for key in ("count", "split", "val_fraction", "test_fraction"):
        if getattr(settings, key) != FoldSettings.model_fields[key].default:
            raise SettingError(f"folds.{key} would have no effect: the task's data is a stream, with no rows to split.")
    if stream.steps_per_epoch < 1:
        raise SettingError(f"Stream(steps_per_epoch={stream.steps_per_epoch}) must be at least 1.")
    if named["val"] is None:
        named["val"] = DEFAULT_DRAWN_ROWS
    return {
        name: _draw(stream, given, settings.seed, name) if isinstance(given, int) else _whole(name, given, None)
        for name, given in named.items()
        if given is not None and not (isinstance(given, int) and given == 0)
    }


def stream_layout(stream: Stream) -> Any:
    sizes = (4, 8)
    small, large = (stream.sample(size, generator(Purpose.DRAW)) for size in sizes)
    return row_layout(small, large, sizes)


def _draw(stream: Stream, rows: int, seed: int, name: str) -> DrawnPart:
    source = generator(seed, Purpose.DRAW, zlib.crc32(name.encode()))
    draws = [stream.sample(min(DRAW_SIZE, rows - done), source) for done in range(0, rows, DRAW_SIZE)]
    return DrawnPart(draws, rows, stream_layout(stream))
