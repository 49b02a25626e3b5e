"""What a table's columns are for: the target and its classes, the features, and those that would mislead."""

import re
import warnings

import numpy as np
import pandas as pd

from trainables import SettingError
from trainables.data.files import Source
from trainables.data.tables.cells import TEXT

MOST_INFERRED_CLASSES = 10
FEWEST_IDS = 20
MOST_VISITS = 12
"""A value with more rows than this on average, scattered over the file, is rather a category than a case."""
COMPARED_CLASSES = 20
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^(id[\W_]|index$|row$|unnamed: 0$))|[a-z](ID|Id)$")


def warn(finding: str) -> None:
    warnings.warn(finding, UserWarning, stacklevel=3)


def as_labels(column: pd.Series) -> pd.Series:
    """Values as text, whole numbers without a point, and "" where one is missing."""
    if column.dtype.kind == "f":
        column = column.map(lambda value: repr(value).removesuffix(".0"), na_action="ignore")
    return column.astype(TEXT).fillna("")


def target_kind(target: pd.Series, kind: str | None) -> str:
    """Whether the target holds classes or quantities, unless `kind` says so."""
    name = target.name
    distinct = target.nunique()
    is_number = target.dtype.kind in "iuf"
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
    if not chosen:
        raise SettingError(
            f"No column is left to predict {target.name!r} from, of {list(candidates)}. Add one, or list some in "
            "task.features."
        )
    return chosen


def _fault(column: pd.Series, target: pd.Series, kind: str) -> str | None:
    """Why the column would mislead as a feature, if it would."""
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
    """Whether the values are the target under other labels, or in other units."""
    if values.nunique() < 2 or target.nunique() < 2:
        return False
    if kind == "classification":
        pairs = len(set(zip(values, target, strict=True)))
        return pairs == values.nunique() == target.nunique()
    # Ranks also catch the target in other units, or its logarithm.
    return values.dtype.kind in "iuf" and abs(np.corrcoef(values.rank(), target.rank())[0, 1]) > 0.99999


def refuse_shared_ids(
    candidates: pd.DataFrame, features: pd.DataFrame, target: pd.Series, kind: str, source: Source
) -> None:
    """Refuse a random split if one of the candidate columns identifies cases, such as patients, with several rows.

    The network would recognise a held-out row's case, by that column or by other features, and look its target up.
    """
    outcomes = _outcomes(target, kind)
    suspects = [name for name, column in candidates.items() if _identifies_cases(column, outcomes)]
    if not suspects:
        return
    # Whole copies of a row stay together anyway, and make every one of their values look shared.
    is_first = ~pd.concat([features, target], axis=1).duplicated().to_numpy()
    found = [
        name
        for name in suspects
        if _identifies_cases(candidates[name][is_first], outcomes[is_first])
        and (name in features or _shows_in_features(candidates[name][is_first], features[is_first]))
    ]
    if not found:
        return
    name = max(found, key=lambda name: (bool(ID_NAME.search(name)), candidates[name].nunique()))
    as_category = f" If new rows will have these same values, declare it a category with task.text=[{name}]."
    source.doubt(
        f"has {candidates[name].nunique()} values in column {name!r}, and rows that share one have much the same "
        f"{target.name!r}, as one patient's visits would. A random split would score cases that training has seen. "
        f"Set task.group={name} to score on new ones, or task.time to score on later rows."
        f"{as_category if name in features else ''}"
    )


def _shows_in_features(identifier: pd.Series, features: pd.DataFrame) -> bool:
    """Whether some feature is much alike within a case, so that leaving the identifier out does not hide the case."""
    for _, column in features.items():
        kind = "regression" if column.dtype.kind in "iufM" else "classification"
        if _identifies_cases(identifier, np.nan_to_num(_outcomes(column, kind), nan=0.5)):
            return True
    return False


def _outcomes(target: pd.Series, kind: str) -> np.ndarray:
    """A target as columns of numbers: its rank, or a flag for each of the commonest classes."""
    if kind == "regression":
        return target.rank(pct=True).to_numpy()[:, None]
    classes = target.value_counts().index[:COMPARED_CLASSES]
    return np.stack([(target == label).to_numpy() for label in classes], axis=1)


def _identifies_cases(column: pd.Series, outcomes: np.ndarray) -> bool:
    """Whether the column has many repeated values, each of which tells the target by itself.

    A category also tells something about the target. So the values must tell nearly all of it, unless they are laid out
    as cases are, or the column is called an ID too.
    """
    from scipy import stats

    is_named = bool(ID_NAME.search(str(column.name)))
    is_shared = (column.duplicated(keep=False) & column.notna()).to_numpy()
    if column.dtype.kind == "M" or is_shared.mean() < 0.2:
        return False
    case, values = pd.factorize(column[is_shared], sort=True)
    if len(values) < (MOST_INFERRED_CLASSES + 1 if is_named else FEWEST_IDS):
        return False
    outcomes = outcomes[is_shared] - outcomes[is_shared].mean(0)
    sizes = np.bincount(case)
    means = np.stack([np.bincount(case, outcome) for outcome in outcomes.T], axis=1) / sizes[:, None]
    between = sizes * np.square(means).sum(1)
    # A rare class that lies in one or two cases can do so by chance.
    if between.sum() ** 2 <= 3 * np.square(between).sum():
        return False
    total = np.square(outcomes).sum() / (len(case) - 1)
    within = np.square(outcomes - means[case]).sum() / (len(case) - len(values))
    ratio = between.sum() / (len(values) - 1) / max(within, 1e-12)
    if stats.f.sf(ratio, len(values) - 1, len(case) - len(values)) > 1e-5:
        return False
    if is_named:
        return 1 - within / total > 0.1
    variance_of_cases = total - within
    if column.dtype.kind in "iuf":
        # A measurement's neighbouring values have much the same target too, and an identifier's do not.
        neighbours = np.square(np.diff(means, axis=0)).sum(1) - within * (1 / sizes[1:] + 1 / sizes[:-1])
        variance_of_cases = min(variance_of_cases, neighbours.mean() / 2)
    are_many = len(values) >= max(50, np.sqrt(len(column)))
    are_adjacent = (np.diff(case) == 0).mean() > 0.5
    needed = 0.25 if are_many and (are_adjacent or sizes.mean() <= MOST_VISITS) else 0.8
    return 1 - within / total > needed and variance_of_cases / total > needed / 2
