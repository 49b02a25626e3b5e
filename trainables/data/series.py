"""Time series from a table: float columns in time order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from trainables.data.calendars import counts_months, zone_with
from trainables.data.files import Source
from trainables.data.tables import column_key, find_column, open_table
from trainables.data.tables.cells import TEXT, Decimal, Distinct, present
from trainables.data.tables.columns import Cells
from trainables.data.tables.dates import CLOCK, DateOrder, from_day_numbers, to_dates, utc_offsets
from trainables.data.tables.gap_codes import Gaps, refuse_codes, without_codes
from trainables.errors import SettingError

TIME_NAMES = ("timestamp", "datetime", "date", "time", "ds", "ts", "unixtime", "epoch", "datum")
# These are as often measurements, so they count as the time only if they rise in equal steps.
COUNTER_NAMES = ("t", "step", "index", "id", "year", "day", "column1", "unnamed:0")
CALENDAR_NAMES = ("year", "month", "day", "hour", "minute", "second")


def read_series(
    path: str | Path,
    columns: str | Sequence[str] | None = None,
    *,
    time: str | None = None,
    missing: Literal["fill", "keep", "refuse"] = "fill",
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: Decimal | None = None,
    date_order: DateOrder | None = None,
    gaps: Gaps = (),
    strict: bool = True,
    option_prefix: str | None = None,
) -> pd.DataFrame:
    """Read the named columns, or all that hold numbers, as floats in time order.

    The index holds the times, if the file has any. Unsorted rows are sorted and gaps in time are left as they are,
    each with a warning; a time with two different rows is refused. A missing value repeats the one before it
    (`fill`, with a warning), stays NaN (`keep`) or is an error (`refuse`). The other options are `read_table`'s.
    """
    if missing not in ("fill", "keep", "refuse"):
        raise SettingError(f"missing={missing!r} should be 'fill', 'keep' or 'refuse'.")
    cells = open_table(Source(path, option_prefix, strict), sheet, encoding, decimal, date_order)
    return series_in(cells, columns, time, missing, gaps).values


@dataclass(frozen=True, eq=False)
class Series:
    """What `read_series` returns as its `values`, with each row's line and whether each value was `measured`."""

    values: pd.DataFrame
    lines: pd.Index
    measured: pd.DataFrame


def series_in(
    cells: Cells,
    columns: str | Sequence[str] | None = None,
    time: str | None = None,
    missing: str = "fill",
    gaps: Gaps = (),
    option_prefix: str | None = None,
) -> Series:
    """The series of an opened table. `option_prefix` is for a user who can reach only `gaps` and `strict`."""
    source = cells.source
    named = [columns] if isinstance(columns, str) else columns or ()
    wanted = [find_column(cells.frame, name, source.path) for name in named]
    if len(set(wanted)) < len(wanted):
        raise SettingError(f"The columns {wanted} of {source.path} name one twice. Give each once.")
    times, used = _times(cells, time, wanted)
    numbers = {name: without_codes(cells.numbers(name), gaps) for name in wanted or _series_names(cells, used)}
    for column in numbers.values():
        refuse_codes(column, replace(source, option_prefix=option_prefix or source.option_prefix), gaps)
    values = pd.DataFrame(numbers, dtype="float64")
    if cells.frame.shape[1] == 1 and values.index.diff().dropna().min() == 1:
        # In a file of one column, a missing value is an empty line.
        values = values.reindex(range(values.index[0], values.index[-1] + 1))
    if times is not None:
        times = _in_order(times, values, source)
        values = values.loc[times.index]
        _name_gaps(times, source)
    index = pd.RangeIndex(len(values)) if times is None else pd.Index(times)
    complete = values.apply(_complete, args=(missing, source))
    return Series(complete.set_axis(index), values.index, values.notna().set_axis(index))


def task_series(path: Path, columns: Sequence[str], gaps: Gaps, strict: bool) -> Series:
    """The series of a built-in task, which has `gaps` and `strict` among its settings and no other reading option."""
    cells = open_table(Source(path, None, strict))
    return series_in(cells, columns, gaps=gaps, option_prefix="task.")


def local_times(series: Series, cells: Cells) -> pd.Index:
    """The series' times in the file's own time zone, if it stores one or writes offsets. Its index is in UTC then."""
    times = series.values.index
    if not isinstance(times, pd.DatetimeIndex) or times.name not in cells.frame:
        return times
    zone = cells.zones.get(times.name)
    written = cells.frame[times.name].loc[series.lines]
    if written.dtype == "str" and (offsets := utc_offsets(written)) is not None:
        zone = zone_with(times, pd.TimedeltaIndex(offsets))
    return times if zone is None else times.tz_localize("UTC").tz_convert(zone)


def _series_names(cells: Cells, used: list[str]) -> list[str]:
    """The columns of numbers, apart from those `used` for the time."""
    others = [name for name in cells.frame if name not in used]
    names = [name for name in others if cells.kind(name) == "numbers" and cells.numbers(name).notna().any()]
    if not names:
        raise SettingError(f"{cells.source.path} has no column of numbers to use as a series, only {others or used}.")
    if left_out := [name for name in others if name not in names]:
        cells.source.warn(f"has columns that hold no series of numbers, which are left out: {left_out}.")
    return names


def _times(cells: Cells, time: str | None, wanted: list[str]) -> tuple[pd.Series | None, list[str]]:
    """Each row's time, and the columns that it is made of."""
    keys = {column_key(name): name for name in cells.frame if name not in wanted}
    dated = [name for name in keys.values() if cells.kind(name) == "dates"]
    named = [keys[key] for key in TIME_NAMES if key in keys]
    if time is None and not dated and "year" in keys and "month" in keys:
        parts = {key: cells.numbers(keys[key]) for key in CALENDAR_NAMES if key in keys}
        stamps = pd.to_datetime(pd.DataFrame({"day": 1} | parts), errors="coerce")
        return stamps.rename("time"), [keys[key] for key in parts]
    counters = [keys[key] for key in COUNTER_NAMES if key in keys and _counts(cells, keys[key])]
    if cells.source.strict:
        counters = [name for name in keys.values() if _holds_months(cells, name)] + counters
    candidates = [name for name in named if name in dated] + dated + named + counters
    if time is None and not candidates:
        return None, []
    name = candidates[0] if time is None else find_column(cells.frame, time, cells.source.path)
    if cells.kind(name) == "numbers":
        return _from_numbers(cells.numbers(name)), [name, *counters]
    if _is_clock(cells.frame[name]):
        clock = present(cells.frame[name])
        stamps = _stamps("1970-01-01 " + clock, cells)
        # Without dates, a clock that falls back by more than half a day has passed midnight.
        days = (stamps.diff() < pd.Timedelta(hours=-12)).cumsum()
        return stamps + pd.to_timedelta(days, unit="D"), [name, *counters]
    clocks = [other for other in keys.values() if _is_clock(cells.frame[other])]
    if clocks and cells.frame[name].dtype == "str" and not cells.frame[name].str.contains(":").any():
        joined = (present(cells.frame[name]) + " " + present(cells.frame[clocks[0]])).dropna().rename(name)
        return _stamps(joined, cells), [name, clocks[0], *counters]
    return cells.dates(name), [name, *counters]


def _stamps(spellings: pd.Series, cells: Cells) -> pd.Series:
    stamps, _ = to_dates(Distinct(spellings), cells.source, cells.date_order)
    return stamps.reindex(cells.frame.index)


def _is_clock(column: pd.Series) -> bool:
    return column.dtype == "str" and len(cells := present(column)) > 0 and bool(cells.str.fullmatch(CLOCK).all())


def _holds_months(cells: Cells, name: str) -> bool:
    is_short = cells.frame[name].head(3).astype(TEXT).str.fullmatch(r"\d{6}(\.0)?").all()
    return is_short and cells.kind(name) == "numbers" and counts_months(cells.numbers(name).to_numpy("float64"))


def _counts(cells: Cells, name: str) -> bool:
    """Whether the column rises in equal steps."""
    if cells.kind(name) != "numbers":
        return False
    steps = np.diff(cells.numbers(name))
    return len(steps) > 1 and steps[0] > 0 and bool(np.allclose(steps, steps[0]))


def _from_numbers(numbers: pd.Series) -> pd.Series:
    """Timestamps from Unix times, 20240131 or a spreadsheet's day numbers. Other numbers stay as they are."""
    low = numbers.min()
    high = numbers.max()
    for unit, scale in (("s", 1), ("ms", 1e3), ("us", 1e6), ("ns", 1e9)):
        if 3e8 * scale < low and high < 5e9 * scale:
            return pd.to_datetime(numbers, unit=unit).dt.round("us").dt.as_unit("us")
    if low > 1600_00_00 and high < 2200_00_00:
        stamps = pd.to_datetime(numbers.astype(TEXT).str.removesuffix(".0"), format="%Y%m%d", errors="coerce")
        return stamps if stamps.count() == numbers.count() else numbers
    return numbers if (stamps := from_day_numbers(numbers)) is None else stamps


def _in_order(times: pd.Series, values: pd.DataFrame, source: Source) -> pd.Series:
    """The times in order, each once."""
    if times.isna().any():
        line = times.index[times.isna()][0]
        raise SettingError(
            f"{source.path}, line {line}: the row has no valid {times.name!r}. Add it, or delete the row."
        )
    copies = pd.concat([times, values], axis=1, ignore_index=True).duplicated()
    distinct = times[~copies]
    if len(repeats := distinct[distinct.duplicated()]):
        first = distinct.index[distinct == repeats.iloc[0]][0]
        raise source.refuse(
            repeats,
            f"repeats the time of line {first}, with other values. Keep one row per time, give each series its own "
            "column, and add offsets such as +01:00 if the clocks change.",
        )
    if copies.any():
        source.warn(f"repeats {copies.sum()} row(s), first on line {copies.idxmax()}. Each is read once.")
    if not distinct.is_monotonic_increasing:
        line = (distinct < distinct.shift()).idxmax()
        source.warn(f"is not in time order: line {line} ({distinct[line]}) goes back. The rows are sorted.")
    return distinct.sort_values()


def _name_gaps(times: pd.Series, source: Source) -> None:
    steps = times.diff().iloc[1:]
    if len(steps) < 2 or (times.dtype.kind != "M" and counts_months(times.to_numpy("float64"))):
        return
    usual = steps.quantile(0.5, interpolation="lower")
    # Months differ in length and days do when the clocks change, by less than this margin.
    if len(gaps := steps[steps > 1.5 * usual]):
        source.warn(
            f"has {len(gaps)} gap(s) in time. The first is {gaps.iloc[0]} before line {gaps.index[0]} "
            f"({times[gaps.index[0]]}), where the usual step is {usual}. A step ahead is the next row."
        )


def _complete(column: pd.Series, missing: str, source: Source) -> pd.Series:
    """The column with its missing values treated as `missing` says."""
    if len(infinite := column[np.isinf(column)]):
        raise source.refuse(infinite, "is not a finite number. Correct or empty the cell.")
    gaps = column.index[column.isna()]
    if gaps.empty or missing == "keep":
        return column
    finding = f"misses {len(gaps)} of {len(column)} values in column {column.name!r}, first on line {gaps[0]}."
    if missing == "refuse" or len(gaps) > len(column) / 2:
        raise SettingError(f"{source.path} {finding} Fill them in, or use other columns.")
    source.warn(f"{finding} Each repeats the value before it.")
    # Interpolating would show a forecaster the future. Only a gap at the very start takes a later value.
    return column.ffill().bfill()
