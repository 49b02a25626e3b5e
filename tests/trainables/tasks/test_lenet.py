import gzip
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from trainables import SettingError, check_task, fit
from trainables.tasks.images import load_images
from trainables.tasks.lenet import LeNet

FASHION = Path("/usr/share/datasets/fashion-mnist")


def write_idx(path, array):
    data = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype("u1").tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def write_folder(root, colours, count=5, size=(6, 4)):
    for name, colour in colours.items():
        (root / name).mkdir(parents=True)
        for number in range(count):
            Image.new("L" if isinstance(colour, int) else "RGB", size, colour).save(root / name / f"{number}.PNG")


@pytest.mark.parametrize("settings", [{}, {"architecture": "cnn", "dropout": 0.2, "label_smoothing": 0.1}])
def test_contract_holds(settings):
    check_task(LeNet(**settings))


def test_the_default_is_lenet_300_100():
    state = {"shape": [1, 28, 28], "classes": list("0123456789"), "mean": torch.zeros(1), "std": torch.ones(1)}
    assert sum(p.numel() for p in LeNet().model(state).parameters()) == 785 * 300 + 301 * 100 + 101 * 10


def test_digits_are_learnt_better_than_by_the_nearest_mean():
    run = fit(task := LeNet(), {"epochs": 5, "lr": 3e-3})
    with torch.no_grad():
        accuracy = task.report(run.model, run.data)["baselines"].set_index(["set", "model"])["accuracy"]
    assert accuracy["val", "mlp"] == run.metrics["val/accuracy"] > accuracy["val", "nearest class mean"] > 0.8


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_keep_pixels_and_label_values(tmp_path, suffix):
    images = np.arange(24).reshape(4, 2, 3)
    for part in ("train", "t10k"):
        write_idx(tmp_path / f"{part}-images-idx3-ubyte{suffix}", images)
        write_idx(tmp_path / f"{part}-labels-idx1-ubyte{suffix}", np.array([7, 2, 2, 7]))
    rows = load_images(tmp_path)
    assert torch.equal(rows.dataset.tensors[0], torch.tensor(images).unsqueeze(1) / 255)
    assert (rows.dataset.classes, rows.test.tensors[1].tolist()) == (["2", "7"], [1, 0, 0, 1])


def test_broken_idx_files_are_refused(tmp_path):
    write_idx(images := tmp_path / "train-images.idx3-ubyte", np.zeros((4, 2, 2)))
    with pytest.raises(SettingError, match="no IDX file of train labels"):
        load_images(tmp_path)
    write_idx(tmp_path / "train-labels.idx1-ubyte", np.zeros(3))
    with pytest.raises(SettingError, match="one label per image"):
        load_images(tmp_path)
    images.write_bytes(images.read_bytes()[:-1])
    with pytest.raises(SettingError, match="not a whole IDX file"):
        load_images(tmp_path)


def test_a_folders_own_parts_share_class_numbers(tmp_path):
    write_folder(tmp_path / "train", {"cat": (255, 0, 0), "dog": 51})
    write_folder(tmp_path / "Test", {"dog": 51}, count=1)
    rows = load_images(tmp_path)
    assert rows.dataset.tensors[0].shape == (10, 3, 4, 6)
    assert rows.dataset[0][0][:, 0, 0].tolist() == [1, 0, 0]
    assert rows.test[0][1] == 1 and torch.equal(rows.test[0][0], torch.full((3, 4, 6), 0.2))


def test_sixteen_bit_images_are_scaled_and_not_clipped(tmp_path):
    write_folder(tmp_path, {"a": 0, "b": 0})
    Image.fromarray(np.full((4, 6), 13107, dtype=np.uint16)).save(tmp_path / "a" / "0.PNG")
    assert load_images(tmp_path).dataset[0][0].unique().item() == pytest.approx(0.2)


def test_mixed_sizes_need_a_size_and_new_files_get_class_names(tmp_path):
    write_folder(tmp_path, {"dark": 10})
    write_folder(tmp_path, {"light": 240}, size=(9, 9))
    with pytest.raises(SettingError, match=r"6x4.*9x9.*task\.size"):
        load_images(tmp_path)
    run = fit(task := LeNet(path=tmp_path, size=4), {"epochs": 5})
    batch = task.inputs(pd.DataFrame({"Path": [tmp_path / "light/0.PNG", tmp_path / "dark/0.PNG"]}), run.state)
    assert task.outputs(task.predict(run.model, batch).detach(), run.state)["prediction"] == ["light", "dark"]


def test_unusable_folders_and_idle_settings_are_refused(tmp_path):
    with pytest.raises(SettingError, match="neither IDX files nor"):
        load_images(tmp_path)
    write_folder(tmp_path, {"a": 0, "b": 9})
    (tmp_path / "a" / "bad.png").write_text("no picture")
    with pytest.raises(SettingError, match=r"bad\.png cannot be read"):
        load_images(tmp_path)
    with pytest.raises(SettingError, match=r"no effect without task\.architecture=cnn"):
        LeNet(channels1=8)


@pytest.mark.skipif(not FASHION.exists(), reason="Debian's dataset-fashion-mnist is not installed")
def test_fashion_mnist_has_the_usual_split():
    parts = fit(LeNet(path=FASHION), {"steps": 1, "val_batch_size": 1024}).data
    assert {name: len(part) for name, part in parts.items()} == {"train": 55_000, "val": 5_000, "test": 10_000}
