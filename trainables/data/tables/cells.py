"""From a column of text to numbers or categories, and the spellings of a missing value.

A column is a Series of stripped text, named after its header and indexed by line of the file. The rules are applied to
its distinct values, with Arrow's string functions.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trainables.data.files import Source

Decimal = Literal["point", "comma"]

TEXT = pd.StringDtype("pyarrow", na_value=np.nan)
"""What pandas 3 calls `str`. In pandas 2, `astype("str")` would write a missing cell as the word "nan"."""
MISSING_ANYWHERE = frozenset(
    {"", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "\\n", "#n/a", "#na", "#nv"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
# Among words, these can be categories of their own.
MISSING_AMONG_NUMBERS = MISSING_ANYWHERE | {"-", "--", "\u2013", "\u2014", ".", "..", "none", "nil", "missing", "-nan"}
NA_CODES = ("NA", "Na")  # Namibia, North America or sodium
YES_OR_NO = ("true", "false", "yes", "no")
TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")

NUMBER_LIKE = re.compile(r"[-+\u2212(]?[$€£¥]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?[-)%]?")
UNCLEAR_POINT = r"[-+]?[1-9]\d{0,2}\.\d{3}"
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_PLAIN = re.compile(rf"[-+]?(?:\d+\.?\d*|\.\d+){_EXPONENT}")
_UNIT = r"^(?P<sign>[-+]?)(?P<before>[$€£¥]?) ?(?P<number>.*?\d)(?P<after> ?[%$€£¥]| ?°[CF]?| [\pL_][\pL\d_/]{0,5}|)$"


def matches(values: Any, pattern: str) -> np.ndarray:
    """Which of these texts match as a whole."""
    return np.asarray(pc.match_substring_regex(values, f"^(?:{pattern})$"))


def _is_among(values: Any, spellings: frozenset[str]) -> np.ndarray:
    return np.asarray(pc.is_in(pc.ascii_lower(values), _as_array(spellings)))


@cache
def _as_array(spellings: frozenset[str]) -> pa.Array:
    return pa.array(list(spellings), pa.large_string())


def _respell(values: pa.Array, chosen: np.ndarray, change: Callable[[str], str]) -> pa.Array:
    """Apply a Python function to the chosen few."""
    if not chosen.any():
        return values
    changed = [change(value) for value in values.filter(chosen).to_pylist()]
    return pc.replace_with_mask(values, chosen, pa.array(changed, values.type))


def present(cells: pd.Series) -> pd.Series:
    """The cells that would not be missing in a column of numbers or dates."""
    return cells[cells.notna() & ~_is_among(pa.array(cells), MISSING_AMONG_NUMBERS)]


class Distinct:
    """A column's distinct `values` in order of appearance, less the missing ones, and how often each occurs."""

    def __init__(self, cells: pd.Series, missing: frozenset[str] = MISSING_AMONG_NUMBERS) -> None:
        encoded = pa.chunked_array(pa.array(cells.array)).combine_chunks().dictionary_encode()
        kept = ~_is_among(encoded.dictionary, missing)
        self.cells = cells
        self.values = encoded.dictionary.filter(kept)
        # Each cell's place in `values`, or -1 if it is missing.
        places = np.append(np.where(kept, kept.cumsum() - 1, -1), -1)
        indices = encoded.indices.fill_null(len(kept)) if encoded.null_count else encoded.indices
        self._places = places[np.asarray(indices)]
        self.counts = np.bincount(self._places + 1, minlength=len(self.values) + 1)[1:]

    def where(self, chosen: np.ndarray) -> pd.Series:
        """The cells that hold the chosen values."""
        return self.cells[np.append(chosen, False)[self._places]]

    def spread(self, results: Any) -> pd.Series:
        """The column with each value replaced by its result, and with gaps where it is missing."""
        spread = pd.api.extensions.take(results, self._places, allow_fill=True)
        return pd.Series(spread, self.cells.index, name=self.cells.name, copy=False)

    def are_slips(self, odd: np.ndarray) -> bool:
        """Whether the odd values are slips in a column of another kind, and not categories such as 1, 2, 3, many."""
        if odd.all():
            return not len(odd)
        cells = self.counts.sum()
        rare = cells >= 8 and self.counts[odd].sum() <= max(1, cells // 200)
        return not odd.any() or rare or (len(odd) > 10 and odd.mean() <= 0.1)


class Numbers:
    """A column's distinct values as numbers under either decimal mark, with NaN where one does not fit that mark."""

    def __init__(self, column: Distinct) -> None:
        self.column = column
        unusual = matches(column.values, r"\(.*|.*-|.*[^ -~].*")
        spelt, self.unit = _without_unit(_respell(column.values, unusual, _plain_sign))
        self.point = _under(spelt, "point")
        self.comma = _under(spelt, "comma")
        self.odd = np.isnan(self.point) & np.isnan(self.comma)

    @property
    def is_code(self) -> bool:
        """Whether a number would lose something: the zeros of 007, or the end of a long serial number."""
        values = self.column.values
        return bool(matches(values, r"0\d+|\d{16,}").any() and not matches(values, "(?s).*[.,].*").any())

    @property
    def mark(self) -> Decimal | None:
        """The decimal mark that more cells fit, if either."""
        lead = self.column.counts[np.isnan(self.comma)].sum() - self.column.counts[np.isnan(self.point)].sum()
        if lead == 0:
            return None
        return "point" if lead > 0 else "comma"

    @property
    def unclear(self) -> np.ndarray:
        """Which values depend on the decimal mark, as 1.234 does."""
        return (self.point != self.comma) & ~self.odd

    def under(self, mark: Decimal, source: Source) -> pd.Series:
        """The column as floats, or as integers if all are whole and none is missing."""
        values = self.comma if mark == "comma" else self.point
        if (unfit := np.isnan(values)).any():
            raise source.refuse(self.column.where(unfit), f"does not fit a column with a decimal {mark}. Use one mark.")
        is_complete = self.column.counts.sum() == len(self.column.cells)
        return self.column.spread(_integers_if_whole(values) if is_complete else values)

    def look_like_amounts(self) -> bool:
        """Whether a column with odd values is more likely measurements than categories such as 1, 2, 3, many."""
        numbers = np.fmax(self.point, self.comma)[~self.odd]
        counts = self.column.counts
        if self.is_code or not len(numbers):
            return False
        if matches(self.column.values.filter(self.odd), r"[<>≤≥]=? ?[-+]?[\d.,]+(?:[eE][-+]?\d+)?.{0,8}").any():
            return True
        return counts[self.odd].sum() < counts.sum() / 2 and (len(numbers) > 10 or (numbers != numbers.round()).any())


def _integers_if_whole(values: np.ndarray) -> np.ndarray:
    return values.astype("int64") if ((values == values.round()) & (np.abs(values) < 2**53)).all() else values


def plain_numbers(cells: pd.Series) -> tuple[np.ndarray, Decimal | None] | None:
    """A shortcut past `Numbers` for the commonest columns, which Arrow reads in one step. Also gives their mark.

    They hold whole numbers that are no codes, or numbers whose first few show a decimal point.
    """
    text = pa.array(cells.array)
    first = [cell for cell in text[:20].to_pylist() if cell.lower() not in MISSING_AMONG_NUMBERS]
    if not first or not all(map(_PLAIN.fullmatch, first)):
        return None
    if (missing := _is_among(text, MISSING_AMONG_NUMBERS)).any():
        text = text.filter(~missing)
    has_point = any("." in cell and not re.match(rf"{UNCLEAR_POINT}(?!\d)", cell) for cell in first)
    try:
        parsed = text.cast("float64" if has_point else "int64")
    except pa.ArrowInvalid:
        return None
    values = np.asarray(parsed, dtype="float64")
    if not (np.abs(values) < (np.inf if has_point else 1e15)).all():
        return None
    if not has_point and not parsed.cast(text.type).equals(text):  # as with 007
        return None
    column = np.full(len(cells), np.nan)
    column[~missing] = values
    return _integers_if_whole(column), "point" if has_point else None


def _plain_sign(cell: str) -> str:
    cell = re.sub("^[\u2212\u2013]", "-", unicodedata.normalize("NFKC", cell))
    return re.sub(r"^\((.*)\)$|^([\d.,]+)-$", r"-\1\2", cell)


def _without_unit(values: pa.Array) -> tuple[pa.Array, str]:
    """Strip a unit or currency that every value shares."""
    first = pc.extract_regex(values[:1], _UNIT).drop_null().to_pylist()
    if not any(parts["before"] or parts["after"] for parts in first):
        return values, ""
    sign, before, number, after = pc.extract_regex(values, _UNIT).flatten()
    nothing = pa.scalar("", values.type)
    units = pc.utf8_trim_whitespace(pc.binary_join_element_wise(before, after, nothing)).drop_null().unique()
    if len(units) > 1:
        return values, ""
    return pc.coalesce(pc.binary_join_element_wise(sign, number, nothing), values), units[0].as_py()


def _under(values: pa.Array, mark: Decimal) -> np.ndarray:
    """The values as numbers with this decimal mark, and NaN where one does not fit it."""
    dot = r"\." if mark == "point" else ","
    group = "[, '\u2019]" if mark == "point" else "[. '\u2019]"
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+"
    if mark == "point":
        whole += rf"|[1-9]\d?(?:{group}\d\d)+,\d{{3}}"  # India's 1,23,456
    fits = matches(values, rf"[-+]?(?:(?:(?:{whole})(?:{dot}\d*)?|{dot}\d+){_EXPONENT}|[iI]nf(?:inity)?)")
    plain = pc.replace_substring(pc.replace_substring_regex(values.filter(fits), group, ""), ",", ".")
    numbers = np.full(len(values), np.nan)
    numbers[fits] = plain.cast("float64")
    return numbers


def na_is_a_code(values: Sequence[str] | pa.Array) -> bool:
    """Whether `NA` is a code in a column with these values: it is among other codes of two letters."""
    values = pa.array(values, pa.large_string())
    others = values.filter(~_is_among(values, MISSING_ANYWHERE))
    return bool(matches(others, "[A-Z][A-Za-z]?").all() and matches(others, "..").any())


def to_text(column: Distinct, keep_na: bool, respelt: dict[str, str]) -> pd.Series:
    """The column as text, with NaN where a value is missing."""
    values = _respell(column.values, np.asarray(pc.is_in(column.values, pa.array(respelt, "str"))), respelt.__getitem__)
    text = column.spread(pd.array(values, dtype=TEXT))
    return text.mask(column.cells.isin(NA_CODES), column.cells) if keep_na else text


def plain_typography(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(TYPOGRAPHY)


def find_respellings(column: Distinct, source: Source) -> dict[str, str]:
    """Spellings that differ only in typography, each with the commonest one. Others that look alike get a warning."""
    values = column.values.take(np.argsort(-column.counts, kind="stable"))
    looks = _respell(values, ~np.asarray(pc.string_is_ascii(values)), plain_typography)
    if _is_among(looks, frozenset(YES_OR_NO)).all():
        looks = pc.ascii_lower(looks)
    loose = pc.utf8_rtrim(_respell(pc.ascii_lower(looks), ~np.asarray(pc.string_is_ascii(looks)), str.casefold), ".")
    if len(loose.unique()) == len(loose):
        return {}
    table = pa.table({"value": values, "look": looks, "loose": loose}).to_pandas()
    table["usual"] = table.groupby("look")["value"].transform("first")
    kept = table[table["value"] == table["usual"]]
    if len(repeats := kept["loose"][kept["loose"].duplicated()]):
        alike = list(kept["value"][kept["loose"] == repeats.iloc[0]])
        source.warn(
            f"has {alike} in column {column.cells.name!r}, which count as different. If they are not, spell them alike."
        )
    return dict(table.drop(kept.index)[["value", "usual"]].to_numpy())
