import pytest

from search_spaces import SpaceError
from search_spaces.constraints import Constraint

VALUES = {"task.width": 48, "task.heads": 4, "name": "sgd", "clip": None, "sizes": (8, 16), "bias": True}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("task.width % task.heads == 0", True),
        ("task.width // 5 == 9 and task.width / 5 > 9.5", True),
        ("1 < task.heads < 4", False),
        ("-task.heads + 2 ** 3 * 2 - 1 == 11", True),
        ("name in ['sgd', 'adam'] and name not in ('lion',)", True),
        ("clip == null or clip < 1", True),
        ("clip is not None", False),
        ("not bias or task.width > 64", False),
        ("sizes == [8, 16] and sizes[-1] == max(sizes) and len(sizes) + sum(sizes) == 26", True),
        ("abs(min(task.heads, -7)) == 7 and bias == true", True),
        ("task.width % (task.heads - 4) == 0", False),
        ("task.width ** 9 ** 9 ** 9 > 0", False),
        ("(-task.width) ** 0.5 > 0", False),
    ],
)
def test_an_expression_has_its_hand_worked_value(text, expected):
    assert Constraint(text).holds(VALUES) is expected


def test_names_are_the_dotted_settings():
    assert Constraint("max(a.b.c, d) > d or e == null").names == ["a.b.c", "d", "e"]


@pytest.mark.parametrize(
    "text",
    ["print(name)", "name.upper() == 'A'", "[x for x in sizes]", "lambda: bias", "a = 1", "", "1 < 2", "a << 9", 3],
)
def test_anything_else_is_refused(text):
    with pytest.raises(SpaceError, match="constraint"):
        Constraint(text)


def test_length_and_depth_are_bounded():
    for text in ("a + " * 200 + "1 > 0", "(" * 240 + "a" + ")" * 240):
        with pytest.raises(SpaceError, match="constraint"):
            Constraint(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [("clip < 1", "Guard"), ("name * 10 ** 12 == name", "needs numbers"), ("task.width % 8", "Add a comparison")],
)
def test_a_meaningless_result_is_an_error_not_a_verdict(text, message):
    with pytest.raises(SpaceError, match=message):
        Constraint(text).holds(VALUES)
