from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from trainables import SettingError, read_series

ETT = Path(__file__).parents[4] / "shared/data/series/ETTh1.csv"
DAYS = list(pd.date_range("2024-01-30", periods=3))
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def read(tmp_path):
    def read(lines, *columns, **options):
        (tmp_path / "s.csv").write_text("\n".join(lines))
        return read_series(tmp_path / "s.csv", *columns, **options)

    return read


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("when", ["2024-01-30", "2024-01-31", "2024-02-01"]),
        ("Date", ["30/01/2024", "31/01/2024", "01/02/2024"]),
        ("date", ["20240130", "20240131", "20240201"]),
        ("date", ["45321", "45322", "45323"]),
        ("timestamp", ["1706572800", "1706659200", "1706745600"]),
        ("ts", ["1706572800000", "1706659200000", "1706745600000"]),
        ("time", ["2024-01-30T01:00+01:00", "2024-01-31T02:00+02:00", "2024-02-01T00:00Z"]),
        ("Date,Time", ["30.01.2024,00:00", "31.01.2024,00:00", "01.02.2024,00:00"]),
        ("year,month,day", ["2024,1,30", "2024,1,31", "2024,2,1"]),
    ],
)
def test_times_become_the_index_and_never_a_series(read, header, times):
    series = read([f"{header},load", *(f"{time},{value}" for time, value in zip(times, (5, 3, 4), strict=True))])
    assert list(series.index) == DAYS
    assert series.to_dict("list") == {"load": [5.0, 3.0, 4.0]}
    assert series["load"].dtype == "float64"


def test_a_column_t_is_the_time_only_if_it_counts(read):
    assert list(read(["t,x", "0,5", "1,3", "2,4"])) == ["x"]
    assert list(read(["T,x", "20,5", "23,3", "21,4"])) == ["T", "x"]


def test_clock_times_run_past_midnight(read):
    assert list(read(["time,x", "23:00,1", "00:00,2", "01:00,3"])["x"]) == [1, 2, 3]


def test_columns_come_in_the_order_asked_and_others_cannot_fail(read):
    lines = ["A,B,notes", *(f"{n},{2 * n},{n or 'oops'}" for n in range(20))]
    assert list(read(lines, ["b", "a "]).iloc[1]) == [2, 1]
    with pytest.raises(SettingError, match="line 2, column 'notes'"):
        read(lines)


def test_unsorted_rows_are_sorted_and_named(read):
    with pytest.warns(UserWarning, match="line 3.*goes back"):
        assert list(read(["date,x", "2024-02-01,3", "2024-01-30,1", "2024-01-31,2"])["x"]) == [1, 2, 3]


def test_a_repeated_time_is_refused_unless_the_rows_agree(read):
    with pytest.raises(SettingError, match=r"line 4.*repeats the time of line 2"):
        read(["date,x", "2024-01-30,1", "2024-01-31,2", "2024-01-30,3"])
    with pytest.warns(UserWarning, match="repeats 1 row"):
        assert list(read(["date,x", "2024-01-30,1", "2024-01-30,1", "2024-01-31,2"])["x"]) == [1, 2]


def test_gaps_are_named_but_months_are_no_gaps(read):
    with pytest.warns(UserWarning, match="1 gap.*3 days.*line 5"):
        read(["date,x", "2024-01-01,1", "2024-01-02,2", "2024-01-03,3", "2024-01-06,4"])
    assert len(read(["month,x", "2023-01,1", "2023-02,2", "2023-03,3", "2023-04,4"])) == 4


def test_a_missing_value_takes_the_past_and_not_the_future(read):
    lines = ["date,x", "2024-02-01,9", "2024-01-31,", "2024-01-30,1"]
    with pytest.warns(UserWarning, match="goes back|misses 1 of 3 values in column 'x', first on line 3") as found:
        assert list(read(lines)["x"]) == [1, 1, 9]
        assert np.isnan(read(lines, missing="keep")["x"].iloc[1])
        with pytest.raises(SettingError, match="misses 1 of 3"):
            read(lines, missing="refuse")
    assert sum("misses" in str(warning.message) for warning in found) == 1


def test_an_empty_line_in_a_lone_column_is_a_missing_value(read):
    with pytest.warns(UserWarning, match="misses 1 of 4"):
        assert list(read(["x", "1", "2", "", "4"])["x"]) == [1, 2, 2, 4]


def test_text_columns_are_left_out_and_named(read):
    with pytest.warns(UserWarning, match=r"left out: \['site'\]"):
        assert list(read(["site,x", "a,1", "b,2"])) == ["x"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["date,x", "2024-01-30,1", ",2"], "line 3: the row has no valid 'date'"),
        (["date,x", "2024-01-30,1", "2024-01-31,inf"], "not a finite number"),
        (["date,site", "2024-01-30,a"], "no column of numbers"),
    ],
)
def test_unusable_series_are_refused(read, lines, message):
    with pytest.raises(SettingError, match=message):
        read(lines)


@pytest.mark.skipif(not ETT.exists(), reason="the ETT data is not beside the checkout")
def test_ett_equals_what_pandas_reads():
    expected = pd.read_csv(ETT, index_col="date", parse_dates=True, engine="pyarrow")  # which rounds exactly
    expected.index = expected.index.as_unit("us")
    pd.testing.assert_frame_equal(read_series(ETT), expected, check_exact=True)
