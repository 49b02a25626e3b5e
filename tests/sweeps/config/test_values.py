"""Values that are not what they first seem: the time, the working directory, and numbers in quotes."""

import json
import os
from datetime import datetime

import pytest

from search_spaces import SpaceError
from sweeps.config.compose import compose
from sweeps.config.overrides import parse_overrides
from sweeps.identity import fingerprints, problem, sweep_name
from tests.support import configure, read_json, sweep_inline, write_space
from trainables import SettingError


def test_the_time_is_the_same_for_all_trials_and_for_a_resume(tmp_path):
    task = {"label": "run-${now:%Y %H:%M:%S.%f}", "trace": str(tmp_path / "trace-${now:%f}")}
    space = write_space(tmp_path, task=task, seed="${now:1%f}", trials=2, train={"epochs": 1})
    folder = sweep_inline(space)
    first = read_json(folder / "sweep.json")["problem"]
    assert first["task.label"].startswith(f"run-{datetime.now().year} ")
    assert sweep_inline(space, "trials=3") == folder
    assert read_json(folder / "sweep.json")["problem"] == first
    assert len(list(tmp_path.glob("trace-*"))) == 1
    assert sweep_name(configure(space, "task.label=other-${now:%f}")) != folder.name


def test_a_name_with_the_time_in_it_is_a_new_sweep_each_time(tmp_path):
    space = write_space(tmp_path, name="${now:%f}", task={"label": "${now:%f}"})
    first, second = configure(space), configure(space)
    assert sweep_name(first) == first.recipe({}).program["label"] != sweep_name(second)


def test_the_working_directory_is_that_of_the_first_command_while_it_exists(tmp_path, monkeypatch):
    space = write_space(tmp_path, task={"label": "${hydra:runtime.cwd}/${hydra:job.name}"}, trials=1)
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        folder = sweep_inline(space, "train.epochs=1")
        assert read_json(folder / "sweep.json")["settings"]["task.label"] == f"{tmp_path}/first/toy"
    assert os.listdir(tmp_path / "results") == [folder.name]
    (tmp_path / "first").rmdir()
    config = configure(space, "train.epochs=1", f"results={folder.parent}")
    assert (sweep_name(config), config.recipe({}).program["label"]) == (folder.name, f"{tmp_path}/second/toy")
    with pytest.raises(SettingError, match="hydra:job.num. has no value.*runtime.cwd"):
        configure(space, "task.label=${hydra:job.num}")


@pytest.mark.parametrize("rows", ["64", "${oc.env:ROWS}"])
def test_a_number_in_quotes_is_a_number_to_constraints_conditions_and_ranges(tmp_path, monkeypatch, rows):
    monkeypatch.setenv("ROWS", "64")
    search = {"task.width": ["16", "24"], "task.heads": {"low": "1", "high": "task.rows", "when": {"task.rows": "64"}}}
    constraints = ["task.rows % task.width == 0"]
    config = configure(
        write_space(tmp_path, task={"rows": rows, "width": "16"}, search=search, constraints=constraints)
    )
    assert config.baseline == {"task.width": 16, "task.heads": 1}
    assert config.space.point([1, 1]) == {"task.width": 24, "task.heads": 64}
    assert config.space.violated({"task.width": 24})
    assert problem(config, in_clear=True)["task.rows"] == "64", "a stored sweep keeps its name"


def test_a_data_folder_that_holds_the_results_resumes_and_its_data_still_counts(tmp_path):
    space = write_space(tmp_path, task={"root": "."}, trials=1, train={"epochs": 1})
    code = (tmp_path / "toy.py").read_text()
    (tmp_path / "toy.py").write_text(code.replace("    rows: int", "    root: Path = Path()\n    rows: int"))
    folder = sweep_inline(space)
    (tmp_path / "slurm-1.out").write_text("trial 0 complete")
    assert sweep_inline(space, "trials=2") == folder
    before = fingerprints(configure(space, f"results={folder.parent}"))
    (tmp_path / "rows.csv").write_text("1")
    assert fingerprints(configure(space, f"results={folder.parent}")) != before


@pytest.mark.parametrize(
    ("inherited", "change", "expected"),
    [
        ({"rule": "asha", "factor": 2}, {"max_t": 9, "_target_": "a.A"}, {"_target_": "a.A", "max_t": 9}),
        ({"_target_": "a.A", "max_t": 9}, {"rule": "median"}, {"rule": "median"}),
        ({"_target_": "a.A", "max_t": 9}, {"_target_": "b.B"}, {"_target_": "b.B"}),
        ({"_target_": "a.A", "max_t": 9}, {"max_t": 3}, {"_target_": "a.A", "max_t": 3}),
        ({"rule": "asha", "factor": 2}, {"rule": "halving"}, {"rule": "halving", "factor": 2}),
    ],
)
def test_another_stopping_class_drops_the_inherited_arguments(tmp_path, inherited, change, expected):
    space, later = write_space(tmp_path, stopping=inherited), tmp_path / "later.yaml"
    later.write_text(json.dumps({"defaults": ["toy"], "stopping": change}))
    for words in ([f"space={later}"], [f"space={space}", *(f"stopping.{key}={one}" for key, one in change.items())]):
        assert compose(parse_overrides(words)).tree["stopping"] == expected


@pytest.mark.parametrize("word", ["finalist_seeds=1e9", "task.rows=range(9000)"])
def test_a_count_past_its_limit_is_refused(tmp_path, word):
    with pytest.raises((SettingError, SpaceError), match="1,?000|2,000"):
        configure(write_space(tmp_path, finalists=2), word)
