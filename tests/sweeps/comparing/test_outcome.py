"""Comparisons of functions whose scores are known by hand, so that each step of the judging can be seen."""

import dataclasses
import shutil
import statistics

import pytest
import yaml
from scipy import stats

from sweeps.arms import Arm
from sweeps.comparing.searches import Search
from sweeps.errors import SweepError
from sweeps.results.trial import Run, Trial
from sweeps.search.luck import room_to_gain
from tests.compared import InlinePools, compare_folders, compare_inline
from tests.support import configure, read_json, sweep_inline
from trainables.errors import SettingError

CODE = """
import random

import trainables


def main(x=0.5, shift=0.0, seed=0, well=0.0, breaks=False, table="", noise=0.001):
    if breaks and seed > 1000:
        raise ValueError("unstable")
    error = random.Random(f"{seed} {x} {shift}").gauss(0, noise)
    trainables.log(val_acc=0.5 + BONUS + shift - 0.01 * (x - 0.3) ** 2 + well * (abs(x - 0.9) < 1e-4) + error)


BONUS = 0.0
"""
SPACE = {"function": "hill.main", "objective": "val_acc", "search": {"args.x": {"low": 0.0, "high": 1.0}}, "trials": 4}


def write(folder, bonus=0.0, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "hill.py").write_text(CODE.replace("BONUS = 0.0", f"BONUS = {bonus}"))
    (folder / "hill.yaml").write_text(yaml.safe_dump(SPACE | changes, sort_keys=False))
    return folder / "hill.yaml"


def outcomes(folder):
    return {one["arm"]: one for one in read_json(folder / "summary.json")["comparison"]}


def test_room_to_gain_is_the_spread_of_the_leaders_that_seeds_do_not_explain():
    shared_by_seed = [[1.0, 11.0], [2.0, 12.0], [3.0, 13.0]]
    assert room_to_gain(shared_by_seed, 0.05) == pytest.approx(stats.t.isf(0.0125, 2))
    assert room_to_gain([[0.0, 2.0], [2.1, 0.0], [1.0, 1.0]], 0.05) == 0
    assert room_to_gain([[1.0, 2.0]], 0.05) == 0


def test_each_arm_is_judged_against_the_control_also_with_other_code(tmp_path):
    write(tmp_path / "v2", bonus=0.2)
    arms = {"old": {}, "new": {"code": "../v2"}, "low": {"args.shift": -0.2}, "bad": {"args.breaks": True}}
    folder = compare_inline(write(tmp_path / "v1", compare=arms), "finalist_seeds=4")
    found = outcomes(folder)
    assert {name: one["outcome"] for name, one in found.items()} == {
        "new": "better",
        "low": "worse",
        "bad": "undecided",
    }
    assert found["new"]["low"] < 0.2 < found["new"]["high"] and found["low"]["low"] < -0.2 < found["low"]["high"]
    assert found["bad"]["difference"] is None and found["new"]["judged_on"] == "seeds"

    scores = {arm["arm"]: arm["contestants"][0]["scores"] for arm in read_json(folder / "summary.json")["arms"]}
    interval = stats.ttest_rel(scores["low"], scores["old"]).confidence_interval(1 - 0.05 / 3)
    assert (found["low"]["winners_low"], found["low"]["winners_high"]) == pytest.approx(interval, abs=1e-6)
    assert found["low"]["difference"] == pytest.approx(
        statistics.fmean(scores["low"]) - statistics.fmean(scores["old"])
    )
    assert found["low"]["low"] <= interval.low and interval.high <= found["low"]["high"]
    assert "every leader of bad broke" in (folder / "report.html").read_text()


def test_programs_that_ignore_their_seeds_are_not_called_different(tmp_path):
    space = write(
        tmp_path, args={"noise": 0.0}, trials=1, finalist_seeds=3, compare={"a": {}, "b": {"args.shift": 0.1}}
    )
    found = outcomes(folder := compare_inline(space))["b"]
    assert (found["outcome"], found["low"], found["difference"]) == ("undecided", None, pytest.approx(0.1))
    assert "every seed gave the same score" in (folder / "report.html").read_text()


def test_own_values_do_not_win_for_an_arm_but_keep_it_from_losing(tmp_path):
    own = {"args.x": 0.9, "search": SPACE["search"]}
    arms = {"plain": {}, "tuned": own}
    assert outcomes(compare_inline(write(tmp_path, args={"well": 0.3}, compare=arms)))["tuned"]["outcome"] == "same"
    arms = {"plain": {"args.shift": 0.1}, "tuned": own | {"args.well": 0.3}}
    found = outcomes(compare_inline(write(tmp_path, compare=arms)))["tuned"]
    assert found["winners_high"] < 0 < found["high"]
    assert (found["outcome"], found["matched_by"]) == ("undecided", "own values")


def test_a_finished_sweep_does_not_win_by_its_own_values_or_by_a_lucky_draw(tmp_path):
    space = write(tmp_path, args={"well": 0.3}, finalists=0)
    plain = sweep_inline(space, "name=plain")
    own = write(tmp_path, args={"well": 0.3, "x": 0.9}, finalists=0)
    tuned = sweep_inline(own, "name=tuned")
    assert read_json(tuned / "summary.json")["best"]["score"] > 0.75
    assert abs(outcomes(compare_folders(plain, tuned))["tuned"]["difference"]) < 0.01

    lucky = sweep_inline(write(tmp_path, args={"well": 0.3}, finalists=0), "name=lucky", "args.x=interval(0.89999,0.9)")
    found = outcomes(compare_folders(plain, lucky))["lucky"]
    assert found["winners_low"] > 0.25
    assert (found["outcome"], found["matched_by"]) == ("undecided", "other arm's values")


def test_stopped_trials_are_runners_up_before_the_users_own_values_are(tmp_path):
    states = {0.9: ("complete", 9), 0.1: ("stopped", 1), 0.2: ("complete", 9), 0.3: ("stopped", 3), 0.4: ("failed", 5)}
    trials = [
        Trial(number, {"args.x": x}, state, runs=[Run([{"epoch": epochs, "score": x}])])
        for number, (x, (state, epochs)) in enumerate(states.items())
    ]
    search = Search(Arm("a", None, given=[{"args.x": 0.9}]), configure(write(tmp_path)), None, {}, trials)
    assert [trial.number for trial in search.leaders] == [2, 3, 1]
    assert [trial.number for trial in dataclasses.replace(search, can_train=False).leaders] == [2, 0]


def test_a_sweep_whose_code_was_edited_since_is_judged_on_its_stored_seeds(tmp_path):
    before = sweep_inline(write(tmp_path), "name=before", "finalist_seeds=4")
    unconfirmed = sweep_inline(tmp_path / "hill.yaml", "name=unconfirmed", "finalists=0")
    after = sweep_inline(write(tmp_path, bonus=0.2), "name=after", "finalists=0")
    folder = compare_folders(before, after)
    found = outcomes(folder)["after"]
    assert found["outcome"] == "better" and found["difference"] == pytest.approx(0.2, abs=0.005)
    assert read_json(folder / "summary.json")["seeds"] == [1, 2, 3, 4]
    with pytest.raises(SettingError, match="code of unconfirmed has changed"):
        compare_folders(unconfirmed, after)


def test_finished_sweeps_are_refused_with_their_difference_and_are_never_written_to(tmp_path):
    (tmp_path / "a.csv").write_text("1")
    (tmp_path / "b.csv").write_text("2")
    shutil.copy(tmp_path / "a.csv", tmp_path / "copy.csv")
    space = write(tmp_path, finalists=0, trials=2, args={"table": "a.csv"})
    control = sweep_inline(space, "name=control")
    refusals = {
        "trials=3": "trials is 2 in control, and 3 in other0",
        "objective.mode=min": r"objective is val_acc \(max\) in control, and val_acc \(min\) in other1",
        f"args.table={tmp_path}/b.csv": "content of args.table=a.csv is not that of args.table=b.csv",
        f"warm_start={control}": "warm_start gives a search more trials",
    }
    for number, (word, message) in enumerate(refusals.items()):
        other = sweep_inline(space, f"name=other{number}", word)
        pools = InlinePools()
        with pytest.raises(SettingError, match=message):
            compare_folders(control, other, pools=pools)
        assert not pools.trainings()

    other = sweep_inline(space, "name=fair", "seed=5", f"args.table={tmp_path}/copy.csv")
    before = {file: file.read_bytes() for sweep in (control, other) for file in sweep.rglob("*") if file.is_file()}
    folder = compare_folders(control, other, "name=both", "finalist_seeds=3")
    assert folder == control.parent / "both" and list(outcomes(folder)) == ["fair"]
    assert before == {file: file.read_bytes() for one in (control, other) for file in one.rglob("*") if file.is_file()}
    with pytest.raises(SettingError, match="holds other files"):
        compare_folders(control, other, "name=control")
    (tmp_path / "copy.csv").write_text("3")
    with pytest.raises(SettingError, match=r"fair: args.table \(copy.csv\) has changed since"):
        compare_folders(control, other)


@pytest.mark.parametrize("fatal_job", [6, 12])
def test_a_killed_comparison_resumes_to_the_same_outcome_and_a_larger_budget_extends_it(tmp_path, fatal_job):
    space = write(tmp_path, compare={"a": {}, "b": {"args.shift": 0.1}}, finalist_seeds=3)

    def kill(job, event):
        if len(killed.jobs) == fatal_job and event.kind == "end":
            raise MemoryError

    killed = InlinePools(kill)
    with pytest.raises(MemoryError):
        compare_inline(space, pools=killed)
    resumed = InlinePools()
    folder = compare_inline(space, pools=resumed)
    whole = InlinePools()
    assert outcomes(folder) == outcomes(compare_inline(space, "name=whole", pools=whole))
    assert len(killed.jobs) + len(resumed.jobs) <= len(whole.jobs) + 1

    again = InlinePools()
    assert compare_inline(space, pools=again) == folder and not again.jobs
    assert compare_inline(space, "trials=6") == folder
    assert [arm["trials"] for arm in read_json(folder / "summary.json")["arms"]] == [6, 6]


def write_fragile(folder, condition, failure):
    space = write(folder, args={"x": 0.123}, trials=2, finalist_seeds=2, compare={"a": {}, "b": {"args.shift": 0.1}})
    code = folder / "hill.py"
    code.write_text(code.read_text().replace("    if breaks", f"    if {condition}:\n        {failure}\n    if breaks"))
    return space


@pytest.mark.parametrize("failure", ["raise MemoryError", "return trainables.log(val_acc=float('nan'))"])
def test_a_search_that_fails_in_the_middle_starts_elsewhere_and_resumes_there(tmp_path, failure):
    folder = compare_inline(space := write_fragile(tmp_path, "x == 0.5", failure))
    starts = [read_json(folder / f"arms/{arm}/trials/0000/trial.json") for arm in "ab"]
    assert starts[0]["values"] == starts[1]["values"] and starts[0]["values"]["args.x"] not in (0.5, 0.123)
    assert starts[0]["state"] == "complete" and outcomes(folder)["b"]["difference"] == pytest.approx(0.1, abs=0.01)
    again = InlinePools()
    assert compare_inline(space, pools=again) == folder and not again.jobs


def test_the_users_own_values_are_the_last_start_and_a_mended_bug_restores_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr("sweeps.comparing.starts.OTHER_STARTS", 1)
    with pytest.raises(SweepError, match="The baseline failed.*at 0.123"):
        compare_inline(write_fragile(tmp_path, "True", "raise ValueError(f'at {x}')"))
    folder = compare_inline(write_fragile(tmp_path, "False", "pass"), "trials=1")
    assert read_json(folder / "arms/a/trials/0000/trial.json")["values"] == {"args.x": 0.5}
