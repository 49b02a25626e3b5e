import math

import numpy as np
import pandas as pd
import pytest
import torch

from trainables.tasks.pfn import Pfn
from trainables.tasks.pfn.metrics import seasonal_naive
from trainables.tasks.pfn.series import find_period
from trainables.tasks.pfn.step_prior import autoregressive, sample_step_prior


def test_the_autoregressive_term_equals_its_recursion():
    shocks, decay = torch.randn(1, 1, 30, generator=torch.Generator().manual_seed(0)), math.exp(-1 / 20)
    expected = [float(shocks[0, 0, 0])]
    for shock in shocks[0, 0, 1:].tolist():
        expected.append(decay * expected[-1] + math.sqrt(1 - decay**2) * shock)
    assert autoregressive(shocks, torch.tensor([[[20.0]]])).flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_the_series_of_an_example_share_a_season_unless_it_has_none():
    values, parameters, periods = sample_step_prior(600, 2, 96, torch.Generator().manual_seed(0))
    changes = torch.nn.functional.normalize(values.diff(dim=-1), dim=-1)
    alike = (changes[:, 0] * changes[:, 1]).sum(-1)
    assert alike[periods == 7].mean() > 0.4 and abs(alike[periods == 1].mean()) < 0.05
    assert 0.1 < (periods == 1).float().mean() < 0.2 and 0 <= parameters.min() <= parameters.max() <= 1


def test_seasonal_naive_repeats_the_last_season_or_else_the_last_value():
    history = torch.arange(5.0).expand(3, 1, 5)
    assert seasonal_naive(history, torch.tensor([3, 1, 9]), 4)[:, 0].tolist() == [[2, 3, 4, 2], [4] * 4, [4] * 4]


@pytest.mark.parametrize("period", [1, 5, 7, 12, 24, 48, 52])
def test_the_period_is_found_under_drift_and_noise(period):
    chance = np.random.default_rng(period)
    angles = 2 * np.pi * np.arange(2000) / period
    values = np.sin(angles) + 0.5 * np.cos(2 * angles) + 0.1 * chance.normal(size=(2, 2000)).cumsum(1)
    assert find_period(torch.tensor(values + 0.3 * chance.normal(size=(2, 2000))), 72) == period


def test_context_windows_are_in_phase_with_the_forecast(tmp_path):
    pd.DataFrame({"sales": np.arange(900) % 7 + 0.5}).to_csv(tmp_path / "daily.csv", index=False)
    task = Pfn(history=72, horizon=24, context_channel=True, series=tmp_path / "daily.csv")
    batch = torch.utils.data.default_collate([task.real_windows()[3]])
    assert torch.equal(batch["context"], batch["held_out"].expand(-1, 4, -1))
    with torch.no_grad():
        assert task.score(*task.predict(task.model({}), batch))["mse_seasonal_naive"] == 0
