"""Where the table lies among a file's rows: titles, the header, a row of units, totals and notes."""

import re
from collections import Counter

import pandas as pd

from trainables.data.cells import MISSING_AMONG_NUMBERS, NUMBER_LIKE, Source
from trainables.data.dates import DATE
from trainables.data.grids import SAMPLE_ROWS, Grid
from trainables.errors import SettingError

TOTAL = re.compile(r"(?i)(grand )?totals?:?|sum:?|summe|gesamt|average|mean")


def cut_table(grid: Grid, source: Source) -> pd.DataFrame:
    """The table's cells as text, under its column names and indexed by line."""
    if not grid.rows:
        raise SettingError(f"{source.path} is empty.")
    top = _top(grid)
    header, rows, lines = grid.rows[top], grid.rows[top + 1 :], grid.lines[top + 1 :]
    if top:
        source.warn(f"has titles or notes above its table, which is read from line {grid.lines[top]}.")
    if _is_data(header, rows[:SAMPLE_ROWS]):
        source.warn("has no row of column names. Its columns are called column_1, column_2 and so on.")
        header, rows, lines = [""] * len(header), grid.rows[top:], grid.lines[top:]
    elif len(rows) > 1 and _is_units(rows[0], rows[1:SAMPLE_ROWS]):
        source.warn(f"has units or a second header on line {lines[0]}, which is left out: {rows[0][:8]}.")
        rows, lines = rows[1:], lines[1:]
    end = _end(rows, lines, len(header))
    if end < len(rows):
        source.warn(f"has totals or notes from line {lines[end]} on, which are left out: {rows[end][:4]}.")
    body = {line: row for line, row in zip(lines[:end], rows, strict=False) if not _is_aside(row, header)}
    if not body:
        raise SettingError(f"{source.path} has column names, but no rows below them.")
    return _frame(header, body, source)


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _is_value(cell: str) -> bool:
    return bool(NUMBER_LIKE.fullmatch(cell) or re.fullmatch(DATE, cell))


def _value_columns(rows: list[list[str]]) -> set[int]:
    """The columns that mostly hold numbers or dates."""
    votes: Counter[int] = Counter()
    for row in rows[:30]:
        for column, cell in enumerate(row):
            if cell.lower() not in MISSING_AMONG_NUMBERS:
                votes[column] += 1 if _is_value(cell) else -1
    return {column for column, lead in votes.items() if lead > 0}


def _names_values(row: list[str], below: list[list[str]]) -> bool:
    """Whether the row has a word above every column of numbers or dates, bar a first column without a name."""
    cells = [row[column] for column in _value_columns(below) if column < len(row) and (column or row[0])]
    return bool(cells) and not any(cell.lower() in MISSING_AMONG_NUMBERS or _is_value(cell) for cell in cells)


def _top(grid: Grid) -> int:
    """The index of the table's first row."""
    rows = grid.rows[:SAMPLE_ROWS]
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


def _is_data(row: list[str], below: list[list[str]]) -> bool:
    """Whether the first row is data: it has numbers, and its words recur below."""
    numbers = [cell for cell in row if _is_value(cell)]
    if not numbers or (len(numbers) > 1 and numbers == [str(count) for count in range(len(numbers))]):
        return False  # pandas calls unnamed columns 0, 1, 2
    return all(
        _is_value(cell) or cell.lower() in MISSING_AMONG_NUMBERS or any([cell] == r[column : column + 1] for r in below)
        for column, cell in enumerate(row)
    )


def _is_units(row: list[str], below: list[list[str]]) -> bool:
    columns = _value_columns(below)
    if not columns or any(_is_value(word) for cell in row for word in cell.split()):
        return False
    words = [column for column, cell in enumerate(row) if cell.lower() not in MISSING_AMONG_NUMBERS]
    if not words:
        return set(row) <= {"", "-"} and len(row) > 1
    return set(words) <= columns or len(columns.intersection(words)) > 1


def _end(rows: list[list[str]], lines: list[int], width: int) -> int:
    """The number of rows above the totals and notes."""
    end = len(rows)
    while end > 1 and width > 1 and _filled(rows[end - 1]) == 1 and not any(map(_is_value, rows[end - 1])):
        end -= 1
    # Lone words are notes only if an empty line sets them apart. Otherwise they are rows with gaps.
    end = next((index for index in range(end, len(rows)) if lines[index] > lines[index - 1] + 1), len(rows))
    while end > 2:
        column, label = next((column, cell) for column, cell in enumerate(rows[end - 1]) if cell)
        if not TOTAL.fullmatch(label) or any(row[column : column + 1] == [label] for row in rows[: end - 1]):
            break
        end -= 1
    return end


def _is_aside(row: list[str], header: list[str]) -> bool:
    """A comment between rows, or the header again where files were joined."""
    if len(header) < 2:
        return False
    return (len(row) == 1 and row[0].startswith("#")) or (row == header and not all(map(_is_value, row)))


def _frame(header: list[str], body: dict[int, list[str]], source: Source) -> pd.DataFrame:
    if all(len(row) == len(header) + 1 and row[-1] for row in body.values()) and _has_row_names(body):
        header = ["", *header]  # as R writes tables
    width = len(header)
    for line, row in body.items():
        if len(row) > width and any(row[width:]):
            raise SettingError(
                f"{source.path}, line {line}: {len(row)} cells under {width} column names. Put quotes around a cell "
                "that holds the separator, or name every column."
            )
    named = max((column + 1 for column, name in enumerate(header) if name), default=width)
    if short := [line for line, row in body.items() if len(row) < named]:
        source.warn(
            f"has {len(short)} row(s) with too few cells, first on line {short[0]}. The last cells are missing."
        )
    padded = (row if len(row) == width else (row + [""] * width)[:width] for row in body.values())
    columns, index = {}, pd.Index(list(body), name="line")
    for number, (name, cells) in enumerate(zip(header, zip(*padded, strict=True), strict=True), 1):
        if name or any(cells):
            name = " ".join(name.removeprefix("# " if number == 1 and len(name.split()) == 2 else "").split())
            name = name or f"column_{number}"
            if name in columns:
                raise SettingError(f"{source.path} has two columns called {name!r}. Rename one.")
            columns[name] = pd.Series(cells, index=index, dtype="str")
    return pd.DataFrame(columns)


def _has_row_names(body: dict[int, list[str]]) -> bool:
    first = [row[0] for row in body.values()]
    counted = first == [str(count + 1) for count in range(len(first))]
    return len(first) > 2 and (counted or (len(set(first)) == len(first) and not any(map(_is_value, first))))
