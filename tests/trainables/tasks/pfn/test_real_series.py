from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from trainables import SettingError, fit
from trainables.tasks.pfn import Pfn

TINY = Pfn(
    history=8,
    horizon=4,
    infill=1,
    context=3,
    held_out=2,
    width=8,
    conv_layers=1,
    val_examples=4,
    prior="calendar",
    context_channel=False,
)
TABLE = pd.DataFrame({"a": np.sin(np.arange(80.0)), "b": 1000 + np.arange(80.0) ** 1.5})


@pytest.fixture
def task(tmp_path):
    TABLE.to_csv(tmp_path / "s.csv", index=False)
    return replace(TINY, series=tmp_path / "s.csv", series_windows=2)


@pytest.mark.parametrize("settings", [{}, {"related_columns": True}, {"context_channel": True, "series_period": 6}])
def test_the_next_points_are_those_that_were_scored_on_the_last_window(task, settings):
    task = replace(task, **settings)
    model, windows = task.model({}).eval(), task.real_windows()
    example = windows[-1]
    with torch.no_grad():
        scored = model(example["context"][None], example["held_out"][None, :, :8])[0, 0] + windows.levels[1].item()
        found = task.forecast(model, TABLE[:-4], {})
    np.testing.assert_allclose(found["b"], scored, rtol=1e-5)
    assert (found["b_q10"] < found["b_q50"]).all() and (found["b_q50"] < found["b_q90"]).all()
    with pytest.raises(SettingError, match="have 20 points"):
        task.forecast(model, TABLE[:20], {})


@pytest.mark.filterwarnings("ignore:.*misses")
def test_no_scored_horizon_holds_a_gap(task):
    TABLE.assign(a=TABLE.a.mask(TABLE.index % 6 == 0, -200)).to_csv(task.series, index=False)
    with pytest.raises(SettingError, match=r"task\.gaps=\[-200\]"):
        task.real_windows()
    cases = replace(task, gaps=(-200,), series_windows=9).real_windows().cases
    assert {origin % 6 for column, origin in cases if column == 0} == {1, 2}
    with pytest.raises(SettingError, match="no 6 points in a row without a gap"):
        replace(task, gaps=(-200,), horizon=6).real_windows()


def test_related_columns_give_the_context_and_end_before_the_forecast(task):
    context = replace(task, related_columns=True).real_windows()[1]["context"]  # of a, from row 76 on
    centred = TABLE - TABLE.median()
    np.testing.assert_allclose(context, [centred.a[52:64], centred.b[60:72], centred.a[60:72]], rtol=1e-6)


def test_each_real_set_is_scored_under_its_name(task, tmp_path):
    TABLE[["b"]].to_csv(tmp_path / "other.csv", index=False)
    metrics = fit(replace(task, more_series=(tmp_path / "other.csv",)), {"steps": 1}).metrics
    alone = fit(replace(task, series_columns=("b",)), {"steps": 1}).metrics
    assert metrics["other/mse"] == alone["series/mse"] != metrics["series/mse"]


def test_a_range_changes_what_the_prior_draws():
    task = replace(TINY, prior="steps", prior_ranges={"period": (10, 13)})
    assert set(task.sample(200, torch.Generator().manual_seed(0))["period"].tolist()) == {1, 10, 11, 12, 13}
    narrow = replace(TINY, prior_ranges={"slope": (0.001, 0.002), "noise": (0.0, 0.1)})
    scaled = narrow.sample(200, torch.Generator().manual_seed(0))["parameters"]
    assert scaled.min() > -1e-4 and scaled.max() < 1 + 1e-4
    for ranges, message in (({"nois": (0, 1)}, "Did you mean 'noise'"), ({"shape": (0, 1)}, "0 < low < high")):
        with pytest.raises(SettingError, match=message):
            replace(TINY, prior_ranges=ranges)


def test_identification_can_cover_the_held_out_series():
    task = replace(TINY, identify_held_out=True)
    model, batch = task.model({}), task.sample(2, torch.Generator().manual_seed(0))
    batch["parameters"][:, 3:] += 100
    assert task.loss(model, batch)["identification"].item() == pytest.approx(100**2 * 2 / 5, rel=0.05)
