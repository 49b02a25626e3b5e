import numpy as np
import pytest

from trainables import SettingError
from trainables.tasks.reconstruct.frames import read_frames


def shapes(tmp_path, x, y, trajectories=None):
    np.savez(tmp_path / "f.npz", X=np.ones(x), Y=np.ones(y))
    return [tuple(array.shape) for array in read_frames(tmp_path / "f.npz", "X", "Y", trajectories)]


@pytest.mark.parametrize(
    ("x", "y", "trajectories", "expected"),
    [
        ((9, 4, 2), (9, 8, 8, 1), None, [(1, 9, 4, 2), (1, 9, 8, 8, 1)]),
        ((9, 4, 2), (9, 4, 1), None, [(1, 9, 4, 2), (1, 9, 4, 1)]),
        ((9, 4, 2), (9,), None, [(1, 9, 4, 2), (1, 9, 1)]),
        ((9, 4, 4, 2), (9, 8, 8, 1), None, [(1, 9, 4, 4, 2), (1, 9, 8, 8, 1)]),
        ((5, 9, 4, 2), (5, 9, 16, 1), None, [(5, 9, 4, 2), (5, 9, 16, 1)]),
        ((5, 9, 4, 2), (5, 9), None, [(5, 9, 4, 2), (5, 9, 1)]),
        ((5, 9, 4, 2), (5, 9, 4, 1), True, [(5, 9, 4, 2), (5, 9, 4, 1)]),
        ((5, 9, 4, 2), (5, 9, 4, 1), False, [(1, 5, 9, 4, 2), (1, 5, 9, 4, 1)]),
    ],
)
def test_every_layout_gets_trajectory_time_and_variable_axes(tmp_path, x, y, trajectories, expected):
    assert shapes(tmp_path, x, y, trajectories) == expected


@pytest.mark.parametrize(
    ("x", "y", "trajectories", "message"),
    [
        ((5, 9, 4, 2), (5, 9, 4, 1), None, "task.trajectories=true or false"),
        ((9, 8, 8, 2), (9, 8, 8, 8, 1), None, "task.trajectories=true or false"),
        ((9, 4, 2), (8, 16, 1), None, "same time"),
        ((5, 9, 4, 2), (5, 8, 16, 1), True, "same trajectories and time"),
        ((9,), (9,), None, "end with variables"),
    ],
)
def test_unclear_or_mismatched_shapes_are_refused(tmp_path, x, y, trajectories, message):
    with pytest.raises(SettingError, match=message):
        shapes(tmp_path, x, y, trajectories)
