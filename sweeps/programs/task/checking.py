"""The job that every sweep starts with."""

import dataclasses
import hashlib
import io
from typing import Any

import numpy as np

from sweeps.programs.task.inputs import JobInputs
from sweeps.programs.task.jobs import CheckJob
from trainables.checks.preflight import preflight
from trainables.data.batches import tensors_in
from trainables.data.parts import Data, RowPart
from trainables.errors import SettingError
from trainables.models.weights import fingerprint
from trainables.pruning.pruner import Rehearsal, level_spec
from trainables.seeds import seed_all
from trainables.storage import Location

HASHED_ROWS = 64


def check(inputs: JobInputs, job: CheckJob) -> Any:
    """Try the storage, one batch of the baseline and, if the sweep will prune, its last cut."""
    path = Location(job.manifest)
    level = job.level
    if not path.exists() or path.read_json()["id"] != job.sweep_id:
        raise SettingError(
            f"A worker cannot see {job.manifest}. Set results= to a folder that all nodes share, or to s3://."
        )
    fold = inputs.data.fold(0)
    if "val" not in fold.sets and (level or inputs.objective.metric.startswith("val/")):
        need = "Pruning" if level else f"objective.metric={inputs.objective.metric}"
        raise SettingError(f"{need} needs a validation set. For a run without one, set objective.metric=train/loss.")
    found = preflight(inputs.spec(job.setup.train, job.seed), fold, inputs.ranks, inputs.callbacks.pulse)
    if level is not None:
        spec = level_spec(inputs.task, inputs.objective, level)
        preflight(spec, fold, inputs.ranks, inputs.callbacks.pulse, Rehearsal(spec, level, fold, inputs.ranks))
    return dataclasses.asdict(found) | {"rows": _rows_fingerprint(inputs.data), "splits": _splits_file(inputs.data)}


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
