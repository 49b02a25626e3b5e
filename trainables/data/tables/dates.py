"""From a column of text to timestamps."""

import re
from datetime import date
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trainables.data.files import Source
from trainables.data.tables.cells import TEXT, Distinct, matches

DateOrder = Literal["day_first", "month_first"]

YEARS_AHEAD = 15
"""A two-digit year up to this far in the future is a due date. Beyond that, it may as well be a birthday."""
DAYS_IN_400_YEARS = 146_097
MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm])?"
_ZONE = r"(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)"
CLOCK = rf"{_CLOCK}(?: ?{_ZONE})?"
_MONTH = "(?i:" + "|".join(f"{name[:3]}(?:{name[3:]})?" for name in MONTHS) + r"|sept)\.?"
_WEEKDAY = r"(?:(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_YEAR = r"(?:1[6-9]|2[01])\d\d"


def _date_pattern(year: str) -> str:
    year_first = rf"{year}[-/.]\d\d?[-/.]\d\d?|{_YEAR}[-/](?:0[1-9]|1[0-2])"
    # 1.2.10 is a version, so a short year after dots needs a padded day and month.
    year_last = rf"\d\d?[-/.]\d\d?[-/.]{year}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
    named = rf"(?:{_DAY}[- /]?{_MONTH}|{_MONTH} {_DAY}),?[- /]?(?:{year}|\d\d)|{_MONTH}[- ]{_YEAR}"
    return rf"{_WEEKDAY}(?:{year_first}|{year_last}|{named})(?:(?:T|,? +){CLOCK})?"


DATE = _date_pattern(rf"(?:{_YEAR}|9999|0001)")
"""What shows a column to hold dates. Databases write the years 9999 and 1 for "no end" and "no start"."""
ANY_DATE = _date_pattern(r"(?:[1-9]\d{3}|0001)")
"""What such a column may hold besides. By itself, 4711-03-12 is more likely a part number."""
_ISO = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z|[-+]\d\d:\d\d)?)?"


def to_dates(
    column: Distinct, source: Source, order: DateOrder | None, usual_order: DateOrder | None = None
) -> tuple[pd.Series, DateOrder | None]:
    """Timestamps without a zone, and the order of day and month, if that mattered. Times with an offset become UTC.

    `order` is the user's word. `usual_order` applies only where the cells do not tell.
    """
    as_text = source.or_set("text", f"[{column.cells.name}] for categories")
    if (odd := ~matches(column.values, ANY_DATE)).any():
        raise source.refuse(column.where(odd), f"is not a date. Correct or empty the cell{as_text}.")
    iso = column.values
    if not matches(iso, _ISO).all():
        iso, order = _as_iso(column, source, order, usual_order)
    zoned = matches(iso, rf".*:\d\d(?:\.\d+)?{_ZONE}")
    if zoned.any() and not zoned.all():
        raise source.refuse(
            column.where(~zoned), "has no time zone, unlike others in its column. Give all one, or none."
        )
    stamps = from_iso(iso.to_pandas())
    if (odd := stamps.isna().to_numpy()).any():
        raise source.refuse(column.where(odd), f"is not in the calendar. Correct or empty the cell{as_text}.")
    return column.spread(stamps.array), order


def from_iso(cells: pd.Series) -> pd.Series:
    """Timestamps in UTC, without a zone, from ISO 8601. A cell that is no date gives a gap.

    pandas 2 reads only the years 1677 to 2262. The calendar repeats every 400 years, so far dates are read nearer by.
    """
    text = cells.astype(TEXT).copy()
    is_far = text.str.match(r"(?:0\d|1[0-7]|2[2-9]|[3-9]\d)\d\d-").to_numpy()
    cycles = np.zeros(len(text), "int64")
    if is_far.any():
        years = text[is_far].str[:4].astype("int64")
        cycles[is_far] = (years - 1800) // 400
        text[is_far] = ((years - 400 * cycles[is_far]).astype(TEXT) + text[is_far].str[4:]).array
    stamps = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce").dt.tz_localize(None).dt.as_unit("us")
    return stamps + (cycles * DAYS_IN_400_YEARS).astype("timedelta64[D]")


def utc_offsets(cells: pd.Series) -> pd.Series | None:
    """The offset from UTC that each time is written with, or None if some time has none."""
    parts = cells.str.extract(r":\d\d(?:[.,]\d+)?(?: ?[AaPp][Mm])? ?(?:(Z|UTC|GMT)|([-+])(\d\d):?(\d\d)?)$")
    if parts.isna().all(axis=1).any():
        return None
    minutes = 60 * parts[2].astype(float).fillna(0) + parts[3].astype(float).fillna(0)
    return pd.to_timedelta(minutes.where(parts[1] != "-", -minutes), unit="min")


def from_day_numbers(numbers: pd.Series) -> pd.Series | None:
    """Timestamps, if a column that is called a date holds a spreadsheet's day numbers for 1954 to 2064."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(numbers.name))
    # Sales to date are an amount.
    called_a_date = re.search(r"(?<!\bto )\b(date|datetime|timestamp|datum)\b", " ".join(words).lower())
    if not (called_a_date and numbers.min() > 20_000 and numbers.max() < 60_000):
        return None
    return pd.to_datetime(numbers, unit="D", origin="1899-12-30").dt.round("s").dt.as_unit("us")


def _as_iso(
    column: Distinct, source: Source, order: DateOrder | None, usual_order: DateOrder | None
) -> tuple[pa.Array, DateOrder | None]:
    """The column's values in ISO 8601, and the order of day and month that they were read in.

    Days and times of day are respelt apart, since each repeats far more often than the two together.
    """
    days = pc.replace_substring_regex(column.values, rf"(?:T|,? +){CLOCK}$", "").dictionary_encode()
    clocks = pc.replace_substring_regex(column.values, r"^[^:]*(?:T| )(\d+:)|^[^:]*$", r"\1").dictionary_encode()
    spellings = [re.sub(f"^{_WEEKDAY}", "", day) for day in days.dictionary.to_pylist()]
    places = np.asarray(days.indices)
    order = order or _find_order(column, spellings, places, source, usual_order)
    parts = [_year_month_day(day, order) for day in spellings]
    years = np.array([_full_year(year) for year, _, _ in parts])
    is_short = np.array([len(year) == 2 for year, _, _ in parts])
    if (ahead := is_short & (years > date.today().year + YEARS_AHEAD)).any():
        cells = column.where(ahead[places])
        source.doubt(
            f"has {len(cells)} date(s) in column {cells.name!r} whose two-digit year can be of either century: "
            f"{cells.iloc[0]!r} on line {cells.index[0]} is in {years[ahead][0]} or {years[ahead][0] - 100}. "
            "Write years with four digits."
        )
    iso_days = pa.array(
        [f"{year:04}-{month:0>2}-{day:0>2}" for year, (_, month, day) in zip(years, parts, strict=True)]
    )
    iso_clocks = pa.array([_iso_clock(clock) for clock in clocks.dictionary.to_pylist()])
    return pc.binary_join_element_wise(iso_days.take(places), iso_clocks.take(clocks.indices), ""), order


def _find_order(
    column: Distinct, spellings: list[str], places: np.ndarray, source: Source, usual_order: DateOrder | None
) -> DateOrder | None:
    """Whether the day or the month comes first, if that matters.

    `spellings` are the distinct days, and `places` gives the day of each of the column's values.
    """
    parts = pd.Series(spellings).str.extract(r"^(\d\d?)([-/.])(\d\d?)[-/.]\d")
    first, second = (parts[index].astype(float).fillna(0).to_numpy()[places] for index in (0, 2))
    if (first > 12).any() and (second > 12).any():
        other = column.where(first > 12).iloc[0]
        raise source.refuse(column.where(second > 12), f"has the month first, unlike {other!r}. Use one order.")
    if (first > 12).any():
        return "day_first"
    if (second > 12).any():
        return "month_first"
    if usual_order or (first == second).all():
        return usual_order
    if (parts[1].dropna() == ".").all():
        return "day_first"
    raise source.refuse(
        column.where(first != second),
        "can have the day or the month first. Write dates year first, as 2024-01-31"
        f"{source.or_set('date_order', 'day_first or month_first')}.",
    )


def _year_month_day(spelling: str, order: DateOrder | None) -> list[str]:
    numbers = re.findall(r"\d+", spelling)
    if name := re.search(_MONTH, spelling):
        day, year = ["1", *numbers][-2:]
        return [year, str([full[:3] for full in MONTHS].index(name[0][:3].lower()) + 1), day]
    if len(numbers[0]) == 4:
        return [*numbers, "1"][:3]
    first, second, year = numbers
    return [year, first, second] if order == "month_first" else [year, second, first]


def _full_year(year: str) -> int:
    if len(year) > 2:
        return int(year)
    return int(year) + (1900 if year >= "69" else 2000)  # the POSIX rule


def _iso_clock(spelling: str) -> str:
    if not (parts := re.fullmatch(r"(\d+)(:[\d:]+)(?:[.,](\d+))? ?([AaPp][Mm])? ?(.*)", spelling)):
        return ""
    hour, rest, fraction, half, zone = parts.groups()
    if half:
        hour = int(hour) % 12 + (12 if half.lower() == "pm" else 0)
    return f"T{hour:0>2}{rest}{f'.{fraction[:6]}' if fraction else ''}{'Z' if zone.isalpha() else zone}"
