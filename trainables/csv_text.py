"""CSV in which text stays text when a spreadsheet opens it."""

import csv
import io
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def _cell(value: Any) -> Any:
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        try:
            float(value)
        except ValueError:
            return f"'{value}"  # would be run as a formula
    return value


def rows_csv(columns: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in itertools.chain([columns], rows):
        cells = [_cell(value) for value in row]
        if any(isinstance(cell, str) and (";" in cell or "\t" in cell) for cell in cells):
            # Where the list separator is a semicolon, a spreadsheet would split the cell.
            csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
        else:
            writer.writerow(cells)
    return text.getvalue()


def table_csv(table: Any) -> str:
    """A DataFrame, or what one can be made of. An index is written unless it just counts the rows."""
    import pandas as pd

    if isinstance(table, Mapping) and all(pd.api.types.is_scalar(value) for value in table.values()):
        table = [table]
    frame = pd.DataFrame(table)
    if frame.index.names != [None] or not pd.api.types.is_integer_dtype(frame.index):
        frame = frame.reset_index()
    return rows_csv(list(frame.columns), frame.astype(object).where(frame.notna(), None).itertuples(index=False))
