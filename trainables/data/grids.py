"""From a file's bytes to rows of text: encodings, separators and workbooks."""

import codecs
import csv
import io
import re
import unicodedata
import warnings
import zipfile
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any

from trainables.data.cells import NUMBER_LIKE, UNCLEAR_POINT, Source
from trainables.errors import SettingError, nearest

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Grid:
    """A file's rows that hold anything, each with the line on which it starts. A workbook has no separator."""

    rows: list[list[str]]
    lines: list[int]
    separator: str | None


def decode(data: bytes, source: Source, encoding: str | None = None) -> str:
    """Text in the given encoding, else the one its mark announces, else UTF-8, else Windows-1252."""
    encoding = encoding or next((name for mark, name in BYTE_ORDER_MARKS if data.startswith(mark)), None)
    head = data[:400]
    if encoding is None and head.count(0) > len(head) / 4:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8")
    except LookupError:
        raise SettingError(f"{encoding!r} is not an encoding. Examples: utf-8, cp1252, shift_jis.") from None
    except UnicodeDecodeError as error:
        if encoding:
            raise SettingError(
                f"{source.path} is not {encoding} text (byte {error.start}). Save it as UTF-8."
            ) from None
        text = data.decode("cp1252", errors="replace")
        example = re.search(r"\w*[^\x00-\x7f]+\w*", text)
        source.warn(
            f"is not UTF-8, and is read as Windows-1252. If {example[0] if example else ''!r} is misspelt, "
            f"save the file as UTF-8{source.or_set('encoding', 'NAME')}."
        )
    if len(re.findall(r"[\x01-\x08\x0e-\x19]", text[:2000])) > 3:
        raise SettingError(f"{source.path} is not a text file. Save it as CSV, TSV, xlsx or Parquet.")
    return tidy(text)


def tidy(text: str) -> str:
    """One spelling for text that looks the same: composed accents, plain spaces, nothing invisible."""
    if not text.isascii():
        text = re.sub("[\u00a0\u202f\u2009]", " ", re.sub("[\ufeff\u200b]", "", unicodedata.normalize("NFC", text)))
    return text.replace("\0", "").rstrip("\x1a")


def text_grid(text: str, source: Source) -> Grid:
    """Split delimited text."""
    # Lines that are no data are blanked, not removed, so that messages count lines as an editor does.
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text.replace("\r\n", "\n").replace("\r", "\n"))
    if hint := re.match(r'(?i)"?sep=(.)"?[^\w\n]*(?=\n)', text):
        text, separator = text[hint.end() :], hint[1]
    else:
        separator = _find_separator(text)
    if separator == " ":
        text = re.sub(r"(?m)^ +| +$", "", text)
    rows, lines, line = [], [], 1
    # A space after a closing quote is harmless. Any other stray quote could swallow rows, so reading is strict.
    if separator != " ":
        text = re.sub(rf'(?m)(?<=[^"{re.escape(separator)}\s])" +(?={re.escape(separator)}|$)', '"', text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append(cells)
                lines.append(line)
            line = reader.line_num + 1
    except csv.Error as error:
        raise SettingError(
            f'{source.path}, line {line}: a quote does not close at the end of its cell ({error}). Write "" for a '
            "quote inside a quoted cell."
        ) from None
    return Grid(rows, lines, separator)


def _find_separator(text: str) -> str:
    lines = list(islice((line for line in io.StringIO(text) if line.strip()), SAMPLE_ROWS))
    lines = [line for line in lines if not line.startswith("# ")] or lines
    if len(lines) > 1 and "," not in lines[0] and all(NUMBER_LIKE.fullmatch(line.strip()) for line in lines[1:]):
        return ";"  # one column, whose commas are decimal
    fits = {separator: _fit(lines, separator) for separator in "\t;|,"}
    best = max(fits, key=lambda separator: fits[separator])
    if fits[best][0] >= 0.5:
        return best
    regular, numeric = _fit([line.strip() for line in lines], " ")
    return " " if regular > 0.9 and numeric > 0.5 else ","


def _fit(lines: list[str], separator: str) -> tuple[float, float]:
    """The share of rows that split into the usual number of cells, and the share of cells that are numbers."""
    try:
        rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return 0, 0
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths:
        return 0, 0
    # Rows of another width count for something: some programs leave out a row's empty last cells.
    regular = (max(widths.values()) + widths.total()) / (2 * len(rows))
    cells = [cell.strip() for row in rows for cell in row]
    return regular, sum(bool(NUMBER_LIKE.fullmatch(cell)) for cell in cells) / len(cells)


def workbook_grid(data: bytes, source: Source, sheet: str | None) -> Grid:
    """The named sheet of an xlsx workbook, or the first visible one that holds a table."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl remarks on styles and extensions that it skips
            book = openpyxl.load_workbook(io.BytesIO(data), data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, ValueError, SyntaxError):
        raise SettingError(f"{source.path} is an archive, but no readable xlsx workbook. Save it as CSV.") from None
    if sheet is not None:
        named = {page.title.strip().casefold(): page for page in book.worksheets}
        if (key := sheet.strip().casefold()) not in named:
            raise SettingError(f"{source.path} has no sheet {sheet!r}. {nearest(sheet, book.sheetnames)}")
        return _sheet_grid(named[key])
    grids = {page.title: _sheet_grid(page) for page in book.worksheets if page.sheet_state == "visible"}
    tables = [name for name, grid in grids.items() if sum(sum(map(bool, row)) > 1 for row in grid.rows) > 1]
    if len(tables) > 1:
        source.warn(
            f"has tables on the sheets {tables}, and the first is read. For another, move it to the front"
            f"{source.or_set('sheet', 'NAME')}."
        )
    return grids[tables[0]] if tables else max(grids.values(), key=lambda grid: len(grid.rows))


def _sheet_grid(page: Any) -> Grid:
    rows = [[_cell_text(value) for value in row] for row in page.iter_rows(values_only=True)]
    for merged in page.merged_cells.ranges:
        # A cell merged downwards stands for each of its rows.
        for row in rows[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    lines = [line for line, row in enumerate(rows, 1) if any(row)]
    return Grid([rows[line - 1] for line in lines], lines, None)


def _cell_text(value: Any) -> str:
    if isinstance(value, float):
        # A stored number is never in doubt: a fourth decimal keeps 1.234 from passing for thousands.
        return f"{value!r}0" if re.fullmatch(UNCLEAR_POINT, repr(value)) else repr(value).removesuffix(".0")
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else tidy(str(value)).strip()
