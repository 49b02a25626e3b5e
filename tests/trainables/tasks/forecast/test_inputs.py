from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from trainables import SettingError, check_task, fit
from trainables.tasks.forecast import Forecast

TINY = Forecast(context=16, horizon=4, patch=4, width=20, heads=2, devices=2, blocks=1, val_windows=None)


def written(path, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def test_with_causal_statistics_no_token_depends_on_later_or_blanked_points():
    torch.manual_seed(0)
    model, history = TINY.model({}), torch.randn(1, 16)
    before, after = (model.every_token(x, 0) for x in (history, history + 50 * (torch.arange(16) >= 12)))
    assert torch.equal(after[:, :3], before[:, :3]) and not torch.allclose(after[:, 3], before[:, 3])
    blank, changed = torch.tensor([3]), history + 100 * (torch.arange(16) < 3)
    assert torch.equal(model.every_token(history, 0, blank), model.every_token(changed, 0, blank))


def test_a_covariate_that_runs_ahead_of_the_series_is_learnt_and_is_not_seen_past_the_context(tmp_path):
    noise = np.random.default_rng(0).normal(size=2004)
    path = written(tmp_path / "t.csv", lead=noise[4:], y=noise[:-4], later=np.r_[np.zeros(1), noise[:-5]])

    def error(covariate):
        task = replace(TINY, path=path, columns=("y",), covariates=(covariate,), val_windows=128)
        return fit(task, {"steps": 120, "lr": 1e-2, "val_batch_size": 128}, objective={"metric": "val/mse_last"}).score

    assert error("lead") < 0.4 and error("later") > 0.8


@pytest.mark.filterwarnings("ignore:.*misses")
def test_a_code_for_gaps_is_refused_until_it_is_named_and_filled_points_are_not_scored(tmp_path):
    true = np.random.default_rng(0).normal(20, 3, size=200).round(2)
    is_gap = (np.arange(200) % 6 == 1) | (np.arange(200) // 10 == 18)
    task = replace(TINY, path=written(tmp_path / "t.csv", y=np.where(is_gap, -200, true)))
    with pytest.raises(SettingError, match=r"-200 in column 'y'.*task\.gaps=\[-200\]"):
        task.data()
    task = replace(task, gaps=(-200,), curve_windows=99)
    run = fit(task, {"steps": 2})
    filled = pd.Series(true).mask(is_gap).ffill().to_numpy()
    scaled = torch.tensor((filled - filled[:120].mean()) / filled[:120].std()).float()
    errors = {"model": [], "last value": []}
    with torch.no_grad():
        for origin in range(160, 197):
            counts = torch.tensor(~is_gap[origin : origin + 4])
            forecasts = {"model": run.model(scaled[None, origin - 16 : origin])[0], "last value": scaled[origin - 1]}
            for name, forecast in forecasts.items():
                errors[name].append((forecast - scaled[origin : origin + 4])[counts].square().mean().item())
        table = task.report(run.model, run.data)["baselines"].set_index(["set", "forecast"])["mse_last"]
        curves = task.report_levels([(0.0, run.model)], run.data)["message loss by level"]
    # The sums are in 32 bits.
    expected = {name: pytest.approx(np.nanmean(found), rel=1e-4) for name, found in errors.items()}
    assert run.test()["test/mse_last"] == expected["model"] == curves["test/mse_last"][0]
    assert table["test", "last value"] == expected["last value"]


def test_covariates_keep_the_contract(tmp_path):
    path = written(tmp_path / "t.csv", **dict(zip("abc", np.random.default_rng(0).normal(size=(3, 100)), strict=True)))
    check_task(task := replace(TINY, path=path, covariates=("b",)))
    assert task.parts()["test"][:][0].shape == (2 * 17, 2, 20)


def test_a_folder_gives_each_files_own_windows_and_its_model_fine_tunes_on_another_file(tmp_path):
    (folder := tmp_path / "many").mkdir()
    files = [written(folder / f"{n}.csv", **{f"v{n}": np.sin(np.arange(n) / 3) * n}) for n in (100, 150)]
    written(folder / "short.csv", v=np.arange(10.0))
    with pytest.warns(UserWarning, match=r"1 file\(s\) are too short.*short.csv"):
        parts = replace(TINY, path=folder).parts()
    for name, part in parts.items():
        alone = [replace(TINY, path=file).parts()[name][:] for file in files]
        torch.testing.assert_close(list(part[:]), [torch.cat(field) for field in zip(*alone, strict=True)])
    (folder / "short.csv").unlink()
    fit(replace(TINY, path=folder), {"steps": 40, "lr": 1e-2}).save(tmp_path / "m.safetensors")
    mine = replace(TINY, path=written(tmp_path / "mine.csv", load=np.cos(np.arange(120) / 3)))
    pretrained, fresh = (fit(mine, {"steps": 1, "init_from": w}).score for w in (str(tmp_path / "m.safetensors"), None))
    assert pretrained < fresh / 2


def test_a_row_limit_equals_a_shorter_file(tmp_path):
    values = np.random.default_rng(0).normal(size=200)
    limited = replace(TINY, path=written(tmp_path / "long.csv", v=values), rows=100)
    short = replace(TINY, path=written(tmp_path / "short.csv", v=values[:100]))
    assert torch.equal(limited.parts()["test"][:][0], short.parts()["test"][:][0])
    with pytest.raises(SettingError, match="task.rows=300 is more than the 200 rows"):
        replace(limited, rows=300).data()


def test_the_normalised_ridge_does_not_mind_a_new_level(tmp_path):
    from trainables.tasks.forecast.report import forecast_baselines

    task = replace(TINY, path=written(tmp_path / "t.csv", v=np.random.default_rng(0).normal(size=200)))
    scores, values = forecast_baselines(task), task.parts()["test"][:][0].double()
    torch.testing.assert_close(*(scores["normalised ridge"]((values + shift,), 0) for shift in (0, 50)))
    assert scores["ridge"]((values + 50,), 0).mean() > 100
