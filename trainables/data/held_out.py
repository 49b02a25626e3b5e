"""Checks that a score on held-out rows means what it says: the rows stay the same, and no class is missing."""

import contextlib
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from trainables.calling import TARGET_KEYS
from trainables.data.batches import map_leaves
from trainables.data.copies import holds_plain_tensors, words_of
from trainables.errors import SettingError
from trainables.seeds import generator_states, seed_all
from trainables.task import Task, overrides

BATCH_ROWS = 8
READ_ROWS = 512
"""Each is read twice, which finds a change that is made to one row in a hundred."""
READ_SECONDS = 0.3
"""Slow rows get this long, unless reading them draws random numbers."""
MOST_FLOAT_CLASSES = 20
PROBED_CLASSES = 200


def refuse_random_rows(name: str, read: Callable[[np.ndarray], Any], indices: np.ndarray) -> None:
    """Refuse a held-out set that `has_random_rows`."""
    if has_random_rows(read, indices):
        raise _random_rows_error(name)


def has_random_rows(read: Callable[[np.ndarray], Any], indices: np.ndarray) -> bool:
    """Read batches of these rows twice, and tell whether they differ.

    Masking tokens is let through. It changes only whole numbers, the targets among them, so it poses the question
    and does not distort the row. Evaluation seeds it alike for every model.
    """
    try:
        return _reads_differently(read, indices, min(BATCH_ROWS, len(indices)))
    except (RuntimeError, ValueError, AssertionError):  # rows that differ in size train one at a time
        return _reads_differently(read, indices, 1)


def _reads_differently(read: Callable[[np.ndarray], Any], indices: np.ndarray, size: int) -> bool:
    """Whether batches of this size change between two readings, other than by masking."""
    rows = np.resize(np.random.default_rng(0).permutation(indices), READ_ROWS)
    cpu = torch.device("cpu")
    started = time.monotonic()
    seconds = READ_SECONDS
    tokens_changed = False
    for start in range(0, READ_ROWS, size):
        chosen = rows[start : start + size]
        seed_all(start, cpu)
        before = generator_states(cpu)
        first = _Reading(read(chosen))
        if generator_states(cpu) != before:
            seconds = 10 * READ_SECONDS
        second = _Reading(read(chosen))
        if first.content != second.content:
            seed_all(start, cpu)
            if first.measurements != second.measurements or _Reading(read(chosen)).content != first.content:
                return True
            if first.targets != second.targets:
                return False
            tokens_changed = True
        if start and time.monotonic() - started > seconds:
            break
    return tokens_changed


class _Reading:
    """A batch's bytes at the moment of reading: all of them, those that are no tokens, and those of its targets."""

    def __init__(self, batch: Any) -> None:
        self.content = words_of(batch).tobytes()
        self.measurements = words_of(map_leaves(batch, _unless_tokens)).tobytes()
        targets = []
        if isinstance(batch, Mapping):
            targets = [batch[key] for key in TARGET_KEYS if key in batch]
        elif isinstance(batch, tuple | list):
            targets = [batch[-1]]
        self.targets = words_of(targets).tobytes()


def _unless_tokens(leaf: Any) -> Any:
    is_tokens = isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.int64, torch.int32, torch.bool)
    return 0 if is_tokens else leaf


def _random_rows_error(name: str) -> SettingError:
    return SettingError(
        f"The {name} rows are random: reading them twice, through the dataset and its collate, gave other values. "
        "A score on augmented rows is not the model's score. Let the dataset return clean rows, and give the "
        "augmentation as Rows(transform=), a function of one row that only training applies. If the noise is part of "
        "what is scored, as in denoising, say Rows(noisy=True) and draw it from torch's, numpy's or random's own seed."
    )


def class_labels(dataset: Any) -> np.ndarray | None:
    """The targets of a `TensorDataset`, if they are one whole number for each row."""
    if not holds_plain_tensors(dataset) or len(dataset.tensors) < 2:
        return None
    targets = dataset.tensors[-1]
    if targets.ndim != 1 or targets.is_floating_point() or targets.is_complex():
        return None
    return targets.cpu().numpy()


def refuse_absent_classes(task: Task, train: np.ndarray, held: Mapping[str, np.ndarray], names: Any = None) -> None:
    """Refuse a held-out set that lacks a class of the training labels, where that makes a score wrong.

    That is so if only one class is left, or if the task has a score that weighs classes, as balanced accuracy and
    AUROC do. `held` maps a set's description to its labels. `names` may hold each class number's name.
    """
    classes = np.unique(train)
    if classes.dtype.kind == "f" and len(classes) > MOST_FLOAT_CLASSES:
        return
    for where, labels in held.items():
        is_present = np.isin(classes, labels)
        # With no class in common, the task is about unseen classes.
        if is_present.all() or not is_present.any():
            continue
        one_is_left = len(np.unique(labels)) == 1 and len(labels) > 1
        if (one_is_left and _scores_classes(task, len(classes))) or _weighs_classes(task, len(classes)):
            absent = classes[~is_present]
            shown = ", ".join(repr(_class_name(label, names)) for label in absent[:5].tolist())
            more = f" and {len(absent) - 5} more" if len(absent) > 5 else ""
            raise SettingError(
                f"The {where} hold no row of class {shown}{more}, so their scores would leave it out. Training has "
                f"{np.isin(train, absent).sum()} such row(s). Hold out more (folds.val_fraction, folds.test_fraction), "
                "use fewer folds or another folds.split, or merge or drop the class. To score only the classes that "
                "are there, set folds.check=false."
            )


def _class_name(label: Any, names: Any) -> Any:
    is_named = isinstance(names, list | tuple) and isinstance(label, int) and 0 <= label < len(names)
    return names[label] if is_named else label


def _scores_classes(task: Task, classes: int) -> bool:
    """Whether the labels are what the task scores, and not just bins to stratify by. Two classes may share a logit."""
    if classes == 2:
        return overrides(task, "score")
    targets = torch.arange(min(classes, PROBED_CLASSES)).repeat(2)
    return bool(_scores(task, torch.zeros(len(targets), classes), targets))


def _weighs_classes(task: Task, classes: int) -> bool:
    """Whether the task's score, tried on made-up logits, minds a mistake in a rare class more than in a common one."""
    targets = torch.cat([torch.zeros(2, dtype=torch.long), torch.arange(1, min(classes, PROBED_CLASSES)).repeat(12)])

    def with_mistake(row: int) -> dict[str, float]:
        guesses = targets.clone()
        guesses[row] = (guesses[row] + 1) % classes
        ranks = (torch.arange(classes) - guesses[:, None]) % classes  # (rows, classes), 0 for the guess
        return _scores(task, 5 * (ranks == 0) - ranks / classes, targets)

    in_rare = with_mistake(0)
    in_common = with_mistake(2)
    return any(abs(value - in_common.get(key, value)) > 1e-4 * abs(value) + 1e-6 for key, value in in_rare.items())


def _scores(task: Task, logits: torch.Tensor, targets: torch.Tensor) -> dict[str, float]:
    """Empty if the score cannot take these, as that of a regression cannot."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        scores = task.score(logits.clone(), targets.clone())
        named = scores if isinstance(scores, Mapping) else {"score": scores}
        return {key: float(value) for key, value in named.items()}
    return {}
