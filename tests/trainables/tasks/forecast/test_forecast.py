import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch

from tests.levels import each_level
from trainables import SettingError, check_task, fit
from trainables.tasks.forecast import Forecast, Vit
from trainables.tasks.forecast.devices import split_layers, traffic

TINY = Forecast(context=16, horizon=4, patch=4, width=20, heads=2, devices=2, blocks=1, val_windows=16)
TINY_VIT = Vit(width=16, heads=2, devices=2, blocks=1)


@pytest.fixture
def ramp(tmp_path):
    path = tmp_path / "ramp.csv"
    pd.DataFrame({"load": np.arange(100.0), "flat": 3.0}).to_csv(path, index=False)
    return dataclasses.replace(TINY, path=path, columns=("load",), val_windows=None)


def in_points(values):
    """Undo the z-scoring of a ramp whose first 60 points train."""
    return (values * np.arange(60).std() + 29.5).round().tolist()


@pytest.mark.parametrize("message_loss", [0, 0.1])
def test_both_tasks_keep_the_contract(ramp, message_loss):
    check_task(dataclasses.replace(ramp, message_loss=message_loss))
    check_task(dataclasses.replace(TINY_VIT, message_loss=message_loss, repeats=1), {"val_batch_size": 512})


def test_each_part_forecasts_only_its_own_points_and_all_of_them(ramp):
    parts = ramp.parts()
    assert in_points(parts["train"][0][0]) == list(range(20))
    horizons = {name: [in_points(part[index][0][16:]) for index in (0, -1)] for name, part in parts.items()}
    assert horizons["train"][1] == [56, 57, 58, 59]
    assert horizons["val"] == [[60, 61, 62, 63], [76, 77, 78, 79]]
    assert horizons["test"] == [[80, 81, 82, 83], [96, 97, 98, 99]]


def test_every_token_is_scored_on_the_horizon_after_its_patch_if_that_lies_in_the_part(ramp):
    model = ramp.model({}).eval()
    batch = ramp.parts()["val"][4:5]  # its last 8 points are validation points, so two tokens count
    values = batch[0]
    with torch.no_grad():
        forecasts, terms = model.every_token(values[:, :16], 0), ramp.loss(model, batch)
    errors = [(forecasts[0, 2] - values[0, 12:16]).square().mean(), (forecasts[0, 3] - values[0, 16:]).square().mean()]
    assert terms["mse"].weight == 2
    torch.testing.assert_close(terms["mse"].total, sum(errors))
    torch.testing.assert_close(terms["mse_last"].value, errors[1])


def test_tokens_do_not_attend_to_later_patches_and_blanked_points_are_unseen():
    torch.manual_seed(0)
    model, history = TINY.model({}), torch.randn(1, 16)
    # Reversing the last patch keeps the window's mean and spread.
    before, after = (
        model.every_token(x, 0) for x in (history, torch.cat([history[:, :12], history[:, 12:].flip(1)], 1))
    )
    torch.testing.assert_close(after[:, :3], before[:, :3])
    assert not torch.allclose(after[:, 3], before[:, 3], atol=1e-3)
    blank, changed = torch.tensor([3]), history + 100 * (torch.arange(16) < 3)
    assert torch.equal(model.every_token(history, 0, blank), model.every_token(changed, 0, blank))


def test_forecasts_follow_the_units_of_the_history_even_if_it_is_flat():
    torch.manual_seed(0)
    model, history = TINY.model({}).double(), torch.randn(2, 16).double()
    torch.testing.assert_close(model(1e-6 * history + 1e-5) * 1e6 - 10, model(history))
    for level in (0.0, 5.0):
        assert model.float()(torch.full((1, 16), level))[0].tolist() == pytest.approx([level] * 4, abs=1e-4)


def test_message_loss_stays_on_at_evaluation_and_repeats_average_it(ramp):
    def spread(repeats):
        task = dataclasses.replace(ramp, message_loss=0.3, repeats=repeats)
        torch.manual_seed(0)
        model, (values, first) = task.model({}).eval(), task.parts()["val"][:1]
        with torch.no_grad():
            return float(task.token_errors(model, (values.expand(400, -1), first), 0.3)[:, -1].std())

    assert spread(1) / spread(16) == pytest.approx(4, rel=0.2)


def test_pruning_leaves_each_device_its_share_of_links_and_the_traffic_of_the_control(ramp):
    pruning = {"structure": "groups", "schedule": "linear", "rate": 0.4, "sparsity": 0.8}
    levels = [level.fitted for level in each_level(ramp, {"steps": 2}, pruning)]
    assert [level.metrics["val/traffic"] for level in levels] == [140, 84, 28]  # five layers of 20 inputs, one of 40
    for layer in split_layers(levels[-1].model).values():
        assert layer.broadcast().view(2, -1).sum(1).tolist() == [layer.linear.in_features // 10] * 2
        assert layer.linear.weight[~layer.remote()].all()
    assert traffic(dataclasses.replace(ramp, control_sparsity=0.8).model({})) == 28


@pytest.mark.timeout(60)
def test_channels_are_removed_on_one_device_and_refused_on_several(ramp):
    pruning = {"structure": "channels", "schedule": "oneshot", "sparsity": 0.5}
    with pytest.warns(UserWarning, match="Norms now average over fewer channels"):
        _, last = each_level(dataclasses.replace(ramp, devices=1), {"steps": 1}, pruning)
    assert last.fitted.model.trunk.blocks[0].up.linear.out_features == 20
    assert last.figures["sparsity"] == 0.5
    with pytest.raises(SettingError, match="No channel can be removed"):
        list(each_level(ramp, {"steps": 1}, pruning))


def test_the_report_holds_baselines_and_the_robustness_curve(ramp):
    result = fit(ramp, {"steps": 2}, objective={"metric": "val/mse_last"})
    with torch.no_grad():
        report = ramp.report(result.model, result.data)
    errors = report["baselines"].set_index(["set", "forecast"])["mse_last"]
    assert errors["test", "last value"] == pytest.approx((1 + 4 + 9 + 16) / 4 / np.arange(60).var(), rel=1e-4)
    assert errors["test", "ridge"] < 1e-6
    assert errors["val", "model"] == pytest.approx(result.score, rel=1e-5)
    curve = report["robustness"]
    assert curve["message loss"].tolist() == pytest.approx(np.linspace(0, 0.1, 11))
    assert curve["val/mse_last"][0] == errors["val", "model"] != curve["val/mse_last"][10]


def test_a_short_training_halves_the_last_values_error_on_synthetic_series():
    task = dataclasses.replace(TINY, context=48, horizon=12, patch=12, val_windows=128)
    result = fit(task, {"steps": 60, "lr": 5e-3}, objective={"metric": "val/mse_last"})
    values, _ = task.parts()["val"][:]
    assert result.score < 0.5 * (values[:, 48:] - values[:, 47:48]).square().mean()


def test_the_vision_transformer_learns_digits():
    assert fit(TINY_VIT, {"epochs": 5, "lr": 1e-2, "val_batch_size": 512}).metrics["val/accuracy"] > 0.8


def test_the_model_exports_with_any_batch_size():
    model, history = TINY.model({}).eval(), torch.randn(5, 16)
    exported = torch.export.export(model, (history[:3],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.testing.assert_close(exported.module()(history), model(history))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": 4}, "multiple of task.devices=8"),
        ({"width": 100}, "multiple of task.heads=8"),
        ({"context": 500}, "whole patches"),
        ({"devices": 1, "message_loss": 0.1}, "no effect"),
        ({"message_loss": 1.0}, "task.message_loss=1.0 is refused: input should be less than 1"),
        ({"columns": ("OT",)}, "needs task.path"),
        ({"val_fraction": 0.5, "test_fraction": 0.5}, "sum below 1"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        Forecast(**settings)


def test_data_that_does_not_fit_is_refused(ramp):
    with pytest.raises(SettingError, match="The val part has 20 of the series' 100 points, and one window needs 24"):
        dataclasses.replace(ramp, horizon=24).data()
    with pytest.raises(SettingError, match=r"constant over the training part in \['flat'\]"):
        dataclasses.replace(ramp, columns=()).data()
    with pytest.raises(SettingError, match="does not divide images of 8x8"):
        fit(dataclasses.replace(TINY_VIT, patch=3))
