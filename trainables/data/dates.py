"""From a column of text to timestamps."""

import re

import pandas as pd

from trainables.data.cells import Source

MONTHS = (
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
)
_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm])?"
_ZONE = r"(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)"
_TIME = rf"(?:(?:T|,? +){_CLOCK}(?: ?{_ZONE})?)?"
_MONTH = "(?i:" + "|".join(f"{name[:3]}(?:{name[3:]})?" for name in MONTHS) + r"|sept)\.?"
_WEEKDAY = r"(?:(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_YEAR, _DAY = r"(?:1[6-9]|2[01])\d\d", r"\d{1,2}(?:st|nd|rd|th|\.)?"
_YEAR_FIRST = rf"{_YEAR}[-/.]\d\d?[-/.]\d\d?|{_YEAR}[-/](?:0[1-9]|1[0-2])"
# 1.2.10 is a version, so a short year after dots needs a padded day and month.
_YEAR_LAST = rf"\d\d?[-/.]\d\d?[-/.]{_YEAR}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
_NAMED = rf"(?:{_DAY}[- /]?{_MONTH}|{_MONTH} {_DAY}),?[- /]?(?:{_YEAR}|\d\d)|{_MONTH}[- ]{_YEAR}"
DATE = rf"{_WEEKDAY}(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}){_TIME}"
CLOCK = rf"{_CLOCK}(?: ?{_ZONE})?"
_ISO = rf"{_YEAR}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+]\d\d:\d\d)?)?"


def to_dates(cells: pd.Series, source: Source, date_order: str | None) -> pd.Series:
    """Timestamps without a zone, from cells that are all present. Times with an offset become UTC."""
    as_text = source.or_set("text", f"[{cells.name}] for categories")
    if len(odd := cells[~cells.str.fullmatch(DATE)]):
        raise source.refuse(odd, f"is not a date. Correct or empty the cell{as_text}.")
    iso = cells
    if not cells.str.fullmatch(_ISO).all():
        day_first = _day_first(cells, source, date_order)
        iso = cells.map({cell: _as_iso(cell, day_first) for cell in cells.unique()})
    zoned = iso.str.contains(rf":\d\d(?:\.\d+)?{_ZONE}$")
    if zoned.any() and not zoned.all():
        raise source.refuse(cells[~zoned], "has no time zone, unlike others in its column. Give all one, or none.")
    stamps = pd.to_datetime(iso, format="ISO8601", utc=True, errors="coerce")
    if stamps.isna().any():
        raise source.refuse(cells[stamps.isna()], f"is not in the calendar. Correct or empty the cell{as_text}.")
    return stamps.dt.tz_localize(None).dt.as_unit("us")


def from_day_numbers(numbers: pd.Series) -> pd.Series | None:
    """Timestamps, if a column that is called a date holds a spreadsheet's day numbers for 1954 to 2064."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(numbers.name))
    # Sales to date are an amount.
    called_a_date = re.search(r"(?<!\bto )\b(date|datetime|timestamp|datum)\b", " ".join(words).lower())
    if not (called_a_date and numbers.min() > 20_000 and numbers.max() < 60_000):
        return None
    return pd.to_datetime(numbers, unit="D", origin="1899-12-30").dt.round("s").dt.as_unit("us")


def _day_first(cells: pd.Series, source: Source, date_order: str | None) -> bool:
    if date_order:
        return date_order == "day_first"
    parts = cells.str.extract(rf"^{_WEEKDAY}(\d\d?)([-/.])(\d\d?)[-/.]\d").dropna()
    first, second = parts[0].astype(int), parts[2].astype(int)
    if (first > 12).any() and (second > 12).any():
        other = cells[first.index[first > 12][0]]
        raise source.refuse(cells[second.index[second > 12]], f"has the month first, unlike {other!r}. Use one order.")
    if (second > 12).any():
        return False
    if (first > 12).any() or (parts[1] == ".").all() or (first == second).all():
        return True
    raise source.refuse(
        cells[first.index[first != second]],
        "can have the day or the month first. Write dates year first, as 2024-01-31"
        f"{source.or_set('date_order', 'day_first or month_first')}.",
    )


def _as_iso(cell: str, day_first: bool) -> str:
    cell = re.sub(f"^{_WEEKDAY}", "", cell)
    time = re.search(rf"(?:T|,? +)({_CLOCK}) ?({_ZONE})?$", cell)
    date = cell[: time.start()] if time else cell
    numbers = re.findall(r"\d+", date)
    if name := re.search(_MONTH, date):
        month = str([full[:3] for full in MONTHS].index(name[0][:3].lower()) + 1)
        day, year = ["1", *numbers][-2:]
    elif len(numbers[0]) == 4:
        year, month, day = [*numbers, "1"][:3]
    else:
        day, month, year = numbers if day_first else (numbers[1], numbers[0], numbers[2])
    if len(year) == 2:
        year = ("19" if year >= "69" else "20") + year  # the POSIX rule
    iso = f"{year}-{month:0>2}-{day:0>2}"
    if not time:
        return iso
    clock, zone = time[1].lower(), time[2] or ""
    hour, rest = clock.rstrip(" apm").split(":", 1)
    if clock.endswith("m"):
        hour = str(int(hour) % 12 + 12 * clock.endswith("pm"))
    return f"{iso}T{hour:0>2}:{rest.replace(',', '.')}{'Z' if zone.isalpha() else zone}"
