"""What an exported model takes and returns. This is found out in the slot, where the task and its data are loaded."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sweeps.serving.batch_layout import assembler, flatten
from sweeps.serving.model_code import PLATFORM, requirements, task_sources
from sweeps.serving.predictor import COLUMN_KINDS, Predictor, named_arrays
from trainables.data.batches import map_leaves
from trainables.data.parts import Fold
from trainables.storage import Location, StorageError
from trainables.task import Task, overrides

ROWS = 7
"""Few, and unlikely to be the length of another axis."""
MLFLOW_TYPES = {"float32": "float", "float64": "double", "int32": "integer", "int64": "long", "bool": "boolean"}
Arrays = dict[str, np.ndarray]


def describe(task: Task, folder: Location, weights: str, fold: Fold, pulse: Callable[[], None]) -> dict[str, Any]:
    """Describe what the model in the folder takes and returns, and save the task's code beside it.

    A task that cannot predict by itself gets an `error`, and no more.
    """
    try:
        sources, imported = task_sources(type(task))
        for name, file in sources.items():
            (folder / "code" / name).write(file.read_bytes())
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            predictor = Predictor(task, folder / weights)
            batch = next((fold.sets.get("val") or fold.sample(ROWS)).batches(ROWS))
            batch = map_leaves(batch, lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf)
            found = _table(predictor, batch) if overrides(task, "inputs") else _tensors(predictor, batch, pulse)
        if found["kind"] == "tensors" and overrides(task, "forecast"):
            found["forecasts"] = True
        imported |= {type(layer).__module__.partition(".")[0] for layer in predictor.model.modules()}
        imported -= {*PLATFORM, *(name.partition("/")[0].removesuffix(".py") for name in sources)}
        fields = None if task.data_fields is None else list(task.data_fields)
        return found | {"requirements": requirements(imported), "data_fields": fields}
    except StorageError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        return {"error": f"the task's predict did not work on a batch, on the CPU ({reason})."}


def _table(predictor: Predictor, batch: Any) -> dict[str, Any]:
    """The interface of a task that predicts on tables."""
    columns = predictor.columns(predictor.batch(batch))
    kinds = MLFLOW_TYPES | {"str": "string"}
    outputs = {name: kinds.get(str(column.dtype)) for name, column in columns.items()}
    return {"kind": "table", "columns": _declared_columns(predictor), "outputs": outputs}


def _declared_columns(predictor: Predictor) -> dict[str, list[str]]:
    """The columns that the state lists by kind, if they prove to be enough. Otherwise the task gets the whole table."""
    state = predictor.state if isinstance(predictor.state, Mapping) else {}
    declared = {kind: state.get(kind) for kind in COLUMN_KINDS}
    if not all(isinstance(names, list) and all(isinstance(n, str) for n in names) for names in declared.values()):
        return {}
    cells = {"numbers": 1.0, "dates": pd.Timestamp("2020-01-01"), "text": "a"}
    try:
        predictor.table(pd.DataFrame({name: [cells[kind]] for kind in COLUMN_KINDS for name in state[kind]}))
    except Exception:
        return {}
    return {kind: state[kind] for kind in COLUMN_KINDS}


def _tensors(predictor: Predictor, batch: Any, pulse: Callable[[], None]) -> dict[str, Any]:
    """The interface of a task that takes tensors: the parts of the batch that the predictions depend on."""
    leaves: dict[str, Any] = {}
    layout = flatten(batch, leaves)
    assemble = assembler(layout)

    def run(given: Mapping[str, Any]) -> Arrays:
        pulse()
        torch.default_generator.manual_seed(0)
        copies = {name: leaf.clone() if isinstance(leaf, Tensor) else leaf for name, leaf in given.items()}
        return named_arrays(predictor.batch(assemble(copies)))

    if not (expected := run(leaves)):
        raise TypeError("it returned no tensor")
    for name in reversed(list(leaves)):
        fewer = {other: leaf for other, leaf in leaves.items() if other != name}
        found = _attempt(run, fewer)
        if fewer and found and all(np.array_equal(found.get(k, ()), v, equal_nan=True) for k, v in expected.items()):
            leaves = fewer
    if odd := [name for name, leaf in leaves.items() if not isinstance(leaf, Tensor)]:
        raise TypeError(f"it reads {odd[0]}, which is no tensor. Give the task a method inputs")
    rows = {len(array) for array in expected.values() if array.ndim}
    arrays = {name: leaf.numpy() for name, leaf in leaves.items()}
    free_inputs, free_outputs = _free_axes(run, leaves, expected)
    inputs = _specs(arrays, free_inputs)
    for spec in inputs:
        spec["rows"] = (spec["name"], 0) in free_inputs and {len(arrays[spec["name"]])} == rows
    return {"kind": "tensors", "layout": layout, "inputs": inputs, "outputs": _specs(expected, free_outputs)}


def _attempt(run: Callable[[Any], Arrays], leaves: Mapping[str, Any]) -> Arrays | None:
    try:
        return run(leaves)
    except Exception:
        return None


def _free_axes(run: Callable[[Any], Arrays], leaves: dict[str, Tensor], expected: Arrays) -> tuple[set, set]:
    """The axes that may have any length, such as rows or tokens: those that the model also takes one shorter."""
    groups: dict[tuple[int, int], list[str]] = {}
    for name, leaf in leaves.items():
        for axis, size in enumerate(leaf.shape):
            groups.setdefault((axis, size), []).append(name)
    inputs = set()
    outputs = set()
    for (axis, size), names in groups.items():
        if size > 1:
            found = _attempt(run, leaves | {name: leaves[name].narrow(axis, 0, size - 1) for name in names})
        else:
            found = None if axis else _attempt(run, leaves | {name: torch.cat([leaves[name]] * 2) for name in names})
        if found is not None:
            inputs |= {(name, axis) for name in names}
            for name, array in expected.items():
                sizes = zip(array.shape, found[name].shape, strict=False)
                outputs |= {(name, index) for index, (before, now) in enumerate(sizes) if before != now}
    return inputs, outputs


def _specs(arrays: Arrays, free: set[tuple[str, int]]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "dtype": str(array.dtype),
            "shape": [-1 if (name, axis) in free else size for axis, size in enumerate(array.shape)],
        }
        for name, array in arrays.items()
    ]
