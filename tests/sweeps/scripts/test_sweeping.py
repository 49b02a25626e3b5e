"""Whole sweeps of a script or a function, through the real stages."""

from collections import Counter
from pathlib import Path

import pytest

import sweeps
from sweeps.commands.predict import main as predict
from sweeps.errors import SweepError
from tests.scripted import RATES, bowl_space, diary, has_ended, own_space
from tests.support import InlinePool, configure, curve, read_csv, read_json, sweep_inline
from tests.sweeps.scripts.bowl import score
from trainables import SettingError


def trials_by_rate(folder):
    return {float(row["args.lr"]): row for row in read_csv(folder / "trials.csv")}


def full_curve(lr, seed=0):
    return [score(lr, epoch, seed) for epoch in range(1, 10)]


@pytest.mark.parametrize("kind", ["script", "function"])
def test_an_unedited_loop_is_searched_and_its_losers_are_stopped_for_good(tmp_path, kind):
    folder = sweep_inline(bowl_space(tmp_path, kind, {"out": "${trial_folder}"}))
    trials, best = trials_by_rate(folder), sweeps.load(folder).summary["best"]
    assert best["searched"] == {"args.lr": 0.3} and best["score"] == score(0.3, 9, 0)
    assert curve(folder, best["trial"], "val_acc") == full_curve(0.3)
    assert best["metrics"]["loss"] == pytest.approx(1 - best["score"], abs=1e-6)
    assert trials[0.9]["state"] == "stopped" and int(trials[0.9]["epochs"]) < 9
    assert Counter(entry["lr"] for entry in diary(tmp_path) if entry["event"] == "start") == Counter(RATES)
    assert (folder / "best" / "files" / "epoch.json").read_text() == "9"
    assert "at the report that is its score" in (folder / "report.html").read_text()
    assert configure(folder / "best" / "space.yaml").recipe({}).flat()["args.lr"] == 0.3
    assert configure(folder / "config.yaml").space.keys == ("args.lr",)
    words = [str(folder), f"input={folder / 'trials.csv'}", f"output={tmp_path / 'out.csv'}"]
    for use in (lambda: sweeps.load(folder).model, lambda: predict(words)):
        with pytest.raises(SettingError, match="ran a script or function.*best/files"):
            use()


@pytest.mark.parametrize(("kind", "how"), [("script", "log"), ("script", "print"), ("function", "log")])
def test_a_resumable_loop_is_paused_and_goes_on_with_an_unbroken_curve(tmp_path, monkeypatch, kind, how):
    monkeypatch.setenv("BOWL_EPOCH_SECONDS", "0.03" if how == "print" else "0")
    folder = sweep_inline(bowl_space(tmp_path, kind, {"how": how}, resumable=True))
    trials, entries = trials_by_rate(folder), diary(tmp_path)
    assert curve(folder, int(trials[0.3]["trial"]), "val_acc") == full_curve(0.3)
    assert max(Counter(entry["lr"] for entry in entries if entry["event"] == "start").values()) > 1
    if how == "log":
        assert [entry["event"] for entry in entries if entry["lr"] == 0.3 and entry["event"] != "start"] == [
            *range(1, 10)
        ]
        assert sum(entry["event"] != "start" for entry in entries) == sum(int(t["epochs"]) for t in trials.values())


def test_a_report_that_is_repeated_from_an_older_checkpoint_counts_once(tmp_path):
    source = """import trainables
def main(lr):
    for epoch in range(1, 10):  # it never saves, so it always starts again
        trainables.log(acc=lr * epoch, epoch=epoch)
"""
    search = {"args.lr": [1, 2, 3, 4, 5, 6]}
    space = own_space(tmp_path, source, function="train.main", args={"lr": 1}, search=search, trials=6, resumable=True)
    folder = sweep_inline(space)
    assert curve(folder, sweeps.load(folder).summary["best"]["trial"], "acc") == [6 * epoch for epoch in range(1, 10)]


def test_the_confirmation_gives_seeds_that_the_search_did_not_use(tmp_path):
    space = bowl_space(tmp_path, "function", {"seed": 1}, finalists=1, finalist_seeds=2)
    confirmation = read_json(sweep_inline(space) / "summary.json")["confirmation"]
    assert confirmation["seeds"] == [2, 3]
    assert confirmation["finalists"][0]["scores"] == [score(0.3, 9, 2), score(0.3, 9, 3)]


def test_reruns_of_a_loop_that_takes_no_seed_confirm_nothing(tmp_path):
    source, search = "def main(x):\n    return x / 10\n", {"args.x": [1, 2]}
    space = own_space(tmp_path, source, function="train.main", args={"x": 1}, search=search, trials=2, finalists=1)
    summary = read_json(sweep_inline(space) / "summary.json")
    assert summary["best"]["score"] == 0.2 and summary["confirmation"] is None
    assert any("every rerun gave the same score" in note for note in summary["notes"])


def test_a_crashed_sweep_restarts_only_its_unfinished_trial(tmp_path):
    def crash(job, event):
        if job.label == "trial 2" and event.kind == "reports":
            raise KeyboardInterrupt

    space = bowl_space(tmp_path, "function", stopping="none")
    with pytest.raises(KeyboardInterrupt):
        sweep_inline(space, pool=InlinePool(on_event=crash))
    folder = sweep_inline(space)
    starts = Counter(entry["lr"] for entry in diary(tmp_path) if entry["event"] == "start")
    assert [starts[float(row["args.lr"])] for row in read_csv(folder / "trials.csv")] == [1, 1, 2, 1, 1, 1]
    assert len(curve(folder, 2, "val_acc")) == 9


def test_searched_epochs_make_a_trial_longer_and_the_best_report_is_its_score(tmp_path):
    source = "def main(epochs):\n    for n in range(epochs):\n        print(f'acc={-abs(n - 6)}')\n"
    space = own_space(
        tmp_path, source, function="train.main", args={"epochs": 4}, search={"args.epochs": [4, 12]}, trials=2
    )
    rows = read_csv(sweep_inline(space, "objective.score=best") / "trials.csv")
    assert [(row["epochs"], float(row["score"])) for row in rows] == [("4", -3), ("12", 0)]


@pytest.mark.parametrize(("fault", "state"), [("nan", "diverged"), ("crash_high", "failed")])
def test_a_bad_region_does_not_end_the_sweep(tmp_path, fault, state):
    trials = trials_by_rate(sweep_inline(bowl_space(tmp_path, "function", {"fault": fault}, stopping="none")))
    assert {lr: row["state"] for lr, row in trials.items()} == {lr: state if lr > 0.5 else "complete" for lr in RATES}


@pytest.mark.parametrize("words", [[], ["reports_per_run=9"]])
def test_an_objective_that_is_never_printed_is_refused_at_the_first_trial(tmp_path, words):
    with pytest.raises(
        SettingError, match="valid_acc was never reported.*epoch, loss, val_acc. Did you mean 'val_acc'"
    ):
        sweep_inline(bowl_space(tmp_path), "objective.metric=valid_acc", *words)
    assert [entry["event"] for entry in diary(tmp_path)].count("start") == 1


def test_an_objective_that_is_printed_for_two_data_sets_is_refused(tmp_path):
    source = "def main():\n    print('train acc: 0.9')\n    print('val acc: 0.5')\n"
    space = own_space(tmp_path, source, function="train.main")
    with pytest.raises(SettingError, match="ambiguous: the run prints 'train acc' and 'val acc'"):
        sweep_inline(space)
    assert sweeps.load(sweep_inline(space, "objective.metric='val acc'")).summary["best"]["score"] == 0.5


def test_a_crash_shows_the_last_lines_and_the_mended_script_then_runs(tmp_path):
    space = own_space(tmp_path, "print('loading')\nraise ValueError('the widths do not match')\n")
    with pytest.raises(SweepError, match=r"(?s)loading.*line 2.*status 1: ValueError: the widths do not match"):
        sweep_inline(space)
    (tmp_path / "train.py").write_text("print('acc=0.5', end='')\n")
    assert sweeps.load(sweep_inline(space)).summary["best"]["score"] == 0.5


def test_a_script_inside_a_package_imports_that_package(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "sizes.py").write_text("ACC = 0.5\n")
    (tmp_path / "project" / "main.py").write_text("from project.sizes import ACC\nprint(f'acc={ACC}')\n")
    assert curve(sweep_inline(own_space(tmp_path, "", script="project/main.py")), 0, "acc") == [0.5]


def test_a_function_has_no_command_line_and_its_exit_shows_its_last_lines(tmp_path):
    source = "import sys\ndef main():\n    print('words:', sys.argv[1:])\n    sys.exit(3)\n"
    with pytest.raises(SweepError, match=r"words: \[\]\n.*called sys.exit\(3\)"):
        sweep_inline(own_space(tmp_path, source, function="train.main"))


def test_a_hung_script_ends_with_a_child_that_left_its_session(tmp_path):
    with pytest.raises(SweepError, match="it hung"):
        sweep_inline(bowl_space(tmp_path, args={"fault": "child"}), "timeout_minutes=0.06")
    assert has_ended(diary(tmp_path)[0]["pid"]) and has_ended(Path(tmp_path, "diary.log.child").read_text())


def test_an_edit_of_an_imported_module_is_noticed_during_and_after_the_sweep(tmp_path):
    def edit(job, event):
        (tmp_path / "helper.py").write_text("ACC = 0.7\n")

    (tmp_path / "helper.py").write_text("ACC = 0.5\n")
    space = own_space(tmp_path, "import helper\nprint(f'acc={helper.ACC}')\n", search={"args.x": [1, 2]}, trials=2)
    with pytest.raises(SweepError, match="edited during the sweep"):
        sweep_inline(space, pool=InlinePool(on_event=edit))
    with pytest.raises(SettingError, match="code helper has changed"):
        sweep_inline(space)


def test_a_data_file_in_the_arguments_is_fingerprinted_and_an_output_is_not(tmp_path):
    source = "def main(data, out):\n    open(out, 'a').write('x')\n    return float(open(data).read())\n"
    for name in ("rows.csv", "scores.csv"):
        (tmp_path / name).write_text("0.5")
    space = own_space(tmp_path, source, function="train.main", args={"data": "rows.csv", "out": "scores.csv"})
    assert sweep_inline(space) == sweep_inline(space)
    (tmp_path / "rows.csv").write_text("0.6")
    with pytest.raises(SettingError, match="args.data .rows.csv. has changed"):
        sweep_inline(space)


def test_a_script_sees_only_its_own_cores_and_no_gpu_in_a_cpu_slot(tmp_path):
    source = "import os\nassert os.environ['CUDA_VISIBLE_DEVICES'] == ''\nprint('acc=' + os.environ['OMP_NUM_THREADS'])"
    assert sweeps.load(sweep_inline(own_space(tmp_path, source, cpus=3))).summary["best"]["score"] == 3


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.lr=0.1", "train.lr is for tasks"),
        ("train.lr=choice(0.1,0.2)", "train.lr is for tasks"),
        ("refit=true", "refit is for tasks"),
        ("folds.count=3", "folds.count is for tasks"),
        ("stopping=halving", "needs resumable=true"),
        ("args.seed=choice(1,2)", "args.seed cannot be searched"),
        ("args.rate=1", "takes no rate"),
        ("workers=2", "workers=2 needs a script"),
        ("args_style=hydra", "args_style would have no effect"),
        ("script=bowl.py", "not both"),
        ("function=bowl.mian", "Did you mean 'main'"),
    ],
)
def test_what_a_function_cannot_do_is_refused_by_name(tmp_path, word, message):
    with pytest.raises(SettingError, match=message):
        configure(bowl_space(tmp_path, "function"), word)
