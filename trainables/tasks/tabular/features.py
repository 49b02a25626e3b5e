"""From columns to tensors. Nothing here is fitted, so all folds share the result."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from trainables import SettingError
from trainables.data.tables import find_column
from trainables.tasks.tabular.columns import as_labels, warn


class Table(TensorDataset):
    """Rows of (numbers, category keys, target).

    `layout` names the `numbers`, `dates` and `text` columns and the target's `classes`, which are None in regression.
    `spellings` turns a key back into its category.
    """

    def __init__(self, features: pd.DataFrame, target: pd.Series, kind: str) -> None:
        kinds = {name: column.dtype.kind for name, column in features.items()}
        self.layout: dict[str, Any] = {
            "numbers": [name for name in kinds if kinds[name] in "iuf"],
            "dates": [name for name in kinds if kinds[name] == "M"],
            "text": [name for name in kinds if kinds[name] not in "iufM"],
            "target": target.name,
            "classes": None,
        }
        if kind == "classification":
            codes, classes = pd.factorize(target, sort=True)
            self.layout["classes"] = list(as_labels(pd.Series(classes)))
            targets = torch.tensor(codes).long()
        else:
            targets = torch.tensor(_floats(target))
        for column in [*(features[name] for name in self.layout["numbers"]), *[target] * (kind == "regression")]:
            if column.std() < 1e-5 * abs(column.mean()):
                warn(
                    f"Column {column.name!r} varies too little around {column.mean():.6g} for 32-bit floats. "
                    "Subtract that."
                )
        labels = [label for name in self.layout["text"] for label in as_labels(features[name]).unique()]
        self.spellings = dict(zip(category_keys(labels), labels, strict=True))
        super().__init__(*encode(features, self.layout), targets)


def category_keys(labels: Iterable[str]) -> list[int]:
    """A hash of each label: the same in every file and fold, so the vocabulary can live in the model."""
    return [int.from_bytes(hashlib.blake2b(label.encode(), digest_size=7).digest()) for label in labels]


def encode(table: pd.DataFrame, layout: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Numbers (rows, columns), NaN where missing, and category keys (rows, text columns)."""
    numbers = [_floats(table[name]) for name in layout["numbers"]]
    numbers += [feature for name in layout["dates"] for feature in _calendar(table[name])]
    keys = []
    for name in layout["text"]:
        codes, labels = pd.factorize(as_labels(table[name]))
        keys.append(np.array(category_keys(labels), dtype=np.int64)[codes])
    return _side_by_side(numbers, len(table), np.float32), _side_by_side(keys, len(table), np.int64)


def _side_by_side(columns: list[np.ndarray], rows: int, dtype: type) -> Tensor:
    return torch.from_numpy(np.stack(columns, axis=1).astype(dtype) if columns else np.empty((rows, 0), dtype))


def _floats(column: pd.Series) -> np.ndarray:
    values = column.to_numpy("float64", na_value=np.nan)
    if len(huge := column[np.abs(values) > np.finfo(np.float32).max]):
        where = f"{column.index.name or 'row'} {huge.index[0]}"
        raise SettingError(f"Column {column.name!r} holds {huge.iloc[0]} on {where}. Correct or empty the cell.")
    return values.astype(np.float32)


def _calendar(stamps: pd.Series) -> list[np.ndarray]:
    """Days since 2000, and where the year, the week and the day stand, as points on a circle."""
    days = ((stamps - pd.Timestamp("2000-01-01")) / pd.Timedelta(days=1)).to_numpy("float64", na_value=np.nan)
    angles = [2 * math.pi * (days / period % 1) for period in (365.2425, 7, 1)]
    return [days, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))]


def conform(table: pd.DataFrame, state: Mapping[str, Any]) -> pd.DataFrame:
    """A new table's columns under the names, and of the kinds, that they had in training."""
    columns = {}
    for name in (*state["numbers"], *state["dates"], *state["text"]):
        column = table[find_column(table, name, "The table to predict on")].rename(name)
        if name in state["text"]:
            columns[name] = _known_spellings(column, state["vocabularies"][state["text"].index(name)])
            continue
        if name in state["dates"]:
            values = pd.to_datetime(column.astype("str"), format="ISO8601", utc=True, errors="coerce").dt.tz_localize(
                None
            )
        else:
            values = pd.to_numeric(column.astype("str") if column.dtype.kind == "M" else column, errors="coerce")
        if len(odd := column[values.isna() & (as_labels(column) != "")]):
            kind = "dates such as 2024-01-31" if name in state["dates"] else "numbers"
            raise SettingError(f"Column {name!r} held {kind} in training, but here holds {odd.iloc[0]!r}. Correct it.")
        columns[name] = values
    return pd.DataFrame(columns)


def _known_spellings(column: pd.Series, vocabulary: Sequence[str]) -> pd.Series:
    """Match labels to the vocabulary. A file whose only codes are 1e5 or 7.50 arrives with numbers in their place."""

    def loosely(label: str) -> object:
        try:
            return float(label) if column.dtype.kind in "iuf" else label.casefold()
        except ValueError:
            return label

    alike: dict[object, list[str]] = {}
    for label in vocabulary:
        alike.setdefault(loosely(label), []).append(label)
    labels = as_labels(column).str.strip().str.normalize("NFC")
    strangers = [label for label in labels.unique() if label not in vocabulary]
    matched = {label: alike[loosely(label)][0] for label in strangers if len(alike.get(loosely(label), ())) == 1}
    if unknown := [label for label in strangers if label not in matched]:
        warn(
            f"Column {column.name!r} has {len(unknown)} value(s) that were rare or absent in training, such as "
            f"{unknown[:3]}. They count as no category."
        )
    return labels.map(lambda label: matched.get(label, label))
