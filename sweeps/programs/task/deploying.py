"""The jobs of the deploy stage. The leading rank does them alone, on the CPU."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sweeps.programs.task.inputs import JobInputs
from sweeps.programs.task.jobs import CandidatesJob, DeployCheckJob, DeployJob, ScoreFileJob, TimeFilesJob
from trainables.checks.files import brief
from trainables.errors import SettingError, import_extra
from trainables.export.candidates import FORMS, Exporter, time_files
from trainables.export.onnx import onnx_runtime
from trainables.models.weights import decode_state, read_weights
from trainables.pruning.pruner import Rehearsal, level_spec
from trainables.storage import Location, StorageError
from trainables.training.adapting import rebuild, starting_model, whole_weights
from trainables.training.evaluation import Evaluator
from trainables.training.parallel import Ranks
from trainables.training.precision import HALF, torch_flags
from trainables.training.settings import TrainSettings
from trainables.training.setup import fit_state

CPU = torch.device("cpu")


def deploy_step(inputs: JobInputs, job: DeployJob) -> Any:
    """Run one of the stage's jobs in full precision."""
    if not inputs.ranks.leads:
        return None
    settings = inputs.spec(job.setup.train).train
    precision = "fp32" if settings.precision in HALF else settings.precision
    settings = settings.model_copy(update={"precision": precision, "tf32": None})
    with torch_flags(settings, CPU):
        return STEPS[type(job)](inputs, settings, job)


def _exporter(inputs: JobInputs, settings: TrainSettings, job: DeployJob, build: Callable[[], nn.Module]) -> Exporter:
    evaluator = Evaluator(inputs.task, nn.Identity(), settings, Ranks(device=CPU), inputs.callbacks.pulse)
    return Exporter(evaluator, build, inputs.data.fold(job.fold), inputs.objective.metric, job.deploy.threads)


def _trained(inputs: JobInputs, file: str) -> Callable[[], nn.Module]:
    weights = whole_weights(inputs.task, read_weights(Location(file)), file)
    return lambda: rebuild(inputs.task, weights, file)


def _check(inputs: JobInputs, settings: TrainSettings, job: DeployCheckJob) -> Any:
    """Export the untrained baseline, and try the level's cut on it."""
    level = job.level
    onnx_runtime()
    for module in ("onnx", "onnxscript"):
        import_extra(module, "deploy", "deploy")
    fold = inputs.data.fold(job.fold)
    metric = inputs.objective.metric
    if "val" not in fold.sets or metric.partition("/")[0] not in {*fold.sets, fold.val_alias} - {"test"}:
        problem = f"deploy scores its files on validation rows, which objective.metric={metric} does not use."
        raise SettingError(problem, "objective.metric", "Rank on a val/ metric, or set deploy=none.")
    state = decode_state(fit_state(inputs.task, fold))
    exporter = _exporter(inputs, settings, job, lambda: starting_model(inputs.task, state, settings, 0)[0].eval())
    with tempfile.TemporaryDirectory() as folder:
        form, no_onnx = exporter.write(Location(folder), job.deploy.batch_size)
    no_cut = None
    if level is not None:
        try:
            Rehearsal(level_spec(inputs.task, inputs.objective, level), level, fold, Ranks(device=CPU)).start(state)
        except SettingError as error:
            no_cut = error.problem
    return {"form": form, "no_onnx": no_onnx, "no_cut": no_cut}


def _export(inputs: JobInputs, settings: TrainSettings, job: CandidatesJob) -> Any:
    """Write a checkpoint's files and score them. The one in full precision must have the checkpoint's score."""
    exporter = _exporter(inputs, settings, job, _trained(inputs, job.weights))
    target = Location(job.folder)
    form, no_onnx = exporter.write(target, job.deploy.batch_size, job.form, checked=exporter.rows)

    def measured(name: str) -> dict[str, Any]:
        return {"name": name, "score": exporter.score(target / name, FORMS[form], exporter.rows)}

    files: dict[str, dict[str, Any]] = {settings.precision: measured(f"model.{FORMS[form].suffix}")}
    no_int8 = None
    if FORMS[form].suffix == "onnx":
        try:
            exporter.write_int8(target, FORMS[form])
            files["int8"] = measured("int8.onnx")
        except StorageError:
            raise
        except Exception as error:
            (target / "int8.onnx").delete()
            no_int8 = brief(error)
    found = {"form": form, "precisions": files, "no_onnx": no_onnx, "no_int8": no_int8}
    return found | {"data_fields": getattr(inputs.task, "data_fields", None)}


def _time(inputs: JobInputs, settings: TrainSettings, job: TimeFilesJob) -> Any:
    files = [(Location(folder), name) for folder, name in job.files]
    return time_files(files, job.deploy.threads, inputs.callbacks.pulse)


def _test(inputs: JobInputs, settings: TrainSettings, job: ScoreFileJob) -> float | None:
    exporter = _exporter(inputs, settings, job, _trained(inputs, job.weights))
    rows = exporter.fold.sets.get("test")
    return exporter.score(Location(job.file), FORMS[job.form], rows) if rows else None


STEPS: dict[type[DeployJob], Callable[..., Any]] = {
    DeployCheckJob: _check,
    CandidatesJob: _export,
    TimeFilesJob: _time,
    ScoreFileJob: _test,
}
