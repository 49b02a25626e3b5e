"""What `compare:` makes of a space, before anything trains."""

import io
import zipfile

import pytest
import yaml

from sweeps.arms import compose_arms
from sweeps.cluster.shipping import submission
from sweeps.config import keys
from sweeps.config.overrides import Override, parse_overrides
from sweeps.programs.mappings import read_mapping
from tests.support import configure, write_space
from trainables.errors import SettingError

RATES = {"low": 0.01, "high": 1.0, "log": True}


def arms_of(folder, compare, *words, **changes):
    space = write_space(folder, **changes)
    space.write_text(space.read_text() + yaml.safe_dump({"compare": compare}, sort_keys=False))
    return dict(compose_arms(parse_overrides([f"space={space}", *words])))


def test_an_arm_lies_over_the_command_which_lies_over_the_space(tmp_path):
    compare = {"z": None, "a": {"train.optimizer": "sgd", "train": {"epochs": 3}, "search": {"train.lr": RATES}}}
    arms = arms_of(tmp_path, compare, "train.epochs=5", "train.batch_size=8")
    assert list(arms) == ["z", "a"]
    assert arms["z"].tree["train"] == {"epochs": 5, "batch_size": 8, "lr": 0.003}
    assert arms["a"].tree["train"] == {"epochs": 3, "batch_size": 8, "lr": 0.003, "optimizer": "sgd"}
    assert arms["a"].search["train.lr"] == RATES != arms["z"].search["train.lr"]
    assert list(arms["a"].search) == list(arms["z"].search)


def test_the_command_line_changes_adds_and_removes_arms(tmp_path):
    words = ["compare.a.task.dropout=0.5", "compare.c.train.lr=choice(0.1,0.2)", "~compare.b"]
    arms = arms_of(tmp_path, {"a": {"task.dropout": 0.1}, "b": {}}, *words)
    assert list(arms) == ["a", "c"] and arms["a"].tree["task"]["dropout"] == 0.5
    assert arms["c"].search["train.lr"] == {"choices": [0.1, 0.2]}
    assert set(arms["a"].search) == {"train.lr", "task.width"}
    assert arms_of(tmp_path, {"a": {}, "b": {}}, "compare=null") == {}
    assert configure(tmp_path / "toy.yaml", "compare=null").settings.compare == {}


@pytest.mark.parametrize(
    ("arm", "search", "searched"),
    [
        ({"task.width": 4}, {"train.lr": RATES, "task.width": [8, 16]}, {"train.lr"}),
        ({"train.lr": 0.1}, {"train.lr": RATES, "task.width": [8, 16]}, {"task.width"}),
        ({"train.lr": 0.1, "search": {"train.lr": RATES}}, {"train.lr": RATES}, {"train.lr"}),
        ({"train.lr": 0.1, "task.width": 4}, {"train.lr": RATES, "task.width": [8, 16]}, {"train.lr"}),
        ({"train.lr": 0.1, "search": {"train.lr": None}}, {"train.lr": RATES}, set()),
        ({"task.dropout": 0}, {"task.dropout": {"low": 0, "high": 0.5}}, set()),
    ],
)
def test_a_value_fixes_a_searched_key_unless_nothing_would_be_left_to_tune(tmp_path, arm, search, searched):
    arms = arms_of(tmp_path, {"control": {}, "arm": arm}, search=search)
    assert set(arms["arm"].search) == searched and set(arms["control"].search) == set(search)


def test_an_arm_with_another_kind_of_program_keeps_nothing_of_the_first(tmp_path):
    script = {"script": "train.py", "search": {"args.lr": RATES}}
    other = {"task": {"_target_": "other.Task", "rows": None}}
    arms = arms_of(tmp_path, {"task": {}, "script": script, "other": other}, task={"rows": 50, "heads": 2})
    assert not {"task", "train"} & set(arms["script"].tree) and list(arms["script"].search) == ["args.lr"]
    assert arms["other"].tree["task"] == {"_target_": "other.Task", "heads": 2}


def test_paths_count_from_the_space_and_the_upload_holds_every_arm(tmp_path, monkeypatch):
    write_space(tmp_path / "v2")
    (tmp_path / "words.txt").write_text("a")
    arms = arms_of(tmp_path / "v1", {"old": {}, "new": {"code": "../v2", "task.label": "../words.txt"}})
    assert arms["new"].origins["code"] == tmp_path / "v1"
    monkeypatch.chdir(tmp_path)
    archive = submission.prepare(["space=v1/toy.yaml", "results=/shared/results"]).archive
    names = [name.removeprefix(f"uploaded{tmp_path}/") for name in zipfile.ZipFile(io.BytesIO(archive)).namelist()]
    assert {"v1/toy.py", "v1/toy.yaml", "v2/toy.py", "words.txt"} <= set(names) and len(names) == len(set(names))


def test_arms_from_python_may_hold_live_functions_and_conditions():
    conditional = {"args.x": {"choices": [1, 2], "when": {"args.y": 1}}}
    compare = {"a": {"function": yaml.safe_load, "search": conditional}, 2: {"function": yaml.safe_dump}}
    arms = dict(compose_arms([Override("space", read_mapping({"compare": compare}))]))
    assert [keys.get(arm.tree, "function") for arm in arms.values()] == ["yaml.safe_load", "yaml.safe_dump"]
    assert list(arms) == ["a", "2"] and arms["a"].search == conditional


@pytest.mark.parametrize(
    ("compare", "message"),
    [
        ({"a": {}}, "two arms or more"),
        ({"a": {}, "A": {}}, "different names"),
        (["a", "b"], "must map each arm's name"),
        ({"a": {}, "b": "sgd"}, "compare.b must hold the settings"),
        ({"a": {}, "../b": {}}, "suits a folder"),
        ({"a": {}, "b": {"trials": 9}}, "b sets trials, but all arms get the same"),
        ({"a": {}, "b": {"folds": {"seed": 1}}}, "b sets folds, but all arms get the same"),
        ({"a": {"seed": 1}, "b": {}}, "a sets seed"),
        ({"a": {}, "b": {"name": "x"}}, "belongs to the whole comparison"),
        ({"a": {}, "b": {"pruning": "imp"}}, "dense winners are compared"),
    ],
)
def test_bad_arms_are_refused(tmp_path, compare, message):
    with pytest.raises(SettingError, match=message):
        arms_of(tmp_path, compare)
