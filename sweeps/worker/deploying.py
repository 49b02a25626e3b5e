"""The jobs of the deploy stage. The leading rank does them alone, on the CPU."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sweeps.worker.inputs import JobInputs
from trainables.errors import SettingError, import_extra
from trainables.export.candidates import FORMS, INPUTS, Exporter
from trainables.export.checking import brief
from trainables.export.running import latencies_ms, onnx_runtime
from trainables.export.settings import DeploySettings
from trainables.models.weights import decode_state, read_weights
from trainables.pruning.levels import Level
from trainables.pruning.pruner import Rehearsal, level_spec
from trainables.storage import Location, StorageError
from trainables.training.adapting import starting_model
from trainables.training.evaluation import Evaluator
from trainables.training.precision import HALF, torch_flags
from trainables.training.ranks import Ranks
from trainables.training.rebuild import rebuild, whole_weights
from trainables.training.settings import TrainSettings
from trainables.training.setup import fit_state

CPU = torch.device("cpu")


def deploy_step(inputs: JobInputs, step: str, train: dict[str, Any], deploy: DeploySettings, **arguments: Any) -> Any:
    if not inputs.ranks.leads:
        return None
    settings = inputs.spec(train).train
    precision = "fp32" if settings.precision in HALF else settings.precision
    settings = settings.model_copy(update={"precision": precision, "tf32": None})
    with torch_flags(settings, CPU):
        return STEPS[step](inputs, settings, deploy, **arguments)


def _exporter(
    inputs: JobInputs, settings: TrainSettings, deploy: DeploySettings, build: Callable[[], nn.Module]
) -> Exporter:
    evaluator = Evaluator(inputs.task, nn.Identity(), settings, Ranks(device=CPU), inputs.callbacks.pulse)
    return Exporter(evaluator, build, inputs.data.fold(0), inputs.objective.metric, deploy.threads)


def _trained(inputs: JobInputs, file: str) -> Callable[[], nn.Module]:
    weights = whole_weights(inputs.task, read_weights(Location(file)), file)
    return lambda: rebuild(inputs.task, weights, file)


def _check(inputs: JobInputs, settings: TrainSettings, deploy: DeploySettings, level: Level | None) -> Any:
    """Export the untrained baseline, and try on it the cut of `level`."""
    onnx_runtime()
    for module in ("onnx", "onnxscript"):
        import_extra(module, "deploy", "deploy")
    fold, metric = inputs.data.fold(0), inputs.objective.metric
    if "val" not in fold.sets or metric.partition("/")[0] not in {*fold.sets, fold.val_alias} - {"test"}:
        raise SettingError(f"deploy scores its files on validation rows, which objective.metric={metric} does not use.")
    state = decode_state(fit_state(inputs.task, fold))
    exporter = _exporter(inputs, settings, deploy, lambda: starting_model(inputs.task, state, settings, 0)[0].eval())
    with tempfile.TemporaryDirectory() as folder:
        form, no_onnx = exporter.write(Location(folder), deploy.batch_size)
    no_cut = None
    if level is not None:
        try:
            Rehearsal(level_spec(inputs.task, inputs.objective, level), level, fold, Ranks(device=CPU)).start(state)
        except SettingError as error:
            no_cut = str(error).partition(" Try pruning=")[0]
    return {"form": form, "no_onnx": no_onnx, "no_cut": no_cut}


def _export(
    inputs: JobInputs, settings: TrainSettings, deploy: DeploySettings, weights: str, folder: str, form: int
) -> Any:
    """Write a checkpoint's files and score them. `form` is the first one to try."""
    exporter, target = _exporter(inputs, settings, deploy, _trained(inputs, weights)), Location(folder)
    form, no_onnx = exporter.write(target, deploy.batch_size, form)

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
            no_int8 = brief(error)
    found = {"form": form, "precisions": files, "no_onnx": no_onnx, "no_int8": no_int8}
    return found | {"data_fields": getattr(inputs.task, "data_fields", None)}


def _time(inputs: JobInputs, settings: TrainSettings, deploy: DeploySettings, files: list[tuple[str, str]]) -> Any:
    """`files` holds the folder and the name of each."""
    return time_files([(Location(folder), name) for folder, name in files], deploy.threads, inputs.callbacks.pulse)


def time_files(
    files: list[tuple[Location, str]], threads: int, pulse: Callable[[], None] = lambda: None
) -> list[float]:
    torch.set_num_threads(threads)
    timed = []
    for folder, name in files:
        saved = read_weights(folder / INPUTS)
        timed.append((folder / name, {key: saved.tensors[key] for key in saved.facts["names"]}))
    return latencies_ms(timed, threads, pulse)


def _test(
    inputs: JobInputs, settings: TrainSettings, deploy: DeploySettings, weights: str, file: str, form: int
) -> float | None:
    exporter = _exporter(inputs, settings, deploy, _trained(inputs, weights))
    rows = exporter.fold.sets.get("test")
    return exporter.score(Location(file), FORMS[form], rows) if rows else None


STEPS: dict[str, Callable[..., Any]] = {"check": _check, "export": _export, "time": _time, "test": _test}
