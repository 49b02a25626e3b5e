"""Applying an exported model to new rows, for `sweeps.predict` and for MLflow alike."""

import contextlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sweeps.serving.batch_layout import assembler, flatten
from sweeps.serving.model_code import trained_task
from trainables.data.batches import Placement, join_rows, to_host
from trainables.data.calendars import next_times
from trainables.data.files import Source
from trainables.data.series import local_times, series_in
from trainables.data.tables import open_table
from trainables.data.tables.cells import TEXT
from trainables.data.tables.columns import Cells
from trainables.data.tables.gap_codes import Gaps
from trainables.errors import SettingError
from trainables.models.weights import decode_state, read_weights
from trainables.storage import Location
from trainables.task import Task
from trainables.training.adapting import rebuild
from trainables.training.evaluation import predict_pair
from trainables.training.precision import torch_flags
from trainables.training.settings import TrainSettings
from trainables.training.terms import without_gradients

BATCH_ROWS = 256
STEP_COLUMN = "steps_ahead"
COLUMN_KINDS = ("numbers", "dates", "text")


class Predictor:
    """A model on the CPU, in eval mode, with its task and what the task's `prepare` returned."""

    def __init__(self, task: Task, file: Location) -> None:
        weights = read_weights(file)
        self.task = task
        with torch.random.fork_rng(devices=[]):
            self.model = rebuild(task, weights, file)
        self.state = decode_state(weights.facts.get("state", {}))
        self.double = weights.facts.get("precision") == "fp64"

    @property
    def gaps(self) -> Gaps:
        """The codes for a missing value that the task was trained with, if it has that setting of the readers."""
        gaps = getattr(self.task, "gaps", ())
        return gaps if isinstance(gaps, tuple | list) else ()

    @property
    def strict(self) -> bool:
        """False if the task was trained on a doubtful file as it stood. New files are then read in that way too."""
        return getattr(self.task, "strict", True) is not False

    def batch(self, batch: Any) -> Any:
        """The predictions for one batch."""
        place = Placement(double=self.double)
        flags = torch_flags(TrainSettings(precision="fp64"), place.device) if self.double else contextlib.nullcontext()
        with flags:
            return to_host(without_gradients(lambda: predict_pair(self.task, self.model, place(batch))[0]))

    def columns(self, predictions: Any) -> pd.DataFrame:
        """The task's output columns for these predictions."""
        named = self.task.outputs(predictions, self.state)
        frame = pd.DataFrame({str(name): _plain(column) for name, column in named.items()})
        texts = [name for name, column in frame.items() if pd.api.types.infer_dtype(column) == "string"]
        return frame.astype(dict.fromkeys(texts, TEXT))  # pandas 2 would leave them as objects

    def table(self, table: pd.DataFrame, batch_rows: int = BATCH_ROWS) -> pd.DataFrame:
        """The task's output columns, with the table's index."""
        if table.empty:
            raise SettingError("The table to predict on is empty.")
        parts = []
        for start in range(0, len(table), batch_rows):
            rows = table.iloc[start : start + batch_rows]
            parts.append(self.columns(self.batch(self.task.inputs(rows.copy(), self.state))))
            if len(parts[-1]) != len(rows):
                raise SettingError(
                    f"{type(self.task).__name__} gave {len(parts[-1])} predictions for {len(rows)} rows. "
                    "Its inputs and outputs must keep every row, in order."
                )
        return pd.concat(parts).set_axis(table.index)

    def forecast(self, cells: Cells, gaps: Gaps = ()) -> pd.DataFrame:
        """A row for each step after the series in a table: its time if the table has times, then the task's columns."""
        series = series_in(cells, self.task.forecast_columns(self.state), gaps=(*self.gaps, *gaps))
        with torch.no_grad():
            columns = self.task.forecast(self.model, series.values, self.state)
        ahead = pd.DataFrame({str(name): np.asarray(values) for name, values in columns.items()})
        times = local_times(series, cells)
        if times.name is None or len(times) < 2:
            ahead.insert(0, STEP_COLUMN, np.arange(1, len(ahead) + 1), allow_duplicates=True)
        else:
            ahead.insert(0, times.name, next_times(times, len(ahead)), allow_duplicates=True)
        return ahead

    def forecast_frame(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Forecast from a DataFrame. It is read as a file, so its times, order and gaps are treated as in training."""
        if isinstance(frame.index, pd.DatetimeIndex):
            frame = frame.rename_axis(frame.index.name or "time")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "series.parquet")
            frame.reset_index(drop=frame.index.name is None).rename(columns=str).to_parquet(path, index=False)
            return self.forecast(open_table(Source(path, None, self.strict)))


def _plain(column: Any) -> Any:
    """A column as a plain array, since pandas would reorder the rows by a Series' index."""
    return column.to_numpy() if isinstance(column, pd.Series) else column.numpy() if torch.is_tensor(column) else column


def named_arrays(predictions: Any) -> dict[str, np.ndarray]:
    """The tensors among the predictions, by name."""
    leaves: dict[str, Any] = {}
    flatten(predictions, leaves, "" if isinstance(predictions, Mapping) else "output")
    return {name: leaf.numpy() for name, leaf in leaves.items() if isinstance(leaf, Tensor)}


class Served:
    """What MLflow calls. `interface` is as `model_interface.describe` made it."""

    def __init__(self, predictor: Predictor, interface: dict[str, Any]) -> None:
        self.predictor = predictor
        self.interface = interface
        if interface["kind"] == "tensors":
            self.assemble = assembler(interface["layout"])

    def get_raw_model(self) -> torch.nn.Module:
        return self.predictor.model

    def predict(self, data: Any, params: Any = None) -> Any:
        """Predict on a DataFrame of rows or series, or on the arrays of a batch."""
        if self.interface["kind"] == "table":
            return self.predictor.table(pd.DataFrame(data))
        if self.interface.get("forecasts") and isinstance(data, pd.DataFrame):
            return self.predictor.forecast_frame(data)
        return self._predict_arrays(data)

    def _predict_arrays(self, data: Any) -> Any:
        arrays = data if isinstance(data, Mapping) else {self.interface["inputs"][0]["name"]: data}
        dtypes = {spec["name"]: spec["dtype"] for spec in self.interface["inputs"]}
        tensors = {name: torch.tensor(np.ascontiguousarray(array, dtypes.get(name))) for name, array in arrays.items()}
        by_row = [spec["name"] for spec in self.interface["inputs"] if spec["rows"]]
        if len(counts := {len(tensors[name]) for name in by_row}) > 1:
            raise SettingError(f"The inputs {by_row} differ in their number of rows.")
        batches = (
            tensors | {name: tensors[name][start : start + BATCH_ROWS] for name in by_row}
            for start in range(0, max([1, *counts]), BATCH_ROWS)
        )
        found = named_arrays(join_rows([self.predictor.batch(self.assemble(batch)) for batch in batches]))
        return found if len(found) > 1 else next(iter(found.values()))


def load_served(data: str) -> Served:
    """Load a logged MLflow model from its `data` folder."""
    folder = Location(data)
    exported = (folder / "export.json").read_json()
    with trained_task(folder, exported) as task:
        return Served(Predictor(task, folder / "model.safetensors"), exported["interface"])
