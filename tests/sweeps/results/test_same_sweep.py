"""A sweep never mixes results from different data, and keeps its meaning when a default changes."""

import dataclasses

import pytest
import yaml

import sweeps
from sweeps import SweepError
from sweeps.config import tasks
from tests.support import InlinePool, configure, read_csv, read_json, sweep_inline
from tests.trainables.export.quick import short_timings  # noqa: F401
from trainables import SettingError
from trainables.tasks import lenet

SOURCE = """
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from trainables import Rows, Task

HERE = Path(__file__).parent

@dataclass(frozen=True)
class Own(Task):
    width: int = 4
    path: Path | None = None
    paths: tuple[Path, ...] = ()
    text: str = "words"
    default: Path = HERE / "default.bin"
    log: Path | None = None
    plot: str = ""

    def data(self):
        def rows(name):
            x = torch.linspace(-1, 1, 20)[:, None]
            return TensorDataset(x, x + float((HERE / name).read_text()))

        return Rows(rows("train"), val={"val": rows("val"), "other": rows("other")}, test=rows("test"))

    def model(self, state):
        return nn.Sequential(nn.Linear(1, self.width), nn.Linear(self.width, 1))

    def loss(self, model, batch):
        if self.log:
            with open(self.log, "a") as file:
                file.write(".")
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    def report(self, model, data):
        if self.plot:
            Path(self.plot).write_text(str(model[0].weight))
        return {}
"""


@pytest.fixture
def space(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(SOURCE)
    (tmp_path / "folder").mkdir()
    for name in ("train", "val", "other", "test", "default.bin", "a.hdf5", "b.pth", "c.csv.gz", "folder/d"):
        (tmp_path / name).write_text("0")
    content = {"task": {"_target_": "own.Own"}, "train": {"epochs": 1}, "search": {"train.lr": [0.001, 0.01, 0.1]}}
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(content | {"trials": 2, "finalists": 0, "stopping": "none"}))
    return tmp_path / "own.yaml"


def test_an_edit_of_any_set_that_the_task_finds_by_itself_is_refused(space):
    sweep_inline(space)
    for name in ("train", "val", "other", "test"):
        space.with_name(name).write_text("3")
        with pytest.raises(SettingError, match=f"rows that the task's data.. returns for {name} have changed"):
            sweep_inline(space, "trials=3")
        space.with_name(name).write_text("0")
    assert len(read_csv(sweep_inline(space, "trials=3") / "trials.csv")) == 3


@pytest.mark.parametrize(
    "word, name",
    [
        ("task.path=a.hdf5", "a.hdf5"),
        ("task.paths=[a.hdf5,c.csv.gz]", "c.csv.gz"),
        ("task.text=b.pth", "b.pth"),
        ("task.path=folder", "folder/d"),
        ("task.width=4", "default.bin"),
    ],
)
def test_a_named_file_that_is_replaced_in_mid_sweep_ends_it_and_leaves_no_mixed_score(space, word, name):
    def replace(job, event):
        if job.label == "trial 1" and event.kind == "reports":
            (space.parent / name).write_text("1")

    with pytest.raises(SweepError, match="was changed during the sweep"):
        sweep_inline(space, word, "name=s", pool=InlinePool(on_event=replace))
    assert [row["state"] for row in read_csv(space.parent / "results/s/trials.csv")] == ["complete", "paused"]
    with pytest.raises(SettingError, match=rf"task\.\w+ \({name.partition('/')[0]}\) has changed"):
        sweep_inline(space, word, "name=s")


def test_the_tasks_own_outputs_and_a_file_that_is_only_touched_are_no_change(space):
    def touch(job, event):
        space.with_name("a.hdf5").write_text("0")
        (space.parent / "folder/.lock").touch()

    words = ["task.log=b.pth", "task.plot=c.csv.gz", "task.path=folder", "pruning=oneshot", "pruning.sparsity=0.5"]
    sweep_inline(space, *words, "task.text=a.hdf5", pool=InlinePool(on_event=touch))
    assert len(read_csv(sweep_inline(space, *words, "task.text=a.hdf5", "trials=3") / "trials.csv")) == 3


def test_a_winner_is_saved_with_the_numbers_that_its_task_had_by_default_but_with_no_free_text(space):
    folder = sweep_inline(space)
    assert read_json(folder / "best/export.json")["task"] == {"_target_": "own.Own", "width": 4}
    space.with_name("own.py").write_text(SOURCE.replace("width: int = 4", "width: int = 9"))
    assert sweeps.load(folder, code=space.parent).model[0].out_features == 4


def test_a_later_change_of_a_default_changes_no_stored_sweep(tmp_path, monkeypatch):
    words = ["task.size=2", "task.hidden1=4", "train.epochs=1", "train.batch_size=512", "trials=1", "finalists=0"]
    folder = sweep_inline("lenet", *words, results=tmp_path)
    later = dataclasses.make_dataclass("LeNet", [("hidden2", int, 7)], bases=(lenet.LeNet,), frozen=True)
    later.__module__ = lenet.__name__
    monkeypatch.setattr(lenet, "LeNet", later)
    tasks.task_schema.cache_clear()

    assert sweeps.load(folder).model.fc2.out_features == 100
    assert sweep_inline("lenet", *words, "trials=2", results=tmp_path) == folder
    assert [
        read_json(file)["runs"][0]["result"]["metrics"]["parameters"] for file in folder.glob("*/*/trial.json")
    ] == [(4 * 4 + 4) + (4 * 100 + 100) + (100 * 10 + 10)] * 2
    for space in ("config.yaml", "best/space.yaml"):
        assert configure(folder / space, "name=anew").recipe({}).program["hidden2"] == 100
    assert "hidden2" not in configure("lenet", *words, f"results={tmp_path}", "name=new").recipe({}).program


def test_a_space_of_format_1_keeps_its_defaults_and_one_of_a_later_format_is_refused(space):
    assert configure(space).settings.folds.copies == "together"
    assert configure(space, "format=1").settings.folds.copies == "apart"
    assert configure(space, "format=1", "folds.copies=together").settings.folds.copies == "together"
    with pytest.raises(SettingError, match=r"newer release \(format 3\)"):
        configure(space, "format=3")


def test_a_sweeps_own_config_carries_it_on_after_a_move_but_not_with_another_problem(space, tmp_path):
    folder = sweep_inline(space, "task.path=a.hdf5", "pruning=oneshot", "pruning.sparsity=0.5")
    moved = folder.rename(tmp_path / "renamed")
    config = configure(moved / "config.yaml", "trials=3")
    assert (config.settings.results, config.default_name) == (str(tmp_path), "renamed")
    assert configure(moved / "config.yaml", "train.epochs=2").default_name is None


def test_a_field_that_decides_how_hard_the_validation_is_cannot_be_searched():
    with pytest.raises(SettingError, match="task.message_loss is searched.*Run a sweep for each value"):
        configure("forecast", "task.message_loss=choice(0,0.1)")
    assert "task.context" in configure("forecast", "task.message_loss=0.1", "task.context=choice(256,512)").space.keys
