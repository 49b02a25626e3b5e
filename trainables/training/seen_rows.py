"""Whether starting weights have trained on rows that are now held out, and would be scored on what they know.

Every weight file records a sample of its training rows: their numbers, with a short hash of each. A sweep from before
that has its split beside it. Other weights say nothing, and only their loss on the held-out rows can be seen.
"""

import contextlib
import dataclasses
import hashlib
import io
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from trainables.calling import TARGET_KEYS
from trainables.data.batches import Placement, map_leaves
from trainables.data.parts import Data, Fold, RowPart, some_rows
from trainables.errors import SettingError
from trainables.models.weights import decode_state, fingerprint, read_weights, weights_file
from trainables.seeds import Purpose, derive, seed_all
from trainables.storage import Location
from trainables.task import Rows
from trainables.training.adapting import fit_state, fresh_model, starting_model
from trainables.training.parallel import Ranks
from trainables.training.precision import autocast, torch_flags
from trainables.training.spec import RunSpec
from trainables.training.terms import read_terms, without_gradients

RECORDED_ROWS = 64
"""With a fifth of the rows held out, another split goes unnoticed about once in a million times."""
SEARCHED_ROWS = 512
"""Held-out rows in which the recorded ones are looked for, if the dataset has another order."""
SCORED_ROWS = 64
SOLVED_SHARE = 2 / 3
SOLVED_LOSS = 0.05
"""Weights know the rows by heart if `SOLVED_SHARE` of them have less than this share of a fresh model's loss."""
SWEEP_DEPTH = 4
"""How far below its sweep's folder a weight file may lie."""

Record = list[tuple[int, str]]
Finding = Literal["seen", "same split", "other rows", "unknown"]


def record_rows(fold: Fold) -> Record:
    """Return the number and the hash of some training rows, for a weight file. A stream has none."""
    if not isinstance(fold.train, RowPart):
        return []
    sample = some_rows(fold.train, RECORDED_ROWS).indices
    assert sample is not None
    return list(_hashes(fold.train, sample.tolist()).items())


def _hashes(part: RowPart, rows: Iterable[int]) -> dict[int, str]:
    """Hash each of these rows of the part's dataset, as a batch of its own."""
    found = {}
    for row in rows:
        seed_all(derive(Purpose.FETCH))
        leaves: list[Any] = []
        with contextlib.suppress(Exception):  # a collate function may drop the row, or need several
            map_leaves(dataclasses.replace(part, indices=np.array([row])).batch(0, 1), leaves.append)
        if content := "".join(map(_content, leaves)):
            found[row] = hashlib.sha256(content.encode()).hexdigest()[:8]
    return found


def _content(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return fingerprint({"": leaf.to_dense()})
    if isinstance(leaf, np.ndarray):
        return repr(leaf.tolist())
    return repr(leaf) if isinstance(leaf, str | bytes | int | float) else ""


def check_starting_weights(spec: RunSpec, data: Data, folds: Iterable[int], ranks: Ranks) -> None:
    """Refuse a `train.init_from` that has trained on these folds' held-out rows, or that knows them by heart.

    Weights that show neither are taken for a transfer from other data.
    """
    path = spec.train.init_from
    held = _rows_we_hold_out(data, folds)
    if path is None or held is None or spec.train.held_out_unseen:
        return
    finding = _look_up(Location(path), held)
    if finding == "seen":
        raise _refusal("train.init_from", path, "was trained on rows that are now held out")
    if finding == "unknown" and ranks.agree(_knows_by_heart(spec, data.fold(0), held, ranks)):
        raise _refusal("train.init_from", path, "already fits the held-out rows as if it was trained on them")


def check_checkpoint(spec: RunSpec, data: Data, folds: Iterable[int], path: str) -> None:
    """Refuse a `pruning.checkpoint`, which is a model of this very data, unless it was trained on this split."""
    held = _rows_we_hold_out(data, folds)
    if held is None or spec.train.held_out_unseen:
        return
    finding = _look_up(Location(path), held)
    if finding == "seen":
        raise _refusal("pruning.checkpoint", path, "was trained on rows that are now held out")
    if finding != "same split":
        raise _refusal("pruning.checkpoint", path, "may have seen the rows that are split off here to score it")


def has_trained_on(path: str, rows: RowPart) -> bool:
    """Whether these weights are known to have trained on some of these rows."""
    return _look_up(Location(path), rows) == "seen"


def _refusal(key: str, path: str, cause: str) -> SettingError:
    return SettingError(
        f"{key}={path} {cause}, so its scores would be too good.",
        way_out="Give the rows that it never saw as Rows(val=..., test=...), or use the folds.* of the sweep that "
        "trained it. If it was trained on other data, set train.held_out_unseen=true.",
    )


def _rows_we_hold_out(data: Data, folds: Iterable[int]) -> RowPart | None:
    """Return the validation and test rows that our split chose. The user answers for those that the task names."""
    rows = data.source
    if not isinstance(rows, Rows) or data.splits is None:
        return None
    held = np.unique(np.concatenate([data.splits.test, *(data.splits.folds[index][1] for index in folds)]))
    if data.splits.kind == "column":
        marks = np.asarray(rows.split).reshape(-1)[held]
        held = held[[str(mark).strip().lower().startswith("train") for mark in marks]]
    return RowPart(rows.dataset, held, rows.collate) if len(held) else None


def _look_up(location: Location, held: RowPart) -> Finding:
    """Compare the held-out rows with what is known of those that trained these weights."""
    file = weights_file(location)
    record = read_weights(file).facts.get("trained_rows")
    if record is not None:
        return _compare_record(dict(record), held)
    return _compare_split(file, held)


def _compare_record(recorded: dict[int, str], held: RowPart) -> Finding:
    """Look for the recorded rows at their old places, and then anywhere among the held-out ones."""
    in_place = _hashes(held, [row for row in recorded if row < len(held.dataset)])
    unmoved = [row for row, digest in in_place.items() if digest == recorded[row]]
    if len(unmoved) > len(in_place) / 2:
        return "seen" if np.isin(unmoved, held.indices).any() else "same split"
    digests = set(recorded.values())
    if len(digests) < len(recorded):  # rows that repeat within a sample also recur in other data
        return "other rows"
    searched = some_rows(held, SEARCHED_ROWS).indices
    assert searched is not None
    return "seen" if digests & set(_hashes(held, searched.tolist()).values()) else "other rows"


def _compare_split(file: Location, held: RowPart) -> Finding:
    """Compare row numbers with the split of the sweep that holds this file, if that had as many rows."""
    parts = file.uri.split("/")
    for depth in range(1, min(SWEEP_DEPTH + 1, len(parts))):
        splits = Location("/".join([*parts[:-depth], "splits.npz"]))
        if not splits.exists():
            continue
        saved = dict(np.load(io.BytesIO(splits.read())))
        if len(np.unique(np.concatenate(list(saved.values())))) != len(held.dataset):
            return "unknown"
        is_refitted = "train_1" in saved or "refit" in parts[-depth:]
        trained = [rows for name, rows in saved.items() if name == "train_0" or (is_refitted and name != "test")]
        return "seen" if np.isin(np.concatenate(trained), held.indices).any() else "same split"
    return "unknown"


def _knows_by_heart(spec: RunSpec, fold: Fold, held: RowPart, ranks: Ranks) -> bool:
    """Tell whether the starting weights have next to no loss on most held-out rows."""
    with torch_flags(spec.train, ranks.device):
        state = decode_state(fit_state(spec.task, fold))
        fresh = _row_losses(spec, fresh_model(spec.task, state, spec.train, spec.seed), held, ranks.device)
        model = starting_model(spec.task, state, spec.train, spec.seed)[0]
        start = _row_losses(spec, model, held, ranks.device)
        if not (fresh and start and _are_solved(list(start.values()), float(np.median(list(fresh.values()))))):
            return False
        swapped = _row_losses(spec, model, held, ranks.device, swaps_inputs=True)
    if not swapped:
        return True
    # Weights that only know the usual target do as well on another row's input. The unusual targets tell them apart.
    by_chance = float(np.mean(list(swapped.values())))
    return _are_solved([start[row] for row in swapped if row in start and swapped[row] >= by_chance], by_chance)


def _are_solved(losses: list[float], usual: float) -> bool:
    return bool(losses and usual > 0 and np.quantile(losses, SOLVED_SHARE) < SOLVED_LOSS * usual)


def _with_targets_of(batch: Any, other: Any) -> Any:
    """Return the batch with the other one's targets. Raises `ValueError` if they cannot be told from its inputs."""
    if isinstance(batch, Mapping) and (keys := batch.keys() & TARGET_KEYS):
        return {**batch, **{key: other[key] for key in keys}}
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return [batch[0], other[1]]
    raise ValueError("The batch has no targets of its own.")


def _row_losses(
    spec: RunSpec, model: nn.Module, held: RowPart, device: torch.device, swaps_inputs: bool = False
) -> dict[int, float]:
    """Return the loss of each of some held-out rows, where the task has one for a single row.

    With `swaps_inputs`, each row's target is scored on another row's input.
    """
    placed = dataclasses.replace(held, place=Placement(device, spec.train.precision == "fp64"))
    part = some_rows(placed, SCORED_ROWS)
    model.to(device).eval()
    order = np.random.default_rng(0).permutation(len(part)).tolist()
    partners = dict(zip(order, [*order[1:], order[0]], strict=True))

    def loss_of(row: int) -> float:
        seed_all(derive(Purpose.EVALUATE, row), device)
        batch = part.batch(row, row + 1)
        if swaps_inputs:
            batch = _with_targets_of(part.batch(partners[row], partners[row] + 1), batch)
        with autocast(spec.train, device):
            terms = read_terms(spec.task.loss(model, batch), device).values()
        return sum(one.value.item() / (1 if one.weight is None else one.weight.item()) for one in terms if one.added)

    losses = {}
    for row in range(len(part)):
        with contextlib.suppress(Exception):  # a fault that every batch has shows in the first update
            losses[row] = without_gradients(partial(loss_of, row))
    return losses
