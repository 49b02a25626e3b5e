"""The jobs of the deploy stage. The leading rank does them alone, on the CPU."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sweeps.programs.task.inputs import JobInputs
from sweeps.programs.task.jobs import CandidatesJob, DeployCheckJob, DeployJob, ScoreFileJob, TimeFilesJob
from trainables.checks.files import LeftOut
from trainables.data.parts import Fold
from trainables.errors import SettingError, import_extra
from trainables.export.candidates import FORMS, Exporter, time_files
from trainables.export.onnx import onnx_runtime
from trainables.models.state import in_mode
from trainables.models.weights import decode_state, read_weights
from trainables.pruning.levels import Level
from trainables.pruning.pruner import Rehearsal, level_spec
from trainables.storage import Location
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
    """Export the untrained baseline, and try the levels' cuts on it."""
    onnx_runtime()
    for module in ("onnx", "onnxscript"):
        import_extra(module, "deploy", "deploy")
    fold = inputs.data.fold(job.fold)
    metric = inputs.objective.metric
    if "val" not in fold.sets or metric.partition("/")[0] not in {*fold.sets, fold.val_alias} - {"test"}:
        problem = f"deploy scores its files on validation rows, which objective.metric={metric} does not use."
        raise SettingError(problem, "objective.metric", "Rank on a val/ metric, or set deploy=none.")
    state = decode_state(fit_state(inputs.task, fold))
    exporter = _exporter(inputs, settings, job, lambda: in_mode(starting_model(inputs.task, state, settings, 0)[0]))
    with tempfile.TemporaryDirectory() as folder:
        form, no_onnx = exporter.write(Location(folder), job.deploy.batch_size)
    cuts = {level.cut.structure: _try_cut(inputs, level, fold, state) for level in job.levels if level.cut}
    return {"form": form, "no_onnx": no_onnx, "cuts": cuts}


def _try_cut(inputs: JobInputs, level: Level, fold: Fold, state: Any) -> dict[str, Any]:
    """Return the problem with a level's cut, or else the share that it removes and its number of steps."""
    rehearsal = Rehearsal(level_spec(inputs.task, inputs.objective, level), level, fold, Ranks(device=CPU))
    rehearsal.pulse = inputs.callbacks.pulse
    try:
        rehearsal.start(state)
    except SettingError as error:
        return {"problem": error.problem}
    return {"problem": None, "share": rehearsal.lost, "count": len(rehearsal.cuts)}


def _export(inputs: JobInputs, settings: TrainSettings, job: CandidatesJob) -> Any:
    """Write one of a checkpoint's files and score it. The one in full precision must have the checkpoint's score."""
    exporter = _exporter(inputs, settings, job, _trained(inputs, job.weights))
    target = Location(job.folder)
    found: dict[str, Any] = {
        "form": job.form,
        "no_onnx": None,
        "data_fields": getattr(inputs.task, "data_fields", None),
    }
    facts = {}
    if job.source is None:
        found["form"], found["no_onnx"] = exporter.write(target, job.deploy.batch_size, job.form, checked=exporter.rows)
    else:
        try:
            facts = exporter.write_quantised(Location(job.source), target, FORMS[job.form], job.precision)
        except LeftOut as reason:
            return found | {"precisions": {}, "left_out": str(reason)}
    form = FORMS[found["form"]]
    name = f"model.{form.suffix}"
    reading = exporter.reading(target / name, form)
    measured = {"name": name, "score": reading["score"], "reading": reading}
    return found | {"precisions": {job.precision if job.source else settings.precision: measured | facts}}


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
