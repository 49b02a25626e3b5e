import dataclasses
import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional

from trainables import Progress, SettingError, check_task, fit
from trainables.tasks.pfn import Pfn
from trainables.tasks.pfn.layers import Attention, SeparableConv
from trainables.tasks.pfn.model import bin_mean, bin_of, bin_quantile

PUBLISHED = {"prior": "calendar", "context_channel": False}
TINY = Pfn(width=8, conv_layers=2, context=2, held_out=2, val_examples=4, steps_per_epoch=2, **PUBLISHED)
IN_STEPS = dataclasses.replace(TINY, prior="steps", context_channel=True)


def built(task=TINY):
    torch.manual_seed(0)
    return task.model({}), task.sample(3, torch.Generator().manual_seed(0))


@pytest.fixture
def series(tmp_path):
    steps = np.arange(200.0)
    path = tmp_path / "load.csv"
    pd.DataFrame({"ramp": 1e10 + steps, "wave": np.sin(steps), "flat": 1.0}).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("task", [TINY, IN_STEPS])
def test_it_keeps_the_contract(series, task):
    check_task(dataclasses.replace(task, series=series, series_windows=2, mup_base_width=4))


def test_a_short_training_beats_both_baselines_on_the_prior():
    task = Pfn(width=16, conv_layers=3, context=1, history=12, horizon=4, infill=1, val_examples=256, **PUBLISHED)
    train = {"steps": 200, "val_steps": 200, "batch_size": 16, "val_batch_size": 64, "lr": 1e-2, "schedule": "cosine"}
    metrics = fit(task, train, objective={"metric": "val/mse"}).metrics
    assert metrics["val/mse"] < 0.95 * min(metrics["val/mse_history_mean"], metrics["val/mse_last_value"])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("task", [TINY, IN_STEPS])
def test_no_prompt_value_reaches_the_forecast(task, training):
    model, batch = built(task)
    model.train(training)
    seen = []
    model.head.register_forward_hook(lambda _module, _inputs, logits: seen.append(logits))
    _, asked, _ = task.positions(batch, training)
    task.loss(model, batch)
    task.loss(model, batch | {"held_out": batch["held_out"].scatter(-1, asked, 1e3)})
    assert torch.equal(*seen)


def test_training_asks_for_random_history_points_and_the_end_and_validation_for_the_horizon():
    task = Pfn(history=180, horizon=60, infill=15)
    batch = task.sample(2, torch.Generator().manual_seed(0))
    known, asked, origin = task.positions(batch, training=True)
    assert origin == 195 and asked[0, 0, 15:].tolist() == list(range(195, 240))
    assert sorted(known[0, 0].tolist() + asked[0, 0].tolist()) == list(range(240))
    assert set(asked[0, 0, :15].tolist()) != set(asked[0, 1, :15].tolist())
    assert task.positions(batch, training=False)[1][0, 0].tolist() == list(range(180, 240))


def test_the_validation_loss_scores_the_distribution_that_predict_averages():
    model, batch = built()
    seen = []
    model.eval().head.register_forward_hook(lambda _module, _inputs, logits: seen.append(logits))
    TINY.loss(model, batch)
    TINY.predict(model, batch)
    torch.testing.assert_close(*seen)


def test_a_prompt_attends_to_the_context_and_not_to_other_prompts():
    model, _ = built()
    prompts, summaries = torch.randn(1, 2, 5, 8), torch.randn(1, 2, 3, 8)
    alone = model.answer(prompts[:, :1, :1], summaries)
    torch.testing.assert_close(model.answer(prompts, summaries)[:, :1, :1], alone)
    assert not torch.allclose(model.answer(prompts[:, :1, :1], summaries.flip(-1)), alone)


def test_embedding_only_the_asked_points_equals_picking_them_from_all():
    embedder = built()[0].embedder
    points = torch.randn(2, 10, embedder.lift.in_features)
    asked = torch.tensor([[7, 0, 3], [9, 8, 1]])
    torch.testing.assert_close(embedder(points, asked), embedder(points).take_along_dim(asked[..., None], dim=1))


@pytest.mark.parametrize("context_channel", [False, True])
def test_a_series_that_is_not_summarised_counts_only_in_the_mean(context_channel):
    task = dataclasses.replace(TINY, summarised=1, context_channel=context_channel, identify_held_out=True)
    model, batch = built(task)
    terms = task.loss(model, batch)
    for series, matters in ((0, context_channel), (-1, True)):
        context = batch["context"].clone()
        context[:, series] = context[:, series].flip(-1)
        assert (task.loss(model, batch | {"context": context})["forecast"] != terms["forecast"]) == matters


def test_forecasts_follow_the_units_of_the_history_even_if_it_is_flat():
    model, batch = built()
    context, history = batch["context"], batch["held_out"][..., : TINY.history]
    # Rescaling rounds in float32.
    expected = 50 * model(context, history) + 7
    torch.testing.assert_close(model(3 * context, 50 * history + 7), expected, rtol=1e-3, atol=1e-2)
    assert model(context, torch.full_like(history, 5.0)).flatten().tolist() == pytest.approx([5.0] * 48, abs=1e-4)


@pytest.mark.parametrize("detach", [True, False])
def test_a_detached_head_keeps_cross_entropy_from_the_trunk(detach):
    task = dataclasses.replace(TINY, detach_head=detach)
    model, batch = built(task)
    task.loss(model, batch)["forecast"].backward()
    assert model.head.out.weight.grad is not None
    assert (model.embedder.lift.weight.grad is None) == detach


@pytest.mark.parametrize(("epoch", "decay"), [(0, 0.9), (1, 0.925), (4, 1.0), (9, 1.0)])
def test_the_target_trails_with_a_decay_that_rises_to_one(epoch, decay):
    task = dataclasses.replace(TINY, ema_decay=0.9, ema_warmup_epochs=4)
    model, batch = built(task)
    with torch.no_grad():
        model.target.lift.weight.zero_()
        model.embedder.lift.weight.fill_(1)
    task.after_update(model, Progress(1, 100, epoch))
    torch.testing.assert_close(model.target.lift.weight, torch.full((8, 3), 1 - decay))
    assert float(task.loss(model, batch)["ema_decay"].value) == pytest.approx(decay)


def test_mean_and_quantiles_come_from_the_bins():
    assert bin_of(torch.tensor([-9.0, -3.45, 0.01, 3.49, 9.0])).tolist() == [0, 0, 50, 99, 99]
    logits = torch.full((100,), -math.inf)
    logits[50], logits[60] = math.log(3), 0  # 3/4 on [0, 0.07] and 1/4 on [0.7, 0.77]
    assert float(bin_mean(logits)) == pytest.approx(0.75 * 0.035 + 0.25 * 0.735, abs=1e-6)
    assert float(bin_quantile(logits, 0.25)) == pytest.approx(0.07 / 3, abs=1e-6)
    assert float(bin_quantile(logits, 0.875)) == pytest.approx(0.735, abs=1e-6)


def test_scores_match_a_case_worked_by_hand():
    targets = {"future": [[3.0, 7.0]], "centre": [[1.0]], "spread": [[2.0]], "last": [[3.0]]}  # scaled: 1, 3; last 1
    scores = TINY.score(torch.tensor([[5.0, 13.0]]), {key: torch.tensor(value) for key, value in targets.items()})
    assert scores == {"mse": 5, "mae": 2, "rrmse": 2, "mse_history_mean": 5, "mse_last_value": 2}


def test_only_the_cap_keeps_futures_within_the_bins():
    def largest(cap):
        values = Pfn(cap_future=cap, **PUBLISHED).sample(64, torch.Generator().manual_seed(0))["held_out"]
        history = values[..., :24]
        return float(((values[..., 24:] - history.mean(-1, True)) / (2 * history.std(-1, keepdim=True))).abs().max())

    assert largest(True) == pytest.approx(3.5, abs=1e-3)
    assert largest(False) > 5


@pytest.mark.parametrize("dilation", [1, 4, 32])
def test_the_convolution_over_rows_equals_a_dilated_one(dilation):
    torch.manual_seed(0)
    layer, tokens = SeparableConv(3, dilation), torch.randn(2, 10, 3)
    weight, bias = layer.depthwise.weight[..., 0], layer.depthwise.bias
    mixed = functional.conv1d(tokens.mT, weight, bias, padding=dilation, dilation=dilation, groups=3).mT
    torch.testing.assert_close(layer(tokens), tokens + layer.pointwise(mixed.relu()))


def test_real_windows_hold_only_the_past_and_skip_flat_histories(series):
    windows = dataclasses.replace(TINY, series=series, series_windows=3, series_stride=8).real_windows()
    assert [windows.columns[column] for column, _ in windows.cases] == ["ramp"] * 3 + ["wave"] * 3
    first, last = ({key: value + 99.5 for key, value in windows[index].items()} for index in (0, 2))
    assert first["context"].tolist() == [list(range(32)), list(range(8, 40))]
    assert first["held_out"].tolist() == [list(range(16, 48))]  # forecasts 40 to 47
    assert last["held_out"].tolist() == [list(range(168, 200))]


def test_a_real_series_is_scored_beside_the_baselines(series):
    task = dataclasses.replace(TINY, series=series, series_columns=("ramp",))
    result = fit(task, {"epochs": 1}, objective={"metric": "val/mse"})
    # 24 steps of a ramp have variance 50, so the unit is sqrt(200). The last value misses by 1 to 8.
    assert result.metrics["series/mse_last_value"] == pytest.approx(25.5 / 200)
    assert result.metrics["series/mse_history_mean"] == pytest.approx((16**2 + 5.25) / 200)
    with torch.no_grad():
        table = task.report(result.model, result.data)["forecast errors"].set_index(["data", "forecast"])
    assert table.loc[("load.csv (zero-shot)", "model"), "mse"] == pytest.approx(result.metrics["series/mse"])
    assert table.loc[("prior (synthetic)", "model"), "mse"] == pytest.approx(result.score)


def test_mup_divides_attention_logits_by_the_head_size():
    torch.manual_seed(0)
    attention, tokens = Attention(16, 1, mup=True), torch.randn(1, 5, 16)
    queries, keys, values = (tokens @ attention.heads.in_proj_weight.T).chunk(3, dim=-1)
    expected = attention.heads.out_proj((queries @ keys.mT / 16).softmax(-1) @ values)
    torch.testing.assert_close(attention(tokens, tokens), expected)


def test_activations_stay_level_over_widths_with_mup_and_grow_without():
    def size(width, base_width):
        task = dataclasses.replace(TINY, conv_layers=4, width=width, mup_base_width=base_width)
        result, seen = fit(task, {"steps": 5, "val_steps": 5, "batch_size": 8, "lr": 1e-2}), []
        result.model.embedder.block.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
        task.predict(result.model, next(result.data["val"].batches(4)))
        return float(seen[0].detach().square().mean().sqrt())

    assert 2 / 3 < size(256, 64) / size(64, 64) < 1.5
    assert size(256, None) / size(64, None) > 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 30, "heads": 4}, "multiple of task.heads"),
        ({"infill": 8}, "below task.horizon=8"),
        ({"context": 0}, "task.context=0"),
        ({"summarised": 5}, "at most task.context=4"),
        ({"ema_decay": 1.1}, "task.ema_decay=1.1"),
        ({"series_windows": 5}, "needs task.series"),
        ({"series": "x.csv", "series_stride": 7}, "values to be forecast"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        Pfn(**settings)


def test_a_file_that_is_too_short_or_flat_is_refused(series):
    with pytest.raises(SettingError, match="has 200 rows, and one forecast needs 272"):
        Pfn(series=series, context=10).data()
    with pytest.raises(SettingError, match="constant"):
        Pfn(series=series, series_columns=("flat",)).data()
