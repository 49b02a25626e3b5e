from types import SimpleNamespace

import numpy as np
import pytest
import torch

from trainables.tasks.operator import Operator
from trainables.tasks.operator.model import SpectralMix


def build(**settings):
    torch.manual_seed(0)
    x, y = torch.randn(3, 10, 13, 2), torch.randn(3, 10, 13, 3)
    task = Operator(**settings)
    return task.model(task.prepare(SimpleNamespace(tensors=(x, y)))).double().eval(), x.double()


def test_spectral_mixing_matches_numpys_transform():
    torch.manual_seed(0)
    layer, field = SpectralMix(2, 3).double(), torch.randn(4, 8, 7, 2, dtype=torch.float64)
    weight = layer.weight.detach().numpy() @ [1, 1j]
    spectrum = np.fft.rfft2(field.numpy(), axes=(1, 2))
    mixed, rows = np.zeros_like(spectrum), [0, 1, 2, -3, -2, -1]
    mixed[:, rows, :3] = np.einsum("bhwi,hwio->bhwo", spectrum[:, rows, :3], weight)
    np.testing.assert_allclose(layer(field).detach(), np.fft.irfft2(mixed, (8, 7), axes=(1, 2)), atol=1e-12)


@pytest.mark.parametrize("chunk", [1, 7, 129])
def test_chunking_changes_nothing(chunk):
    (whole, x), (chunked, _) = build(), build(chunk=chunk)
    torch.testing.assert_close(chunked(x), whole(x), rtol=0, atol=1e-12)


def test_a_querys_answer_does_not_depend_on_the_other_queries():
    model, x = build()
    alone = model(x, torch.tensor([[3 / 10, 5 / 13]], dtype=torch.float64))
    torch.testing.assert_close(alone[:, 0], model(x)[:, 3, 5], rtol=0, atol=1e-12)


def test_a_finer_grid_gives_the_same_values_at_shared_points():
    model, x = build()
    fine = model(x.repeat_interleave(2, dim=1).repeat_interleave(2, dim=2))
    assert fine.shape == (3, 20, 26, 3)
    torch.testing.assert_close(fine[:, ::2, ::2], model(x), rtol=0, atol=1e-12)


@pytest.mark.parametrize("modes", [4, 8])
def test_every_parameter_is_real_and_gets_a_gradient(modes):
    model, x = build(modes=modes)
    model(x).square().sum().backward()
    assert all(not weight.is_complex() and weight.grad.any() for weight in model.parameters())
