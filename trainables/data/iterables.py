"""Training rows that can only be read in order: an `IterableDataset` of torch or of Hugging Face's `datasets`.

The global generators are seeded before each batch is read. So a pass gives the same rows in every process, and a
resumed run finds its place by reading the pass again up to there.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.utils.data import IterableDataset

from trainables.data.batches import own_copy
from trainables.errors import SettingError
from trainables.seeds import Purpose, derive, seed_all

MOST_COUNTED_ROWS = 1_000_000
MOST_HELD_OUT_ROWS = 100_000
"""Beyond these, data without a `len` is taken to be endless."""


def is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


class KeptRows(list[Any]):
    """Rows in memory. Each reading gives a new row, as the iterable did, so `collate` may change it."""

    def __getitem__(self, index: Any) -> Any:
        return own_copy(super().__getitem__(index))


@dataclass(frozen=True, eq=False)
class IterablePart:
    """An iterable dataset to train on, with what makes a training batch of its rows."""

    dataset: Any
    collate: Any = None
    transform: Callable[[Any], Any] | None = None

    @cached_property
    def has_length(self) -> bool:
        try:
            len(self.dataset)
        except (TypeError, NotImplementedError):  # a wrapper, such as `ChainDataset`, has one only if its parts do
            return False
        return True

    @cached_property
    def length(self) -> int:
        """The rows of one pass. Without a `len`, they are counted."""
        if self.has_length:
            return len(self.dataset)
        seed_all(derive(Purpose.DRAW))
        count = sum(1 for _ in itertools.islice(self._rows(0), MOST_COUNTED_ROWS + 1))
        if count > MOST_COUNTED_ROWS:
            raise SettingError(
                f"The training data has no len, and over {MOST_COUNTED_ROWS:,} rows, so an epoch has no known end.",
                way_out="Set train.steps instead of train.epochs, or give the dataset a __len__.",
            )
        return count

    def first_rows(self, count: int, epoch: int = 0) -> list[Any]:
        """Read the start of a pass."""
        seed_all(derive(Purpose.DRAW, epoch))
        return KeptRows(map(own_copy, itertools.islice(self._rows(epoch), count)))

    def read_pass(self, epoch: int, seed: int, size: int, min_rows: int) -> Iterator[list[Any]]:
        """Yield one pass, `size` rows at a time. A rest of fewer than `min_rows` joins the rows before it."""
        seed_all(derive(seed, Purpose.ORDER, epoch))
        rows = self._rows(epoch)
        waiting: list[Any] = []
        for index in itertools.count():
            seed_all(derive(seed, Purpose.DRAW, epoch, index))
            # A dataset may fill one buffer again for each row.
            waiting += map(own_copy, itertools.islice(rows, size + min_rows - len(waiting)))
            if len(waiting) < size + min_rows:
                break
            yield waiting[:size]
            waiting = waiting[size:]
        if not waiting:
            raise SettingError(
                f"The training data gave no row in pass {epoch + 1}.",
                way_out="Its __iter__ must start from the beginning each time that it is called.",
            )
        yield waiting

    def _rows(self, epoch: int) -> Iterator[Any]:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        return iter(self.dataset)


def held_out_rows(name: str, dataset: Any) -> list[Any]:
    """Read an iterable held-out set into memory, so that every model is scored on the same rows."""
    part = IterablePart(dataset)
    limit = len(dataset) if part.has_length else MOST_HELD_OUT_ROWS
    rows = part.first_rows(limit + 1)
    if len(rows) > limit:
        raise SettingError(
            f"The {name} data is iterable, and goes on beyond {limit:,} rows.",
            way_out="Give the rows to score, as in list(itertools.islice(dataset, 1000)).",
        )
    return rows
