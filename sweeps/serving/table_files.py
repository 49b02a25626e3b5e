"""A user's table with predictions beside it: the cells stay as they were, and text stays text."""

import io
import re
import warnings
from collections import UserString
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainables.csv_text import rows_csv

if TYPE_CHECKING:
    import pandas as pd

    from trainables.data.tables.columns import Cells

SIGNED_NUMBER = re.compile(r"[+-][\d., %]*")
PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")


def original_cells(cells: "Cells") -> "pd.DataFrame":
    """The table's cells as the file has them: those of a Parquet file keep their own types."""
    import pandas as pd

    from trainables.data.tables import PARQUET_START, read_bytes

    if cells.separator is None and (content := read_bytes(Path(cells.source.path))).startswith(PARQUET_START):
        frame = pd.read_parquet(io.BytesIO(content), dtype_backend="pyarrow")
        return frame.reset_index(drop=not any(frame.index.names) and frame.index.dtype.kind != "M")
    return cells.frame


def with_predictions(cells: "pd.DataFrame", predictions: "pd.DataFrame") -> "pd.DataFrame":
    """The cells with the predictions beside them. A prediction whose name is taken gets `new_` in front of it."""
    import pandas as pd

    names = {}
    for name in predictions.columns.intersection(cells.columns):
        names[name] = name
        while names[name] in {*cells.columns, *predictions.columns}:
            names[name] = f"new_{names[name]}"
        warnings.warn(f"The input has a column {name!r}, so the model's is called {names[name]!r}.", stacklevel=1)
    return pd.concat([cells, predictions.rename(columns=names).set_axis(cells.index)], axis=1)


def _rows(table: "pd.DataFrame") -> Iterator[tuple[Any, ...]]:
    """The table's rows as Python's own values, with None where one is missing."""
    columns = []
    for _, column in table.items():
        # Through its text, a 32-bit float keeps its own digits instead of gaining nine more.
        exact = column.astype("str").astype("float64") if column.dtype == "float32" else column
        columns.append(exact.to_numpy(object, na_value=None))
    return zip(*columns, strict=True)


def _csv(table: "pd.DataFrame") -> bytes:
    def cell(value: Any) -> Any:
        """`-1,5` is no formula, and must not be marked as one."""
        return UserString(value) if isinstance(value, str) and SIGNED_NUMBER.fullmatch(value) else value

    return rows_csv(list(table.columns), (list(map(cell, row)) for row in _rows(table))).encode()


def _xlsx(table: "pd.DataFrame") -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def cell(value: Any) -> Any:
        if isinstance(value, str) and len(value) <= 15 and PLAIN_NUMBER.fullmatch(value):
            return float(value)  # a spreadsheet keeps 15 digits, and no leading zero
        if value is None or isinstance(value, int | float):
            return value
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", str(value)))
        text.data_type = "s"  # never a formula
        return text

    for row in (table.columns, *_rows(table)):
        sheet.append([cell(value) for value in row])
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def _parquet(table: "pd.DataFrame") -> bytes:
    return table.to_parquet(index=False)


WRITERS = {".csv": _csv, ".xlsx": _xlsx, ".parquet": _parquet}
