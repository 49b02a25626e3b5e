import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from search_spaces import Space, SpaceError

FIXED = {"lr": 0.1, "decay": 0.01, "width": 64, "depth": 2, "optimizer": "adam", "momentum": 0.9, "nesterov": False}
FIXED |= {"betas": [0.9, 0.99], "clip": None, "free": 1, "twice_width": 128}
KINDS = {"width": "int", "depth": "int", "twice_width": "int", "free": None}
KINDS |= dict.fromkeys(("lr", "decay", "momentum", "clip"), "float")


def make(search, constraints=()):
    def kind_of(key):
        FIXED[key]
        return KINDS.get(key, "other")

    def value_of(key, values):
        return 2 * (FIXED | dict(values))["width"] if key == "twice_width" else values.get(key, FIXED[key])

    return Space(search, constraints, kind_of, value_of)


MIXED = {
    "nesterov": {"choices": [False, True], "when": {"momentum": [0.6, 0.9]}},
    "momentum": {"low": 0.3, "high": 0.9, "step": 0.1, "when": {"optimizer": "sgd"}},
    "decay": {"low": "${lr}", "high": 2, "log": True},
    "lr": {"low": 1e-4, "high": 1, "log": True},
    "optimizer": ["adam", "sgd", "lion"],
    "width": {"low": 8, "high": 256, "log": True},
    "betas": [[0.9, 0.99], None, {"a": 1}],
}


def test_keys_come_after_those_they_depend_on():
    keys = make(MIXED).keys
    assert keys.index("optimizer") < keys.index("momentum") < keys.index("nesterov")
    assert keys.index("lr") < keys.index("decay")


def test_a_bound_follows_an_interpolated_setting():
    space = make({"depth": {"low": 1, "high": "twice_width"}, "width": [1, 2]})
    assert space.keys == ("width", "depth")
    assert [tuple(point.values()) for point in space.grid()] == [(1, 1), (1, 2), (2, 1), (2, 2), (2, 3), (2, 4)]


def test_a_key_under_an_inactive_key_is_inactive():
    values = {"nesterov": True, "momentum": 0.9, "optimizer": "adam", "lr": 0.1}
    assert make(MIXED).active(values) == {"optimizer": "adam", "lr": 0.1}
    assert make(MIXED).active(values | {"optimizer": "sgd"}) == values | {"optimizer": "sgd"}


def test_a_condition_may_name_a_fixed_setting():
    assert make({"lr": {"choices": [1, 2], "when": {"optimizer": ["adam", "sgd"]}}}).active({"lr": 2}) == {"lr": 2}


def test_pinning_a_setting_switches_off_the_ranges_that_wait_for_another_value():
    search = {"lr": {"low": 0, "high": 1, "when": {"nesterov": True}}, "depth": [1, 2]}
    space = make(search | {key: MIXED[key] for key in ("momentum", "nesterov")})
    assert list(space.grid()) == [{"depth": 1}, {"depth": 2}] == sorted(space.examples(), key=str)
    assert space.continuous() == []


def test_the_settings_type_decides_between_integer_and_float():
    search = {"lr": {"low": 1, "high": 4}, "width": {"low": 1.0, "high": 4.0}, "free": {"low": 1, "high": 4}}
    assert [type(value) for value in make(search).point([0.4] * 3).values()] == [float, int, int]
    assert make({"free": {"low": 1, "high": 4.0}}).point([0.5]) == {"free": 2.5}


def test_steps_are_exact_decimals_and_equally_likely():
    space = make({"lr": {"low": 0.1, "high": 0.4, "step": 0.1}})
    drawn = Counter(space.point([(index + 0.5) / 100])["lr"] for index in range(100))
    assert drawn == {0.1: 25, 0.2: 25, 0.3: 25, 0.4: 25}


def test_examples_cover_every_choice_and_both_ends():
    space = make(MIXED)
    examples = space.examples()
    assert examples == make(MIXED).examples() and len(examples) < 40
    assert all(space.active(example) == example for example in examples)
    for key in space.keys:
        wanted = space.choices(key) or (space.bounds(key) or (2,))[:2]
        assert all(value in [example[key] for example in examples if key in example] for value in wanted)
    assert any(example["decay"] == example["lr"] for example in examples)


def test_descriptions_of_a_key():
    space = make(MIXED)
    assert [space.bounds(key) for key in ("lr", "decay", "optimizer")] == [(1e-4, 1, True), None, None]
    assert (space.choices("betas"), space.choices("lr")) == (MIXED["betas"], None)
    assert (space.middle("optimizer"), space.middle("momentum")) == ("adam", 0.6)
    assert (space.middle("lr"), space.middle("decay")) == pytest.approx((0.01, 0.02**0.5))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 1), min_size=7, max_size=7))
def test_every_position_gives_values_within_bounds_and_back(positions):
    space = make(MIXED)
    values = space.point(positions)
    assert 1e-4 <= values["lr"] <= values["decay"] <= 2 and values["lr"] <= 1 and 8 <= values["width"] <= 256
    assert ("momentum" in values) == (values["optimizer"] == "sgd")
    again = space.point([0.5 if place is None else place for place in space.positions(values)])
    for key, value in values.items():
        assert again[key] == (pytest.approx(value) if isinstance(value, float) else value)


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"lr": 0.1}, "is not a range"),
        ({"lr": []}, "at least one"),
        ({"lr": [1, 2, 1.0]}, "twice"),
        ({"lr": [float("nan")]}, "finite"),
        ({"lr": {"low": 2, "high": 1}}, "empty"),
        ({"lr": {"low": 1}}, "no high"),
        ({"lr": {"low": True, "high": 2}}, "low=True"),
        ({"lr": {"low": 0, "high": float("inf")}}, "finite"),
        ({"lr": {"low": 0, "high": 1, "log": True}}, "log scale"),
        ({"lr": {"low": 1, "high": 2, "log": "yes"}}, "true or false"),
        ({"lr": {"low": 1, "high": 2, "lgo": True}}, "'lgo'"),
        ({"lr": {"choices": [1], "low": 0}}, "'low'"),
        ({"lr": {"low": 1, "high": 2, "step": 0}}, "above 0"),
        ({"lr": {"low": 1, "high": 2, "step": 0.5, "log": True}}, "both log and step"),
        ({"width": {"low": 8, "high": 30, "step": 8}}, "high=24"),
        ({"width": {"low": 0.5, "high": 3}}, "whole number"),
        ({"optimizer": {"low": 0, "high": 1}}, "not a number"),
        ({"lr": {"low": "optimizer", "high": 1}}, "not a number"),
        ({"lr": {"low": "clip", "high": 1}}, "empty with clip=None"),
        ({"lr": {"low": "decay", "high": 1}, "decay": [2, 3]}, "search.lr is empty with decay=2"),
        ({"lr": {"low": "decay", "high": 1}, "decay": {"low": 0, "high": 2}}, "empty with decay=2"),
        ({"lr": {"low": "decay", "high": 1}, "decay": {"low": 0, "high": "lr"}}, "depend on each other"),
        ({"width": {"low": 1, "high": "twice_width"}}, "depend on each other"),
        ({"lr": {"choices": [1], "when": {"optimizer": "sdg"}}, "optimizer": ["sgd"]}, "'sdg'"),
        ({"lr": {"choices": [1], "when": {"depth": 9}}, "depth": {"low": 1, "high": 3}}, "depth=9"),
        ({"lr": {"choices": [1], "when": {"decay": 0.5}}, "decay": {"low": 0, "high": 1}}, "continuous"),
        ({"lr": {"choices": [1], "when": "optimizer == sgd"}}, "when:"),
    ],
)
def test_a_bad_range_is_refused_with_its_reason(search, message):
    with pytest.raises(SpaceError, match=message):
        make(search)


@pytest.mark.parametrize(
    ("search", "constraints"),
    [
        ({"typo": [1]}, []),
        ({"lr": {"low": "typo", "high": 1}}, []),
        ({"lr": {"choices": [1], "when": {"typo": 1}}}, []),
        ({"lr": [1]}, ["typo > 1"]),
    ],
)
def test_every_name_is_checked(search, constraints):
    with pytest.raises(KeyError, match="typo"):
        make(search, constraints)


def test_the_first_broken_constraint_is_named_and_an_inactive_key_breaks_none():
    space = make(MIXED, ["momentum < 0.5", "twice_width % 3 == 0"])
    assert space.violated({"optimizer": "sgd", "momentum": 0.9, "width": 8}) == "momentum < 0.5"
    assert space.violated({"optimizer": "adam", "width": 8}) == "twice_width % 3 == 0"
    assert space.violated({"optimizer": "adam", "width": 9}) is None


def test_the_package_imports_nothing_heavy():
    code = "import sys, search_spaces; sys.exit(bool({'torch', 'ray', 'optuna', 'trainables'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
