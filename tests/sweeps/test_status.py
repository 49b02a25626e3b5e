"""The estimate of a stage's remaining time."""

import pytest

from sweeps.scheduling.status import Status


def test_work_from_before_a_stage_does_not_count_as_its_speed():
    status = Status()
    status.begin("searching")
    status.advance(0.5)  # the baseline, or an earlier command
    status.since -= 100
    assert status.seconds_left() is None
    status.advance(0.6)
    assert status.seconds_left() == pytest.approx(400, rel=0.1)
