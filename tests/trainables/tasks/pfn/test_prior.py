import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainables.tasks.pfn.prior import RANGES, draw_parameters, draw_waves, sample_prior, signal


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def test_the_signal_equals_the_formula_worked_point_by_point():
    drawn, waves, points = draw_parameters(2, 3, seeded()), draw_waves(2, seeded(1)), 40
    one = {name: float(value[1, 2]) for name, value in drawn.items()}
    span = math.ceil(points / one["resolution"])
    expected = []
    for point in range(points):
        t = span * point / (points - 1)
        value = (1 + one["slope"] * (t - one["slope_offset"] * span)) * one["base"] ** (t - one["base_offset"] * span)
        month = 365 / 12
        calendar = {"year": (t // month, 12), "month": (int(t % month), month), "week": (int(t), 7)}
        for (name, (u, period)), (sines, cosines) in zip(calendar.items(), waves[1].tolist(), strict=True):
            angles = [2 * math.pi * h * u / period for h in range(1, 12)]
            wave = sum(c * math.sin(a) + d * math.cos(a) for c, d, a in zip(sines, cosines, angles, strict=True))
            value *= 1 + one[name] * wave
        expected.append(value)
    # The prior is in float32, and the sines' arguments reach 70.
    torch.testing.assert_close(signal(drawn, waves, points)[1, 2], torch.tensor(expected), rtol=1e-3, atol=1e-3)


def test_noise_is_weibull_with_median_one():
    generator = seeded()
    drawn, waves = draw_parameters(200, 4, generator), draw_waves(200, generator)
    noisy, _ = sample_prior(200, 4, 100, seeded())
    weibull = 1 + (noisy / signal(drawn, waves, 100) - 1) / drawn["noise"][..., None]
    survival = 0.5 ** (weibull.clamp_min(0) ** drawn["shape"][..., None])  # uniform, if the claim holds
    levels = torch.tensor([0.1, 0.5, 0.9])
    torch.testing.assert_close(survival.nanquantile(levels), levels, rtol=0, atol=0.01)


def test_an_example_shares_its_noise_band_resolution_and_direction_of_growth():
    drawn = draw_parameters(4000, 6, seeded())
    bands = [(drawn["noise"] >= low) & (drawn["noise"] <= high) for low, high in ((0, 0.1), (0.2, 0.4), (0.6, 0.8))]
    assert [float(band.all(1).float().mean()) for band in bands] == pytest.approx([0.6, 0.3, 0.1], abs=0.025)
    assert (drawn["resolution"] == drawn["resolution"][:, :1]).all()
    assert drawn["resolution"].median() < 0.4
    growth = torch.cat([drawn["slope"], drawn["base"] - 1], dim=1)
    assert ((growth >= 0).all(1) | (growth <= 0).all(1)).all()


def test_waves_have_unit_norm_and_four_to_eleven_harmonics():
    waves = draw_waves(300, seeded())
    torch.testing.assert_close(waves.square().sum((2, 3)), torch.ones(300, 3))
    assert set((waves[:, 0, 0] != 0).sum(-1).tolist()) == set(range(4, 12))


@settings(derandomize=True, deadline=None, max_examples=25)
@given(seed=st.integers(0, 2**31), series=st.integers(1, 16), points=st.integers(5, 240))
def test_draws_are_finite_in_range_and_decided_by_the_generator(seed, series, points):
    values, parameters = sample_prior(4, series, points, seeded(seed))
    assert values.shape == (4, series, points) and parameters.shape == (4, series, len(RANGES))
    assert values.isfinite().all()
    assert parameters.min() >= -1e-4 and parameters.max() <= 1 + 1e-4  # float32 rounds `base`, which is near 1
    assert torch.equal(values, sample_prior(4, series, points, seeded(seed))[0])
