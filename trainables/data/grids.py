"""From delimited text to rows of cells."""

import csv
import io
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainables.data.cells import NUMBER_LIKE
from trainables.data.files import Source
from trainables.errors import SettingError

SAMPLE_ROWS = 200
CHUNK_CELLS = 50_000
"""How many cells are Python strings at a time, which take several times the memory of Arrow's."""

NumberedRows = Iterable[tuple[int, list[str]]]


@dataclass(frozen=True)
class Grid:
    """A file's rows that hold anything. They can differ in width, so their cells lie end to end in one array."""

    cells: pa.Array
    starts: np.ndarray
    widths: np.ndarray
    lines: np.ndarray

    @classmethod
    def of(cls, rows: NumberedRows) -> "Grid":
        """From each row with the line on which it starts."""
        chunks, widths, lines = [], array("q"), array("q")
        cells: list[str] = []
        for line, row in rows:
            if row and (row[0].strip() or "".join(row).strip()):
                cells += row
                widths.append(len(row))
                lines.append(line)
            if len(cells) > CHUNK_CELLS:
                chunks.append(_stripped(cells))
                cells = []
        sizes = np.asarray(widths)
        return cls(pa.concat_arrays([*chunks, _stripped(cells)]), sizes.cumsum() - sizes, sizes, np.asarray(lines))

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: Any) -> "Grid":
        """The rows that a slice or a mask selects."""
        return replace(self, starts=self.starts[rows], widths=self.widths[rows], lines=self.lines[rows])

    def row(self, index: int) -> list[str]:
        return self.cells.slice(self.starts[index], self.widths[index]).to_pylist()

    def head(self, count: int) -> list[list[str]]:
        return [self.row(index) for index in range(min(count, len(self)))]

    def column(self, index: int) -> pa.Array:
        """With an empty cell for each row that is too short."""
        return self.cells.take(pa.array(self.starts + index, mask=self.widths <= index)).fill_null("")

    def holds(self, index: int, text: str) -> np.ndarray:
        """Which rows have this text in that column."""
        return np.asarray(pc.equal(self.column(index), text))


def _stripped(cells: list[str]) -> pa.Array:
    return pc.utf8_trim_whitespace(pa.array(cells, pa.large_string()))


def tidy(text: str) -> str:
    """One spelling for text that looks the same: composed accents, plain spaces, nothing invisible."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "")
        text = text.replace("\u00a0", " ").replace("\u202f", " ").replace("\u2009", " ")
    return text.replace("\0", "")


def split_text(text: str, source: Source) -> tuple[NumberedRows, str]:
    """The rows of delimited text, and its separator."""
    text = tidy(text).replace("\r\n", "\n").replace("\r", "\n")
    # Lines that are no data are blanked, not removed, so that messages count lines as an editor does.
    if "```" in text:
        text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)
    if hint := re.match(r'(?i)"?sep=(.)"?[^\w\n]*(?=\n)', text):
        text, separator = text[hint.end() :], hint[1]
    else:
        separator = _find_separator(text)
    if separator == " ":
        return _rows((line.strip(" \n") + "\n" for line in _lines(text)), separator, source), separator
    # A space after a closing quote is harmless. Any other stray quote could swallow rows, so reading is strict.
    text = re.sub(rf'(?m)" (?<=[^"{re.escape(separator)}\s]" ) *(?={re.escape(separator)}|$)', '"', text)
    return _rows(_lines(text), separator, source), separator


def _lines(text: str) -> Iterator[str]:
    """A part of the text at a time: all of its lines at once would take several times its memory."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + 2**16) + 1 or len(text)
        yield from io.StringIO(text[start:end])
        start = end


def _rows(lines: Iterable[str], separator: str, source: Source) -> NumberedRows:
    # Unlike the parsers of pandas and Arrow, this one keeps rows of any width and counts the lines inside quotes.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise SettingError(
            f'{source.path}, line {line}: a quote does not close at the end of its cell ({error}). Write "" for a '
            "quote inside a quoted cell."
        ) from None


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
