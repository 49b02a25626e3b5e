"""The training batches of each update, as a function of the step alone."""

import copy
import math
import multiprocessing
import pickle
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from trainables.data.batches import slice_rows, tensors_in
from trainables.data.parts import Fold, RowPart, stream_layout
from trainables.errors import SettingError
from trainables.models.weights import fingerprint
from trainables.seeds import Purpose, derive, generator, seed_all
from trainables.task import Stream
from trainables.training.parallel import Ranks
from trainables.training.settings import TrainSettings


class Share(NamedTuple):
    """One rank's part of an update: its micro-batches, their sizes, and the rows of the whole update."""

    batches: list[Any]
    sizes: list[int]
    rows: int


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
            self.steps_per_epoch = self.source.steps_per_epoch
            self.epoch_rows = self.steps_per_epoch * settings.batch_size
            return
        self.epoch_rows = len(self.source)
        self.steps_per_epoch = math.ceil(self.epoch_rows / settings.batch_size)
        if self.steps_per_epoch > 1 and 0 < self.epoch_rows % settings.batch_size < min_rows:
            self.steps_per_epoch -= 1  # the last row joins the batch before it
        self.groups = np.asarray(fold.groups).reshape(-1)[self.source.indices] if settings.batch_groups else None

    def examples(self, step: int) -> int:
        """Return the rows seen after this many updates."""
        epochs, within = divmod(step, self.steps_per_epoch)
        return epochs * self.epoch_rows + within * self.settings.batch_size

    def step_at(self, examples: int) -> int:
        """Return the first step by which this many rows have been seen."""
        epochs, within = divmod(examples, self.epoch_rows)
        return epochs * self.steps_per_epoch + min(math.ceil(within / self.settings.batch_size), self.steps_per_epoch)

    def __getitem__(self, step: int) -> Share:
        rows = self.examples(step + 1) - self.examples(step)
        count = max(1, min(self.ranks * self.settings.accumulation, rows // self.min_rows))
        spans = [(rows * part // count, rows * (part + 1) // count) for part in range(self.rank, count, self.ranks)]
        if isinstance(self.source, Stream) and self.source.split_draws and count > 1:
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
            batches = [self.source.fetch(order[first + start : first + stop]) for start, stop in spans]
        return Share(batches, [stop - start for start, stop in spans], rows)

    def _draw(self, stream: Stream, rows: int, *place: int) -> Any:
        seed_all(derive(self.seed, Purpose.DRAW, *place))
        return stream.sample(rows, generator(self.seed, Purpose.FETCH, *place))

    def order(self, epoch: int) -> Tensor:
        """Return the epoch's row numbers, in the order of training."""
        assert not isinstance(self.source, Stream)
        if self._order is None or self._order[0] != epoch:
            rng = np.random.default_rng(derive(self.seed, Purpose.ORDER, epoch))
            order = rng.permutation(self.epoch_rows)
            if self.groups is not None:
                order = order[_by_group(self.groups[order], self.settings.batch_groups == "distinct", rng)]
            self._order = epoch, torch.from_numpy(self.source.indices[order])
        return self._order[1]

    def shares(self, start: int, stop: int, ranks: Ranks) -> Generator[Share, None, None]:
        """Yield this rank's share of each update from `start` to `stop`."""
        if start < stop:
            self.refuse_repeated_draws(start, ranks)
        source = self.source
        steps = range(start, stop)
        if self.settings.loader_workers:
            return (share for share in self._load_ahead(steps, self.settings.loader_workers, ranks))
        if self.ranks == self.settings.accumulation == 1 and isinstance(source, RowPart) and source.plain_tensors:
            return self._whole_batches(source, start, stop)
        return (self[step] for step in steps)

    def _load_ahead(self, steps: Sequence[int], workers: int, ranks: Ranks) -> Iterator[Share]:
        """Start processes that load these steps, each taking one in turn."""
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
        if not self.settings.strict or (isinstance(source, RowPart) and source.plain_tensors):
            return
        # Ranks that each keep a part of one draw are meant to draw alike.
        ranks_should_differ = ranks.size > 1 and (isinstance(source, RowPart) or source.split_draws)
        if workers < 2 and not ranks_should_differ:
            return
        leader = copy.copy(self)
        leader.rank = 0
        draws = ranks.gather({_digest(leader[step]) for _ in range(2)})
        if all(len(own) == 1 for own in draws):  # the run's seed reaches all that is random
            return
        if ranks_should_differ and draws[0] & draws[1]:
            setting = f"workers={ranks.size}"
        elif workers > 1 and len(set(map(_digest, leader._load_ahead([step, step], 2, ranks)))) == 1:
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
        """Yield what `self[step]` gives where nothing is split, by a shorter path."""
        size = self.settings.batch_size
        steps = self.steps_per_epoch
        for step in range(start, stop):
            epoch, within = divmod(step, steps)
            first = within * size
            count = size if within < steps - 1 else self.epoch_rows - first
            yield Share([source.fetch(self.order(epoch)[first : first + count])], [count], count)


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
