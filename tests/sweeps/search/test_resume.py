"""The same command carries on, and a larger one extends."""

import errno
import os
import shutil
import threading

import pytest

import sweeps.api
from sweeps import SweepError
from sweeps.results.lock import exclusive
from sweeps.results.writer import ResultsWriter
from tests.support import InlinePool, curve, read_csv, read_json, sweep_inline, write_space
from tests.trainables.export.quick import short_timings  # noqa: F401
from trainables import SettingError, fit
from trainables.storage import Location

EVERY_STAGE = [
    "trials=4",
    "train.epochs=3",
    "folds.count=2",
    "finalists=1",
    "task.dropout=0.2",
    "pruning=imp",
    "pruning.sparsity=0.5",
    "name=s",
]


def outcome(folder):
    """All that must not depend on crashes."""
    summary = read_json(folder / "summary.json")
    trials = [(row["state"], row["score"], row["epochs"], row["train.lr"]) for row in read_csv(folder / "trials.csv")]
    levels = [(row["level"], row["score"], row["nonzeros"]) for row in read_csv(folder / "pruning.csv")]
    best = [summary["best"][key] for key in ("trial", "score", "confirmed_score", "test_score")]
    curves = [curve(folder, number) for number in range(len(trials))]
    return trials, levels, best, curves, (folder / "best/model.safetensors").read_bytes()[-500:]


def test_a_sweep_cut_off_at_any_stage_ends_like_an_undisturbed_one(tmp_path, monkeypatch):
    space, copies, seen = write_space(tmp_path), [], set()
    still, write = threading.Lock(), ResultsWriter._write

    def write_unless_copying(*arguments):
        with still:
            write(*arguments)

    monkeypatch.setattr(ResultsWriter, "_write", write_unless_copying)

    def photograph(job, event):
        # A copy of the folder is what a power cut would leave: nothing gets to tidy up.
        moment = (job.kind, "seed" in job.label, "refit" in job.label, job.position.get("fold"), event[0])
        if moment not in seen:
            seen.add(moment)
            with still:
                copies.append(shutil.copytree(tmp_path / "results", tmp_path / f"cut-{len(copies)}"))

    expected = outcome(sweep_inline(space, *EVERY_STAGE, "stopping=none", pool=InlinePool(on_event=photograph)))
    assert len(copies) >= 14
    for results in copies:
        finished = {str(path.parent) for path in results.glob("s/trials/*/fold-?/result.json")}
        stamps = {name: os.stat(f"{name}/result.json").st_mtime_ns for name in finished}
        assert outcome(sweep_inline(space, *EVERY_STAGE, "stopping=none", results=results)) == expected
        assert stamps == {name: os.stat(f"{name}/result.json").st_mtime_ns for name in finished}


def test_a_finished_sweep_only_checks_one_batch(tmp_path):
    space = write_space(tmp_path)
    expected = outcome(sweep_inline(space, *EVERY_STAGE))
    assert outcome(sweep_inline(space, *EVERY_STAGE, pool=(pool := InlinePool()))) == expected
    assert [job.kind for job in pool.jobs] == ["check"]


def test_more_trials_a_wider_range_and_another_choice_keep_the_history(tmp_path):
    space = write_space(tmp_path, stopping="none")
    before = read_csv((folder := sweep_inline(space)) / "trials.csv")
    assert sweep_inline(space, "trials=10", pool=(pool := InlinePool())) == folder
    assert [job.label for job in pool.jobs if job.kind == "train"] == [f"trial {number}" for number in range(6, 10)]
    assert (
        sweep_inline(space, "trials=20", "train.lr=tag(log,interval(1e-4,0.5))", "task.width=choice(8,16,32,64)")
        == folder
    )
    rows = read_csv(folder / "trials.csv")
    assert (rows[:6], len({(row["train.lr"], row["task.width"]) for row in rows})) == (before, 20)
    assert any(row["task.width"] == "64" or float(row["train.lr"]) > 0.1 for row in rows[10:])


@pytest.mark.parametrize("kept", [10, 0])
def test_an_extension_promotes_stopped_trials_to_the_curve_of_a_straight_run(tmp_path, kept):
    space = write_space(tmp_path, task={"dropout": 0.2}, keep={"stopped": kept})
    stopped = [row for row in read_csv(sweep_inline(space) / "trials.csv") if row["state"] == "stopped"]
    folder = sweep_inline(space, "stopping=none")
    assert len(stopped) >= 2
    for row in stopped:
        task = type(sweeps.api.exported_task(Location(str(folder / "best"))))(width=int(row["task.width"]), dropout=0.2)
        straight = fit(task, {"epochs": 9, "lr": float(row["train.lr"])})
        assert curve(folder, int(row["trial"])) == [report["metrics"]["val/loss"] for report in straight.history]


def test_changed_data_code_or_settings_are_refused_with_the_difference_and_a_way_on(tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("x,y\n" + "".join(f"{n % 7},{'ab'[n % 7 > 3]}\n" for n in range(40)))
    words = [f"task.path={table}", "task.target=y", "trials=2", "train.epochs=1", "finalists=0", "name=s"]
    before = read_csv(sweep_inline("tabular", *words, results=tmp_path) / "trials.csv")
    with pytest.raises(SettingError, match="train.epochs was 1 and is now 2"):
        sweep_inline("tabular", *words, "train.epochs=2", results=tmp_path)
    table.write_text(table.read_text() + "1,b\n")
    with pytest.raises(SettingError, match=r"(?s)task.path \(.*table.csv\) has changed.*name=NEW.*accept_changes=true"):
        sweep_inline("tabular", *words, results=tmp_path)
    assert read_csv(tmp_path / "s/trials.csv") == before
    assert (
        read_csv(sweep_inline("tabular", *words, "accept_changes=true", "trials=3", results=tmp_path) / "trials.csv")[
            :2
        ]
        == before
    )
    assert len(read_csv(sweep_inline("tabular", *words, "trials=4", results=tmp_path) / "trials.csv")) == 4

    space = write_space(tmp_path / "own")
    sweep_inline(space)
    source = space.with_name("toy.py")
    source.write_text(source.read_text().replace("relu()", "sigmoid()"))
    with pytest.raises(SettingError, match="code toy has changed"):
        sweep_inline(space)


def test_data_that_no_setting_names_is_compared_as_loaded(tmp_path, monkeypatch):
    space = write_space(tmp_path)
    source = space.with_name("toy.py")
    source.write_text(
        source.read_text().replace("torch.randn(self.rows, 8)", "torch.randn(self.rows, 8) + int(os.environ['SHIFT'])")
    )
    monkeypatch.setenv("SHIFT", "0")
    sweep_inline(space)
    monkeypatch.setenv("SHIFT", "1")
    with pytest.raises(SettingError, match="rows that the task's data"):
        sweep_inline(space, "train.lr=choice(0.004,0.005)")


def test_code_that_a_method_imports_is_fingerprinted_too(tmp_path):
    space = write_space(tmp_path)
    source, other = space.with_name("toy.py"), space.with_name("toy_sizes.py")
    source.write_text(
        source.read_text().replace("        return Net(", "        import toy_sizes\n\n        return Net(")
    )
    other.write_text("FACTOR = 1")
    sweep_inline(space, "trials=1")
    other.write_text("FACTOR = 2")
    with pytest.raises(SettingError, match="code toy_sizes has changed"):
        sweep_inline(space, "trials=1")


def test_a_slot_that_reads_edited_code_ends_the_sweep(tmp_path):
    class Late(InlinePool):
        def open(self, *arguments):
            source = tmp_path / "toy.py"
            source.write_text(source.read_text().replace("relu()", "tanh()"))
            return super().open(*arguments)

    with pytest.raises(SweepError, match="edited during the sweep"):
        sweep_inline(write_space(tmp_path), pool=Late())


def test_an_earlier_winner_that_breaks_a_new_constraint_cannot_win(tmp_path):
    space = write_space(tmp_path, search={"train.lr": [0.003, 0.01, 0.03]}, stopping="none")
    assert read_json(sweep_inline(space) / "summary.json")["best"]["searched"] == {"train.lr": 0.03}
    folder = sweep_inline(space, "constraints=['train.lr < 0.02']")
    assert read_json(folder / "summary.json")["best"]["searched"] == {"train.lr": 0.01}
    assert len(read_csv(folder / "trials.csv")) == 3


def test_two_drivers_cannot_write_one_sweep(tmp_path):
    with (
        exclusive(Location(str(tmp_path / "results/s"))),
        pytest.raises(SettingError, match=f"in use by process {os.getpid()}"),
    ):
        sweep_inline(write_space(tmp_path), "name=s")


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    with pytest.raises(SettingError, match="holds other files"):
        sweep_inline(write_space(tmp_path / "mine"), "name=mine", results=tmp_path)


@pytest.mark.parametrize("writes", [9, 24, 57])
def test_a_disk_that_fills_in_mid_write_loses_nothing(tmp_path, monkeypatch, writes):
    space, words = write_space(tmp_path), [*EVERY_STAGE, "stopping=none"]
    expected, calls, sync = outcome(sweep_inline(space, *words, results=tmp_path / "roomy")), [], os.fsync

    def full(descriptor):
        calls.append(descriptor)
        if len(calls) >= writes:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch, pytest.raises((SweepError, OSError), match="No space left"):
        patch.setattr(os, "fsync", full)
        sweep_inline(space, *words)
    assert outcome(sweep_inline(space, *words)) == expected


def test_a_torn_journal_and_table_are_rebuilt(tmp_path):
    folder = sweep_inline(space := write_space(tmp_path))
    whole = {name: (folder / name).read_bytes() for name in ("optuna.journal", "trials.csv")}
    for name, content in whole.items():
        (folder / name).write_bytes(content[: len(content) // 2])
    sweep_inline(space)
    assert (folder / "trials.csv").read_bytes() == whole["trials.csv"]
    assert (folder / "optuna.journal").read_bytes().count(b"\n") == whole["optuna.journal"].count(b"\n")


@pytest.mark.parametrize("rule", ["halving", "none"])
def test_checkpoints_are_bounded_over_thirty_trials(tmp_path, rule):
    folder = sweep_inline(write_space(tmp_path), "trials=30", f"stopping={rule}", "keep.best=2", "keep.stopped=3")
    assert len(list(folder.glob("trials/*/*/latest.pt"))) == (3 if rule == "halving" else 0)
    assert len(list(folder.glob("trials/*/*/best-*"))) <= 2 + 1 + 3  # and the baseline


def test_secrets_reach_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SOURCE", "postgresql://me:hunter2@localhost/db")
    folder = sweep_inline(write_space(tmp_path, task={"label": "${oc.env:SOURCE}"}), "trials=2")
    assert not [path for path in folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
