"""The jobs that turn a chosen checkpoint into what the user takes away. The leading rank does them alone."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeps.programs.task.inputs import JobInputs
from sweeps.programs.task.jobs import ExportJob, ExportPrunedJob, ScoreOnTestJob
from sweeps.programs.task.scoring import scoring_signature
from sweeps.serving.model_interface import describe
from trainables.checks.files import FileChecks, LeftOut, checked_rows
from trainables.csv_text import table_csv
from trainables.data.batches import Placement, map_leaves, tensors_in
from trainables.data.parts import Part
from trainables.export.adapters import export_adapter
from trainables.export.hf import export_pretrained, outermost
from trainables.export.pt2 import exported_bytes
from trainables.models.weights import Weights, decode_state, read_weights
from trainables.pruning.loader import export_loader
from trainables.pruning.measure import compare_latency, example_batch
from trainables.seeds import Purpose, derive, seed_all
from trainables.storage import Location, StorageError
from trainables.task import overrides
from trainables.training.adapting import rebuild, whole_weights
from trainables.training.checkpoints import Checkpoints
from trainables.training.comparison import Finding
from trainables.training.evaluation import Evaluator, make_level_report, make_report, predict_pair, save_report
from trainables.training.parallel import Ranks
from trainables.training.precision import torch_flags

MODEL = "model.safetensors"
SPARSE_MODEL = "model.sparse.safetensors"
PROGRAM = "model.pt2"
MOST_COLUMNS = 100_000


def open_checkpoint(inputs: JobInputs, train: dict[str, Any], file: str) -> tuple[Weights, Evaluator]:
    """Read a checkpoint as a whole model's weights, and build that model on this rank's device."""
    weights = dataclasses.replace(whole_weights(inputs.task, read_weights(Location(file)), file), masks={})
    alone = Ranks(device=inputs.ranks.device)
    model = rebuild(inputs.task, weights, file).to(alone.device)
    return weights, Evaluator(inputs.task, model, inputs.spec(train).train, alone, inputs.callbacks.pulse)


def _test_and_report(
    inputs: JobInputs,
    evaluator: Evaluator,
    fold: int,
    folder: Location,
    more: Callable[[], Mapping[str, Any]] = dict,
) -> dict[str, Any]:
    """Score the test set, and save the task's report with the items of `more`. A faulty report costs only itself."""
    data = inputs.data.fold(fold)
    found: dict[str, Any] = {"test": evaluator.metrics("test", data.sets["test"]) if "test" in data.sets else {}}
    try:
        return found | {"report": save_report({**make_report(evaluator, data), **more()}, folder / "report")}
    except StorageError:
        raise
    except Exception as error:
        warnings.warn(f"The task's report failed: {type(error).__name__}: {error}", stacklevel=1)
        return found | {"report": {}}


def _interface(inputs: JobInputs, folder: Location, weights: str) -> dict[str, Any]:
    return {"interface": describe(inputs.task, folder, weights, inputs.data.fold(0), inputs.callbacks.pulse)}


def _reported(file: str) -> dict[str, float]:
    """Return what the run measured for this checkpoint. Its result lies beside it."""
    location = Location(file)
    result = Checkpoints(location.parent).read_result()
    return result.metrics if result and result.weights == location.name else {}


def _checks(inputs: JobInputs, weights: Weights, evaluator: Evaluator, file: str, fold: int, title: str) -> FileChecks:
    """Prepare the checks of a checkpoint's files, with the settings that scored it. A level may have its own."""
    own = {"precision": weights.facts.get("precision"), "val_batch_size": weights.facts.get("validation_rows")}
    settings = evaluator.settings.model_copy(update={name: value for name, value in own.items() if value})
    rows = checked_rows(inputs.data.fold(fold))
    metric = inputs.objective.metric
    return FileChecks(dataclasses.replace(evaluator, settings=settings), rows, _reported(file), metric, title)


def export_best(inputs: JobInputs, job: ExportJob) -> Any:
    """Write a trial's model and its converted forms, check each file, and score the model on the test set."""
    if not inputs.ranks.leads:
        return None
    train = job.setup.train
    folds = job.folds
    best = Location(job.folder)
    file = job.refit or folds[0]
    with torch_flags(inputs.spec(train).train, inputs.ranks.device):
        weights, evaluator = open_checkpoint(inputs, train, file)
        weights.write(best / MODEL)
        checks = _checks(inputs, weights, evaluator, file, 0, Location(job.destination).name)
        checks.check_weights(best, MODEL)
        export_pretrained(checks, weights, best)
        export_adapter(checks, read_weights(Location(file)), best)
        found = _interface(inputs, best, MODEL) | {"checks": checks.as_json()}
        found["scoring"] = scoring_signature(evaluator, inputs.data.fold(0), inputs.objective.metric)
        if job.refit is None:
            return _test_and_report(inputs, evaluator, 0, best) | found
        test = inputs.data.fold(None).sets.get("test")
        found["test"] = evaluator.metrics("test", test) if test else {}
        if not folds:
            return found
        del weights, evaluator, checks
        for index, fold_file in enumerate(folds):
            found["checks"] |= _export_fold(inputs, train, fold_file, index, best)
        # The report shows validation rows, which the refit has trained on, so it is made from the first fold.
        first = _test_and_report(inputs, open_checkpoint(inputs, train, folds[0])[1], 0, best)
        return first | _export_fold_predictions(inputs, train, folds, best) | found


def score_on_test(inputs: JobInputs, job: ScoreOnTestJob) -> Any:
    """Return the test metrics of a checkpoint that is not exported."""
    if not inputs.ranks.leads:
        return None
    with torch_flags(inputs.spec(job.setup.train).train, inputs.ranks.device):
        test = inputs.data.fold(job.fold).sets.get("test")
        return open_checkpoint(inputs, job.setup.train, job.weights)[1].metrics("test", test) if test else {}


def _export_fold(inputs: JobInputs, train: dict[str, Any], file: str, index: int, best: Location) -> dict[str, Any]:
    """Write one fold's weights, and return their check."""
    weights, evaluator = open_checkpoint(inputs, train, file)
    name = f"fold-{index}/{MODEL}"
    weights.write(best / name)
    checks = _checks(inputs, weights, evaluator, file, index, "best")
    checks.check_weights(best, name)
    return checks.as_json()


def _columns(inputs: JobInputs, part: Part, predictions: Any, weights: Weights) -> dict[str, Any]:
    rows = np.arange(len(part)) if part.indices is None else part.indices
    return {"row": rows, **inputs.task.outputs(predictions, decode_state(weights.facts["state"]))}


def _export_fold_predictions(
    inputs: JobInputs, train: dict[str, Any], files: list[str], best: Location
) -> dict[str, Any]:
    """Write the out-of-fold predictions, and the folds' average on the test set, whose scores are returned."""
    import pandas as pd

    out_of_fold = []
    tests = []
    try:
        for index, file in enumerate(files):
            weights, evaluator = open_checkpoint(inputs, train, file)
            sets = inputs.data.fold(index).sets
            _refuse_token_logits(evaluator, sets["val"])
            columns = _columns(inputs, sets["val"], evaluator.predictions(sets["val"])[0], weights)
            out_of_fold.append(pd.DataFrame(columns).assign(fold=index))
            if "test" in sets:
                tests.append(evaluator.predictions(sets["test"]))
        (best / "out_of_fold.csv").write(table_csv(pd.concat(out_of_fold).sort_values("row").reset_index(drop=True)))
        if not tests:
            return {}
        mean = _average([predictions for predictions, _ in tests])
        (best / "test_predictions.csv").write(table_csv(_columns(inputs, sets["test"], mean, weights)))
        return {"test_of_fold_average": evaluator.scores(mean, tests[0][1]) if overrides(inputs.task, "score") else {}}
    except StorageError:
        raise
    except Exception as error:
        warnings.warn(f"The folds' predictions need the task's predict and outputs: {error}", stacklevel=1)
        return {}


def _refuse_token_logits(evaluator: Evaluator, rows: Part) -> None:
    """Raise for a language model's logits, which would take a column for each position and each word."""
    if outermost(evaluator.model) and not overrides(evaluator.task, "outputs"):
        with torch.no_grad():
            predictions = predict_pair(evaluator.task, evaluator.model, evaluator.place(rows.batch(0, 1)))[0]
        if (size := sum(tensor.numel() for tensor in tensors_in(predictions))) > MOST_COLUMNS:
            raise ValueError(f"a row's predictions would fill {size:,} columns.")


def _average(predictions: list[Any]) -> Any:
    """Return the mean of numbers, and the majority of class indices."""
    if isinstance(predictions[0], dict):
        return {name: _average([one[name] for one in predictions]) for name in predictions[0]}
    stacked = torch.stack(predictions)
    return stacked.mean(dim=0) if stacked.is_floating_point() else stacked.mode(dim=0).values


def export_pruned(inputs: JobInputs, job: ExportPrunedJob) -> Any:
    """Write a pruned model's files, check each, and compare the model with the dense one."""
    if not inputs.ranks.leads:
        return None
    train = job.setup.train
    target = Location(job.folder)
    fold = inputs.data.fold(job.fold)
    with torch_flags(inputs.spec(train).train, inputs.ranks.device):
        weights, evaluator = open_checkpoint(inputs, train, job.pruned)
        checks = _checks(inputs, weights, evaluator, job.pruned, job.fold, "pruned")
        write_pruned_weights(checks, weights, target)
        reference = open_checkpoint(inputs, train, job.dense)[1]
        batch = example_batch(evaluator, fold)
        latency = compare_latency(evaluator, reference.model, batch, seconds=1.0)

        # The report shows validation rows, so it is made from a model that has not trained on them.
        shown = evaluator if job.validated == job.pruned else open_checkpoint(inputs, train, job.validated)[1]
        models = ((sparsity, open_checkpoint(inputs, train, file)[1].model) for sparsity, file in job.levels)
        found = _test_and_report(inputs, shown, job.fold, target, lambda: make_level_report(shown, fold, models))
        test = fold.sets.get("test")
        if test and shown is not evaluator:
            found["test"] = evaluator.metrics("test", test)
        found["dense_test"] = reference.metrics("test", test) if test else {}
        found |= _interface(inputs, target, SPARSE_MODEL)
        found["scoring"] = scoring_signature(reference, inputs.data.fold(0), inputs.objective.metric)
        export_program(checks, batch, target)
        found["checks"] = checks.as_json()
    return found | latency


def write_pruned_weights(checks: FileChecks, weights: Weights, target: Location) -> None:
    """Write and check the weight files, `load.py` and `hf/`."""
    for name in [SPARSE_MODEL] if weights.facts.get("cuts") else [MODEL, SPARSE_MODEL]:
        weights.write(target / name, compact=name == SPARSE_MODEL)
        checks.check_weights(target, name)
    export_loader(checks, weights, target / SPARSE_MODEL)
    export_pretrained(checks, weights, target)


def export_program(checks: FileChecks, batch: Any, target: Location) -> None:
    """Write `model.pt2` if it gives the model's outputs on the validation batches. This moves the model to the CPU."""
    evaluator = checks.evaluator
    rows = dataclasses.replace(checks.rows, place=Placement(double=evaluator.place.double))
    spans = rows.spans(evaluator.settings.validation_rows)
    if evaluator.ranks.device.type != "cpu":  # the CPU could take as long as a hundred validations
        spans = sorted({spans[0], spans[-1]})

    def batches() -> Iterator[Any]:
        for start, stop in spans:
            evaluator.pulse()
            seed_all(derive(Purpose.EVALUATE, start))
            yield rows.batch(start, stop)

    on_cpu = map_leaves(batch, lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf)
    try:
        program = exported_bytes(evaluator.task, evaluator.model.cpu(), on_cpu, batches)
    except LeftOut as error:
        checks.leave_out(PROGRAM, PROGRAM, error)
        return
    (target / PROGRAM).write(program)
    checks.record(PROGRAM, Finding("same"))
