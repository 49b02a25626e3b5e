import sys
from fractions import Fraction

import numpy as np
import pytest
import torch

from trainables import SettingError
from trainables.tasks.arrays import read_arrays

VALUES = np.arange(6).reshape(2, 3)


def read(path, key="a"):
    return read_arrays(path, "task.path", {"task.x_key": key})[0]


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [("?", torch.float32), ("u2", torch.float32), (">f4", torch.float32), (">f8", torch.float64)],
)
def test_npz_numbers_become_floats_and_doubles_stay_double(tmp_path, stored, dtype):
    np.savez(tmp_path / "f.npz", a=VALUES.astype(stored), notes=np.array([{"never": "loaded"}]))
    array = read(tmp_path / "f.npz")
    assert array.dtype == dtype
    assert array.tolist() == VALUES.astype(stored).tolist()


def test_a_torch_file_is_read(tmp_path):
    torch.save({"a": torch.from_numpy(VALUES), "note": "text"}, tmp_path / "f.pt")
    assert read(tmp_path / "f.pt").tolist() == VALUES.tolist()


def test_hdf5_arrays_are_found_inside_groups(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "f.h5", "w") as file:
        file["run/a"] = VALUES
    assert read(tmp_path / "f.h5", "run/a").tolist() == VALUES.tolist()
    with pytest.raises(SettingError, match=r"no array 'run'.*run/a"):
        read(tmp_path / "f.h5", "run")


def test_hdf5_without_its_library_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    (tmp_path / "f.h5").touch()
    with pytest.raises(SettingError, match="'hdf5' extra"):
        read(tmp_path / "f.h5")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"b": VALUES}, r"no array 'a'\. Known: b\. .*task\.x_key"),
        ({"a": np.array([[1, np.nan], [np.inf, 0]])}, r"2 NaN or infinite values, the first at index \(0, 1\)"),
        ({"a": np.array(["one"])}, "real numbers"),
        ({"a": np.array([1j])}, "real numbers"),
        ({"a": np.array([{}])}, "cannot be read"),
        ({"a": np.zeros((0, 3))}, "is empty"),
    ],
)
def test_unusable_arrays_are_refused_with_the_reason(tmp_path, arrays, message):
    np.savez(tmp_path / "f.npz", **arrays)
    with pytest.raises(SettingError, match=message):
        read(tmp_path / "f.npz")


@pytest.mark.parametrize(
    ("content", "message"), [({"a": Fraction(1, 2)}, "more than tensors"), (torch.ones(2), "dict of tensors")]
)
def test_a_torch_file_must_be_a_dict_of_tensors(tmp_path, content, message):
    torch.save(content, tmp_path / "f.pt")
    with pytest.raises(SettingError, match=message):
        read(tmp_path / "f.pt")


@pytest.mark.parametrize("name", ["f.npz", "f.pt", "f.h5", "f.csv"])
@pytest.mark.parametrize("content", [None, b"", b"some,text\n1,2\n", b"PK\x03\x04 cut short"])
def test_a_missing_or_damaged_file_is_bad_input(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SettingError, match=r"task\.path=|hdf5"):
        read(tmp_path / name)
