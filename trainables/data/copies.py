"""Finding the rows of a dataset that are copies of each other.

Equal rows are not always copies: in a table of a few small categories, independent observations coincide. So the rows
that repeat are compared with the number that chance would give. A row's chance of repeating is estimated from how
many other rows share its first half, and how many its second.
"""

import dataclasses
import hashlib
import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from trainables.graphs import is_graph

FEWEST_DISTINCT_ROWS = 32
"""With fewer, the data is a table of counts, and holding out all copies of a row would hold out a whole case."""
SAMPLED_ROWS = 5000
SAMPLED_VALUES = 2**24
"""Rows that must be read one by one are sampled up to these limits. All are read only if the sample holds copies."""
NARROW_COLUMNS = 3
"""In a row this short, the first half is the input and the second is its target, so the two are never independent."""
SCREENED_COLUMNS = 32
CHUNK_VALUES = 2**20


def holds_plain_tensors(dataset: Any) -> bool:
    """Whether the dataset's rows are just slices of its `tensors`."""
    return type(dataset).__getitem__ is TensorDataset.__getitem__


def find_copies(datasets: Sequence[Any]) -> np.ndarray | None:
    """Number the rows of these datasets, end to end, so that copies share a number. None if there are no copies."""
    halves = _tensor_halves(datasets) if _have_one_layout(datasets) else _row_halves(datasets)
    if halves is None:
        return None
    _, first_rows, numbers, sizes = np.unique(halves.sum(1), return_index=True, return_inverse=True, return_counts=True)
    if len(sizes) < FEWEST_DISTINCT_ROWS:
        return None
    # One row that is far commoner than any other is a blank, such as an empty text or a day without sales.
    second, largest = np.sort(sizes)[-2:]
    is_blank = (sizes == largest) & (largest > max(5 * second, len(halves) / 50))
    if _repeat_by_chance(halves, first_rows[~is_blank], sizes[~is_blank]):
        return None
    return np.where(is_blank[numbers], np.arange(len(halves)), first_rows[numbers])


def _repeat_by_chance(halves: np.ndarray, first_rows: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether independent rows would repeat this much. `first_rows` and `sizes` describe each set of equal rows."""
    rows = len(halves)
    left, right = (_frequencies(half)[first_rows] for half in halves.T)
    expected_others = (left - sizes) * (right - sizes) / rows
    expected_rows = (sizes * -np.expm1(-expected_others)).sum()
    too_many = sizes[sizes > 1].sum() > 3 * expected_rows + 6 * np.sqrt(expected_rows)
    # Where chance alone makes many pairs, oversampling still shows as sets that are far too large.
    oversized = (sizes >= 5) & (sizes > 5 * left * right / rows)
    return not too_many and sizes[oversized].sum() < rows / 10


def _frequencies(values: np.ndarray) -> np.ndarray:
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[places]


def _have_one_layout(datasets: Sequence[Any]) -> bool:
    """Whether all are dense tensors with rows of the same shapes, which can be hashed many rows at a time."""
    if not all(map(holds_plain_tensors, datasets)):
        return False
    if any(tensor.layout != torch.strided or tensor.is_complex() for one in datasets for tensor in one.tensors):
        return False
    return len({tuple(tensor.shape[1:] for tensor in one.tensors) for one in datasets}) == 1


def _tensor_halves(datasets: Sequence[TensorDataset]) -> np.ndarray | None:
    """The hashes (rows, 2) of each row's two halves, or None if it is already plain that there are no copies."""
    chunks = [chunk for dataset in datasets for chunk in _chunks(dataset)]
    # A few columns rule out most rows, and only the others are hashed whole.
    screened = np.concatenate([_hashes(_side_by_side(chunk, SCREENED_COLUMNS)) for chunk in chunks])
    suspects = np.split(_frequencies(screened) > 1, np.cumsum([len(chunk[0]) for chunk in chunks])[:-1])
    suspected = (
        [tensor[torch.from_numpy(chosen)] for tensor in chunk] for chunk, chosen in zip(chunks, suspects, strict=True)
    )
    whole = np.concatenate([_hashes(_side_by_side(chunk)) for chunk in suspected])
    if len(np.unique(whole)) == len(whole):
        return None
    # Constant columns say nothing about chance, so the halves are those of the others.
    first = _side_by_side([tensor[:1] for tensor in chunks[0]])
    varying = np.any([(_side_by_side(chunk) != first).any(0) for chunk in chunks], axis=0)
    halves = np.concatenate([_halves(_side_by_side(chunk)[:, varying]) for chunk in chunks])
    return None if varying.sum() <= NARROW_COLUMNS and _inputs_recur(halves) else halves


def _inputs_recur(halves: np.ndarray) -> bool:
    """Whether most of the rows that repeat have a first half that also occurs with another second half."""
    sizes = _frequencies(halves.sum(1))
    return bool((_frequencies(halves[:, 0]) > sizes)[sizes > 1].mean() > 0.5)


def _chunks(dataset: TensorDataset) -> list[list[Tensor]]:
    width = sum(tensor[0].numel() for tensor in dataset.tensors)
    size = max(1, CHUNK_VALUES // max(1, width))
    return [[tensor[start : start + size] for tensor in dataset.tensors] for start in range(0, len(dataset), size)]


def _side_by_side(tensors: Sequence[Tensor], most_columns: int | None = None) -> np.ndarray:
    """The tensors as one matrix of words, with about `most_columns` of each."""
    parts = []
    for tensor in tensors:
        matrix = tensor.reshape(len(tensor), tensor.shape[1:].numel())
        step = 1 if most_columns is None else matrix.shape[1] // most_columns + 1
        parts.append(_tensor_words(matrix[:, ::step]))
    return np.concatenate(parts, axis=1)


def _row_halves(datasets: Sequence[Any]) -> np.ndarray | None:
    """Like `_tensor_halves`, for datasets that are read row by row. Every process samples the same rows."""
    starts = np.cumsum([0, *map(len, datasets)])
    halves = np.zeros((starts[-1], 2), np.uint64)

    def read(row: int) -> int:
        index = int(np.searchsorted(starts, row, side="right")) - 1
        words = words_of(datasets[index][int(row - starts[index])])
        halves[row] = _halves(words[None])
        return len(words)

    order = np.random.default_rng(0).permutation(len(halves))
    sampled = 0
    values = 0
    while sampled < min(len(order), SAMPLED_ROWS) and values < SAMPLED_VALUES:
        values += read(order[sampled])
        sampled += 1
    if len(np.unique(halves[order[:sampled]].sum(1))) == sampled:
        return None
    for row in np.sort(order[sampled:]):
        read(row)
    return halves


def _halves(words: np.ndarray) -> np.ndarray:
    middle = (words.shape[1] + 1) // 2
    return np.stack([_hashes(words[:, :middle]), _hashes(words[:, middle:], middle)], axis=1)


def _hashes(words: np.ndarray, first_column: int = 0) -> np.ndarray:
    """A hash of each row, mixed as in SplitMix64. The hashes of a row's parts add up to that of the row."""
    columns = np.arange(first_column + 1, first_column + 1 + words.shape[1], dtype=np.uint64)
    mixed = words + columns * np.uint64(0x9E3779B97F4A7C15)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed ^= mixed >> np.uint64(30)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed.sum(1)


def words_of(value: Any) -> np.ndarray:
    """The content of a row or a batch of any type, as 64-bit words: one for each number, text or other object."""
    if isinstance(value, Tensor):
        return _tensor_words(value).reshape(-1)
    if is_graph(value):
        return words_of(value.to_dict())
    if isinstance(value, Mapping):
        return words_of([value[key] for key in sorted(value, key=str)])
    if dataclasses.is_dataclass(type(value)):
        return words_of([getattr(value, field.name) for field in dataclasses.fields(value)])
    is_sequence = isinstance(value, tuple | list)
    if is_sequence and not all(isinstance(item, int | float) for item in value):
        return np.concatenate([words_of(item) for item in value])
    if is_sequence or isinstance(value, int | float) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array.astype(np.float64 if array.dtype.kind == "f" else np.int64).reshape(-1).view(np.uint64)
    return np.frombuffer(hashlib.blake2b(_pickled(value), digest_size=8).digest(), np.uint64)


def _tensor_words(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu().to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    wide = tensor.double() if tensor.is_floating_point() else tensor.long()
    return wide.contiguous().numpy().view(np.uint64)


class _ContentPickler(pickle.Pickler):
    """Pickles a tensor by its values. Torch's own way includes its address."""

    def persistent_id(self, obj: Any) -> str | None:
        return hashlib.blake2b(_tensor_words(obj).tobytes()).hexdigest() if isinstance(obj, Tensor) else None


def _pickled(value: Any) -> bytes:
    content = io.BytesIO()
    pickler = _ContentPickler(content)
    pickler.fast = True  # otherwise the bytes depend on which equal objects are one object
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError):
        # A local class cannot be pickled, but its attributes may be. Anything else counts by its type alone.
        attributes = getattr(value, "__dict__", {})
        plain = [one for one in attributes.values() if isinstance(one, Tensor | np.ndarray | int | float | str)]
        return type(value).__name__.encode() + words_of(plain).tobytes()
    return content.getvalue()
