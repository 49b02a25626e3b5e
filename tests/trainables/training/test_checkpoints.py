"""A run's folder: damage to it, and what writing it costs."""

import errno
import io
import multiprocessing

import pytest
import torch

from tests.trainables.small import Crash, Small, assert_same, last_weights, run, series
from trainables import Rows
from trainables.models.weights import Weights, read_weights
from trainables.storage import Location, StorageError
from trainables.training import checkpoints

TASK, SETTINGS = Small(dropout=0.2), {"epochs": 4, "lr": 0.02}


def halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def flip_a_weight(file):
    content = bytearray(file.read_bytes())
    weight = torch.load(file)["model"]["head.weight"].numpy().tobytes()
    content[content.index(weight) + 3] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("ended", "name", "damage"),
    [
        (False, "latest.pt", halve),
        (False, "latest.pt", lambda file: file.write_bytes(b"")),
        (False, "latest.pt", flip_a_weight),
        (False, "best-*", halve),
        (False, "best-*", lambda file: file.unlink()),
        (True, "best-*", halve),
        (True, "result.json", halve),
    ],
)
def test_a_run_with_a_damaged_file_is_trained_again_with_a_warning(tmp_path, ended, name, damage):
    expected = run(TASK, SETTINGS, tmp_path / "whole")
    run(TASK, SETTINGS, tmp_path / "run", pauses=[74], go_on=lambda: ended)
    damage(next((tmp_path / "run").glob(name)))
    with pytest.warns(UserWarning, match="trained again"):
        result = run(TASK, SETTINGS, tmp_path / "run")
    assert series(result, "val/loss") == series(expected, "val/loss")
    assert sorted(file.name for file in (tmp_path / "run").iterdir()) == [expected.weights, "result.json"]


@pytest.fixture
def costly(monkeypatch):
    """Every checkpoint counts as large, and as too slow to repeat within the test."""
    monkeypatch.setattr(checkpoints, "LARGE_BYTES", 0)
    monkeypatch.setattr(checkpoints, "TIME_SHARE", 1e-9)


def test_costly_checkpoints_are_skipped_and_a_crash_resumes_from_the_last_one(tmp_path, costly):
    def crash(reports):
        if reports[-1]["epoch"] == 3:
            raise Crash

    with pytest.raises(Crash):
        run(TASK, SETTINGS, tmp_path / "a", report=crash)
    assert sorted(file.name for file in (tmp_path / "a").glob("best-*")) == ["best-2.safetensors", "best-6.safetensors"]
    told = []
    resumed = last_weights(TASK, SETTINGS, tmp_path / "a", report=lambda reports: told.append(list(reports)))[0]
    assert [report["epoch"] for report in told[0]] == [1]
    assert_same(resumed, last_weights(TASK, SETTINGS, tmp_path / "b")[0])


def test_a_pause_always_writes_its_checkpoint(tmp_path, costly):
    run(TASK, SETTINGS, tmp_path, pauses=[111], go_on=lambda: False)
    told = []
    run(TASK, SETTINGS, tmp_path, report=lambda reports: told.append(list(reports)))
    assert [report["epoch"] for report in told[0]] == [1, 2, 3]


def test_a_disk_that_fills_inside_torch_save_is_a_storage_error(tmp_path, monkeypatch):
    class Full(io.FileIO):
        def write(self, content):
            if self.tell() + len(content) > 2000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content)

    monkeypatch.setattr(checkpoints, "open", Full, raising=False)
    with pytest.raises(StorageError, match="No space left"):
        checkpoints.Checkpoints(Location(str(tmp_path))).write_latest({"model": torch.ones(9000)}, None)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_loader_workers_take_data_that_cannot_be_pickled_where_processes_start_afresh(tmp_path):
    class Local(Small):
        def data(self):
            return Rows(super().data().dataset, collate=lambda items: torch.utils.data.default_collate(items))

    method = multiprocessing.get_start_method()
    multiprocessing.set_start_method("forkserver", force=True)
    try:
        helped = last_weights(Local(), {"epochs": 1, "loader_workers": 1}, tmp_path / "a")[0]
    finally:
        multiprocessing.set_start_method(method, force=True)
    assert_same(helped, last_weights(Local(), {"epochs": 1}, tmp_path / "b")[0])


def test_the_same_weights_always_give_the_same_file(tmp_path):
    weights, file = Weights({"größe": torch.arange(3.0)}, {"state": 'a "name" in Ünicode'}), tmp_path / "weights"
    contents = set()
    for _ in range(20):
        weights.write(Location(str(file)))
        contents.add(file.read_bytes())
    read = read_weights(Location(str(file)))
    assert len(contents) == 1
    assert read.tensors["größe"].tolist() == [0, 1, 2] and read.facts["state"] == weights.facts["state"]
