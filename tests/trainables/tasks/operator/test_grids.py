import pytest
import torch

from trainables.tasks.operator.grids import axis, grid_points, interpolate, resample

LIKE = torch.zeros((), dtype=torch.float64)


@pytest.mark.parametrize(
    ("placement", "expected"),
    [("left", [0, 1 / 4, 2 / 4, 3 / 4]), ("centres", [1 / 8, 3 / 8, 5 / 8, 7 / 8]), ("ends", [0, 1 / 3, 2 / 3, 1])],
)
def test_each_placement_has_its_coordinates(placement, expected):
    assert axis(4, placement, LIKE).tolist() == pytest.approx(expected)


def test_interpolation_is_a_softmax_over_squared_distances():
    generator = torch.Generator().manual_seed(0)
    field = torch.randn(2, 8, 8, 3, generator=generator, dtype=torch.float64)
    points = torch.rand(5, 2, generator=generator, dtype=torch.float64)
    weights = (-1.5 * 8**2 * torch.cdist(points, grid_points((8, 8), "left", LIKE)) ** 2).softmax(dim=1)
    torch.testing.assert_close(interpolate(field, points, "left", 1.5), weights @ field.flatten(1, 2))


@pytest.mark.parametrize("shape", [(4, 5), (13, 20)])
@pytest.mark.parametrize(("placement", "corners"), [("centres", False), ("ends", True)])
def test_resampling_agrees_with_torchs_bilinear_resize(shape, placement, corners):
    field = torch.randn(2, 6, 9, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    expected = torch.nn.functional.interpolate(field.movedim(-1, 1), shape, mode="bilinear", align_corners=corners)
    torch.testing.assert_close(resample(field, shape, placement), expected.movedim(1, -1))


def test_halving_a_left_placed_grid_takes_every_second_point():
    field = torch.arange(64.0).reshape(1, 8, 8, 1)
    assert torch.equal(resample(field, (4, 4), "left"), field[:, ::2, ::2])
