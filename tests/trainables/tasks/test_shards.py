import pickle

import numpy as np
import pytest
import torch

from trainables import SettingError, fit
from trainables.tasks import arrays, shards
from trainables.tasks.arrays import open_arrays
from trainables.tasks.operator import Operator
from trainables.tasks.reconstruct import Reconstruct

CUTS = (slice(0, 5), slice(5, 6), slice(6, None))
NUMBERS = (2, 10, 11)  # not in alphabetical order


def save_hdf5(file, **named):
    with pytest.importorskip("h5py").File(file, "w") as content:
        content.update(named)


def save_npy(name):
    def save(folder, number, **named):
        for key, array in named.items():
            (file := folder / name.format(key=key, number=number)).parent.mkdir(exist_ok=True)
            np.save(file, np.asfortranarray(array, ">f4") if number == 10 else array)

    return save


LAYOUTS = {
    "npz": lambda folder, number, **named: np.savez(folder / f"s{number}.npz", **named),
    "packed npz": lambda folder, number, **named: np.savez_compressed(folder / f"s{number}.npz", **named),
    "hdf5": lambda folder, number, **named: save_hdf5(folder / f"s{number}.h5", **named),
    "torch": lambda folder, number, **named: torch.save(
        {key: torch.tensor(array) for key, array in named.items()}, folder / f"s{number}.pt"
    ),
    "npy by name": save_npy("{key}_{number}.npy"),
    "npy by folder": save_npy("part{number}/{key}.npy"),
}


@pytest.fixture(autouse=True)
def small_memory(monkeypatch):
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(shards, "PIECE_BYTES", 100)


def write(folder, layout, **named):
    folder.mkdir(exist_ok=True)
    for number, cut in zip(NUMBERS, CUTS, strict=True):
        LAYOUTS[layout](folder, number, **{key: array[cut] for key, array in named.items()})
    return folder


def values(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def opened(path):
    return open_arrays(path, "task.path", {"task.x_key": "x", "task.y_key": "y"})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shards_read_as_one_array(tmp_path, layout):
    x, y = values(12, 7, 5), values(12)
    disk_x, disk_y = pickle.loads(pickle.dumps(opened(write(tmp_path, layout, x=x, y=y))))
    assert disk_x.read(3, 9, slice(2, 4)).tolist() == x[3:9, 2:4].tolist()
    assert disk_y.read(0, 12).tolist() == y.tolist()


def test_a_gap_deep_in_the_data_is_found_before_training(tmp_path):
    x = values(12, 7, 5)
    x[8, 6, 1] = np.nan
    with pytest.raises(SettingError, match=r"NaN or infinite value at index \(8, 6, 1\)"):
        opened(write(tmp_path, "npz", x=x, y=x))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "y_10.npy").unlink(), "x_10.npy has no partner"),
        (lambda folder: np.save(folder / "y_10.npy", values(2, 3)), "do not pair up"),
        (lambda folder: np.save(folder / "x_10.npy", values(1, 4)), "Only the first axis may differ"),
        (lambda folder: np.save(folder / "x_10.npy", np.array([["a"] * 3])), "real numbers"),
        (lambda folder: (folder / "x_2.npy").write_bytes((folder / "x_2.npy").read_bytes()[:-4]), "x_2.npy.*ends"),
    ],
)
def test_shards_that_do_not_fit_are_refused_by_name(tmp_path, damage, message):
    damage(write(tmp_path, "npy by name", x=values(12, 3), y=values(12, 3)))
    with pytest.raises(SettingError, match=message):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings", "x_shape", "y_shape"),
    [
        (Operator, {"channels_first": True}, (12, 2, 8, 8), (12, 1, 8, 8)),
        (Reconstruct, {"window": 4, "overlap": 1}, (12, 9, 3, 2), (12, 9, 5, 1)),
        (Reconstruct, {"window": 2, "y_scaler": "minmax"}, (30, 3, 2), (30,)),
        (Operator, {"train_examples": 2}, (30, 4, 4), (30, 4, 4)),
    ],
)
def test_a_task_trains_on_shards_as_on_one_file_in_memory(tmp_path, monkeypatch, kind, settings, x_shape, y_shape):
    named = {kind.x_key: values(*x_shape), kind.y_key: values(*y_shape, seed=1)}
    np.savez(tmp_path / "whole.npz", **named)
    in_memory = fit(kind(path=tmp_path / "whole.npz", **settings), {"steps": 3})
    task = kind(path=write(tmp_path / "shards", "npy by folder", **named), **settings)
    on_disk = fit(task, {"steps": 3})
    assert on_disk.data["train"].dataset.is_on_disk
    assert on_disk.metrics["val/rmse"] == in_memory.metrics["val/rmse"]

    monkeypatch.setattr(shards, "SAMPLE_BYTES", 1)
    assert {len(part) for part in shards.sampled_parts(on_disk.data).values()} <= {1, 2}
    with torch.no_grad():
        assert np.isfinite(task.report(on_disk.model, on_disk.data)["errors"]["rmse"]).all()
