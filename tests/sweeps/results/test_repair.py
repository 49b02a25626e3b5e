"""Damaged and changing files."""

import shutil

import numpy as np
import pytest

from sweeps import SweepError
from tests.support import InlinePool, read_csv, read_json, sweep_inline, write_space
from tests.trainables.export.quick import short_timings  # noqa: F401

WORDS = ("name=s", "trials=3", "stopping=none", "train.epochs=2", "pruning=imp", "pruning.sparsity=0.5")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    space = write_space(tmp_path_factory.mktemp("finished"))
    return space, sweep_inline(space, *WORDS)


def outcome(folder):
    summary = read_json(folder / "summary.json")
    return (
        [(row["state"], row["score"], row["train.lr"]) for row in read_csv(folder / "trials.csv")],
        [(row["level"], row["score"]) for row in read_csv(folder / "pruning.csv")],
        [summary[part][name] for part in ("best", "pruning") for name in ("score", "test_score")],
        [(folder / name / "model.safetensors").read_bytes()[-400:] for name in ("best", "pruned")],
    )


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def flip_last_byte(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "patterns"),
    [
        (truncate, ["sweep.json", "summary.json", "best/export.json", "pruning/imp*/experiment.json"]),
        (truncate, ["trials/*/trial.json", "pruning/levels/*/level.json"]),
        (truncate, ["best/model.safetensors", "trials/*/fold-0/best-*"]),
        (truncate, ["pruning/imp*/pruned/model.pt2", "pruning/levels/*/best-*"]),
        (flip_last_byte, ["best/model.safetensors", "pruning/imp*/pruned/model.safetensors"]),
        (lambda file: file.unlink(), ["sweep.json", "trials/0002/trial.json", "pruned/model.safetensors"]),
        (lambda file: file.unlink(), ["pruning/imp*/pruned/model.safetensors", "pruning/levels/01*/best-*"]),
    ],
)
def test_the_same_command_mends_damaged_files_and_says_so(finished, tmp_path, damage, patterns):
    space, original = finished
    folder = shutil.copytree(original, tmp_path / "s")
    for pattern in patterns:
        files = list(folder.glob(pattern))
        assert files
        for file in files:
            damage(file)
    assert outcome(sweep_inline(space, *WORDS, results=tmp_path)) == outcome(original)
    assert any("damaged" in note for note in read_json(folder / "summary.json")["notes"])


FILED = """
import numpy as np, torch
from dataclasses import dataclass
from pathlib import Path
from toy import Toy
from trainables import Rows

@dataclass(frozen=True)
class Filed(Toy):
    path: Path = Path()
    data_fields = None

    def data(self):
        x = torch.from_numpy(np.load(self.path)).float()
        return Rows(torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long()))
"""


def test_a_data_file_that_is_replaced_ends_the_sweep_before_anything_trains_on_it(tmp_path):
    def replace(job, event):
        if job.label == "trial 0" and event.kind == "end":
            np.save(tmp_path / "rows.npy", np.random.default_rng(1).normal(size=(100, 8)))

    (tmp_path / "filed.py").write_text(FILED)
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(100, 8)))
    space = write_space(tmp_path, task={"_target_": "filed.Filed", "path": "rows.npy"}, search={"task.width": [16, 8]})
    with pytest.raises(SweepError, match="rows.npy was changed during the sweep"):
        sweep_inline(space, "name=s", "train.epochs=1", pool=InlinePool(on_event=replace))
    assert [row["score"] != "" for row in read_csv(tmp_path / "results/s/trials.csv")] == [True, False]


def test_a_damaged_spare_is_replaced_before_the_record_that_it_guards_is_damaged_too(finished, tmp_path):
    space, original = finished
    folder = shutil.copytree(original, tmp_path / "s")
    for name in ("values.json", "trial.json"):
        truncate(folder / "trials/0001" / name)
        assert outcome(sweep_inline(space, *WORDS, results=tmp_path)) == outcome(original)
