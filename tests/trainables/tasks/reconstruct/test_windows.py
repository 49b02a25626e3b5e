from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainables import SettingError
from trainables.tasks.reconstruct.windows import Windows, split_by_time, split_by_trajectory


def numbered(trajectories, frames):
    """X holds 100 * trajectory + frame, and Y its negative."""
    x = (100.0 * torch.arange(trajectories)[:, None] + torch.arange(frames))[..., None]
    return x, -x


def frames_in(windows):
    return {int(number) for index in range(len(windows)) for number in windows[index][0]}


def test_windows_advance_by_window_minus_overlap_and_the_last_is_flush_with_the_end():
    windows = Windows(*numbered(1, 11), window=4, overlap=1)
    assert [int(windows[index][0][0]) for index in range(len(windows))] == [0, 3, 6, 7]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.data())
def test_windows_stay_in_one_trajectory_and_every_frame_weighs_one(data):
    frames = data.draw(st.integers(1, 20))
    window = data.draw(st.integers(1, frames))
    windows, totals = Windows(*numbered(2, frames), window, data.draw(st.integers(0, window - 1))), Counter()
    for index in range(len(windows)):
        x, weights, y = windows[index]
        assert torch.equal(x[:, 0], x[0] + torch.arange(window)) and torch.equal(y, -x)
        totals.update(dict(zip(x[:, 0].tolist(), weights.tolist(), strict=True)))
    assert list(totals.values()) == pytest.approx([1] * 2 * frames)


def test_a_time_split_shares_no_frame_however_much_windows_overlap():
    rows = split_by_time(*numbered(1, 40), window=4, overlap=3, val=0.25, test=0.25)
    expected = [set(range(20)), set(range(20, 30)), set(range(30, 40))]
    assert [frames_in(part) for part in (rows.dataset, rows.val, rows.test)] == expected


def test_the_last_trajectories_test_and_the_others_are_groups():
    rows = split_by_trajectory(*numbered(10, 6), window=3, overlap=0, val=0.1, test=0.2)
    assert {number // 100 for number in frames_in(rows.test)} == {8, 9}
    assert list(rows.groups) == [int(rows.dataset[index][0][0]) // 100 for index in range(16)]


@pytest.mark.parametrize(
    ("split", "size", "message"),
    [
        (split_by_time, (1, 30), "validation part, which has 3 of the 30 frames"),
        (split_by_trajectory, (10, 4), "at most 4"),
        (split_by_trajectory, (2, 30), "task.split=time"),
    ],
)
def test_too_little_data_is_refused(split, size, message):
    with pytest.raises(SettingError, match=message):
        split(*numbered(*size), window=5, overlap=0, val=0.1, test=0.2)
