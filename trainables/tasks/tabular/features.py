"""From columns to tensors. Nothing here is fitted, so all folds share the result."""

import hashlib
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from trainables import SettingError
from trainables.data.files import Note, Source
from trainables.data.tables import READ_BY_FORMATS, find_columns
from trainables.data.tables.cells import MISSING_ANYWHERE, NA_CODES, TEXT, na_is_a_code, plain_typography
from trainables.data.tables.columns import ColumnFormat
from trainables.data.tables.dates import from_iso
from trainables.tasks.tabular.columns import as_labels


class Table(TensorDataset):
    """Rows of (numbers, category keys, target).

    `layout` names the `numbers`, `dates` and `text` columns and the target's `classes`, which are None in regression.
    Its `column_formats` say how the file's columns were read. `spellings` turns a key back into its category.
    """

    def __init__(
        self, features: pd.DataFrame, target: pd.Series, kind: str, formats: Mapping[str, ColumnFormat]
    ) -> None:
        kinds = {name: column.dtype.kind for name, column in features.items()}
        self.layout: dict[str, Any] = {
            "numbers": [name for name in kinds if kinds[name] in "iuf"],
            "dates": [name for name in kinds if kinds[name] == "M"],
            "text": [name for name in kinds if kinds[name] not in "iufM"],
            "target": target.name,
            "classes": None,
            "column_formats": {name: formats[name] for name in kinds if name in formats},
        }
        if kind == "classification":
            codes, classes = pd.factorize(target, sort=True)
            self.layout["classes"] = list(as_labels(pd.Series(classes)))
            targets = torch.tensor(codes).long()
        else:
            targets = torch.tensor(_floats(target.to_frame())[:, 0])
        labels = [label for name in self.layout["text"] for label in as_labels(features[name]).unique()]
        self.spellings = dict(zip(category_keys(labels), labels, strict=True))
        super().__init__(*encode(features, self.layout), targets)

    @property
    def classes(self) -> list[str] | None:
        return self.layout["classes"]


def refuse_lost_differences(table: pd.DataFrame, source: Source) -> None:
    """Refuse a column whose differences the network could not see."""
    for name, column in table.items():
        if column.dtype.kind == "M" and len(far := column[column.dt.year.isin([1, 9999])]):
            day = far.iloc[0].date().isoformat()
            source.doubt(
                f"holds {day} in column {name!r}, which dwarfs the differences between its other dates. If that "
                f"stands for no date, empty those cells{source.or_set('gaps', f'[{day}]')}."
            )
        # Rounding to 32 bits then changes the values by some percent of their spread.
        if column.dtype.kind in "iuf" and 0 < column.std() < 1e-6 * abs(column.mean()):
            source.doubt(
                f"varies too little in column {name!r}, around {column.mean():.9g}, for 32-bit floats. Subtract that."
            )


def category_keys(labels: Iterable[str]) -> list[int]:
    """A hash of each label: the same in every file and fold, so the vocabulary can live in the model."""
    return [int.from_bytes(hashlib.blake2b(label.encode(), digest_size=7).digest()) for label in labels]


def encode(table: pd.DataFrame, layout: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Numbers (rows, columns), NaN where missing, and category keys (rows, text columns)."""
    numbers = list(_floats(table[layout["numbers"]]).T)
    numbers += [feature for name in layout["dates"] for feature in _calendar(table[name])]
    keys = []
    for name in layout["text"]:
        codes, labels = pd.factorize(as_labels(table[name]))
        keys.append(np.array(category_keys(labels), dtype=np.int64)[codes])
    return _side_by_side(numbers, len(table), np.float32), _side_by_side(keys, len(table), np.int64)


def _side_by_side(columns: list[np.ndarray], rows: int, dtype: type) -> Tensor:
    return torch.from_numpy(np.stack(columns, axis=1).astype(dtype) if columns else np.empty((rows, 0), dtype))


def _floats(table: pd.DataFrame) -> np.ndarray:
    values = table.to_numpy("float64", na_value=np.nan)
    if len(huge := np.argwhere(np.abs(values) > np.finfo(np.float32).max)):
        row, column = huge[0]
        raise SettingError(
            f"Column {table.columns[column]!r} holds {values[row, column]} on {table.index.name or 'row'} "
            f"{table.index[row]}. Correct or empty the cell."
        )
    return values.astype(np.float32)


def _calendar(stamps: pd.Series) -> list[np.ndarray]:
    """Days since 2000, and where the year, the week and the day stand, as points on a circle."""
    days = ((stamps - pd.Timestamp("2000-01-01")) / np.timedelta64(1, "D")).to_numpy("float64", na_value=np.nan)
    angles = [2 * math.pi * (days / period % 1) for period in (365.2425, 7, 1)]
    return [days, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))]


def conform(table: pd.DataFrame, state: Mapping[str, Any]) -> pd.DataFrame:
    """A new table's columns under the names, and of the kinds, that they had in training."""
    names = [*state["numbers"], *state["dates"], *state["text"]]
    gaps_are_true = table.attrs.get(READ_BY_FORMATS, False)
    table = table[find_columns(table.columns.tolist(), names, "The table to predict on")].set_axis(names, axis=1)
    kinds = {name: dtype.kind for name, dtype in table.dtypes.items()}
    for name in state["numbers"]:
        if kinds[name] not in "iuf":
            column = table[name].astype(TEXT) if kinds[name] == "M" else table[name]
            table[name] = _converted(column, pd.to_numeric(column, errors="coerce"), "numbers")
    for name in state["dates"]:
        table[name] = _converted(table[name], from_iso(table[name]), "dates such as 2024-01-31")
    for name, vocabulary in zip(state["text"], state["vocabularies"], strict=True):
        # Models from before formats were saved have only their vocabulary to go by.
        saved = state.get("column_formats", {}).get(name) or ColumnFormat(na_is_a_code=na_is_a_code(vocabulary))
        column = table[name] if gaps_are_true else _with_na_code(table[name], vocabulary)
        table[name] = _known_spellings(column, vocabulary, saved)
    return table


def _with_na_code(column: pd.Series, vocabulary: list[str]) -> pd.Series:
    """Restore the code NA, which pandas reads as NaN, if training had that code and no gaps."""
    codes = [code for code in NA_CODES if code in vocabulary]
    if not codes or "" in vocabulary or not column.hasnans:
        return column
    text = f"Column {column.name!r} had the category {codes[0]!r} and no gaps in training, so NaN counts as that."
    warnings.warn(text, stacklevel=2)
    return as_labels(column).mask(column.isna(), codes[0])


def _converted(column: pd.Series, values: pd.Series, kind: str) -> pd.Series:
    if len(odd := column[values.isna() & (as_labels(column) != "")]):
        raise SettingError(
            f"Column {column.name!r} held {kind} in training, but here holds {odd.iloc[0]!r}. Correct it."
        )
    return values


def _known_spellings(column: pd.Series, vocabulary: list[str], saved: ColumnFormat) -> pd.Series:
    """Match labels to the vocabulary, each by itself. Codes such as 1e5 or 7.50 can arrive as numbers."""

    def loosely(label: str) -> object:
        try:
            return float(label) if column.dtype.kind in "iuf" else plain_typography(label).casefold()
        except ValueError:
            return label

    def match(label: str) -> str:
        if label in vocabulary or (saved.get("na_is_a_code") and label in NA_CODES):
            return label
        if label.lower() in MISSING_ANYWHERE:
            return ""
        candidates = alike.get(loosely(label), [])
        return candidates[0] if len(candidates) == 1 else saved.get("respelt", {}).get(label, label)

    alike: dict[object, list[str]] = {}
    for label in vocabulary:
        alike.setdefault(loosely(label), []).append(label)
    labels = as_labels(column).str.strip().str.normalize("NFC")
    matched = {label: match(label) for label in labels.unique()}
    if unknown := [label for label, known in matched.items() if known not in vocabulary]:
        topic = f"Column {column.name!r} has values that were rare or absent in training"
        warnings.warn(Note(f"{topic}, such as {unknown[:3]}. They count as no category.", topic), stacklevel=2)
    return labels.map(matched)
