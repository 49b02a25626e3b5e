"""The job that every sweep starts with."""

import dataclasses
import io
from typing import Any

import numpy as np

from sweeps.config.tasks import build_task
from sweeps.programs.task.inputs import JobInputs
from sweeps.programs.task.jobs import CheckJob
from trainables.checks.check_task import data_key
from trainables.checks.loss_settings import check_loss_settings
from trainables.checks.preflight import preflight
from trainables.data.parts import Data, Fold, load_data
from trainables.errors import SettingError
from trainables.pruning.pruner import Rehearsal, level_spec
from trainables.row_fingerprints import rows_fingerprint
from trainables.storage import Location
from trainables.task import Task
from trainables.training.seen_rows import check_checkpoint, check_starting_weights
from trainables.training.spec import RunSpec


def check(inputs: JobInputs, job: CheckJob) -> Any:
    """Try the storage, one batch of the baseline and, if the sweep will prune, its last cut."""
    manifest = Location(job.manifest)
    if not manifest.exists() or manifest.read_json()["id"] != job.sweep_id:
        raise SettingError(
            f"A worker cannot see {job.manifest}. Set results= to a folder that all nodes share, or to s3://."
        )
    fold = inputs.data.fold(0)
    level = job.level
    if "val" not in fold.sets and (level or inputs.objective.metric.startswith("val/")):
        need = "Pruning" if level else f"objective.metric={inputs.objective.metric}"
        raise SettingError(f"{need} needs a validation set. For a run without one, set objective.metric=train/loss.")
    spec = inputs.spec(job.setup.train, job.seed)
    found = preflight(spec, fold, inputs.ranks, inputs.callbacks.pulse)
    _check_held_out_rows(inputs, job)
    if spec.train.strict and not job.checkpoint:
        _check_searched_settings(inputs, job, spec)
    if level is not None:
        of_level = level_spec(inputs.task, inputs.objective, level)
        preflight(of_level, fold, inputs.ranks, inputs.callbacks.pulse, Rehearsal(of_level, level, fold, inputs.ranks))
    return dataclasses.asdict(found) | {"rows": rows_fingerprint(inputs.data), "splits": _splits_file(inputs.data)}


def _check_held_out_rows(inputs: JobInputs, job: CheckJob) -> None:
    """Refuse starting weights that have seen the rows which any fold holds out."""
    folds = range(job.setup.folds.count)
    for start in dict.fromkeys([job.setup.train.get("init_from"), *job.starts]):
        spec = inputs.spec(job.setup.train | {"init_from": start}, job.seed)
        check_starting_weights(spec, inputs.data, folds, inputs.ranks)
        inputs.callbacks.pulse()
    if job.checkpoint:
        check_checkpoint(inputs.spec(job.setup.train), inputs.data, folds, job.checkpoint)


def _check_searched_settings(inputs: JobInputs, job: CheckJob, spec: RunSpec) -> None:
    """Refuse a searched task setting that changes a loss by which trials are ranked."""

    def fold_of(task: Task) -> Fold:
        is_loaded = data_key(task) == data_key(inputs.task)
        return (inputs.data if is_loaded else load_data(task, job.setup.folds)).fold(0)

    alternatives = {key: build_task(type(inputs.task), values) for key, values in job.alternatives.items()}
    metrics = job.metrics or [inputs.objective.metric]
    fold = inputs.data.fold(0)
    check_loss_settings(spec, fold, metrics, alternatives, fold_of, inputs.ranks.device, inputs.callbacks.pulse)


def _splits_file(data: Data) -> bytes | None:
    """Return the content of `splits.npz`. A stream has none."""
    if data.splits is None:
        return None
    parts: dict[str, Any] = {"test": data.splits.test}
    for index, (train, val) in enumerate(data.splits.folds):
        parts |= {f"train_{index}": train, f"val_{index}": val}
    content = io.BytesIO()
    np.savez_compressed(content, **parts)
    return content.getvalue()
