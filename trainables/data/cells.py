"""From a column of text to numbers, and the spellings of a missing value.

A column is a Series of stripped text, named after its header and indexed by line of the file.
"""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from trainables.errors import SettingError

MISSING_ANYWHERE = frozenset(
    {"", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "\\n", "#n/a", "#na", "#nv"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
# Among words, these can be categories of their own.
MISSING_AMONG_NUMBERS = MISSING_ANYWHERE | {"-", "--", "\u2013", "\u2014", ".", "..", "none", "nil", "missing", "-nan"}

NUMBER_LIKE = re.compile(r"[-+\u2212(]?[$€£¥]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?[-)%]?")
UNCLEAR_POINT = r"[-+]?[1-9]\d{0,2}\.\d{3}"
_PLAIN = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_UNIT = r"^(?P<sign>[-+]?)(?P<before>[$€£¥]?) ?(?P<number>.*?\d)(?P<after> ?[%$€£¥]| ?°[CF]?| [^\W\d][\w/]{0,5}|)$"


@dataclass(frozen=True)
class Source:
    """The file that messages speak of. `option_prefix` is set when its user can reach the reader's options."""

    path: Path | str
    option_prefix: str | None = None

    def or_set(self, option: str, value: str) -> str:
        """The end of a sentence that offers an option as a second way out."""
        return "" if self.option_prefix is None else f", or set {self.option_prefix}{option}={value}"

    def warn(self, finding: str) -> None:
        warnings.warn(f"{self.path} {finding}", UserWarning, stacklevel=3)

    def refuse(self, cells: pd.Series, problem: str) -> SettingError:
        """An error about the first of these cells."""
        more = f" (and {len(cells) - 1} more)" if len(cells) > 1 else ""
        where = f"{self.path}, line {cells.index[0]}, column {cells.name!r}"
        return SettingError(f"{where}: {str(cells.iloc[0])!r}{more} {problem}")


def present(cells: pd.Series) -> pd.Series:
    """The cells that would not be missing in a column of numbers or dates."""
    return cells[cells.notna() & ~cells.str.lower().isin(MISSING_AMONG_NUMBERS)]


def to_text(cells: pd.Series) -> pd.Series:
    """The column as text, with NaN where a value is missing."""
    missing = cells.str.lower().isin(MISSING_ANYWHERE)
    others = cells[~missing].dropna()
    if len(others) and others.str.fullmatch("[A-Z][A-Za-z]?").all() and (others.str.len() == 2).any():
        missing &= ~cells.isin(["NA", "Na"])  # Namibia, North America or sodium, among such codes
    return cells.mask(missing)


@dataclass(frozen=True)
class Readings:
    """A column's present cells as numbers under either decimal mark, with NaN where a cell does not fit it."""

    cells: pd.Series
    point: pd.Series
    comma: pd.Series
    unit: str = ""

    @property
    def mark(self) -> str | None:
        """The decimal mark that more cells fit, if either."""
        lead = self.point.count() - self.comma.count()
        return "." if lead > 0 else "," if lead < 0 else None

    @property
    def odd(self) -> pd.Series:
        """The cells that are no number under either mark."""
        return self.cells[self.point.isna() & self.comma.isna()]

    @property
    def is_code(self) -> bool:
        """Whether a number would lose something: the zeros of 007, or the end of a long serial number."""
        if self.cells.str.contains(r"[.,]").any():
            return False
        return bool(self.cells.str.fullmatch(r"0\d+|\d{16,}").any())


def read_numbers(cells: pd.Series) -> Readings:
    """Try a column as numbers."""
    cells = present(cells)
    spelt, unit = cells, ""
    if not cells.str.fullmatch(_PLAIN).all():
        spelt, unit = _without_unit(_plain_signs(cells))
    return Readings(cells, _under(spelt, ".", ","), _under(spelt, ",", "."), unit)


def _plain_signs(cells: pd.Series) -> pd.Series:
    spelt = cells.str.normalize("NFKC").str.replace("^[\u2212\u2013]", "-", regex=True)
    return spelt.str.replace(r"^\((.*)\)$", r"-\1", regex=True).str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)


def _without_unit(cells: pd.Series) -> tuple[pd.Series, str]:
    """Strip a unit or currency that every cell shares."""
    if not re.match(_UNIT, cells.iloc[0]):
        return cells, ""
    parts = cells.str.extract(_UNIT)
    units = (parts["before"] + parts["after"]).str.strip().dropna()
    if units.nunique() != 1 or not units.iloc[0]:
        return cells, ""
    return (parts["sign"] + parts["number"]).fillna(cells).rename(cells.name), units.iloc[0]


def _under(cells: pd.Series, mark: str, thousands: str) -> pd.Series:
    group, dot = f"[{thousands} '\u2019]", re.escape(mark)
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[1-9][0-9]?(?:{group}[0-9]{{2}})+,[0-9]{{3}})"
    if mark == ",":
        whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+)"  # without India's 1,23,456
    fits = cells.str.fullmatch(
        rf"[-+]?(?:(?:{whole}(?:{dot}[0-9]*)?|{dot}[0-9]+)(?:[eE][-+]?[0-9]+)?|[iI]nf(?:inity)?)"
    )
    plain = cells[fits].str.replace(group, "", regex=True).str.replace(mark, ".", regex=False)
    return plain.astype("float64").reindex(cells.index)


def mostly(cells: pd.Series, odd: pd.Series) -> bool:
    """Whether the odd cells are slips in a column of another kind, and not categories such as 1, 2, 3, many."""
    if len(odd) == len(cells):
        return False
    rare = len(cells) >= 8 and len(odd) <= max(1, len(cells) // 200)
    return rare or (cells.nunique() > 10 and odd.nunique() <= 0.1 * cells.nunique())


def to_numbers(readings: Readings, source: Source, decimal: str | None, usual_marks: str = ".") -> pd.Series:
    """Settle on one reading. `usual_marks` holds the decimal marks that the rest of the file makes plausible."""
    cells, mark = readings.cells, decimal or readings.mark
    if len(odd := readings.odd):
        as_text = source.or_set("text", f"[{cells.name}] for categories")
        raise source.refuse(odd, f"is not a number. Correct or empty the cell{as_text}.")
    if mark is None and len(unclear := cells[readings.point != readings.comma]):
        if len(usual_marks) != 1 and not readings.point.isna().any():
            raise source.refuse(
                unclear,
                "can hold a decimal mark or a thousands mark. Save the file with commas between cells, decimal points "
                f"and no thousands marks{source.or_set('decimal', 'point or comma')}.",
            )
        mark = usual_marks[:1]
    values = readings.comma if mark == "," else readings.point
    if values.isna().any():
        name = "comma" if mark == "," else "point"
        raise source.refuse(cells[values.isna()], f"does not fit a column with a decimal {name}. Use one mark.")
    if readings.unit:
        source.warn(f"has {readings.unit!r} beside the numbers of column {cells.name!r}. They are read without it.")
    return values
