import csv
import gzip
import io
import json
import math
import subprocess
import sys
import warnings
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainables import SettingError, read_table
from trainables.data.tables import find_column, grids
from trainables.data.tables.cells import TEXT

CLEAN = "city,day,price\nOrléans,2024-01-31,1234.5\nRome,2024-02-01,-2.25\nRome,2024-02-02,\nOslo,2024-02-03,7\n"
EXPECTED = {
    "city": pd.array(["Orléans", "Rome", "Rome", "Oslo"], TEXT),
    "day": pd.to_datetime(["2024-01-31", "2024-02-01", "2024-02-02", "2024-02-03"]).as_unit("us"),
    "price": [1234.5, -2.25, np.nan, 7],
}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "t.csv", **options)

    return read


def assert_clean(table):
    pd.testing.assert_frame_equal(table, pd.DataFrame(EXPECTED))


def column(*cells, separator="\t"):
    return f"key{separator}x\n" + "".join(f"{index}{separator}{cell}\n" for index, cell in enumerate(cells))


SAME = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "accountant's minus": CLEAN.replace("-2.25", "(2.25)"),
    "pipes": CLEAN.replace(",", "|"),
    "stray spaces": CLEAN.replace(",", " , "),
    "space after a quote": CLEAN.replace("Oslo,", '"Oslo" ,'),
    "blank rows": CLEAN.replace("\n", "\n\n") + ",,\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "joined files": CLEAN.replace("Oslo", "city,day,price\nOslo"),
    "spreadsheet error": CLEAN.replace("02,\n", "02,#DIV/0!\n"),
    "dash for missing": CLEAN.replace("02,\n", "02,-\n"),
}


@pytest.mark.parametrize("name", SAME)
def test_other_ways_to_save_give_the_clean_result(read, name):
    assert_clean(read(SAME[name]))


@pytest.mark.parametrize(
    ("content", "finding"),
    [
        (CLEAN.encode("cp1252"), "Windows-1252.*Orléans"),
        ("Sales, 2024\n\n" + CLEAN, "from line 3"),
        ("# made by: me, today, here\n" + CLEAN, "from line 2"),
        ("Where,,Amounts\n" + CLEAN, "from line 2"),
        (CLEAN.replace("price\n", "price\n,,EUR\n"), "units.*line 2"),
        (CLEAN + "Total,,1239.25\n", "totals.*line 6"),
        (CLEAN + "\nSource: the till\n", "notes from line 7"),
        (CLEAN.replace("02,\n", "02\n"), "too few cells, first on line 4"),
        (CLEAN.replace("1234.5", "$1234.5").replace("-2", "-$2").replace(",7", ",$7"), r"'\$' beside"),
    ],
)
def test_what_is_left_out_is_named(read, content, finding):
    with pytest.warns(UserWarning, match=finding):
        assert_clean(read(content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: 3 cells under 2"),
        ('a,b\n1,"two\n3,4\n', "line 2: a quote"),
        ("a,a\n1,2\n", "two columns called 'a'"),
        (column(*range(20), "about 3"), "line 22, column 'x': 'about 3' is not a number"),
        (column("1.5", "2.5", "3,5"), "line 4.*does not fit"),
        (column("1.234", "2.345", separator=";"), "'1.234'.*thousands mark"),
        (column("1,234", "12"), "'1,234'.*thousands mark"),
        (column("01/02/2024", "03/02/2024"), "day or the month first"),
        (column("13/02/2024", "02/13/2024"), "Use one order"),
        (column("2024-02-30", "2024-02-01"), "not in the calendar"),
        (column("2024-02-01T10:00Z", "2024-02-01T11:00"), "no time zone"),
        (b"\xd0\xcf\x11\xe0abc", "Save it as plain xlsx"),
        (b"PK\x03\x04abc", "no readable xlsx"),
        (bytes(range(1, 128)), "not a text file"),
    ],
)
def test_ambiguous_or_broken_files_are_refused_with_the_cause(read, content, message):
    with pytest.raises(SettingError, match=message):
        read(content)


def test_options_settle_what_is_ambiguous(read):
    assert list(read(column("1.234", "2", separator=";"), decimal="comma")["x"]) == [1234, 2]
    assert read(column("01/02/2024"), date_order="month_first")["x"][0] == datetime(2024, 1, 2)
    assert read(column("Тула").encode("cp1251"), encoding="cp1251")["x"][0] == "Тула"
    assert list(read(column(1, 2), text=["X "])["x"]) == ["1", "2"]
    assert list(read(column("01/02/2024"), skip=["x"])) == ["key"]
    with pytest.raises(SettingError, match=r"set task\.date_order="):
        read(column("01/02/2024"), option_prefix="task.")
    with pytest.raises(SettingError, match="no workbook"):
        read(CLEAN, sheet="a")


def test_other_columns_settle_the_decimal_mark(read):
    assert list(read("a;b\n1.234;0,5\n2.000;1,25\n")["a"]) == [1234, 2000]
    assert list(read("a;b\n1.234;0.5\n2.000;1.25\n")["a"]) == [1.234, 2]


def test_one_column_with_decimal_commas_is_not_split(read):
    assert read("load\n1,5\n2,25\n3,0\n").to_dict("list") == {"load": [1.5, 2.25, 3]}


@pytest.mark.parametrize(
    "spelling",
    [
        "2024-01-31 14:05",
        "2024-01-31T15:05:00+01:00",
        "2024/1/31 14:05:00",
        "31/01/2024 14:05",
        "1/31/24 2:05 PM",
        "31.01.2024, 14:05",
        "31-Jan-24 14:05",
        "January 31st, 2024 2:05pm",
        "Wed, 31 Jan 2024 14:05:00 GMT",
    ],
)
def test_usual_spellings_of_a_time(read, spelling):
    assert read(column(spelling))["x"][0] == datetime(2024, 1, 31, 14, 5)


def test_day_numbers_are_dates_only_under_that_name(read):
    with pytest.warns(UserWarning, match="day numbers in column 'start_date'"):
        table = read("start_date,sales_to_date\n45322,45322\n")
    assert list(table.iloc[0]) == [datetime(2024, 1, 31), 45322]


@pytest.mark.parametrize(
    "cells",
    [
        ("007", "12", "1e5"),
        ("1e5", "abc", "12"),
        ("<script>", "=1+1", "a;b"),
        ("NA", "DE", "FR"),
        ("None", "Some", "-"),
        ("4711-03-12", "5120-11-02"),
        ("1.2.10", "1.3.11", "2.1.12"),
        ("12345678901234567", "12345678901234568"),
        ("1", "2", "3", "4+") * 5,
    ],
)
def test_categories_stay_text(read, cells):
    assert tuple(read(column(*cells, separator=","))["x"]) == cells


def test_typography_is_merged_and_letter_case_is_named(read):
    assert set(read(column("it's", "it's", "it\u2019s"))["x"]) == {"it's"}
    assert set(read(column("Yes", "Yes", "YES", "no"))["x"]) == {"Yes", "no"}
    with pytest.warns(UserWarning, match="'Aa', 'aa'"):
        assert set(read(column("Aa", "Aa", "aa"))["x"]) == {"Aa", "aa"}


def test_a_first_row_of_data_is_not_lost_as_a_header(read):
    with pytest.warns(UserWarning, match="no row of column names"):
        assert list(read("5.1,setosa\n4.9,setosa\n7.0,other\n")["column_1"]) == [5.1, 4.9, 7.0]
    assert list(read("400,410,label\n0.1,0.2,a\n0.3,0.4,b\n")) == ["400", "410", "label"]


def test_a_table_of_words_without_a_header_keeps_every_row(read):
    rows = ["north,stayed", "south,stayed", "north,left", "north,stayed", "south,left"]
    with pytest.warns(UserWarning, match="no row of column names"):
        assert [",".join(row) for row in read("\n".join(rows)).to_numpy()] == rows
    assert len(read("\n".join(["region,fate", *rows, "region,fate", *rows]))) == 10


@pytest.mark.parametrize(
    "content",
    [
        "Ada,north,left\nBo,north,stayed\nCy,south,left\n",
        "Ada,36,1.7\nBo,25,1.8\nCy,61,1.6\n",
        "north\nsouth\nnorth\n",
        "north,cold\nsouth,warm\n" * 5,
    ],
)
def test_a_header_that_looks_like_data_is_named(read, content):
    with pytest.warns(UserWarning, match="line 1, which looks like data"):
        read(content)


def test_a_two_digit_year_far_in_the_future_is_refused(read):
    with pytest.raises(SettingError, match="'1/31/67' on line 3 is in 2067 or 1967"):
        read(column("1/31/70", "1/31/67"))
    with pytest.warns(UserWarning, match="'1/31/67' on line 3 is in 2067"):
        assert list(read(column("1/31/70", "1/31/67"), strict=False)["x"].dt.year) == [1970, 2067]
    assert list(read(column("1/31/30"))["x"].dt.year) == [2030]


@pytest.mark.parametrize(
    ("cells", "years"),
    [
        (("2024-01-31", "9999-12-31", "9999-12-31"), [2024, 9999, 9999]),
        (("2024-01-31 10:00", "9999-12-31 23:59:59.9999999"), [2024, 9999]),
        (("31/12/9999", "01/01/0001"), [9999, 1]),
        (("31-Jan-2024", "01-Feb-2024", "31-Dec-4712"), [2024, 2024, 4712]),
    ],
)
def test_far_dates_are_dates(read, cells, years):
    assert list(read(column(*cells))["x"].dt.year) == years


@pytest.mark.parametrize("odd", [("<0.01",) * 3, ("> 90", "<0.01", "≤1"), ("trace", "ND", "ND")])
def test_measurements_that_become_text_are_refused(read, odd):
    content = column(0.5, 0.25, 0.5, 1.5, 0.25, *odd)
    finding = f"3 cell.*'{odd[0]}' .line 7. among the numbers of column 'x'"
    with pytest.raises(SettingError, match=finding):
        read(content)
    with pytest.warns(UserWarning, match=finding):
        assert read(content, strict=False)["x"].dtype == "str"
    assert read(content, text=["x"])["x"].dtype == "str"


@pytest.mark.parametrize(
    "training",
    [
        ("NA", "Gd", "Ex"),
        ("NA", "Good", "DE"),
        ("12", "007", "abc"),
        ("it\u2019s", "it's", "it's", "other"),
        ("YES", "Yes", "Yes", "no"),
        ("01/02/2024", "01/31/2024"),
        ("01.02.2024", "01.31.2024"),
        ("1.234", "0,5"),
        ("1,234", "1,234.5"),
    ],
)
def test_with_its_formats_any_part_of_a_file_reads_as_in_the_whole(read, training):
    formats = {}
    whole = read(column(*training), formats=formats)["x"]
    for count in range(1, len(training)):
        with warnings.catch_warnings(action="ignore"):
            part = read(column(*training[:count]).replace("\tx", "\tX"), formats=json.loads(json.dumps(formats)))["X"]
        pd.testing.assert_series_equal(part, whole[:count], check_names=False, check_dtype=False)


def test_a_later_file_that_shows_its_own_habits_is_read_by_them(read):
    formats = {}
    read("a;b;day\n1.234,5;0,5;31/01/2024\n", formats=formats)
    later = read("a,b,day\n1.234,0.5,01/31/2024\n", formats=formats)
    assert list(later.iloc[0]) == [1.234, 0.5, datetime(2024, 1, 31)]
    assert read("a;b\n1.234;2\n", formats=formats)["a"][0] == 1234
    with pytest.raises(SettingError, match=r"'1\.234' can hold a decimal mark or a thousands mark"):
        read("a,b\n1.234,2\n", formats=formats)


@pytest.mark.parametrize("training", [column("5 kg"), "key,x\n,(kg)\n1,5\n2,6\n"])
def test_another_unit_than_in_training_is_refused(read, training):
    warnings.filterwarnings("ignore", ".*(beside the numbers|has units)")
    formats = {}
    read(training, formats=formats)
    for same in (column("7 kg"), column("7"), "key,x\n,kg\n1,7\n2,7\n"):
        assert read(same, formats=formats)["x"][0] == 7
    for other in (column("7 lb"), "key,x\n,lb\n1,7\n2,7\n"):
        with pytest.raises(SettingError, match="'x' in 'lb', and the training file had 'kg'"):
            read(other, formats=formats)


@pytest.mark.parametrize("every", [1, 7, 450])
def test_rows_keep_their_lines_in_a_long_file_with_breaks_inside_cells(read, monkeypatch, every):
    monkeypatch.setattr(grids, "BLOCK_CELLS", 1)
    texts = ["a\nb\nc" if number % every == 0 else 'x,"y"' for number in range(1000)]
    table = read(pd.DataFrame({"n": range(1000), "text": texts}).to_csv(index=False), by_line=True)
    assert table.to_dict("list") == {"n": list(range(1000)), "text": texts}
    assert list(table.index) == [2 + number + 2 * math.ceil(number / every) for number in range(1000)]


def test_a_first_row_with_gaps_is_not_taken_for_units(read):
    assert len(read("name,a,b\nx,NA,NA\ny,1,2\nz,3,4\n")) == 3


def test_row_names_without_a_header_cell_do_not_shift_columns(read):
    assert list(read('"a","b"\n"1",5,6\n"2",7,8\n"3",9,9\n')["a"]) == [5, 7, 9]
    assert list(read(",a\n0,5\n1,7\n")["a"]) == [5, 7]


def test_workbook_skips_notes_and_keeps_stored_numbers(read):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    page = book.create_sheet("Data")
    for row in ([], [None, "day", "x", "code"], [None, datetime(2024, 1, 2), 1.234, "007"], [None, None, 2, "8"]):
        page.append(row)
    book.save(saved := io.BytesIO())
    table = read(saved.getvalue(), by_line=True)
    assert list(table.loc[3]) == [datetime(2024, 1, 2), 1.234, "007"]
    with pytest.raises(SettingError, match="Did you mean 'Data'"):
        read(saved.getvalue(), sheet="Date")


def saved(book):
    book.save(content := io.BytesIO())
    return content.getvalue()


@pytest.mark.timeout(60)
def test_formats_far_beyond_a_workbooks_table_cost_nothing(read):
    book = openpyxl.Workbook()
    for row in (["shop", "x"], ["north", 1], [None, 2], ["south", 3]):
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.active.merged_cells.add("D9:XFD1048575")
    book.active["XFD1048576"].number_format = "0.00"
    assert read(saved(book)).to_dict("list") == {"shop": ["north", "north", "south"], "x": [1, 2, 3]}


def test_a_sheet_past_the_limit_is_refused(read):
    book = openpyxl.Workbook()
    for number in range(4000):
        book.active.append([number, number])
    book.active["XFD1"] = "stray"
    with pytest.raises(SettingError, match="as far as column XFD. The limit is 50,000,000 cells"):
        read(saved(book))


def test_parquet_gives_the_clean_result(read):
    assert_clean(read(pd.DataFrame(EXPECTED).astype({"city": "category"}).to_parquet()))


def test_a_missing_file_is_refused_with_its_nearest_neighbour(tmp_path):
    (tmp_path / "sales.csv").touch()
    with pytest.raises(SettingError, match=r"Did you mean 'sales\.csv'"):
        read_table(tmp_path / "sale.csv")


def test_columns_are_found_by_a_users_spelling():
    assert find_column(["Unit Price", "n"], " unit_price") == "Unit Price"
    assert find_column(["a", "A"], "A") == "A"
    with pytest.raises(SettingError, match="Did you mean 'price'"):
        find_column(["price", "n"], "prize")
    with pytest.raises(SettingError, match="several"):
        find_column(["ab", "AB"], "Ab")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    rows=st.lists(
        st.tuples(st.text('ab,;"|\t\n=<', max_size=6).map("w{}w".format), st.floats(-1e9, 1e9), st.integers(-99, 99)),
        min_size=2,
        max_size=8,
    ),
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(["point", "comma"]),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator, decimal):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    with path.open("w", newline="") as file:
        spelt = [(text, repr(x).replace(".", "," if decimal == "comma" else "."), n) for text, x, n in rows]
        csv.writer(file, delimiter=separator).writerows([("text", "x", "n"), *spelt])
    with warnings.catch_warnings(action="ignore"):
        assert list(read_table(path, decimal=decimal).itertuples(index=False, name=None)) == rows


def test_reading_does_not_import_torch():
    code = "import sys, trainables.data.series, trainables.tasks.variants.files; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
