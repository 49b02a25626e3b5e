"""From an xlsx workbook to rows of cells."""

import io
import re
import warnings
import zipfile
import zlib
from datetime import datetime
from typing import Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import get_column_letter, range_boundaries

from trainables.data.files import Source, check_unpacked_size
from trainables.data.tables.cells import UNCLEAR_POINT
from trainables.data.tables.grids import Grid, tidy
from trainables.errors import SettingError, nearest

MAX_SHEET_CELLS = 50_000_000
MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")

Sheet = dict[int, list[str]]
"""The rows that hold anything, by line. Each ends with its last filled cell."""


def workbook_grid(data: bytes, source: Source, sheet: str | None) -> Grid:
    """The named sheet, or the first visible one that holds a table."""
    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl remarks on styles and extensions that it skips
            sheets = _read_sheets(data, source, sheet)
    except SettingError:
        raise
    except (zipfile.BadZipFile, zlib.error, LookupError, OSError, ValueError, SyntaxError):
        raise SettingError(f"{source.path} is an archive, but no readable xlsx workbook. Save it as CSV.") from None
    tables = [name for name, rows in sheets.items() if sum(sum(map(bool, row)) > 1 for row in rows.values()) > 1]
    if len(tables) > 1:
        source.warn(
            f"has tables on the sheets {tables}, and the first is read. For another, move it to the front"
            f"{source.or_set('sheet', 'NAME')}."
        )
    rows = sheets[tables[0]] if tables else max(sheets.values(), key=len, default={})
    width = max(map(len, rows.values()), default=0)
    _check_size(len(rows), width, source)
    lines = sorted(rows)
    cells = [cell for line in lines for cell in rows[line] + [""] * (width - len(rows[line]))]
    return Grid.of(cells, [width] * len(lines), lines)


def _read_sheets(data: bytes, source: Source, sheet: str | None) -> dict[str, Sheet]:
    # Only in read-only mode does openpyxl skip the empty cells up to the last one that has a format.
    reader = ExcelReader(io.BytesIO(data), read_only=True, data_only=True)
    check_unpacked_size(source.path, sum(part.file_size for part in reader.archive.infolist()), len(data))
    reader.read()
    pages = [page for page in reader.wb.worksheets if page.sheet_state == "visible"]
    if sheet is not None:
        pages = [page for page in reader.wb.worksheets if page.title.strip().casefold() == sheet.strip().casefold()]
        if not pages:
            raise SettingError(f"{source.path} has no sheet {sheet!r}. {nearest(sheet, reader.wb.sheetnames)}")
    parts = {entry.name: relation.target for entry, relation in reader.parser.find_sheets()}
    return {page.title: _read_sheet(page, reader.archive.read(parts[page.title]), source) for page in pages}


def _read_sheet(page: Any, xml: bytes, source: Source) -> Sheet:
    page.reset_dimensions()
    rows = {}
    cells = 0
    for line, values in enumerate(page.iter_rows(values_only=True), 1):
        filled = {column: text for column, value in enumerate(values) if value is not None and (text := _text(value))}
        if filled:
            rows[line] = [filled.get(column, "") for column in range(max(filled) + 1)]
            cells += len(rows[line])
            _check_size(len(rows), cells // len(rows), source)
    # A cell merged downwards stands for each of its rows. Read-only sheets do not list their merged cells.
    for merged in MERGED_RANGE.findall(xml):
        column, top, _, bottom = range_boundaries(merged.decode())
        if any(value := rows.get(top, [])[column - 1 : column]):
            _check_size(bottom - top, column, source)
            for line in range(top + 1, bottom + 1):
                row = rows.setdefault(line, [])
                row += [""] * (column - len(row))
                row[column - 1 : column] = value
    return rows


def _check_size(rows: int, width: int, source: Source) -> None:
    if rows * width > MAX_SHEET_CELLS:
        raise SettingError(
            f"{source.path} has a sheet with {rows:,} rows and values as far as column {get_column_letter(width)}. "
            f"The limit is {MAX_SHEET_CELLS:,} cells. Delete what lies beside the table, or save it as CSV."
        )


def _text(value: Any) -> str:
    if isinstance(value, float):
        # A stored number is never in doubt: a fourth decimal keeps 1.234 from passing for thousands.
        return f"{value!r}0" if re.fullmatch(UNCLEAR_POINT, repr(value)) else repr(value).removesuffix(".0")
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return tidy(str(value)).strip()
