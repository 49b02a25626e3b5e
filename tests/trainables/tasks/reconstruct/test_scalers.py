import numpy as np
import pytest
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, PowerTransformer, StandardScaler

from trainables.tasks.reconstruct.scalers import Scaler, fit_scaler

REFERENCES = {
    "standard": StandardScaler,
    "minmax": MinMaxScaler,
    "power": lambda: make_pipeline(StandardScaler(), PowerTransformer()),
}


def skewed():
    """Three variables in very different units: (frames, points, variables)."""
    random = np.random.default_rng(0)
    return torch.from_numpy(random.gamma([4, 6, 9], size=(50, 8, 3)) * [1e-4, -1, 1e3] + [0, 0, 1e4])


@pytest.mark.parametrize("kind", REFERENCES)
def test_each_variable_is_scaled_as_scikit_learn_scales_it(kind):
    values = skewed()
    expected = REFERENCES[kind]().fit_transform(values.reshape(-1, 3).numpy())
    # The scaler's constants are float32.
    np.testing.assert_allclose(Scaler(fit_scaler(values, kind))(values).reshape(-1, 3), expected, atol=1e-4)


@pytest.mark.parametrize("kind", REFERENCES)
def test_scaling_is_undone_even_far_outside_the_training_range(kind):
    values = torch.cat([skewed(), skewed()[..., :1].mul(1e4).exp(), torch.full((50, 8, 1), 0.1)], dim=-1)
    scaler = Scaler(fit_scaler(values, kind)).double()
    outputs = torch.linspace(-50, 50, 101, dtype=torch.float64)[:, None].expand(-1, 5)
    torch.testing.assert_close(scaler.inverse(scaler(values)), values)
    torch.testing.assert_close(scaler(scaler.inverse(outputs)), outputs)
