"""From delimited text to rows of cells."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainables.data.files import Source
from trainables.data.tables.cells import NUMBER_LIKE, matches
from trainables.errors import SettingError

SAMPLE_ROWS = 200
BLOCK_CELLS = 200_000
"""Text is split about this many cells at a time, which bounds the memory that its copies take."""


@dataclass(frozen=True)
class Grid:
    """A file's rows that hold anything. They can differ in width, so all cells lie in one array.

    A row's first cell is at `starts`, and its next ones are `steps` apart.
    """

    cells: pa.Array
    starts: np.ndarray
    steps: np.ndarray
    widths: np.ndarray
    lines: np.ndarray

    @classmethod
    def of(cls, cells: Any, widths: Any, lines: Any) -> "Grid":
        """From the cells of all rows, each row's width and the line on which it starts. Blank rows are left out."""
        cells = pc.utf8_trim_whitespace(pa.array(cells, pa.large_string()))
        widths = np.asarray(widths, np.int64)
        starts = widths.cumsum() - widths
        bytes_before = np.append(0, np.asarray(pc.binary_length(cells)).cumsum())
        grid = cls(cells, starts, np.ones_like(starts), widths, np.asarray(lines, np.int64))
        return grid[bytes_before[starts + widths] > bytes_before[starts]]

    @classmethod
    def of_columns(cls, table: pa.Table, first_line: int) -> "Grid":
        """From a table with a row for each line. Blank rows are left out."""
        cells = pc.utf8_trim_whitespace(
            pa.concat_arrays([chunk for column in table.columns for chunk in column.chunks])
        )
        rows = np.arange(len(table))
        width = table.num_columns
        grid = cls(cells, rows, np.full_like(rows, len(rows)), np.full_like(rows, width), first_line + rows)
        return grid[np.asarray(pc.binary_length(cells)).reshape(width, -1).any(axis=0)]

    @classmethod
    def join(cls, blocks: Iterable["Grid"]) -> "Grid":
        parts = list(blocks) or [cls.of([], [], [])]
        offsets = np.cumsum([0, *(len(part.cells) for part in parts)])
        return cls(
            pa.concat_arrays([part.cells for part in parts]),
            np.concatenate([part.starts + offset for part, offset in zip(parts, offsets, strict=False)]),
            np.concatenate([part.steps for part in parts]),
            np.concatenate([part.widths for part in parts]),
            np.concatenate([part.lines for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: Any) -> "Grid":
        """The rows that a slice or a mask selects."""
        return Grid(self.cells, self.starts[rows], self.steps[rows], self.widths[rows], self.lines[rows])

    def row(self, index: int) -> list[str]:
        return self.cells.take(self.starts[index] + self.steps[index] * np.arange(self.widths[index])).to_pylist()

    def head(self, count: int) -> list[list[str]]:
        return [self.row(index) for index in range(min(count, len(self)))]

    def column(self, index: int) -> pa.Array:
        """With an empty cell for each row that is too short."""
        places = self.starts + index * self.steps
        if (short := self.widths <= index).any():
            return self.cells.take(pa.array(places, mask=short)).fill_null("")
        return self.cells.take(places)

    def holds(self, index: int, text: str) -> np.ndarray:
        """Which rows have this text in that column."""
        return np.asarray(pc.equal(self.column(index), text))


def tidy(text: str) -> str:
    """One spelling for text that looks the same: composed accents, plain spaces, nothing invisible."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "")
        text = text.replace("\u00a0", " ").replace("\u202f", " ").replace("\u2009", " ")
    return text.replace("\0", "")


def split_text(text: str, source: Source) -> tuple[Iterator[Grid], str]:
    """The rows of delimited text in blocks, and its separator."""
    text = tidy(text).replace("\r\n", "\n").replace("\r", "\n")
    # Lines that are no data are blanked, not removed, so that messages count lines as an editor does.
    if "```" in text:
        text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)
    if hint := re.match(r'(?i)"?sep=(.)"?[^\w\n]*(?=\n)', text):
        text = text[hint.end() :]
        separator = hint[1]
    else:
        separator = _find_separator(text)
    if separator == " ":
        return _blocks((line.strip(" \n") + "\n" for line in _lines(text)), separator, source), separator
    # A space after a closing quote is harmless. Any other stray quote could swallow rows, so reading is strict.
    text = re.sub(rf'(?m)" (?<=[^"{re.escape(separator)}\s]" ) *(?={re.escape(separator)}|$)', '"', text)
    return _blocks(_lines(text), separator, source), separator


def _lines(text: str) -> Iterator[str]:
    """A part of the text at a time: all of its lines at once would take several times its memory."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + 2**16) + 1 or len(text)
        yield from io.StringIO(text[start:end])
        start = end


def _blocks(lines: Iterator[str], separator: str, source: Source) -> Iterator[Grid]:
    first_line = 1
    count = SAMPLE_ROWS
    while block := list(islice(lines, count)):
        grid = _split_regular(block, separator, first_line)
        if grid is None:
            grid, extra_lines = _split_irregular(block, lines, separator, first_line, source)
            first_line += extra_lines
        yield grid
        first_line += len(block)
        count = max(SAMPLE_ROWS, BLOCK_CELLS // grid.widths.max(initial=10))


def _split_regular(block: list[str], separator: str, first_line: int) -> Grid | None:
    """Arrow splits lines fast, if each is a row of the same width, with quotes only around whole cells."""
    text = "".join(block)
    mark = f"\\x{{{ord(separator):x}}}"
    cell = rf'(?:"(?:[^"\n]|"")*"|[^"\n{mark}]*)'
    if separator == " " or not matches(pa.array([text]), rf"(?:{cell}[{mark}\n])*{cell}").all():
        return None
    try:
        names = [str(column) for column, _ in enumerate(next(csv.reader(block, delimiter=separator)))]
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=4 * len(text) + 1),
            pyarrow.csv.ParseOptions(delimiter=separator),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except (ValueError, csv.Error):
        return None
    return Grid.of_columns(table, first_line) if names and len(table) == len(block) else None


def _split_irregular(
    block: list[str], later: Iterator[str], separator: str, first_line: int, source: Source
) -> tuple[Grid, int]:
    """The csv module splits all others. A quoted cell can run on into `later` lines, whose number is returned."""
    reader = csv.reader(chain(block, later), delimiter=separator, skipinitialspace=True, strict=True)
    cells = []
    widths = []
    lines = []
    try:
        while reader.line_num < len(block):
            lines.append(first_line + reader.line_num)
            cells += (row := next(reader))
            widths.append(len(row))
    except csv.Error as error:
        raise SettingError(
            f'{source.path}, line {lines[-1]}: a quote does not close at the end of its cell ({error}). Write "" for a '
            "quote inside a quoted cell."
        ) from None
    return Grid.of(cells, widths, lines), reader.line_num - len(block)


def _find_separator(text: str) -> str:
    lines = list(islice((line for line in _lines(text) if line.strip()), SAMPLE_ROWS))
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
    cells = [cell.strip() for row in rows for cell in row[:100]]
    return regular, sum(bool(NUMBER_LIKE.fullmatch(cell)) for cell in cells) / len(cells)
