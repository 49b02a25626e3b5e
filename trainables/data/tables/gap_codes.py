"""Numbers that stand for a missing value, such as -200 or 9999: finding them, and turning them into gaps."""

import re
from collections.abc import Sequence
from datetime import datetime

import numpy as np
import pandas as pd

from trainables.data.files import Source
from trainables.errors import SettingError

Gaps = Sequence[float | str]
"""Numbers, and dates such as "9999-12-31"."""

FEWEST_VALUES = 20
FEWEST_REPEATS = 3
MOST_CODES = 3
"""At one end of a column, as in a survey's 997, 998 and 999."""
LARGEST_INTEGERS = tuple(2**bits - 1 for bits in (7, 8, 15, 16, 31, 32))
SMALLEST_FACTOR = 4
"""An amount that is not spelt like a code must be at least this many times the next one to be taken for one."""


def without_codes(column: pd.Series, gaps: Gaps) -> pd.Series:
    """A column of numbers or dates, with gaps in place of these codes. Any other column stays as it is."""
    numbers, days = _numbers_and_days(gaps)
    if column.dtype.kind in "iuf" and numbers:
        # A Parquet file may hold -999.9 in 32 bits.
        values = column.to_numpy("float64", na_value=np.nan)
        is_code = np.isin(values, [*numbers, *np.array(numbers, "float32").tolist()])
        return column.mask(is_code)
    if column.dtype.kind == "M" and days:
        return column.mask(column.dt.normalize().isin(np.array(days)))
    return column


def _numbers_and_days(gaps: Gaps) -> tuple[list[float], list[np.datetime64]]:
    numbers = []
    days: list[np.datetime64] = []
    for code in gaps:
        try:
            numbers.append(float(code))
        except ValueError:
            try:
                days.append(np.datetime64(datetime.strptime(str(code), "%Y-%m-%d"), "us"))
            except ValueError:
                raise SettingError(f"gaps holds {code!r}. List numbers, or dates such as 9999-12-31.") from None
    return numbers, days


def refuse_codes(column: pd.Series, source: Source, gaps: Gaps) -> None:
    """Refuse a column of numbers that still holds a code. `gaps` are those that the user has named so far."""
    if column.dtype.kind not in "iuf":
        return
    codes = find_codes(column.to_numpy("float64", na_value=np.nan))
    if not codes:
        return
    is_code = column.isin(codes)
    rest = column[~is_code]
    listed = ",".join(str(code).removesuffix(".0") for code in (*gaps, *codes))
    source.doubt(
        f"holds {codes[0]:g} in column {column.name!r}, {(column == codes[0]).sum()} time(s) from line "
        f"{column.index[column == codes[0]].min()} on, far outside its other values ({rest.min():g} to "
        f"{rest.max():g}). If that stands for a gap, {source.how_to_set('gaps', f'[{listed}]')}."
    )


def find_codes(values: np.ndarray) -> list[float]:
    """The exact values at either end that lie far outside all others. Zero and a limit that values reach are none."""
    values = values[np.isfinite(values)]
    if len(values) < FEWEST_VALUES:
        return []
    distinct, counts = np.unique(values, return_counts=True)
    high = _codes_at_top(distinct, counts)
    if high and _continue_amounts(high, distinct[distinct < high[0]]):
        high = []
    low = _codes_at_top(-distinct[::-1], counts[::-1])
    return [-code for code in low] + high


def _continue_amounts(top: list[float], rest: np.ndarray) -> bool:
    """Whether these values are the top of a column of amounts, such as prices, which grow by factors and not steps."""
    amounts = rest[rest > 0]
    if len(amounts) < FEWEST_VALUES / 2 or _is_spelt_like_a_code(top[-1], amounts):
        return False
    below = np.array([amounts[-1], *top[:-1]])
    return bool((top / below < np.maximum(SMALLEST_FACTOR, below / np.median(amounts))).all())


def _is_spelt_like_a_code(value: float, amounts: np.ndarray) -> bool:
    """Whether it is an integer type's limit, or a run of nines where the other values do not end in nines too."""
    is_price_list = np.mean([f"{amount:g}".endswith("9") for amount in amounts[-FEWEST_VALUES:]]) > 0.5
    has_nines = re.fullmatch(r"99+[6-8]?(\.9+)?", f"{value:.12g}") is not None
    return value in LARGEST_INTEGERS or (has_nines and not is_price_list)


def _codes_at_top(distinct: np.ndarray, counts: np.ndarray) -> list[float]:
    for number in range(min(MOST_CODES, len(distinct) - 3), 0, -1):
        codes = distinct[-number:]
        # A resting level between zero and the rest, such as a machine's standby power, is a measurement.
        if codes[0] <= 0:
            continue
        if _stand_apart(codes, counts[-number:], distinct[:-number], counts[:-number]):
            return codes.tolist()
    return []


def _stand_apart(codes: np.ndarray, repeats: np.ndarray, rest: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the codes are too far above the rest to be its tail. The commoner they are, the nearer they may be."""
    gap = codes[0] - rest[-1]
    distance = gap / (rest[-1] - rest[(len(rest) - 1) // 2])
    digits = [set(f"{abs(code):g}".partition("e")[0]) - {"."} for code in codes]
    are_nines = all(found == {"9"} for found in digits)
    if repeats.min() < FEWEST_REPEATS:
        # Only its spelling tells a rare code from an outlier.
        return are_nines and codes[0] >= 99 and distance > (10 if len(rest) >= FEWEST_VALUES else 40)
    if distance > 40 or (are_nines and rest[-1] <= 0 and distance > 3):
        return True
    # Where all values repeat, as a city's population does in each of its rows, a repeat says nothing by itself.
    look_chosen = all(len(found) <= 2 for found in digits) or (np.median(counts) <= 2 and repeats.min() > counts.max())
    if len(rest) < FEWEST_VALUES / 2 or not look_chosen:
        return False
    has_other_sign = rest[-1] <= 0 and gap > rest[-1] - rest[len(rest) * 9 // 10 - 1] and codes[0] > 1
    is_common = repeats.sum() >= max(10, counts.sum() / 50)
    return distance > (1 if is_common else 3) or has_other_sign
