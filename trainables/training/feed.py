"""The training batches of each update. They depend on the step, and on nothing that ran before it."""

import copy
import hashlib
import itertools
import math
import multiprocessing
import pickle
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from trainables.data.batches import slice_rows, tensors_in
from trainables.data.copies import words_of
from trainables.data.iterables import IterablePart
from trainables.data.parts import Fold, RowPart, stream_layout, training_batch
from trainables.errors import SettingError
from trainables.models.weights import fingerprint
from trainables.seeds import Purpose, derive, generator, seed_all
from trainables.task import Stream
from trainables.training.parallel import Ranks
from trainables.training.settings import TrainSettings

UNCOUNTED_EPOCH_STEPS = 100
"""What counts as an epoch of iterable data whose length nothing needs."""
AHEAD_BATCHES = 32
AHEAD_BYTES = 2**18
"""The most that is fetched at once. More would push the model out of the processor's cache."""


class Share(NamedTuple):
    """One rank's part of an update: its micro-batches, their sizes, and the rows of the whole update.

    Sharded ranks must all run as many micro-batches. One that has too few gets a stand-in, whose size is 0.
    """

    batches: list[Any]
    sizes: list[int]
    rows: int


class Read(NamedTuple):
    """The rows of an update, as an iterable dataset gave them."""

    step: int
    rows: list[Any]


class Feed(Dataset):
    """`feed[step]` is this rank's share of that update. `min_rows` is 2 for batch norm, which cannot see one row."""

    def __init__(self, fold: Fold, settings: TrainSettings, seed: int, rank: int, ranks: int, min_rows: int) -> None:
        self.source = fold.train
        self.settings = settings
        self.seed = seed
        self.rank = rank
        self.ranks = ranks
        self.min_rows = min_rows
        self._order: tuple[int, Tensor] | None = None
        if settings.batch_groups and fold.groups is None:
            raise SettingError("train.batch_groups needs the task's data to be Rows(..., groups=...).")
        if isinstance(self.source, Stream):
            self.layout = stream_layout(self.source)
        rows = _rows_per_pass(self.source, settings)
        self.is_endless = rows is None  # an epoch is then a number of updates, and not of rows
        if rows is None:
            self.steps_per_epoch = getattr(self.source, "steps_per_epoch", UNCOUNTED_EPOCH_STEPS)
            self.epoch_rows = self.steps_per_epoch * settings.batch_size
            return
        self.epoch_rows = rows
        self.steps_per_epoch = math.ceil(self.epoch_rows / settings.batch_size)
        if self.steps_per_epoch > 1 and 0 < self.epoch_rows % settings.batch_size < min_rows:
            self.steps_per_epoch -= 1  # the last row joins the batch before it
        self.groups = np.asarray(fold.groups).reshape(-1) if settings.batch_groups else None

    def examples(self, step: int) -> int:
        """Return the rows seen after this many updates."""
        epochs, within = divmod(step, self.steps_per_epoch)
        return epochs * self.epoch_rows + within * self.settings.batch_size

    def step_at(self, examples: int) -> int:
        """Return the first step by which this many rows have been seen."""
        epochs, within = divmod(examples, self.epoch_rows)
        return epochs * self.steps_per_epoch + min(math.ceil(within / self.settings.batch_size), self.steps_per_epoch)

    def __getitem__(self, step: int | Read) -> Share:
        if isinstance(step, Read):
            return self._share_of(step)
        if isinstance(self.source, IterablePart):
            return self._share_of(next(self._reads(self.source, step)))
        rows = self.examples(step + 1) - self.examples(step)
        spans, sizes = self._spans(rows)
        if isinstance(self.source, Stream) and self.source.split_draws and spans != [(0, rows)]:
            batches = [self._draw(self.source, stop - start, step, start) for start, stop in spans]
        elif isinstance(self.source, Stream):
            # Every rank draws the whole batch, so that the split cannot change what is drawn.
            whole = self._draw(self.source, rows, step)
            batches = [slice_rows(whole, self.layout, rows, start, stop) for start, stop in spans]
        else:
            if not self.source.plain_tensors:
                seed_all(derive(self.seed, Purpose.FETCH, step, self.rank))
            epoch, within = divmod(step, self.steps_per_epoch)
            order = self.order(epoch)
            first = within * self.settings.batch_size
            seed = derive(self.seed, Purpose.FETCH, step)
            batches = [self.source.fetch(order[first + start : first + stop], seed + start) for start, stop in spans]
        return Share(batches, sizes, rows)

    def _spans(self, rows: int) -> tuple[list[tuple[int, int]], list[int]]:
        """Return where this rank's micro-batches start and stop in an update of so many rows, and their sizes."""
        count = max(1, min(self.ranks * self.settings.accumulation, rows // self.min_rows))
        spans = [(rows * part // count, rows * (part + 1) // count) for part in range(self.rank, count, self.ranks)]
        sizes = [stop - start for start, stop in spans]
        if self.settings.shard and len(spans) < math.ceil(count / self.ranks):
            return [*spans, (0, rows // count)], [*sizes, 0]
        return spans, sizes

    def _share_of(self, read: Read) -> Share:
        """Keep this rank's part of the rows that every rank has read."""
        assert isinstance(self.source, IterablePart)
        seed_all(derive(self.seed, Purpose.FETCH, read.step, self.rank))
        spans, sizes = self._spans(len(read.rows))
        seed = derive(self.seed, Purpose.FETCH, read.step)
        batches = [training_batch(self.source, read.rows[start:stop], seed + start) for start, stop in spans]
        return Share(batches, sizes, len(read.rows))

    def _reads(self, source: IterablePart, start: int) -> Iterator[Read]:
        """Yield the rows of each update from `start` on. Earlier passes are skipped if their length is known."""
        first_epoch = 0 if self.is_endless else start // self.steps_per_epoch
        step = first_epoch * self.steps_per_epoch
        for epoch in itertools.count(first_epoch):
            count = 0
            for rows in source.read_pass(epoch, self.seed, self.settings.batch_size, self.min_rows):
                count += len(rows)
                if step >= start:
                    yield Read(step, rows)
                step += 1
                if not self.is_endless and count > self.epoch_rows:
                    break
            if not self.is_endless and count != self.epoch_rows:
                raise SettingError(
                    f"Pass {epoch + 1} over the training data gave {'more' if count > self.epoch_rows else 'fewer'} "
                    f"than the {self.epoch_rows} rows of an epoch.",
                    way_out="Correct its __len__. If the passes differ, drop it and set train.steps, not train.epochs.",
                )

    def _draw(self, stream: Stream, rows: int, *place: int) -> Any:
        seed_all(derive(self.seed, Purpose.DRAW, *place))
        return stream.sample(rows, generator(self.seed, Purpose.FETCH, *place))

    def order(self, epoch: int) -> Tensor:
        """Return the epoch's row numbers, in the order of training."""
        assert isinstance(self.source, RowPart)
        if self._order is None or self._order[0] != epoch:
            rng = np.random.default_rng(derive(self.seed, Purpose.ORDER, epoch))
            indices = self.source.indices
            if self.source.weights is None:
                order = indices[rng.permutation(len(indices))]
            else:
                weights = self.source.weights[indices]
                order = rng.choice(indices, len(indices), p=weights / weights.sum())
            if self.groups is not None:
                order = order[_by_group(self.groups[order], self.settings.batch_groups == "distinct", rng)]
            self._order = epoch, torch.from_numpy(order)
        return self._order[1]

    def shares(self, start: int, stop: int, ranks: Ranks) -> Generator[Share, None, None]:
        """Yield this rank's share of each update from `start` to `stop`."""
        if start < stop:
            self.refuse_repeated_draws(start, ranks)
        source = self.source
        steps: Iterable[int | Read] = range(start, stop)
        if isinstance(source, IterablePart):
            steps = itertools.islice(self._reads(source, start), stop - start)
        if self.settings.loader_workers:
            return (share for share in self._load_ahead(steps, self.settings.loader_workers, ranks))
        if self.ranks == self.settings.accumulation == 1 and isinstance(source, RowPart) and source.plain_tensors:
            return self._whole_batches(source, start, stop)
        return (self[step] for step in steps)

    def _load_ahead(self, steps: Iterable[int | Read], workers: int, ranks: Ranks) -> Iterator[Share]:
        """Start processes that load these steps, each taking one in turn. An iterable is still read in this one."""
        loader = partial(
            DataLoader,
            self,
            batch_size=None,
            sampler=steps,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=ranks.device.type == "cuda",
        )
        try:
            return iter(loader())
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            # Where processes start afresh, they get the data by pickle, which refuses lambdas and local classes.
            if "fork" not in multiprocessing.get_all_start_methods():
                raise SettingError(f"train.loader_workers needs data that can be pickled: {error}.") from None
            return iter(loader(multiprocessing_context="fork"))

    def refuse_repeated_draws(self, step: int, ranks: Ranks) -> None:
        """Refuse data with a generator of its own, if several processes are seen to draw the same from their copies."""
        source = self.source
        workers = self.settings.loader_workers
        key: int | Read = step
        if isinstance(source, IterablePart):
            key = next(self._reads(source, 0))
            _refuse_other_rows(key, ranks)
        if not self.settings.strict or (isinstance(source, RowPart) and source.plain_tensors):
            return
        # Ranks that each keep a part of one draw are meant to draw alike.
        ranks_should_differ = ranks.size > 1 and (not isinstance(source, Stream) or source.split_draws)
        if workers < 2 and not ranks_should_differ:
            return
        leader = copy.copy(self)
        leader.rank = 0
        draws = ranks.gather({_digest(leader[key]) for _ in range(2)})
        if all(len(own) == 1 for own in draws):  # the run's seed reaches all that is random
            return
        if ranks_should_differ and draws[0] & draws[1]:
            setting = f"workers={ranks.size}"
        elif workers > 1 and len(set(map(_digest, leader._load_ahead([key, key], 2, ranks)))) == 1:
            setting = f"train.loader_workers={workers}"
        else:
            return
        raise SettingError(
            f"The task's data keeps a random generator of its own, so with {setting} every process repeats the same "
            "draws.",
            way_out="Draw from the global generators of torch, numpy or random, or reseed yours for each row from "
            "np.random.randint(2**31).",
        )

    def _whole_batches(self, source: RowPart, start: int, stop: int) -> Generator[Share, None, None]:
        """Yield what `self[step]` gives where nothing is split, by a shorter path.

        Small batches are fetched several in a row, which is much quicker than one between two updates.
        """
        size = self.settings.batch_size
        steps = self.steps_per_epoch

        def share(step: int) -> Share:
            epoch, within = divmod(step, steps)
            first = within * size
            count = size if within < steps - 1 else self.epoch_rows - first
            return Share([source.fetch(self.order(epoch)[first : first + count])], [count], count)

        row_bytes = sum(math.prod(one.shape[1:]) * one.element_size() for one in source.dataset.tensors)
        ahead = min(max(AHEAD_BYTES // max(size * row_bytes, 1), 1), AHEAD_BATCHES)
        for first in range(start, stop, ahead):
            yield from list(map(share, range(first, min(first + ahead, stop))))


def _rows_per_pass(source: RowPart | IterablePart | Stream, settings: TrainSettings) -> int | None:
    """Return the rows of an epoch. An iterable without a `len` is counted only for a run that is given in epochs."""
    if isinstance(source, RowPart):
        return len(source)
    if isinstance(source, IterablePart) and (source.has_length or settings.epochs or not settings.steps):
        return source.length
    return None


def _refuse_other_rows(first: Read, ranks: Ranks) -> None:
    """Refuse iterable data that starts differently on each rank. Keeping a part of each would lose or repeat rows."""
    if ranks.size > 1 and len(set(ranks.gather(hashlib.sha256(words_of(first.rows).tobytes()).digest()))) > 1:
        raise SettingError(
            f"With workers={ranks.size}, the training data gives each worker other rows, but the loop splits them.",
            way_out="Let it yield all rows on every worker, and shuffle with a fixed seed or the global generators.",
        )


def _digest(share: Share) -> str:
    return fingerprint({str(place): one.to_dense() for place, one in enumerate(tensors_in(share.batches))})


def _unchanged(share: Any) -> Any:
    return share


def _by_group(groups: np.ndarray, distinct: bool, rng: np.random.Generator) -> np.ndarray:
    """Order rows group after group, at random; or, for `distinct`, one row of each group in turn."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    shuffled = rng.permutation(len(sizes))
    together = np.argsort(shuffled[group], kind="stable")
    if not distinct:
        return together
    turn = np.concatenate([np.arange(size) for size in sizes[np.argsort(shuffled)]])
    return together[np.argsort(turn, kind="stable")]
