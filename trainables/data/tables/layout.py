"""Where the table lies among a file's rows: titles, the header, a row of units, totals and notes."""

import re
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from trainables.data.files import Source
from trainables.data.tables.cells import MISSING_AMONG_NUMBERS, NUMBER_LIKE, TEXT
from trainables.data.tables.dates import DATE
from trainables.data.tables.grids import SAMPLE_ROWS, Grid
from trainables.errors import SettingError

TOTAL = re.compile(r"(?i)(grand )?totals?:?|sum:?|summe|gesamt|average|mean")


def cut_table(grid: Grid, source: Source) -> tuple[pd.DataFrame, dict[str, str]]:
    """The table's cells as text, under its column names and indexed by line, and the units from a row of those."""
    if not len(grid):
        raise SettingError(f"{source.path} is empty.")
    if top := _top(grid):
        source.warn(f"has titles or notes above its table, which is read from line {grid.lines[top]}.")
    header = grid.row(top)
    body = grid[top + 1 :]
    units: list[str] = []
    below = body.head(SAMPLE_ROWS)
    if _is_data(header, below):
        source.warn("has no row of column names. Its columns are called column_1, column_2 and so on.")
        header = [""] * len(header)
        body = grid[top:]
    elif len(below) > 1 and _is_units(below[0], below[1:]):
        source.warn(f"has units or a second header on line {body.lines[0]}, which is left out: {below[0][:8]}.")
        units = below[0]
        body = body[1:]
    elif _may_be_data(header, below):
        source.warn(
            f"has its column names taken from line {grid.lines[top]}, which looks like data: {header[:4]}. "
            "If it is, add a row of names above it."
        )
    if (end := _end(body, len(header))) < len(body):
        source.warn(f"has totals or notes from line {body.lines[end]} on, which are left out: {body.row(end)[:4]}.")
    body = _without_asides(body[:end], header)
    if not len(body):
        raise SettingError(f"{source.path} has column names, but no rows below them.")
    pairs = zip(header, units, strict=False)
    named_units = {" ".join(name.split()): unit.strip("()[]") for name, unit in pairs if not _is_missing(unit)}
    if _has_row_names(body, len(header)):
        header = ["", *header]  # as R writes tables
    _check_widths(body, header, source)
    return _frame(header, body, source), named_units


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _is_missing(cell: str) -> bool:
    return cell.lower() in MISSING_AMONG_NUMBERS


def _is_value(cell: str) -> bool:
    return bool(NUMBER_LIKE.fullmatch(cell) or re.fullmatch(DATE, cell))


def _value_columns(rows: list[list[str]]) -> set[int]:
    """The columns that mostly hold numbers or dates."""
    votes: Counter[int] = Counter()
    for row in rows[:30]:
        for column, cell in enumerate(row):
            if not _is_missing(cell):
                votes[column] += 1 if _is_value(cell) else -1
    return {column for column, lead in votes.items() if lead > 0}


def _names_values(row: list[str], below: list[list[str]]) -> bool:
    """Whether the row has a word above every column of numbers or dates, bar a first column without a name."""
    cells = [row[column] for column in _value_columns(below) if column < len(row) and (column or row[0])]
    return bool(cells) and not any(_is_missing(cell) or _is_value(cell) for cell in cells)


def _top(grid: Grid) -> int:
    """The index of the table's first row."""
    rows = grid.head(SAMPLE_ROWS)
    width = max(map(_filled, rows))
    for index, row in enumerate(rows[:-1]):
        following = rows[index + 1]
        unnamed_index = len(row) == 2 and not row[0] and _is_value(following[0])
        if _filled(row) <= width / 2 and not unnamed_index and not any(map(_is_value, row[:1])):
            continue
        apart = row[0].startswith("#") or grid.lines[index + 1] > grid.lines[index] + 1
        if not ((apart or _filled(following) > _filled(row)) and _names_values(following, rows[index + 2 :])):
            return index
    return len(rows) - 1


def _recurs(row: list[str], column: int, below: list[list[str]]) -> bool:
    """Whether a cell of the row recurs in its column. A copy of the whole row does not count: it may be a header."""
    return any(other[column : column + 1] == [row[column]] and other != row for other in below)


def _is_data(row: list[str], below: list[list[str]]) -> bool:
    """Whether the first row is data: all of its words recur below."""
    values = [cell for cell in row if _is_value(cell)]
    if len(values) > 1 and values == [str(count) for count in range(len(values))]:
        return False  # pandas calls unnamed columns 0, 1, 2
    words = [column for column, cell in enumerate(row) if not (_is_value(cell) or _is_missing(cell))]
    all_recur = all(_recurs(row, column, below) for column in words)
    if values:
        return all_recur or row in below
    return bool(words) and all_recur and not _names_values(row, below)


def _may_be_data(row: list[str], below: list[list[str]]) -> bool:
    """Whether the first row could be data too, such as one with a person's name in it."""
    columns = [column for column in _value_columns(below) if column < len(row)]
    if any(not (_is_value(row[column]) or _is_missing(row[column])) for column in columns):
        return False
    if len(row) == 1 or below.count(row) > 1 + len(below) / 10:
        return row in below
    alike = [_recurs(row, column, below) for column in range(len(row))]
    for column in columns:
        # Names that are numbers, such as years or wavelengths, seldom lie among the numbers below them.
        cells = [row[column], *(other[column] for other in below if column < len(other))]
        first, *rest = pd.to_numeric(cells, errors="coerce")
        alike[column] |= any(value <= first for value in rest) and any(value >= first for value in rest)
    return sum(again for cell, again in zip(row, alike, strict=True) if cell) >= len(row) / 2


def _is_units(row: list[str], below: list[list[str]]) -> bool:
    """Whether the row has words, and no value, above the columns of numbers or dates."""
    columns = _value_columns(below)
    if not columns or any(_is_value(word) for cell in row for word in cell.split()):
        return False
    words = [column for column, cell in enumerate(row) if not _is_missing(cell)]
    if not words:
        return set(row) <= {"", "-"} and len(row) > 1
    return set(words) <= columns or len(columns.intersection(words)) > 1


def _end(body: Grid, width: int) -> int:
    """The number of rows above the totals and notes."""
    end = len(body)
    while end > 1 and width > 1 and _filled(last := body.row(end - 1)) == 1 and not any(map(_is_value, last)):
        end -= 1
    # Lone words are notes only if an empty line sets them apart. Otherwise they are rows with gaps.
    end = next((index for index in range(end, len(body)) if body.lines[index] > body.lines[index - 1] + 1), len(body))
    while end > 2:
        column, label = next((column, cell) for column, cell in enumerate(body.row(end - 1)) if cell)
        if not TOTAL.fullmatch(label) or body[: end - 1].holds(column, label).any():
            break
        end -= 1
    return end


def _without_asides(body: Grid, header: list[str]) -> Grid:
    """Leave out comments between rows, and the header where joined files repeat it."""
    if len(header) < 2:
        return body
    is_comment = (body.widths == 1) & np.asarray(pc.starts_with(body.column(0), "#"))
    is_header = (body.widths == len(header)) & (not all(map(_is_value, header)))
    for column, name in enumerate(header):
        if is_header.any():
            is_header &= body.holds(column, name)
    return body[~is_comment & ~is_header]


def _has_row_names(body: Grid, width: int) -> bool:
    """Whether each row has one cell more than the header, and starts with its number or a name of its own."""
    if len(body) < 3 or (body.widths != width + 1).any() or body.holds(width, "").any():
        return False
    first = body.column(0).to_pylist()
    counted = all(cell == str(count) for count, cell in enumerate(first, 1))
    return counted or (len(set(first)) == len(first) and not any(map(_is_value, first)))


def _check_widths(body: Grid, header: list[str], source: Source) -> None:
    """Refuse a row with more cells than names, and name those with fewer."""
    long = body[body.widths > len(header)]
    overflows = np.zeros(len(long), bool)
    for column in range(len(header), long.widths.max(initial=0)):
        reach = long.widths > column
        overflows[reach] |= ~long[reach].holds(column, "")
    if len(long := long[overflows]):
        raise SettingError(
            f"{source.path}, line {long.lines[0]}: {long.widths[0]} cells under {len(header)} column names. Put quotes "
            "around a cell that holds the separator, or name every column."
        )
    named = max((column + 1 for column, name in enumerate(header) if name), default=len(header))
    if len(short := body.lines[body.widths < named]):
        source.warn(
            f"has {len(short)} row(s) with too few cells, first on line {short[0]}. The last cells are missing."
        )


def _frame(header: list[str], body: Grid, source: Source) -> pd.DataFrame:
    """The columns that have a name or a cell."""
    columns = {}
    for column, name in enumerate(header):
        if name or not body.holds(column, "").all():
            name = " ".join(name.removeprefix("# " if column == 0 and len(name.split()) == 2 else "").split())
            name = name or f"column_{column + 1}"
            if name in columns:
                raise SettingError(f"{source.path} has two columns called {name!r}. Rename one.")
            columns[name] = pd.array(body.column(column), dtype=TEXT)
    return pd.DataFrame(columns, index=pd.Index(body.lines, name="line"), copy=False)
