"""The times that follow a series, by its own calendar.

Each calendar is a rule that gives the next time. The one that continues the series is the rule that would have
predicted most of its past times, so a holiday or a lost row does not change it.
"""

import zoneinfo
from collections.abc import Callable, Iterator
from datetime import timezone, tzinfo
from functools import partial

import numpy as np
import pandas as pd

Rule = Callable[[pd.DatetimeIndex], pd.DatetimeIndex]
DAY = pd.Timedelta(days=1)
WEEK = pd.Timedelta(days=7)
RECENT_SPAN = 26 * WEEK
RECENT_TIMES = 64
"""A calendar is judged on the recent span, or on this many times if they reach further back."""
SATURDAY = 5


def next_times(times: pd.Index, count: int) -> pd.Index:
    """The `count` times after the last of two or more timestamps or numbers, which are in order."""
    if not isinstance(times, pd.DatetimeIndex):
        return _next_numbers(times.to_numpy("float64"), count)
    recent = times[-max(RECENT_TIMES, int((times >= times[-1] - RECENT_SPAN).sum())) :]
    rule = max(_rules(recent), key=lambda rule: (rule(recent[:-1]) == recent[1:]).sum())
    following = [recent[-1:]]
    for _ in range(count):
        following.append(rule(following[-1]))
    return following[0].append(following[1:])[1:]


def _rules(times: pd.DatetimeIndex) -> Iterator[Rule]:
    """The calendars that may fit. Of two that fit equally well, the earlier is meant."""
    wall = times.tz_localize(None)
    step = _usual_step(times)
    wall_step = _usual_step(wall)
    if wall_step >= 13 * DAY:
        for offset in _month_offsets(wall, wall_step):
            yield partial(_by_the_clock, partial(_moved, offset))
    if wall_step >= DAY:
        yield partial(_by_the_clock, lambda wall: wall + wall_step)
    yield lambda earlier: earlier + step
    if wall_step < WEEK and len(slots := _weekly_slots(wall)):
        yield partial(_by_the_clock, partial(_next_slot, slots))


def _usual_step(times: pd.DatetimeIndex) -> pd.Timedelta:
    return (times[1:] - times[:-1]).sort_values()[(len(times) - 2) // 2]


def _by_the_clock(rule: Rule, times: pd.DatetimeIndex) -> pd.DatetimeIndex:
    """Apply a rule to what the local clock shows, so that 9:00 stays 9:00 when the clocks change."""
    following = rule(times.tz_localize(None))
    return following.tz_localize(times.tz, ambiguous=np.zeros(len(times), bool), nonexistent="shift_forward")


def _moved(offset: pd.DateOffset, wall: pd.DatetimeIndex) -> pd.DatetimeIndex:
    return pd.DatetimeIndex([time + offset for time in wall])


def _month_offsets(wall: pd.DatetimeIndex, step: pd.Timedelta) -> list[pd.DateOffset]:
    offsets = pd.offsets
    if step < 20 * DAY:
        return [offsets.SemiMonthBegin(day_of_month=16), offsets.SemiMonthBegin(), offsets.SemiMonthEnd()]
    months = round(step / DAY / 30.44)
    ends = (offsets.MonthBegin, offsets.MonthEnd, offsets.BMonthBegin, offsets.BMonthEnd)
    same_day = pd.DateOffset(months=months, day=int(pd.Series(wall.day).mode().max()))
    last = wall[-1]
    same_weekday = offsets.WeekOfMonth(months, week=min(3, (last.day - 1) // 7), weekday=last.day_of_week)
    found = [*(end(months) for end in ends), same_day]
    return [*found, same_weekday] if (wall.day_of_week == last.day_of_week).all() else found


def _weekly_slots(wall: pd.DatetimeIndex) -> np.ndarray:
    """The times in the week, counted from Monday 0:00, at which the series usually has a row."""
    clocks, clock = np.unique(wall - wall.normalize(), return_inverse=True)
    days = wall.normalize().unique()
    if len(days) < 2 or len(clocks) > len(wall) / 1.5:
        return clocks[:0]
    seen = np.zeros((7, len(clocks)))
    np.add.at(seen, (wall.day_of_week, clock), 1)
    passed = np.bincount(pd.date_range(days[0], days[-1]).day_of_week, minlength=7)
    worked = np.bincount(days.day_of_week, minlength=7)
    # One missing weekday may be a holiday, but one missing weekend is a weekend.
    is_unproven = passed < np.where(np.arange(7) >= SATURDAY, 1, 2)
    is_open = (is_unproven | (worked > passed / 4))[:, None] & (seen.sum(0) > len(days) / 8)
    # With enough weeks, each weekday shows its own hours.
    is_open &= (worked < 4)[:, None] | (seen > 0.15 * worked[:, None])
    weekdays, places = np.nonzero(is_open)
    return weekdays * np.timedelta64(1, "D") + clocks[places]


def _next_slot(slots: np.ndarray, wall: pd.DatetimeIndex) -> pd.DatetimeIndex:
    mondays = wall.normalize() - pd.to_timedelta(wall.day_of_week, unit="D")
    with_next_week = np.append(slots, slots[0] + np.timedelta64(7, "D"))
    return mondays + with_next_week[np.searchsorted(slots, (wall - mondays).to_numpy(), side="right")]


def _next_numbers(numbers: np.ndarray, count: int) -> pd.Index:
    if _has_year_and_part(numbers, 100, 12):
        return _next_parts(numbers, 100, 12, count)
    if _has_year_and_part(numbers, 10, 4):
        return _next_parts(numbers, 10, 4, count)
    if _has_year_and_part(numbers, 100, 53) and numbers[-1] // 100 > numbers[0] // 100:
        year, week = divmod(int(numbers[-1]), 100)
        monday = pd.Timestamp.fromisocalendar(year, 1, 1) + (week - 1) * WEEK
        weeks = pd.date_range(monday + WEEK, periods=count, freq=WEEK).isocalendar()
        return pd.Index(weeks["year"] * 100 + weeks["week"], dtype="int64")
    following = numbers[-1] + _lower_median(np.diff(numbers)) * np.arange(1, count + 1)
    return pd.Index(following if (following % 1).any() else following.astype("int64"))


def _has_year_and_part(numbers: np.ndarray, base: int, parts: int) -> bool:
    """Whether all numbers are a year followed by one of its `parts`, as 202412 is for base 100 and 12 parts."""
    years, part = np.divmod(numbers, base)
    return bool(((years >= 1600) & (years < 2200) & np.isin(part, np.arange(1, parts + 1))).all())


def _next_parts(numbers: np.ndarray, base: int, parts: int, count: int) -> pd.Index:
    counted = (numbers // base * parts + numbers % base - 1).astype("int64")
    following = counted[-1] + _lower_median(np.diff(counted)) * np.arange(1, count + 1)
    return pd.Index(following // parts * base + following % parts + 1)


def _lower_median(values: np.ndarray) -> float:
    return np.sort(values)[(len(values) - 1) // 2]


def counts_months(numbers: np.ndarray) -> bool:
    """Whether these are year-month numbers that run on past the end of a year: 202311, 202312, 202401."""
    if len(numbers) < 3 or not _has_year_and_part(numbers, 100, 12):
        return False
    return len(np.unique(numbers)) == len(numbers) and numbers.max() // 100 > numbers.min() // 100


def zone_with(instants: pd.DatetimeIndex, offsets: pd.TimedeltaIndex) -> tzinfo:
    """A time zone that has these offsets at these instants of UTC, which are in order.

    An offset that never changes stays fixed. Otherwise the zones that fit vote on the next year's changes.
    """
    fixed = timezone(offsets[-1].to_pytimedelta())
    changes = np.flatnonzero(offsets[1:] != offsets[:-1])[-6:]
    if not len(changes):
        return fixed
    places = np.r_[changes, changes + 1, -1]
    known = instants[places].tz_localize("UTC").to_pydatetime()
    ahead = pd.date_range(instants[-1], periods=366, tz="UTC").to_pydatetime()
    futures: dict[tuple, list[tzinfo]] = {}
    for name in sorted(zoneinfo.available_timezones()):
        zone = zoneinfo.ZoneInfo(name)
        if [instant.astimezone(zone).utcoffset() for instant in known] == list(offsets[places]):
            futures.setdefault(tuple(instant.astimezone(zone).utcoffset() for instant in ahead), []).append(zone)
    return max(futures.values(), key=len, default=[fixed])[0]
