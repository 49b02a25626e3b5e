"""Hand-picked trials, changes to a running sweep, and the report while it runs."""

import os
import subprocess
import sys

import pytest

from sweeps.commands import steer
from sweeps.reporting import refresh
from sweeps.results.folder import open_folder
from sweeps.scheduling import steering
from sweeps.scheduling.steering import write_request
from tests.scripted import bowl_space, diary, has_ended, own_space
from tests.support import ROOT, InlinePool, command, configure, read_csv, read_json, sweep_inline, write_space
from tests.tracking import wait_until
from trainables import SettingError

RANGE = {"args.lr": {"low": 0.1, "high": 0.5}}


@pytest.fixture
def space(tmp_path, monkeypatch):
    monkeypatch.setattr(steering, "LOOK_SECONDS", 0)
    return bowl_space(tmp_path, "function", search=RANGE, trials=4, name="s")


def rows_of(folder):
    return [(float(row["args.lr"]), row["state"]) for row in read_csv(folder / "trials.csv")]


def steering_at(space, label, *words, then=None):
    """A pool that steers at the first event of the job with this label."""
    folder, asked = space.parent / "results" / "s", []

    def on_event(job, event):
        if job.label == label and not asked:
            asked.append(write_request(open_folder(str(folder)), list(words)))
            pool.tick()
            if then:
                raise then

    pool = InlinePool(on_event=on_event)
    pool.answer = lambda: asked[0].read_json()
    return pool


def test_a_hand_picked_trial_runs_to_its_end_however_bad_and_another_extends_the_sweep(space):
    first = rows_of(sweep_inline(space, "also=[{args.lr:0.99}]"))
    assert first[:2] == [(0.1, "complete"), (0.99, "complete")] and len(first) == 4
    both = "also=[{args.lr:0.99},{args:{lr:0.3}}]"
    assert rows_of(folder := sweep_inline(space, both)) == [*first, (0.3, "complete")]
    assert read_json(folder / "summary.json")["best"]["searched"] == {"args.lr": 0.3}
    before = diary(space.parent)
    sweep_inline(space, both)
    assert diary(space.parent) == before


@pytest.mark.parametrize("resumable", [False, True])
def test_picking_a_trial_that_was_stopped_finishes_it(tmp_path, resumable):
    space = bowl_space(tmp_path, "function", resumable=resumable)
    rate = next(rate for rate, state in rows_of(sweep_inline(space)) if state == "stopped")
    rows = read_csv(sweep_inline(space, f"also={{args.lr:{rate}}}") / "trials.csv")
    assert len(rows) == 6
    assert [(row["state"], row["epochs"]) for row in rows if float(row["args.lr"]) == rate] == [("complete", "9")]


def test_a_pick_takes_the_rest_from_the_baseline_and_does_not_rename_the_sweep(tmp_path):
    space = write_space(tmp_path, trials=1, train={"epochs": 1})
    folder = sweep_inline(space)
    assert sweep_inline(space, "also={task.width:5}") == folder
    assert read_json(folder / "trials/0001/trial.json")["values"] == {"train.lr": 0.003, "task.width": 5}


@pytest.mark.parametrize(
    "word, message",
    [
        ("also={train.lrr:0.1}", "train.lrr, which is not searched.*train.lr"),
        ("also={task.width:64}", "breaks the constraint"),
        ("also={train.lr:-1}", "In also=.*train.lr"),
        ("also=0.1", "values by setting"),
        ("also={task.dropout:0.1}", "task.dropout would have no effect"),
    ],
)
def test_a_pick_that_cannot_train_is_refused_before_the_sweep(tmp_path, word, message):
    search = {"train.lr": [0.003], "task.width": [8, 16], "task.dropout": {"choices": [0], "when": {"task.width": 8}}}
    with pytest.raises(SettingError, match=message):
        configure(write_space(tmp_path, search=search, constraints=["task.width < 50"]), word)


def test_changes_reach_the_running_sweep_and_the_same_command_resumes_with_them(space):
    words = ["trials=7", "args.lr=interval(2,3)", "also={args.lr:0.3}"]
    pool = steering_at(space, "trial 2", *words, then=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        sweep_inline(space, pool=pool)
    assert pool.answer()["state"] == "accepted"
    folder = sweep_inline(space)
    rates = [rate for rate, _ in rows_of(folder)]
    assert len(rates) == 7 and rates[3] == 0.3 and all(2 <= rate <= 3 for rate in rates[4:])
    assert read_json(folder / "sweep.json")["search"] == {"args.lr": {"low": 2, "high": 3}}
    assert configure(folder / "config.yaml").settings.trials == 7
    # A command that says something new about one setting has the last word on that one alone.
    rates = [rate for rate, _ in rows_of(sweep_inline(space, "trials=9"))]
    assert len(rates) == 9 and min(rates[4:]) >= 2


def test_a_range_can_be_steered_without_moving_a_baseline_that_was_its_middle(tmp_path, space):
    source = "def main(lr):\n    return -lr\n"
    space = own_space(tmp_path, source, function="train.main", search=RANGE, trials=3, name="s")
    folder = sweep_inline(space, pool=steering_at(space, "trial 1", "args.lr=interval(2,3)"))
    rows = rows_of(folder)
    assert rows_of(sweep_inline(space)) == rows and len(rows) == 3 and rows[2][0] >= 2
    assert read_json(folder / "summary.json")["baseline"]["trial"] == 0


def test_a_trial_that_is_stopped_by_hand_stays_stopped_and_cannot_win(space):
    words = ["also={args.lr:0.3}", "resumable=true"]
    sweep_inline(space, *words, pool=steering_at(space, "trial 1", "stop=1"))
    folder = sweep_inline(space, *words, "trials=6")
    row = read_csv(folder / "trials.csv")[1]
    assert (row["state"], row["epochs"], row["reason"]) == ("stopped", "1", "stopped by hand")
    assert read_json(folder / "summary.json")["best"]["trial"] != 1


@pytest.mark.parametrize(
    "label, word, message",
    [
        ("trial 0", "stop=0", "the baseline"),
        ("trial 1", "also={args.lr:5}", "breaks the constraint"),
        ("trial 1", "args.lr=interval(0.1,0.2)", "sampler=grid cannot"),
    ],
)
def test_a_change_that_the_driver_refuses_leaves_the_sweep_as_it_was(space, label, word, message):
    pool, words = steering_at(space, label, "trials=3", word), ["constraints=['args.lr < 1']", "trials=2"]
    words += ["args.lr=choice(0.1,0.2,0.3)", "sampler=grid"]
    assert len(rows_of(sweep_inline(space, *words, pool=pool))) == 2
    assert pool.answer()["state"] == "refused" and message in pool.answer()["answer"]
    assert len(rows_of(sweep_inline(space, *words))) == 2


def test_a_sweep_that_is_not_running_takes_the_change_when_it_next_does(space, capsys):
    folder = sweep_inline(space)
    for word, message in [
        ("stop=9", "no such trial"),
        ("stop=0", "already ended"),
        ("stop=last", "numbers of trials"),
        ("trials=0", "trials"),
        ("args.lr=0.2", r"choice\(0.2\)"),
        ("args.epochs=choice(1,2)", "cannot be steered"),
        ("also={lr:1}", "not searched"),
    ]:
        with pytest.raises(SettingError, match=message):
            steer.main([str(folder), word])
    assert not (folder / "steering").exists()
    steer.main([str(folder), "trials=6"])
    assert "not running" in capsys.readouterr().out
    assert len(rows_of(sweep_inline(space))) == 6


def test_the_report_follows_the_running_sweep_unless_that_is_over_in_moments(space, monkeypatch):
    report, pages = space.parent / "results/s/report.html", {}
    pool = InlinePool(on_event=lambda job, event: pages.setdefault(job.label, report.exists() and report.read_text()))
    monkeypatch.setattr(refresh, "REFRESH_SECONDS", 3600)
    sweep_inline(space, "trials=2", pool=pool)
    assert not any(pages.values())
    monkeypatch.setattr(refresh, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(refresh, "TIME_SHARE", float("inf"))
    sweep_inline(space, "stopping=none", "also=[{args.lr:0.123},{args.lr:0.456}]", pool=pool)
    assert "still running" in pages["trial 3"] and "0.123" in pages["trial 3"]
    assert "still running" not in report.read_text()


STUCK = """
import os, sys, time
x = int(sys.argv[2])
print(f"acc={x}")
if x == 2:
    open("pid.log", "w").write(str(os.getpid()))
    time.sleep(600)
print(f"acc={x}")
"""


@pytest.mark.slow
def test_on_real_slots_more_trials_start_at_once_and_a_stop_ends_a_silent_script(tmp_path):
    settings = {"args": {"x": 1}, "search": {"args.x": [1, 2]}, "also": [{"args.x": 2}], "trials": 2, "name": "s"}
    space, folder = (
        own_space(tmp_path, STUCK, reports_per_run=2, shared=["pid.log"], **settings),
        tmp_path / "results" / "s",
    )
    words = [sys.executable, "-m", "sweeps", "run", f"space={space}", "tracking.uri=none"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 0}'}
    page = folder / "report.html"

    def states():
        return [row["state"] for row in read_csv(folder / "trials.csv")] if (folder / "trials.csv").exists() else []

    with subprocess.Popen(words, cwd=tmp_path, env=environment) as driver:
        try:
            wait_until(lambda: states() == ["complete", "running"] and (tmp_path / "pid.log").exists(), 200)
            assert "Steered: trials=3" in command("steer", folder, "trials=3", "args.x=choice(3)").stdout
            wait_until(lambda: states() == ["complete", "running", "complete"], 100)
            wait_until(lambda: page.exists() and "Trial 2 leads" in page.read_text(), 100)
            assert command("steer", folder, "stop=1").returncode == 0
            assert has_ended((tmp_path / "pid.log").read_text(), 30)
            assert driver.wait(100) == 0
        finally:
            driver.kill()
    assert states() == ["complete", "stopped", "complete"]
