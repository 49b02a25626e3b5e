import pandas as pd
import pytest

from trainables.data.calendars import next_times


def hours(first, last, **options):
    times = pd.date_range("2024-01-01", "2024-04-30", freq="30min", **options)
    return times[(times.day_of_week < 5) & (times.hour >= first) & (times.hour < last)]


DAYS = pd.date_range("2023-06-01", "2024-04-30")
OFFICE = hours(9, 17)
CALENDARS = {
    "days": DAYS,
    "every other day": DAYS[::2],
    "working days": DAYS[DAYS.day_of_week < 5],
    "Sunday to Thursday": DAYS[~DAYS.day_of_week.isin([4, 5])],
    "three days a week": DAYS[DAYS.day_of_week.isin([0, 2, 4])],
    "weeks": DAYS[::7],
    "four weeks": pd.date_range("2020-01-06", periods=50, freq="28D"),
    "business hours": OFFICE,
    "a lunch break": OFFICE[OFFICE.hour != 12],
    "short Fridays": OFFICE[(OFFICE.day_of_week < 4) | (OFFICE.hour < 13)],
    "business hours as the clocks change": hours(9, 17, tz="America/New_York")[:810],
    "hours as the clocks change": pd.date_range(end="2024-10-27 12:00", periods=900, freq="h", tz="Europe/Rome"),
    "days as the clocks change": pd.date_range(end="2024-04-10", periods=60, tz="Europe/Rome"),
    "seven minutes": pd.date_range("2024-01-01", periods=900, freq="7min"),
    "mid-month": pd.date_range("2019-01-01", periods=60, freq="MS") + pd.Timedelta(days=14),
    **{
        name: pd.date_range("1960-01-01", periods=60, freq=name)
        for name in ("MS", "ME", "BME", "BMS", "SMS", "QS", "QE", "BQE", "YS", "YE", "WOM-3FRI")
    },
}


@pytest.mark.parametrize("name", CALENDARS)
@pytest.mark.parametrize("lost", [[], [-3, -9, -10]])
def test_a_calendar_goes_on_also_after_holidays(name, lost):
    past, future = CALENDARS[name][:-24], CALENDARS[name][-24:]
    assert list(next_times(past.delete(lost), 24)) == list(future)


@pytest.mark.parametrize(
    ("times", "following"),
    [
        (["2023-11-30", "2023-12-31", "2024-01-31"], ["2024-02-29", "2024-03-31"]),
        (pd.bdate_range(end="2024-03-01", periods=20), ["2024-03-04", "2024-03-05"]),
        (["2024-01-01", "2024-01-03", "2024-01-07", "2024-01-09"], ["2024-01-11", "2024-01-13"]),
        (["2024-01-01", "2024-01-02"], ["2024-01-03", "2024-01-04"]),
    ],
)
def test_a_few_times_are_enough(times, following):
    assert list(next_times(pd.DatetimeIndex(times), 2)) == list(pd.DatetimeIndex(following))


@pytest.mark.parametrize(
    ("numbers", "following"),
    [
        ([2001.0, 2003.0], [2005, 2007]),
        ([0.5, 1.0], [1.5, 2.0]),
        ([202310, 202311], [202312, 202401]),
        ([202306, 202309, 202312], [202403, 202406]),
        ([20224, 20231, 20232, 20233], [20234, 20241]),
        ([201952, 202001, 202051, 202052], [202053, 202101]),
        ([202311, 202312, 202313], [202314, 202315]),
    ],
)
def test_numbers_go_on_by_their_step_or_by_the_parts_of_a_year(numbers, following):
    assert list(next_times(pd.Index(numbers), 2)) == following
