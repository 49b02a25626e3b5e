"""Fixtures that spare a test the slow parts of an export that it makes no claim about."""

import pytest

from trainables.checks.files import LeftOut


@pytest.fixture(scope="module", autouse=True)
def short_timings():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainables.export.timing.TURN_SECONDS", 1e-4)
        patch.setattr("trainables.export.timing.MOST_TURNS", 12)
        yield


@pytest.fixture
def without_pt2(monkeypatch):
    def refuse(*_):
        raise LeftOut("this test needs none")

    monkeypatch.setattr("trainables.export.pt2.trace", refuse)
