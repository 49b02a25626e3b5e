import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest

from trainables import SettingError, read_table
from trainables.data import files
from trainables.data.files import Source, decode
from trainables.tasks.arrays import read_arrays

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SHORT = ["x\n£\n", "a,b\n€5,1\n", "Müller", "BMI,Größe\n1,2\n", "1.5;2\r\n3;½\r\n", "a\n“it\u2019s”\n", "n\ncafé"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_short_unicode_text_is_decoded_without_a_word(encoding):
    for text in (*SHORT, "1,2\n3,4\n", "a\nТула,東京,😀\n", "a\n<meta charset='cp1251'>é\n", ""):  # noqa: RUF001
        assert decode(text.encode(encoding), Source("t")) == text
    assert decode("\ufeffТула".encode("utf-16-be"), Source("t")) == "Тула"  # noqa: RUF001


@pytest.mark.parametrize("text", SHORT)
def test_short_western_text_is_decoded_with_a_warning(text):
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        assert decode(text.encode("cp1252") + b"\x1a", Source("t")) == text


def test_a_named_encoding_is_never_replaced_by_a_guess():
    with pytest.raises(SettingError, match="not utf-8 text .byte 3"):
        decode("café".encode("cp1252"), Source("t"), "utf-8")


def write_zip(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 3_000_000)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.csv.gz", lambda path: path.write_bytes(gzip.compress(b"1,2\n" * 100_000) * 8)),
        ("t.xlsx", write_zip),
        ("t.parquet", lambda path: pd.DataFrame({"x": np.zeros(1_000_000)}).to_parquet(path)),
        ("t.npz", lambda path: np.savez_compressed(path, x=np.zeros(1_000_000))),
    ],
)
def test_a_small_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch, name, write):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 2**20)
    write(path := tmp_path / name)
    with pytest.raises(SettingError, match="unpacks to.*The limit is"):
        read_arrays(path, "task.path", {"task.x_key": "x"}) if name == "t.npz" else read_table(path)


def test_real_data_may_unpack_to_more(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 1000)
    pd.DataFrame({"x": range(5000), "y": 1}).to_csv(tmp_path / "t.csv.gz", index=False)
    assert len(read_table(tmp_path / "t.csv.gz")) == 5000


def test_an_array_whose_header_claims_terabytes_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.npz", "w") as archive, archive.open("x.npy", "w") as entry:
        np.lib.format.write_array_header_1_0(entry, {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**7)})
    with pytest.raises(SettingError, match="does not fit in memory, or is damaged"):
        read_arrays(tmp_path / "t.npz", "task.path", {"task.x_key": "x"})
