"""The task and its settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor

from trainables import Mean, Rows, SettingError, Task
from trainables.data.files import Source
from trainables.data.tables import column_key, find_column, open_table, read_columns
from trainables.data.tables.cells import TEXT
from trainables.data.tables.columns import Cells, ColumnFormat
from trainables.data.tables.gap_codes import without_codes
from trainables.tasks.bounds import Count, CountOrZero, Share, check_bounds
from trainables.tasks.parts import part_names
from trainables.tasks.scores import plain_scores
from trainables.tasks.tabular.columns import (
    as_labels,
    choose_features,
    refuse_shared_ids,
    target_kind,
    warn,
    without_lone_classes,
)
from trainables.tasks.tabular.features import Table, conform, encode, refuse_lost_differences
from trainables.tasks.tabular.network import Network, fit_scaler, fit_vocabulary
from trainables.tasks.tabular.report import report

READER_OPTIONS = ("text", "sheet", "encoding", "decimal", "date_order", "gaps")
SPLITTERS = ("group", "time", "split")


@dataclass(frozen=True)
class Tabular(Task):
    """Predict one column of a table from the others. Without a path, scikit-learn's breast-cancer table."""

    path: Path | None = None
    target: str | None = None
    kind: Literal["classification", "regression"] | None = None
    features: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    group: str | None = None
    time: str | None = None
    split: str | None = None

    text: tuple[str, ...] = ()
    sheet: str | None = None
    encoding: str | None = None
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["day_first", "month_first"] | None = None
    gaps: tuple[float | str, ...] = ()
    strict: bool = True

    width: Count = 64
    depth: Count = 2
    dropout: Share = 0.1
    scaling: Literal["standard", "robust"] = "standard"
    max_categories: Count = 100
    class_weights: Literal["balanced"] | None = None
    frequencies: CountOrZero = 0

    data_fields = ("path", "target", "kind", "features", "ignore", "strict", *SPLITTERS, *READER_OPTIONS)

    def __post_init__(self) -> None:
        check_bounds(self)
        if self.features and self.ignore:
            raise SettingError("task.ignore has no effect beside task.features, which lists all that is used. Set one.")
        if len(given := [f"task.{name}" for name in SPLITTERS if getattr(self, name)]) > 1:
            raise SettingError(f"{' and '.join(given)} each choose the split. Set one.")
        if self.path is None and (idle := [name for name in READER_OPTIONS if getattr(self, name)]):
            raise SettingError(f"task.{idle[0]} says how to read a file, and has no effect without task.path.")

    def data(self) -> Rows:
        formats: dict[str, ColumnFormat] = {}
        cells = self._open()
        table = self._built_in_table() if cells is None else self._read(cells, formats)
        if self.path and not self.target:
            raise SettingError(f"Set task.target to the column to predict. {self.path} has: {', '.join(table)}.")
        where = self.path or "The built-in table"
        target = find_column(table, self.target or "diagnosis", where)
        splitter = next((find_column(table, name, where) for name in (self.group, self.time, self.split) if name), None)
        listed = list(dict.fromkeys(find_column(table, name, where) for name in self.features))
        if target in (*listed, splitter):
            raise SettingError(f"task.target={target!r} cannot also be a feature or choose the split.")
        if (unlabelled := table[target].isna()).any():
            warn(
                f"{unlabelled.sum()} row(s) have no {target!r}, and are left out. The first is line "
                f"{unlabelled.idxmax()}."
            )
            table = table[~unlabelled]
        kind = target_kind(table[target], self.kind)
        if kind == "classification":
            table = without_lone_classes(table, target)
        candidates = table[listed or [name for name in table if name not in (target, splitter)]]
        features = candidates[choose_features(candidates, table[target], kind, bool(listed))]
        dataset = Table(features, table[target], kind, formats)
        source = Source(where, "task.", self.strict)
        refuse_lost_differences(features if dataset.classes else features.join(table[target]), source)
        if splitter is None:
            declared = {column_key(name) for name in (*self.text, *listed)}
            undeclared = features[[name for name in features if column_key(name) not in declared]]
            unread = [] if cells is None else _unread_columns(cells, table)
            refuse_shared_ids(pd.concat([undeclared, *unread], axis=1), features, table[target], kind, source)
        labels = dataset.tensors[2].numpy() if kind == "classification" else None
        return Rows(dataset, labels=labels, **(self._split_by(table[splitter]) if splitter else {"test": 0.2}))

    def _open(self) -> Cells | None:
        if self.path is None:
            return None
        source = Source(self.path, "task.", self.strict)
        return open_table(source, self.sheet, self.encoding, self.decimal, self.date_order)

    def _built_in_table(self) -> pd.DataFrame:
        from sklearn.datasets import load_breast_cancer

        bunch = load_breast_cancer(as_frame=True)
        table = bunch.data.assign(diagnosis=bunch.target_names[bunch.target])
        return table.drop(columns=[find_column(table, name, "The built-in table") for name in self.ignore])

    def _read(self, cells: Cells, formats: dict[str, ColumnFormat]) -> pd.DataFrame:
        """The columns that the task uses, indexed by line. How each was read is added to `formats`."""
        roles = [name for name in (self.target, self.group, self.time, self.split) if name]
        if both := set(roles) & set(self.ignore):
            raise SettingError(f"task.ignore lists {min(both)!r}, which another setting needs. Take it off the list.")
        return read_columns(
            cells,
            columns=[*self.features, *roles] if self.features and self.target else None,
            numbers=[self.target] if self.target and self.kind == "regression" else [],
            skip=self.ignore,
            text=self.text,
            formats=formats,
            gaps=self.gaps,
        )

    def _split_by(self, column: pd.Series) -> dict[str, Any]:
        """The arguments of `Rows` that make this column choose the split."""
        if column.isna().any():
            raise SettingError(
                f"{self.path}, line {column.isna().idxmax()}: {column.name!r} chooses the split, but is missing. "
                "Fill it in."
            )
        if self.split:
            return {"split": part_names(column, self.path)}
        if self.group:
            return {"groups": as_labels(column).to_numpy(str), "test": 0.2}
        if column.dtype.kind not in "iufM":
            raise SettingError(f"task.time={self.time!r} must hold dates or numbers, not {column.iloc[0]!r}.")
        if not column.is_monotonic_increasing:
            warn(f"The rows are not in order of {column.name!r}. The split follows that column, not the file's order.")
        return {"times": column.rank(method="dense").to_numpy(), "test": 0.2}

    def prepare(self, train: Any) -> dict[str, Any]:
        numbers, keys, targets = train.tensors
        state = train.dataset.layout | fit_scaler(numbers, self.scaling == "robust")
        state["vocabularies"] = [
            fit_vocabulary(column, train.dataset.spellings, self.max_categories) for column in keys.T
        ]
        if not state["classes"]:
            if self.class_weights:
                raise SettingError(
                    f"task.class_weights has no effect on the regression of {state['target']!r}. Unset it."
                )
            std, mean = torch.std_mean(targets.double(), correction=0)
            return state | {"target_mean": mean.item(), "target_std": std.item() or 1.0}
        counts = torch.bincount(targets, minlength=len(state["classes"])).clamp_min(1).tolist()
        weights = [len(targets) / (len(counts) * count) if self.class_weights else 1.0 for count in counts]
        return state | {"class_weights": weights}

    def model(self, state: Any) -> Network:
        return Network(state, [self.width] * self.depth, self.dropout, self.scaling == "robust", self.frequencies)

    def loss(self, model: Any, batch: Any) -> Tensor | Mean:
        predictions = self.predict(model, batch)
        targets = batch[2]
        if not model.classes:
            return ((predictions - targets) / model.target_std).square().mean()
        weights = model.class_weights[targets]
        return Mean(
            (torch.nn.functional.cross_entropy(predictions, targets, reduction="none") * weights).sum(), weights.sum()
        )

    def predict(self, model: Any, batch: Any) -> Tensor:
        return model(batch[0], batch[1])

    def score(self, predictions: Tensor, targets: Tensor) -> dict[str, float]:
        return plain_scores(predictions, targets)

    def report(self, model: Any, data: Any) -> dict[str, Any]:
        return report(model, data)

    def inputs(self, table: Any, state: Any) -> tuple[Tensor, Tensor]:
        table = conform(table, state)
        if self.gaps:
            table = table.apply(without_codes, args=(self.gaps,))
        return encode(table, state)

    def column_formats(self, state: Any) -> dict[str, Any]:
        # Text is read as it is written, since `inputs` matches it to the vocabularies.
        as_written = {name: {"kind": "text", "na_is_a_code": True} for name in state["text"]}
        return {**super().column_formats(state), **as_written}

    def outputs(self, predictions: Tensor, state: Any) -> dict[str, Any]:
        if not (classes := state["classes"]):
            return {"prediction": predictions.numpy()}
        probabilities = predictions.double().softmax(1).numpy()
        columns = {f"probability_{label}": column for label, column in zip(classes, probabilities.T, strict=True)}
        return {"prediction": [classes[index] for index in probabilities.argmax(1)], **columns}


def _unread_columns(cells: Cells, table: pd.DataFrame) -> list[pd.Series]:
    """The file's other columns, for the table's rows. They are read loosely, since no cell in them may be refused."""
    columns = []
    for name in cells.frame:
        if name not in table and cells.kind(name) != "dates":
            column = cells.frame[name].loc[table.index]
            numbers = pd.to_numeric(column.astype(TEXT).str.replace(",", "."), errors="coerce")
            columns.append(numbers if cells.kind(name) == "numbers" else column.mask(column == ""))
    return columns
