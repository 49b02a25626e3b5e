"""The one reader of tables, as people save them."""

import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import tzinfo
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from trainables.data.files import Source, check_unpacked_size, decode, read_bytes
from trainables.data.tables.cells import TEXT, Decimal
from trainables.data.tables.columns import Cells, ColumnFormat
from trainables.data.tables.dates import DateOrder
from trainables.data.tables.gap_codes import Gaps, refuse_codes, without_codes
from trainables.data.tables.grids import Grid, split_text, tidy
from trainables.data.tables.layout import cut_table
from trainables.errors import SettingError, nearest

PARQUET_START = b"PAR1\x15"
ZIP_START = b"PK\x03\x04"
OLD_WORKBOOK_START = b"\xd0\xcf\x11\xe0"
READ_BY_FORMATS = "read_by_formats"
"""Set in the `attrs` of a table that was read by saved formats. Its NaN are true gaps, and never the code `NA`."""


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
    gaps: Gaps = (),
    strict: bool = True,
    formats: dict[str, ColumnFormat] | None = None,
    by_line: bool = False,
    option_prefix: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, xlsx or Parquet file into columns of numbers, timestamps or text.

    Only `columns` are read, if given, and never those in `skip`. Those in `text` and `numbers` must be of that kind.
    A column that the dict `formats` knows is read as it says, and the others are added to it, so that one dict makes
    a later file read as the training file did. With `by_line` the index holds each row's line in the file.
    `gaps` lists the numbers and dates that stand for a missing value.

    What is ambiguous raises `SettingError`, and so does what is probably misread, unless `strict` is off. What is left
    out is named in a warning. A task that offers these options as settings passes `option_prefix="task."`.
    """
    cells = open_table(Source(path, option_prefix, strict), sheet, encoding, decimal, date_order)
    table = read_columns(cells, columns, text, numbers, skip, formats, gaps)
    return table if by_line else table.reset_index(drop=True)


def read_columns(
    cells: Cells,
    columns: Sequence[str] | None = None,
    text: Sequence[str] = (),
    numbers: Sequence[str] = (),
    skip: Sequence[str] = (),
    formats: dict[str, ColumnFormat] | None = None,
    gaps: Gaps = (),
) -> pd.DataFrame:
    """Give the cells of an opened table their kinds. The arguments are those of `read_table`."""
    known = list(cells.frame)
    formats = {} if formats is None else formats
    wanted, as_text, as_numbers, skipped = (
        set(find_columns(known, [names] if isinstance(names, str) else names, cells.source.path))
        for names in (columns or known, text, numbers, skip)
    )
    by_key = {column_key(name): saved for name, saved in formats.items()}
    cells.saved = {name: saved for name in known if (saved := formats.get(name) or by_key.get(column_key(name)))}
    kinds: dict[str, str] = {name: saved["kind"] for name, saved in cells.saved.items()}
    kinds |= dict.fromkeys(as_text, "text") | dict.fromkeys(as_numbers, "numbers")
    readers = {"text": cells.text, "numbers": cells.numbers}
    arrays = {}
    for name in known:
        if name in wanted and name not in skipped:
            read = readers.get(kinds.get(name, ""), cells.infer)
            column = without_codes(read(name), gaps)
            refuse_codes(column, cells.source, gaps)
            arrays[name] = column.array
    formats.update({name: found for name, found in cells.found.items() if name not in cells.saved})
    table = pd.DataFrame(arrays, index=cells.frame.index)
    if cells.saved:
        table.attrs[READ_BY_FORMATS] = True
    return table


def find_column(columns: Iterable[str], name: str, where: object = "The table") -> str:
    """The column that a user means by `name`, whatever its letter case, spaces, hyphens and underscores."""
    return find_columns(columns, [name], where)[0]


def find_columns(columns: Iterable[str], names: Sequence[str], where: object) -> list[str]:
    """`find_column` for many names, in one pass over the columns."""
    known = dict.fromkeys(columns)
    inexact = [name for name in names if name not in known]
    by_key: dict[str, list[str]] = {}
    if inexact:
        for column in known:
            by_key.setdefault(column_key(column), []).append(column)
    for name in inexact:
        if len(matches := by_key.get(column_key(name), [])) > 1:
            raise SettingError(
                f"{where} has several columns that {name!r} can mean: {matches}. Give the exact spelling."
            )
        if not matches:
            raise SettingError(f"{where} has no column {name!r}. {nearest(str(name), map(str, known))}")
    return [name if name in known else by_key[column_key(name)][0] for name in names]


def column_key(name: object) -> str:
    """What all spellings of a column's name share."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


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
    if data.startswith(OLD_WORKBOOK_START):
        raise SettingError(f"{source.path} is an old or password-protected workbook. Save it as plain xlsx or CSV.")
    if sheet is not None and not data.startswith(ZIP_START):
        raise SettingError(f"{source.path} is no workbook, so it has no sheet {sheet!r}. Leave `sheet` unset.")
    if encoding is not None and data.startswith((ZIP_START, PARQUET_START)):
        raise SettingError(f"{source.path} is no text file, so {encoding!r} cannot apply. Leave `encoding` unset.")
    if data.startswith(PARQUET_START):
        frame, zones = _parquet_frame(data, source)
        return Cells(frame, source, None, decimal, date_order, zones=zones)
    if data.startswith(ZIP_START):
        from trainables.data.tables.workbooks import workbook_grid  # openpyxl is slow to import

        frame, units = cut_table(workbook_grid(data, source, sheet), source)
        return Cells(frame, source, None, decimal, date_order, units)
    blocks, separator = split_text(decode(data, source, encoding), source)
    del data  # the cells take as much memory again
    frame, units = cut_table(Grid.join(blocks), source)
    return Cells(frame, source, separator, decimal, date_order, units)


def read_text(path: str | Path) -> str:
    """A text file in any of the encodings that tables may have."""
    return tidy(decode(read_bytes(Path(path)), Source(path)))


def _parquet_frame(data: bytes, source: Source) -> tuple[pd.DataFrame, dict[str, tzinfo]]:
    """The file's columns as numbers, timestamps in UTC or text, and the time zones that it stores."""
    try:
        facts = pq.read_metadata(pa.BufferReader(data))
        check_unpacked_size(source.path, 8 * facts.num_rows * facts.num_columns, len(data))
        frame = pd.read_parquet(io.BytesIO(data))
    except SettingError:
        raise
    except (ValueError, OSError) as error:
        raise SettingError(f"{source.path} is not a whole Parquet file: {error}") from None
    if frame.empty:
        raise SettingError(f"{source.path} has no rows.")
    frame = frame.reset_index(drop=not any(frame.index.names) and frame.index.dtype.kind != "M")
    named = {tidy(str(name)).strip(): column for name, column in frame.items()}
    zones = {name: column.dt.tz for name, column in named.items() if isinstance(column.dtype, pd.DatetimeTZDtype)}
    columns = {name: _stored_column(column).array for name, column in named.items()}
    return pd.DataFrame(columns, index=pd.RangeIndex(1, len(frame) + 1, name="line")), zones


def _stored_column(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "M":
        return pd.to_datetime(column, utc=True).dt.tz_localize(None).dt.as_unit("us")
    if column.dtype.kind in "iuf":
        return column.astype("float64" if column.dtype.kind == "f" or column.hasnans else "int64")
    places, values = pd.factorize(column.astype(TEXT).fillna(""))
    return pd.Series([tidy(value).strip() for value in values.tolist()], dtype=TEXT).take(places)
