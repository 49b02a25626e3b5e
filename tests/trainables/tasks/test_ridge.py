import torch

from trainables.tasks.ridge import fit_ridge


def test_ridge_recovers_a_linear_map_in_the_targets_shape():
    x = torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
    y = torch.stack([2 * x + 1, -x], dim=1)
    # The smallest penalty still shrinks the slopes a little.
    torch.testing.assert_close(fit_ridge(x[:50], y[:50])(x[50:]).float(), y[50:], rtol=0, atol=1e-3)


def test_ridge_is_left_out_when_its_coefficients_would_be_huge():
    assert fit_ridge(torch.zeros(4, 256, 256), torch.zeros(4, 256, 256)) is None
