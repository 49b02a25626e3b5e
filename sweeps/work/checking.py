"""The job that every sweep starts with."""

import dataclasses
import hashlib
import io
import tempfile
from typing import Any

import numpy as np

from sweeps.work.workpiece import Workpiece
from trainables.data.batches import tensors_in
from trainables.data.parts import Data, RowPart
from trainables.errors import SettingError
from trainables.pruning.levels import Level
from trainables.pruning.pruner import LevelPruner, level_spec
from trainables.seeds import seed_all
from trainables.storage import Location
from trainables.training.adapting import fresh_model
from trainables.training.precision import torch_flags
from trainables.training.preflight import preflight
from trainables.training.setup import fit_state
from trainables.training.weights import Weights, decode_state, fingerprint

HASHED_ROWS = 64


def check(piece: Workpiece, train: dict[str, Any], seed: int, marker: tuple[str, str], level: Level | None) -> Any:
    """Try the storage, one batch of the baseline and, if the sweep will prune, its last cut."""
    path, expected = Location(marker[0]), marker[1]
    if not path.exists() or path.read_json()["id"] != expected:
        raise SettingError(
            f"A worker cannot see {marker[0]}. Set results= to a folder that all nodes share, or to s3://."
        )
    fold = piece.data.fold(0)
    if "val" not in fold.sets and (level or piece.objective.metric.startswith("val/")):
        need = "Pruning" if level else f"objective.metric={piece.objective.metric}"
        raise SettingError(f"{need} needs a validation set. For a run without one, set objective.metric=train/loss.")
    found = preflight(piece.spec(train, seed), fold, piece.ranks, piece.watcher.pulse)
    if level is not None:
        _try_cut(piece, level)
    return dataclasses.asdict(found) | {"rows": _rows_fingerprint(piece.data), "splits": _splits_file(piece.data)}


def _try_cut(piece: Workpiece, level: Level) -> None:
    spec, fold = level_spec(piece.task, piece.objective, level), piece.data.fold(0)
    with torch_flags(spec.train, piece.ranks.device), tempfile.TemporaryDirectory() as nowhere:
        state = decode_state(fit_state(piece.task, fold))
        pruner = LevelPruner(spec, dataclasses.replace(level, gradual=None), fold, Location(nowhere), piece.ranks)
        pruner.cut_model(fresh_model(piece.task, state, spec.train, level.seed), Weights({}), state)


def _rows_fingerprint(data: Data) -> str | None:
    """Of the rows as loaded, which also covers data that no setting names. A stream is its code."""
    part = data.fold(None).train
    if not isinstance(part, RowPart):
        return None
    if not part.plain_tensors:
        part = dataclasses.replace(part, indices=part.indices[:: len(part) // HASHED_ROWS + 1])
    hasher = hashlib.sha256(repr((len(part.dataset), len(part))).encode())
    seed_all(0)
    for batch in part.batches(4096 if part.plain_tensors else 8):
        for tensor in tensors_in(batch):
            hasher.update(fingerprint({"": tensor.to_dense()}).encode())
    return hasher.hexdigest()[:16]


def _splits_file(data: Data) -> bytes | None:
    if data.splits is None:
        return None
    parts: dict[str, Any] = {"test": data.splits.test}
    for index, (train, val) in enumerate(data.splits.folds):
        parts |= {f"train_{index}": train, f"val_{index}": val}
    content = io.BytesIO()
    np.savez_compressed(content, **parts)
    return content.getvalue()
