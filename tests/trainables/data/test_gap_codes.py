import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from trainables import SettingError, read_series, read_table
from trainables.data.tables.gap_codes import find_codes

RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.normal(size=1200)
HONEST = {
    "temperature": (15 + 8 * NORMAL).round(1),
    "load": 1000 + 150 * NORMAL,
    "concentration": np.exp(4.5 + NORMAL).round().clip(max=1500),
    "rating": RANDOM.integers(1, 6, 1200),
    "rain": np.where(NORMAL > 1, np.exp(2 * NORMAL), 0).round(1),
    "on or off": np.where(NORMAL > 0, 5000 + 20 * NORMAL, 0),
    "on or standing by": np.where(NORMAL > 0, 5000 + 20 * NORMAL, 5),
    "clipped": (100 * NORMAL).clip(-200, 99),
    "clipped tail": np.exp(3 + 1.5 * NORMAL).clip(max=999),
    "days since, or never": np.where(NORMAL > 0, RANDOM.integers(1, 400, 1200), -1),
    "plans": RANDOM.choice([0, 5, 10, 20, 99], 1200),
    "populations": RANDOM.choice([*RANDOM.integers(10**5, 10**6, 30), 8_336_817], 1200),
    "one outlier": np.r_[NORMAL[1:], 5000],
    "prices": np.resize(
        [0.99, 1.99, 4.99, 9.99, 14.99, 24.99, 29.99, 39.99, 49.99, 59.99, 79.99, 99.99, 199.99, 999.99], 1200
    ),
    "whole prices": np.resize([9, 19, 29, 39, 49, 59, 69, 79, 89, 99, 149, 199, 499, 999], 1200),
    "gifts": np.resize([5, 10, 15, 20, 25, 30, 40, 50, 75, 100, 200, 500, 1000, 5000, 10000], 1200),
    "seconds, with a timeout": np.where(NORMAL > 2, 3600, np.exp(3 + 1.5 * NORMAL).round(2)),
    "percent, often full": np.where(NORMAL > 1, 100, np.arange(1200) % 30),
}


@pytest.mark.parametrize("name", HONEST)
def test_zeros_limits_and_tails_are_no_codes(name):
    assert find_codes(HONEST[name].astype(float)) == []


def test_real_tables_hold_no_codes():
    for load in (datasets.load_breast_cancer, datasets.load_wine, datasets.load_diabetes, datasets.load_digits):
        assert not any(map(find_codes, load().data.T))


@pytest.mark.parametrize("name", ["temperature", "load", "concentration", "rating"])
@pytest.mark.parametrize("codes", [[-200], [-999.9], [9999], [-999, 99999], [-32768], [9998, 9999]])
@pytest.mark.parametrize("count", [10, 200])
def test_a_code_far_outside_the_rest_is_found(name, codes, count):
    assert find_codes(np.r_[HONEST[name], np.resize(codes, count)]) == codes


@pytest.mark.parametrize(("name", "code"), [("rating", -9), ("load", 8888), ("percent", 255), ("percent", 999)])
def test_other_usual_codes_are_found(name, code):
    assert find_codes(np.r_[HONEST.get(name, np.arange(1200) % 101), [code] * 50].astype(float)) == [code]


def test_a_single_run_of_nines_is_a_code():
    assert find_codes(np.r_[HONEST["temperature"], -999]) == [-999]


@pytest.mark.parametrize("read", [read_series, read_table])
@pytest.mark.filterwarnings("ignore:.*misses 200")
def test_a_code_is_refused_until_it_is_named_and_then_reads_as_an_empty_cell(tmp_path, read):
    table = pd.DataFrame({"step": range(1200), "x": HONEST["temperature"]})
    table.loc[1::6, "x"] = np.nan
    table.to_csv(tmp_path / "empty.csv", index=False)
    table.fillna(-200).to_csv(tmp_path / "coded.csv", index=False)
    with pytest.raises(SettingError, match=r"-200 in column 'x', 200 time\(s\) from line 3 on.*gaps=\[-200\]"):
        read(tmp_path / "coded.csv")
    pd.testing.assert_frame_equal(read(tmp_path / "coded.csv", gaps=[-200]), read(tmp_path / "empty.csv"))
    with pytest.warns(UserWarning, match="far outside"):
        assert read(tmp_path / "coded.csv", strict=False)["x"].min() == -200
