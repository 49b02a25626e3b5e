"""Hashes of a task's data as loaded, which also cover data that no setting names."""

import dataclasses
import hashlib
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from trainables.data.batches import map_leaves, tensors_in
from trainables.data.parts import Data, Fold, Part, RowPart
from trainables.graphs import is_graph
from trainables.identity import SPLIT, WHOLE, RowHashes
from trainables.models.weights import fingerprint
from trainables.seeds import seed_all

SAMPLE_ROWS = 64
BATCH_ROWS = 64
READING_SECONDS = 1.0
"""Processor time for reading, beyond their samples, the datasets that are more than plain tensors."""
WAITING_FACTOR = 5
"""On a busy machine or a slow disk, that reading may take this many times as long by the clock."""


def rows_fingerprint(data: Data) -> RowHashes:
    """Hash the training rows, each other set and the split. `trainables.identity.changed_sets` compares two results."""
    found = fold_fingerprint(data.fold(None))
    if data.splits is not None:
        indices = [data.splits.test, *(rows for pair in data.splits.folds for rows in pair)]
        found[SPLIT] = [fingerprint({str(index): torch.tensor(rows).long() for index, rows in enumerate(indices)})]
    return found


def fold_fingerprint(fold: Fold) -> RowHashes:
    """Hash each set of a fold. The smaller ones come first, and leave the time that they do not need to the larger."""
    seed_all(0)
    train = fold.sample(SAMPLE_ROWS)
    parts = sorted({"train": train, **fold.sets}.items(), key=lambda item: len(item[1]))
    found: RowHashes = {}
    end = time.process_time() + READING_SECONDS
    for index, (name, part) in enumerate(parts):
        if isinstance(part, RowPart):
            found[name] = _hashes(part, (end - time.process_time()) / (len(parts) - index))
        else:
            found[name] = _total(part)
    if isinstance(fold.train, RowPart) and fold.train.weights is not None:
        found["its weights"] = [fingerprint({"": torch.tensor(fold.train.weights).float()})]
    return found


def _hashes(part: RowPart, seconds: float) -> list[str]:
    """The hash of a sample, and then those of ever more rows, until all are read or the time is spent."""
    if part.plain_tensors:
        return [_tensors_hash(part, 4096)]
    sample = dataclasses.replace(part, indices=part.indices[:: len(part) // SAMPLE_ROWS + 1])
    hashes = [_tensors_hash(sample, 8)]
    if not _is_repeatable(sample):
        return [f"{len(part)} rows"]

    processor_end = time.process_time() + seconds
    clock_end = time.monotonic() + seconds * WAITING_FACTOR
    shuffled = dataclasses.replace(part, indices=np.random.default_rng(0).permutation(part.indices))
    hasher = hashlib.sha256()
    next_hash = 0.0
    seed_all(0)
    for start, stop in shuffled.spans(BATCH_ROWS):
        hasher.update(_content(shuffled, start, stop))
        if stop >= min(next_hash, len(part)):
            hashes.append(hasher.hexdigest()[:16])
            next_hash = 1.5 * stop
        if stop < len(part) and (time.process_time() > processor_end or time.monotonic() > clock_end):
            return hashes
    return [*hashes, WHOLE]


def _tensors_hash(part: RowPart, batch_rows: int) -> str:
    """Stored sweeps hold this hash of their training rows, so it must not change."""
    hasher = hashlib.sha256(repr((len(part.dataset), len(part))).encode())
    seed_all(0)
    for span in part.spans(batch_rows):
        for tensor in tensors_in([batch for batch in _batches(part, *span) if not is_graph(batch)]):
            hasher.update(fingerprint({"": tensor.to_dense()}).encode())
    return hasher.hexdigest()[:16]


def _is_repeatable(part: RowPart) -> bool:
    """False if rows are augmented by a generator of their own, which no seed of ours reaches."""
    readings = []
    for _ in range(2):
        seed_all(0)
        readings.append(_content(part, 0, min(8, len(part))))
    return readings[0] == readings[1]


def _content(part: RowPart, start: int, stop: int) -> bytes:
    """What some rows hold: tensors, arrays, numbers and text."""
    leaves: list[Any] = []
    map_leaves(list(_batches(part, start, stop)), leaves.append)
    return repr([_described(leaf) for leaf in leaves]).encode()


def _described(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return fingerprint({"": leaf.to_dense()})
    if isinstance(leaf, str) and os.path.isabs(leaf):
        return os.path.basename(leaf)  # the data's folder may move
    if isinstance(leaf, str | bytes | int | float | np.generic):
        return leaf
    if hasattr(leaf, "__array_interface__"):  # an array, or an image
        array = np.asarray(leaf)
        return list(map(_described, array.flat)) if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()
    return None


def _batches(part: RowPart, start: int, stop: int) -> Iterator[Any]:
    """Some rows as one batch or, if they differ in size and so train one at a time, as a batch each."""
    try:
        yield part.batch(start, stop)
    except (RuntimeError, ValueError, AssertionError):
        yield from (part.batch(row, row + 1) for row in range(start, stop))


def _total(part: Part) -> float:
    """A weighted sum of a stream's draws. Unlike a hash, it can allow for another processor's rounding."""
    generator = torch.Generator().manual_seed(0)
    total = 0.0
    for batch in part.batches():
        for tensor in tensors_in(batch):
            sizes = tensor.detach().cpu().to_dense().flatten().to(torch.complex128).abs().nan_to_num(0.0, 0.0)
            weights = torch.rand(len(sizes), generator=generator, dtype=torch.float64)
            total += float(sizes.log1p() @ weights)
    return total
