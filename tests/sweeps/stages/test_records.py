"""What a sweep writes down and tells the user must be true."""

import pytest

from tests.support import InlinePool, read_csv, read_json, sweep_inline, write_space
from tests.trainables.export.quick import short_timings  # noqa: F401

TASKS = """
from dataclasses import dataclass
import torch
from toy import Toy

@dataclass(frozen=True)
class Idle(Toy):
    lr: float = 0.1

@dataclass(frozen=True)
class Terms(Toy):
    def loss(self, model, batch):
        return {"fit/loss": super().loss(model, batch), "penalty": 1 + 0 * model.head.bias.sum()}

@dataclass(frozen=True)
class Leaky(Toy):
    def after_update(self, model, progress):
        if self.width == 32:
            raise ConnectionError("cannot reach " + "postgresql://me:" + "hunter2"[::-1] + "@db/x")
"""


def space_of(folder, name, **changes):
    folder.joinpath("mine.py").write_text(TASKS)
    return write_space(folder, **{"train": {"epochs": 2}} | changes, task={"_target_": f"mine.{name}"})


def test_the_test_score_is_that_of_the_whole_objective(tmp_path):
    folder = sweep_inline(space_of(tmp_path, "Terms"), "objective=val/fit/loss", "trials=1", "pruning=oneshot")
    summary = read_json(folder / "summary.json")
    tested = summary["best"]["test_metrics"]
    assert summary["best"]["test_score"] == tested["test/fit/loss"] == pytest.approx(tested["test/loss"] - 1)
    assert summary["pruning"]["dense_test_score"] == tested["test/fit/loss"]


def test_a_password_in_an_exception_is_written_nowhere(tmp_path, capsys):
    folder = sweep_inline(space_of(tmp_path, "Leaky", search={"task.width": [16, 32]}))
    assert "postgresql://me:***@db/x" in read_csv(folder / "trials.csv")[1]["reason"]
    assert not [path for path in folder.rglob("*") if path.is_file() and b"2retnuh" in path.read_bytes()]
    assert "2retnuh" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("search", "idle"),
    [
        ({"task.lr": [0.1, 0.2, 0.3]}, ["task.lr"]),
        ({"task.heads": [1, 2], "task.width": [8, 16]}, ["task.heads"]),
        ({"task.lr": {"low": 0.01, "high": 1}, "train.lr": {"low": 1e-3, "high": 0.1}}, ["task.lr"]),
        ({"train.clip": [1e-3, 1e3, 1e4]}, []),  # the two large ones never clip, but the small one does
        ({"train.epochs": [2, 3]}, []),
        ({"task.dropout": [0.0, 0.5], "train.lr": [0.003, 0.03]}, []),
    ],
)
def test_a_searched_setting_is_named_if_and_only_if_it_has_no_effect(tmp_path, search, idle):
    train = {"epochs": 2, "clip": 1e3} if "train.clip" in search else {"epochs": 2}
    folder = sweep_inline(space_of(tmp_path, "Idle", search=search, train=train), "stopping=none", "trials=4")
    summary = read_json(folder / "summary.json")
    assert summary["no_effect"] == idle
    assert [note.split()[0] for note in summary["notes"] if "has no effect" in note] == idle


def test_a_field_that_nothing_reads_is_named_before_the_first_trial(tmp_path, capsys):
    sweep_inline(space_of(tmp_path, "Idle", search={"task.lr": [0.1, 0.2]}))
    printed = capsys.readouterr().out
    assert printed.index("task.lr has no effect") < printed.index("trial 0 complete")


def test_a_trial_that_a_new_constraint_drops_says_so(tmp_path):
    def crash(job, event):
        if job.label == "trial 1":
            raise KeyboardInterrupt

    space = write_space(tmp_path, train={"epochs": 2}, search={"task.width": [16, 32]})
    with pytest.raises(KeyboardInterrupt):
        sweep_inline(space, pool=InlinePool(on_event=crash))
    row = read_csv(sweep_inline(space, "constraints=['task.width < 20']") / "trials.csv")[1]
    assert (row["state"], row["reason"]) == ("stopped", "it no longer fits the space's conditions and constraints")


def test_the_test_set_is_counted_each_time_that_a_new_winner_is_scored(tmp_path):
    space = write_space(tmp_path, train={"epochs": 2}, search={"train.lr": [0.003, 0.03]})
    counts = [
        read_json(sweep_inline(space, f"trials={trials}") / "summary.json")["best"]["test_scorings"]
        for trials in (1, 1, 2)
    ]
    assert counts == [1, 1, 2]
