import numpy as np
import pytest

from trainables import SettingError
from trainables.tasks.operator.fields import read_pairs, solve_darcy


def read(tmp_path, x, y, channels_first=False):
    np.savez(tmp_path / "f.npz", x=x, y=y)
    return read_pairs(tmp_path / "f.npz", "task.path", "x", "y", channels_first)


def test_channels_end_up_last(tmp_path):
    stored = np.arange(2 * 3 * 4 * 5.0).reshape(2, 3, 4, 5)
    x, y = read(tmp_path, stored, np.ones((2, 8, 10)), channels_first=True)
    assert np.array_equal(x.numpy(), stored.transpose(0, 2, 3, 1))
    assert y.shape == (2, 8, 10, 1)


@pytest.mark.parametrize(
    ("x", "y", "channels_first", "message"),
    [
        ((5, 8), (5, 8, 8), False, r"shape \(5, 8\)\. It must be \(examples, height, width\)"),
        ((5, 8, 8), (4, 8, 8), False, "5 examples in 'x' and 4 in 'y'"),
        ((5, 1, 8, 8), (5, 8, 8), False, "channels_first=true"),
        ((5, 6, 16, 16), (5, 16, 16), False, "channels_first=true"),
        ((5, 16, 16, 6), (5, 16, 16), True, "channels_first=false"),
        ((5, 8, 8), (5, 8, 8), True, "no effect"),
    ],
)
def test_wrong_shapes_are_refused(tmp_path, x, y, channels_first, message):
    with pytest.raises(SettingError, match=message):
        read(tmp_path, np.ones(x), np.ones(y), channels_first)


def test_an_all_zero_target_is_refused(tmp_path):
    with pytest.raises(SettingError, match="zero everywhere"):
        read(tmp_path, np.ones((5, 8, 8)), np.zeros((5, 8, 8)))


def test_the_solver_finds_the_known_peak_of_poissons_problem():
    # 0.07367 is the series solution at the centre. The scheme's error is of the order of 1 / 32^2.
    assert solve_darcy(np.ones((33, 33)))[16, 16] == pytest.approx(0.07367, rel=1e-3)


def test_the_flux_out_of_each_point_equals_its_source():
    a = np.random.default_rng(0).uniform(1, 10, (9, 9))
    u = solve_darcy(a)
    flux = sum((a + np.roll(a, step, axis)) / 2 * (u - np.roll(u, step, axis)) for step in (-1, 1) for axis in (0, 1))
    np.testing.assert_allclose(flux[1:-1, 1:-1], 1 / 64)
