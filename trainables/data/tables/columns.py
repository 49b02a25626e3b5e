"""The kind of each of a table's columns, and the choices in reading it that a later file must repeat."""

from dataclasses import dataclass, field
from datetime import tzinfo
from functools import cached_property
from typing import Literal, TypedDict

import pandas as pd

from trainables.data.files import Source
from trainables.data.tables.cells import (
    MISSING_ANYWHERE,
    TEXT,
    Decimal,
    Distinct,
    Numbers,
    find_respellings,
    matches,
    na_is_a_code,
    plain_numbers,
    to_text,
)
from trainables.data.tables.dates import ANY_DATE, DATE, DateOrder, from_day_numbers, to_dates
from trainables.errors import SettingError

Kind = Literal["numbers", "dates", "text"]


class ColumnFormat(TypedDict, total=False):
    """How a column was read, as JSON. Models store this, so a key keeps its name and meaning."""

    kind: Kind
    decimal: Decimal
    unit: str
    date_order: DateOrder
    na_is_a_code: bool
    respelt: dict[str, str]


@dataclass(eq=False)
class Cells:
    """A table before its columns have kinds: text, or whatever a Parquet file stores, indexed by line.

    A column with a format in `saved` is read by that. `found` collects the formats of the columns that were read.
    `units` come from a row of units, and `zones` are those of a Parquet file's timestamps.
    """

    frame: pd.DataFrame
    source: Source
    separator: str | None = None
    decimal: Decimal | None = None
    date_order: DateOrder | None = None
    units: dict[str, str] = field(default_factory=dict)
    zones: dict[str, tzinfo] = field(default_factory=dict)
    saved: dict[str, ColumnFormat] = field(default_factory=dict)
    found: dict[str, ColumnFormat] = field(default_factory=dict)
    _latest: Numbers | None = None

    def _as_numbers(self, name: str) -> Numbers:
        # Only the latest is kept, since all of them would take more memory than the table.
        if self._latest is None or self._latest.column.cells.name != name:
            self._latest = Numbers(Distinct(self.frame[name]))
        return self._latest

    @cached_property
    def _stored_kinds(self) -> dict[str, Kind]:
        """Of the columns that a Parquet file stores as numbers or timestamps."""
        types = self.frame.dtypes.items()
        return {name: "dates" if dtype.kind == "M" else "numbers" for name, dtype in types if dtype != "str"}

    def kind(self, name: str) -> Kind:
        """What most of a column's cells are."""
        if name in self._stored_kinds:
            return self._stored_kinds[name]
        numbers = self._as_numbers(name)
        column = numbers.column
        if not numbers.is_code and column.are_slips(numbers.odd):
            return "numbers"
        if not column.are_slips(~matches(column.values, ANY_DATE)):
            return "text"
        were_dates = self.saved.get(name, {}).get("kind") == "dates"
        return "dates" if were_dates or matches(column.values[:1000], DATE).mean() >= 0.5 else "text"

    def infer(self, name: str) -> pd.Series:
        """The column as what most of its cells are."""
        if (column := self._plain_numbers(name)) is None:
            kind = self.kind(name)
            if kind == "dates":
                return self.dates(name)
            if kind == "text":
                self._refuse_amounts_as_text(name)
                return self.text(name)
            column = self.numbers(name)
        if (stamps := from_day_numbers(column)) is None:
            return column
        self.source.warn(
            f"has a spreadsheet's day numbers in column {name!r}. They are read as dates, from {stamps.min()}."
        )
        self.found[name] = {"kind": "dates"}
        return stamps

    def _refuse_amounts_as_text(self, name: str) -> None:
        numbers = self._as_numbers(name)
        if numbers.look_like_amounts():
            odd = numbers.column.where(numbers.odd)
            self.source.doubt(
                f"has {len(odd)} cell(s) such as {odd.iloc[0]!r} (line {odd.index[0]}) among the numbers of column "
                f"{name!r}, which turn the whole column into text. For numbers, correct or empty those cells"
                f"{self.source.or_set('text', f'[{name}] if they are categories')}."
            )

    def _plain_numbers(self, name: str) -> pd.Series | None:
        if name in self._stored_kinds or self.decimal == "comma" or not (plain := plain_numbers(self.frame[name])):
            return None
        values, mark = plain
        self._found_numbers(name, mark)
        return pd.Series(values, self.frame.index, name=name, copy=False)

    def _found_numbers(self, name: str, mark: Decimal | None, unit_in_cells: str = "") -> None:
        """Record the format of a column of numbers, and refuse a unit that differs from the training file's."""
        self.found[name] = {"kind": "numbers"}
        if mark == "comma" or (mark and self.separator):  # a workbook's stored numbers show no habit of writing
            self.found[name]["decimal"] = mark
        unit = unit_in_cells or self.units.get(name)
        if not unit:
            return
        self.found[name]["unit"] = unit
        trained_unit = self.saved.get(name, {}).get("unit")
        if name in self.saved and unit != trained_unit and (trained_unit or unit_in_cells):
            had = repr(trained_unit) if trained_unit else "no unit"
            raise SettingError(
                f"{self.source.path} has column {name!r} in {unit!r}, and the training file had {had} there. "
                "Convert the numbers to the training file's unit, and write them as it did."
            )

    def numbers(self, name: str) -> pd.Series:
        """The column as floats, or as integers if all are whole and none is missing."""
        if self._stored_kinds.get(name) == "dates":
            raise self.source.refuse(self.frame[name], "is a date, not a number.")
        if name in self._stored_kinds:
            self._found_numbers(name, None)
            return self.frame[name]
        if (plain := self._plain_numbers(name)) is not None:
            return plain
        numbers = self._as_numbers(name)
        if numbers.odd.any():
            as_text = self.source.or_set("text", f"[{name}] for categories")
            odd = numbers.column.where(numbers.odd)
            raise self.source.refuse(odd, f"is not a number. Correct or empty the cell{as_text}.")
        mark = self.decimal or numbers.mark or self._settle_mark(name, numbers)
        column = numbers.under(mark or "point", self.source)
        self._found_numbers(name, mark, numbers.unit)
        if numbers.unit:
            self.source.warn(f"has {numbers.unit!r} beside the numbers of column {name!r}. They are read without it.")
        return column

    def _settle_mark(self, name: str, numbers: Numbers) -> Decimal | None:
        """The decimal mark of a column whose own cells do not tell, if it matters."""
        if not numbers.unclear.any():
            return None
        unclear = numbers.column.where(numbers.unclear)
        marks = set(self._shown_marks.values())
        if not marks:
            marks = {"point", "comma"} if self.separator == ";" or unclear.str.contains(",").any() else {"point"}
        saved = self.saved.get(name, {}).get("decimal")
        if saved and self._agrees_with_saved:
            # Commas between cells speak against the training file's decimal comma, so neither can be trusted.
            if saved in marks or self.separator != ",":
                return saved
            marks.add(saved)
        if len(marks) == 1 or pd.isna(numbers.point).any():
            return min(marks)
        raise self.source.refuse(
            unclear,
            "can hold a decimal mark or a thousands mark. Save the file with commas between cells, decimal points "
            f"and no thousands marks{self.source.or_set('decimal', 'point or comma')}.",
        )

    @cached_property
    def _shown_marks(self) -> dict[str, Decimal]:
        """The decimal mark of each column of numbers that shows one."""
        marks = {}
        for name in self.frame:
            if name not in self._stored_kinds:
                numbers = Numbers(Distinct(self.frame[name]))
                # A workbook's stored numbers say nothing about those typed as text.
                if (mark := numbers.mark) and not numbers.odd.any() and (self.separator or mark == "comma"):
                    marks[name] = mark
        return marks

    @cached_property
    def _agrees_with_saved(self) -> bool:
        """False if some column shows that this file writes numbers in another way than the training file did."""
        return all(self.saved.get(name, {}).get("decimal", mark) == mark for name, mark in self._shown_marks.items())

    def dates(self, name: str) -> pd.Series:
        """The column as timestamps."""
        self.found[name] = {"kind": "dates"}
        if self._stored_kinds.get(name) == "dates":
            return self.frame[name]
        column = Distinct(self.frame[name].astype(TEXT))
        usual_order = self.saved.get(name, {}).get("date_order")
        stamps, order = to_dates(column, self.source, self.date_order, usual_order)
        if order:
            self.found[name]["date_order"] = order
        return stamps

    def text(self, name: str) -> pd.Series:
        """The column as categories, with NaN where one is missing."""
        column = Distinct(self.frame[name].astype(TEXT), MISSING_ANYWHERE)
        chosen = self.saved.get(name, {})
        if "na_is_a_code" not in chosen:
            respelt = find_respellings(column, self.source)
            chosen = {"kind": "text", "na_is_a_code": na_is_a_code(column.values), "respelt": respelt}
        self.found[name] = chosen
        return to_text(column, chosen["na_is_a_code"], chosen.get("respelt", {}))
