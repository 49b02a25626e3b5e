"""The jobs that turn a chosen checkpoint into what the user takes away. The leading rank does them alone."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweeps.serving.model_interface import describe
from sweeps.worker.inputs import JobInputs
from trainables.csv_text import table_csv
from trainables.data.batches import map_leaves
from trainables.data.parts import Part
from trainables.pruning.export import exported_bytes
from trainables.pruning.measure import example_batch, latencies_ms, speed_up
from trainables.storage import Location, StorageError
from trainables.task import overrides
from trainables.training.evaluation import Evaluator
from trainables.training.precision import torch_flags
from trainables.training.ranks import Ranks
from trainables.training.rebuild import rebuild, whole_weights
from trainables.training.reports import make_report, save_report
from trainables.training.weights import Weights, decode_state, read_weights


def _open(inputs: JobInputs, train: dict[str, Any], file: str) -> tuple[Weights, Evaluator]:
    weights = dataclasses.replace(whole_weights(inputs.task, read_weights(Location(file)), file), masks={})
    alone = Ranks(device=inputs.ranks.device)
    model = rebuild(inputs.task, weights, file).to(alone.device)
    return weights, Evaluator(inputs.task, model, inputs.spec(train).train, alone, inputs.callbacks.pulse)


def _test_and_report(inputs: JobInputs, evaluator: Evaluator, fold: int, folder: Location) -> dict[str, Any]:
    """A fault in the task's own report must not cost the user the model."""
    data = inputs.data.fold(fold)
    found: dict[str, Any] = {"test": evaluator.metrics("test", data.sets["test"]) if "test" in data.sets else {}}
    try:
        return found | {"report": save_report(make_report(evaluator, data), folder / "report")}
    except StorageError:
        raise
    except Exception as error:
        warnings.warn(f"The task's report failed: {type(error).__name__}: {error}", stacklevel=1)
        return found | {"report": {}}


def _interface(inputs: JobInputs, folder: Location, weights: str) -> dict[str, Any]:
    return {"interface": describe(inputs.task, folder, weights, inputs.data.fold(0), inputs.callbacks.pulse)}


def export_best(inputs: JobInputs, train: dict[str, Any], folds: list[str], refit: str | None, folder: str) -> Any:
    """`folds` are the weight files of the trial's folds. With several, `refit` is the one trained on all rows."""
    if not inputs.ranks.leads:
        return None
    best = Location(folder)
    with torch_flags(inputs.spec(train).train, inputs.ranks.device):
        weights, evaluator = _open(inputs, train, folds[0])
        if refit is None:
            (best / "model.safetensors").write(weights.to_bytes())
            return _test_and_report(inputs, evaluator, 0, best) | _interface(inputs, best, "model.safetensors")
        # The report shows validation rows, which the refit has trained on, so it is made from the first fold.
        found = _test_and_report(inputs, evaluator, 0, best) | _export_folds(inputs, train, folds, best)
        weights, evaluator = _open(inputs, train, refit)
        (best / "model.safetensors").write(weights.to_bytes())
        found |= _interface(inputs, best, "model.safetensors")
        test = inputs.data.fold(None).sets.get("test")
        return found | {"test": evaluator.metrics("test", test) if test else {}}


def _columns(inputs: JobInputs, part: Part, predictions: Any, weights: Weights) -> dict[str, Any]:
    rows = np.arange(len(part)) if part.indices is None else part.indices
    return {"row": rows, **inputs.task.outputs(predictions, decode_state(weights.facts["state"]))}


def _export_folds(inputs: JobInputs, train: dict[str, Any], files: list[str], best: Location) -> dict[str, Any]:
    import pandas as pd

    for index, file in enumerate(files):
        (best / f"fold-{index}" / "model.safetensors").write(_open(inputs, train, file)[0].to_bytes())
    out_of_fold, tests = [], []
    try:
        for index, file in enumerate(files):
            weights, evaluator = _open(inputs, train, file)
            sets = inputs.data.fold(index).sets
            columns = _columns(inputs, sets["val"], evaluator.predictions(sets["val"])[0], weights)
            out_of_fold.append(pd.DataFrame(columns).assign(fold=index))
            tests += [evaluator.predictions(sets["test"])] if "test" in sets else []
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


def _average(predictions: list[Any]) -> Any:
    """The mean of numbers, and the majority of class indices."""
    if isinstance(predictions[0], dict):
        return {name: _average([one[name] for one in predictions]) for name in predictions[0]}
    stacked = torch.stack(predictions)
    return stacked.mean(dim=0) if stacked.is_floating_point() else stacked.mode(dim=0).values


def export_pruned(inputs: JobInputs, train: dict[str, Any], pruned: str, dense: str, folder: str) -> Any:
    if not inputs.ranks.leads:
        return None
    target, fold = Location(folder), inputs.data.fold(0)
    with torch_flags(inputs.spec(train).train, inputs.ranks.device):
        weights, evaluator = _open(inputs, train, pruned)
        reference = _open(inputs, train, dense)[1]
        if not weights.facts.get("cuts"):
            (target / "model.safetensors").write(weights.to_bytes())
        (target / "model.sparse.safetensors").write(weights.to_bytes(compact=True))
        batch = example_batch(evaluator, fold)
        dense_ms, pruned_ms = latencies_ms(evaluator, [reference.model, evaluator.model], batch, seconds=1.0)
        found = _test_and_report(inputs, evaluator, 0, target) | _interface(inputs, target, "model.sparse.safetensors")
        found["dense_test"] = reference.metrics("test", fold.sets["test"]) if "test" in fold.sets else {}
        try:
            on_cpu = map_leaves(batch, lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf)
            program = exported_bytes(inputs.task, evaluator.model.cpu(), on_cpu)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            warnings.warn(f"There is no model.pt2, as torch.export failed ({reason}). Use sweeps.load.", stacklevel=1)
        else:
            (target / "model.pt2").write(program)
    return found | {"latency_ms": pruned_ms, "dense_latency_ms": dense_ms, "speed_up": speed_up(dense_ms, pruned_ms)}
