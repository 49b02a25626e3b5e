"""The one reader of tables, as people save them."""

import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import pandas as pd

from trainables.data.cells import Readings, Source, mostly, present, read_numbers, to_numbers, to_text
from trainables.data.dates import DATE, from_day_numbers, to_dates
from trainables.data.grids import decode, text_grid, tidy, workbook_grid
from trainables.data.layout import cut_table
from trainables.errors import SettingError, nearest

Decimal = Literal["point", "comma"]
DateOrder = Literal["day_first", "month_first"]
YES_OR_NO = ("true", "false", "yes", "no")
TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


def read_table(
    path: str | Path,
    *,
    columns: Sequence[str] | None = None,
    text: Sequence[str] = (),
    numbers: Sequence[str] = (),
    skip: Sequence[str] = (),
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: Decimal | None = None,
    date_order: DateOrder | None = None,
    by_line: bool = False,
    option_prefix: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, xlsx or Parquet file into columns of numbers, timestamps or text.

    Only `columns` are read, if given, and never those in `skip`. Those in `text` and `numbers` must be of that kind.
    With `by_line` the index holds each row's line in the file. What is ambiguous raises `SettingError`, and what is
    left out is named in a warning. A task that offers these options as settings passes `option_prefix="task."`, so
    that messages name them.
    """
    cells = open_table(Source(path, option_prefix), sheet, encoding, decimal, date_order)
    wanted, as_text, as_numbers, skipped = (
        {find_column(cells.frame, name, path) for name in ([names] if isinstance(names, str) else names)}
        for names in (columns or list(cells.frame), text, numbers, skip)
    )
    readers = dict.fromkeys(as_text, cells.text) | dict.fromkeys(as_numbers, cells.numbers)
    names = [name for name in cells.frame if name in wanted and name not in skipped]
    table = pd.DataFrame({name: readers.get(name, cells.infer)(name) for name in names}, index=cells.frame.index)
    return table if by_line else table.reset_index(drop=True)


def find_column(columns: Iterable[str], name: str, where: object = "The table") -> str:
    """The column that a user means by `name`, whatever its letter case, spaces, hyphens and underscores."""
    known = list(columns)
    if name in known:
        return name
    matches = [column for column in known if column_key(column) == column_key(name)]
    if len(matches) > 1:
        raise SettingError(f"{where} has several columns that {name!r} can mean: {matches}. Give the exact spelling.")
    if not matches:
        raise SettingError(f"{where} has no column {name!r}. {nearest(str(name), map(str, known))}")
    return matches[0]


def column_key(name: object) -> str:
    """What all spellings of a column's name share."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


@dataclass(frozen=True, eq=False)
class Cells:
    """A table before its columns have kinds: text, or whatever a Parquet file stores, indexed by line."""

    frame: pd.DataFrame
    source: Source
    separator: str | None = None
    decimal: Decimal | None = None
    date_order: DateOrder | None = None

    @cached_property
    def _readings(self) -> dict[str, Readings]:
        return {name: read_numbers(column) for name, column in self.frame.items() if column.dtype == "str"}

    def kind(self, name: str) -> Literal["numbers", "dates", "text"]:
        """What most of a column's cells are."""
        if name not in self._readings:
            return "dates" if self.frame[name].dtype.kind == "M" else "numbers"
        readings = self._readings[name]
        cells, odd = readings.cells, readings.odd
        if not readings.is_code and (odd.empty or mostly(cells, odd)):
            return "numbers"
        odd = cells[~cells.str.fullmatch(DATE)]
        return "dates" if odd.empty or mostly(cells, odd) else "text"

    def infer(self, name: str) -> pd.Series:
        column = {"numbers": self.numbers, "dates": self.dates, "text": self.text}[self.kind(name)](name)
        if column.dtype.kind in "if" and (stamps := from_day_numbers(column)) is not None:
            self.source.warn(
                f"has a spreadsheet's day numbers in column {name!r}. They are read as dates, from {stamps.min()}."
            )
            return stamps
        return column

    def numbers(self, name: str) -> pd.Series:
        """The column as floats, or as integers if all are whole and none is missing."""
        column = self.frame[name]
        if column.dtype.kind == "M":
            raise self.source.refuse(column, "is a date, not a number.")
        if name not in self._readings:
            return column
        readings = self._readings[name]
        mark = {"point": ".", "comma": ",", None: None}[self.decimal]
        values = to_numbers(readings, self.source, mark, self._usual_marks(readings)).reindex(column.index)
        return values.astype("int64") if ((values % 1 == 0) & (values.abs() < 2**53)).all() else values

    def _usual_marks(self, readings: Readings) -> str:
        marks = {other.mark for other in self._readings.values() if other.mark and other.odd.empty}
        if self.separator is None:
            marks.discard(".")  # a workbook's stored numbers say nothing about those typed as text
        if marks:
            return "".join(sorted(marks))
        return ".," if self.separator == ";" or readings.cells.str.contains(",").any() else "."

    def dates(self, name: str) -> pd.Series:
        column = self.frame[name]
        if column.dtype.kind == "M":
            return column
        return to_dates(present(column.astype("str")), self.source, self.date_order).reindex(column.index)

    def text(self, name: str) -> pd.Series:
        column = to_text(self.frame[name].astype("str"))
        values = column.value_counts().index
        looks = values.str.normalize("NFKC").str.translate(TYPOGRAPHY)
        if set(looks.str.lower()) <= set(YES_OR_NO):
            looks = looks.str.lower()
        if looks.has_duplicates:
            # Spellings that differ only in typography take the commonest one's.
            column = column.map(pd.Series(values, values).groupby(looks.to_numpy()).transform("first"))
            values, looks = values[~looks.duplicated()], looks.unique()
        loose = looks.str.casefold().str.rstrip(".")
        if loose.has_duplicates:
            alike = list(values[loose == loose[loose.duplicated()][0]])
            self.source.warn(
                f"has {alike} in column {name!r}, which count as different. If they are not, spell them alike."
            )
        return column


def open_table(
    source: Source,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: Decimal | None = None,
    date_order: DateOrder | None = None,
) -> Cells:
    """Find the table in a file, whose format is told by its content."""
    if decimal not in (None, "point", "comma"):
        raise SettingError(f"decimal={decimal!r} should be 'point' or 'comma'.")
    if date_order not in (None, "day_first", "month_first"):
        raise SettingError(f"date_order={date_order!r} should be 'day_first' or 'month_first'.")
    data = read_bytes(Path(source.path))
    is_workbook, is_parquet = data.startswith(b"PK\x03\x04"), data.startswith(b"PAR1\x15")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise SettingError(f"{source.path} is an old or password-protected workbook. Save it as plain xlsx or CSV.")
    if sheet is not None and not is_workbook:
        raise SettingError(f"{source.path} is no workbook, so it has no sheet {sheet!r}. Leave `sheet` unset.")
    if encoding is not None and (is_workbook or is_parquet):
        raise SettingError(f"{source.path} is no text file, so {encoding!r} cannot apply. Leave `encoding` unset.")
    if is_parquet:
        return Cells(_parquet_frame(data, source), source, None, decimal, date_order)
    grid = workbook_grid(data, source, sheet) if is_workbook else text_grid(decode(data, source, encoding), source)
    return Cells(cut_table(grid, source), source, grid.separator, decimal, date_order)


def read_text(path: str | Path) -> str:
    """A text file in any of the encodings that tables may have."""
    return decode(read_bytes(Path(path)), Source(path))


def read_bytes(path: Path) -> bytes:
    """A file's content, unpacked if it is gzipped."""
    try:
        data = path.read_bytes()
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except FileNotFoundError:
        beside = [other.name for other in path.parent.glob("*")]
        raise SettingError(f"There is no file {path}. {nearest(path.name, beside) if beside else ''}".strip()) from None
    except (OSError, EOFError, zlib.error) as error:
        raise SettingError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _parquet_frame(data: bytes, source: Source) -> pd.DataFrame:
    try:
        frame = pd.read_parquet(io.BytesIO(data))
    except (ValueError, OSError) as error:
        raise SettingError(f"{source.path} is not a whole Parquet file: {error}") from None
    if frame.empty:
        raise SettingError(f"{source.path} has no rows.")
    frame = frame.reset_index(drop=not any(frame.index.names) and frame.index.dtype.kind != "M")
    frame.index = pd.RangeIndex(1, len(frame) + 1, name="line")
    return pd.DataFrame({tidy(str(name)).strip(): _stored_column(column) for name, column in frame.items()})


def _stored_column(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "M":
        return pd.to_datetime(column, utc=True).dt.tz_localize(None).dt.as_unit("us")
    if column.dtype.kind in "iuf":
        return column.astype("float64" if column.dtype.kind == "f" or column.hasnans else "int64")
    return column.astype("str").fillna("").map(tidy).astype("str").str.strip()
