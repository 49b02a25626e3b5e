"""What a table's columns are for: the target and its classes, the features, and those that would mislead."""

import re
import warnings

import numpy as np
import pandas as pd

from trainables import SettingError

MOST_INFERRED_CLASSES = 10
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^(id[\W_]|index$|row$|unnamed: 0$))|[a-z](ID|Id)$")


def warn(finding: str) -> None:
    warnings.warn(finding, UserWarning, stacklevel=3)


def as_labels(column: pd.Series) -> pd.Series:
    """Values as text, whole numbers without a point, and "" where one is missing."""
    if column.dtype.kind == "f":
        column = column.map(lambda value: repr(value).removesuffix(".0"), na_action="ignore")
    return column.astype("str").fillna("")


def target_kind(target: pd.Series, kind: str | None) -> str:
    """Whether the target holds classes or quantities, unless `kind` says so."""
    name, distinct, is_number = target.name, target.nunique(), target.dtype.kind in "iuf"
    if target.dtype.kind == "M":
        raise SettingError(f"task.target={name!r} holds dates. Predict a number, or list the column in task.text.")
    if distinct < 2:
        raise SettingError(f"task.target={name!r} has {distinct} distinct value(s), so there is nothing to predict.")
    if kind is None:
        few = is_number and distinct <= min(MOST_INFERRED_CLASSES, len(target) / 2) and (target % 1 == 0).all()
        kind = "classification" if few or distinct == 2 or not is_number else "regression"
        if few and distinct > 2:
            warn(
                f"The {distinct} whole numbers in {name!r} are taken as classes. For amounts, set task.kind=regression."
            )
    if kind == "classification" and distinct > max(2, len(target) / 2):
        raise SettingError(
            f"task.target={name!r} has {distinct} different values in {len(target)} rows, such as {target.iloc[0]!r}: "
            "too many for classes. Choose another column, or set task.kind=regression if these are numbers."
        )
    return kind


def without_lone_classes(table: pd.DataFrame, target: str) -> pd.DataFrame:
    """Leave out a class of one row, which cannot be both learnt and scored, and is often a typing error."""
    lone = ~table[target].duplicated(keep=False)
    if not lone.any():
        return table
    named = ", ".join(f"{label!r} (line {line})" for line, label in as_labels(table[target][lone]).head(5).items())
    if table[target][~lone].nunique() < 2:
        raise SettingError(
            f"task.target={target!r} needs two classes of several rows, but has only one row of {named}."
        )
    warn(f"{lone.sum()} class(es) of {target!r} have only one row, which is left out: {named}.")
    return table[~lone]


def choose_features(candidates: pd.DataFrame, target: pd.Series, kind: str, listed: bool) -> list[str]:
    """The columns to learn from. One that the user `listed` is kept, with a warning, even if it looks misleading."""
    chosen = []
    for name, column in candidates.items():
        if column.nunique(dropna=False) < 2:
            warn(f"Column {name!r} is {'empty' if column.isna().all() else 'constant'}, and is left out.")
        elif fault := _fault(column, target, kind):
            fate = (
                "is kept because task.features lists it"
                if listed
                else "is left out. To use it, list it in task.features"
            )
            warn(f"Column {name!r} {fault}, and {fate}.")
            if listed:
                chosen.append(name)
        else:
            chosen.append(name)
            if ID_NAME.search(name) and not listed and column.nunique() > MOST_INFERRED_CLASSES:
                warn(
                    f"Column {name!r} looks like an ID that rows share. Set task.group to it to score on unseen "
                    "ones, or list it in task.ignore."
                )
    if not chosen:
        raise SettingError(
            f"No column is left to predict {target.name!r} from, of {list(candidates)}. Add one, or list some in "
            "task.features."
        )
    return chosen


def _fault(column: pd.Series, target: pd.Series, kind: str) -> str | None:
    values = column.dropna()
    if len(values) >= 10 and _copies(values, target[values.index], kind):
        return f"is a copy of the target {target.name!r}"
    if len(values) < 10 or values.nunique() < 0.95 * len(values) or column.dtype.kind == "M":
        return None
    if column.dtype.kind not in "iuf":
        return "looks like an ID or free text, with another value in almost every row"
    counts_rows = (values % 1 == 0).all() and (values.diff().iloc[1:] == 1).mean() > 0.9
    return "looks like an ID" if counts_rows or ID_NAME.search(str(column.name)) else None


def _copies(values: pd.Series, target: pd.Series, kind: str) -> bool:
    if values.nunique() < 2 or target.nunique() < 2:
        return False
    if kind == "classification":
        pairs = len(set(zip(values, target, strict=True)))
        return pairs == values.nunique() == target.nunique()
    # Ranks also catch the target in other units, or its logarithm.
    return values.dtype.kind in "iuf" and abs(np.corrcoef(values.rank(), target.rank())[0, 1]) > 0.99999
