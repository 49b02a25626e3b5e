import numpy as np
import pandas as pd
import pytest
import torch

import sweeps
from sweeps.commands.predict import main
from tests.support import read_json, sweep_inline
from tests.trainables.export.quick import short_timings  # noqa: F401
from trainables import SettingError
from trainables.checks.files import LeftOut

TINY = "context=16 horizon=4 patch=4 width=20 heads=2 devices=2 blocks=1 repeats=1 steps_per_epoch=2 curve_windows=32"
HOURS = pd.date_range("2024-02-27", periods=100, freq="h")
SERIES = pd.DataFrame({"date": HOURS, "load": 500 + 20 * np.sin(np.arange(100) / 3), "other": np.arange(100.0) % 7})


def leave_out(*_):
    raise LeftOut("these tests need none")


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    home = tmp_path_factory.mktemp("forecasting")
    SERIES.to_csv(home / "t.csv", index=False)
    words = [f"task.{word}" for word in (*TINY.split(), f"path={home / 't.csv'}", "columns=[load]")]
    pruning = ["pruning=links", "pruning.rate=0.4", "pruning.sparsity=0.8"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainables.export.pt2.trace", leave_out)  # most of the time, and no test here reads the file
        return sweep_inline("forecast", *words, *pruning, "trials=1", "finalists=0", "train.epochs=2", results=home)


def expected(folder):
    history = torch.tensor(SERIES["load"].to_numpy("float32")[None, -16:])
    return sweeps.load(folder).model(history)[0].detach().numpy()


def test_a_file_of_series_is_continued_in_its_own_times_and_units(swept, tmp_path):
    SERIES[::-1].to_csv(tmp_path / "in.csv", index=False, sep=";", decimal=",")
    main([str(swept), f"input={tmp_path / 'in.csv'}", f"output={tmp_path / 'out.csv'}"])
    found = pd.read_csv(tmp_path / "out.csv")
    assert list(found) == ["date", "load"]
    assert found["date"].tolist() == [f"2024-03-02 0{hour}:00:00" for hour in (4, 5, 6, 7)]
    np.testing.assert_allclose(found["load"], expected(swept), rtol=1e-6)


def test_too_short_a_history_is_refused(swept, tmp_path):
    SERIES[:15].to_csv(tmp_path / "in.csv", index=False)
    with pytest.raises(SettingError, match="have 15 points, and the model reads the last 16"):
        main([str(swept), f"input={tmp_path / 'in.csv'}", f"output={tmp_path / 'out.csv'}"])


def test_the_mlflow_model_takes_series_as_well_as_tensors(swept, tmp_path):
    from mlflow import pyfunc

    from sweeps.tracking.model_package import save_package
    from trainables.storage import Location

    best = swept / "best"
    save_package(Location(str(best)), "best", read_json(best / "export.json"), str(tmp_path / "model"), "m", "r")
    model = pyfunc.load_model(str(tmp_path / "model"))
    for frame in (SERIES, SERIES.set_index("date"), SERIES.astype({"date": "str"})):
        found = model.predict(frame)
        assert found["date"][0] == HOURS[-1] + pd.Timedelta(hours=1)
        np.testing.assert_allclose(found["load"], expected(swept), rtol=1e-6)
    assert model.predict(SERIES[["load"]])["steps_ahead"].tolist() == [1, 2, 3, 4]
    window = np.r_[SERIES["load"][-16:], np.zeros(4)][None]
    np.testing.assert_allclose(model.predict(window)[0], expected(swept), rtol=1e-6)


def test_pruning_ends_with_a_curve_of_test_error_for_every_level(swept):
    curves = pd.read_csv(swept / "pruned" / "report" / "message_loss_by_level.csv")
    assert curves.groupby("sparsity").size().to_dict() == {0: 11, 0.4: 11, 0.8: 11}
    dense = read_json(swept / "pruned" / "export.json")["dense_test"]["test/mse_last"]
    assert curves["test/mse_last"][0] == pytest.approx(dense, rel=1e-5)
    assert (curves["sd over repeats"] > 0).equals(curves["message loss"] > 0)
    assert (swept / "pruned" / "report" / "error_against_message_loss.png").exists()


def forecast_times(swept, tmp_path, times, name="in.csv"):
    table = pd.DataFrame({"when": times, "load": np.sin(np.arange(len(times)))})
    table.to_csv(tmp_path / name, index=False) if name.endswith("csv") else table.to_parquet(tmp_path / name)
    main([str(swept), f"input={tmp_path / name}", f"output={tmp_path / 'out.csv'}"])
    return pd.read_csv(tmp_path / "out.csv")["when"].tolist()


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_working_days_go_on_at_the_local_time_when_the_clocks_change(swept, tmp_path, name):
    days = pd.bdate_range("2023-10-02", "2024-03-27", tz="Europe/Paris").drop(["2024-03-20 00:00+01:00"])
    following = ["03-28 00:00:00+01:00", "03-29 00:00:00+01:00", "04-01 00:00:00+02:00", "04-02 00:00:00+02:00"]
    assert forecast_times(swept, tmp_path, days, name) == [f"2024-{time}" for time in following]


def test_year_month_numbers_go_on_into_january(swept, tmp_path):
    months = pd.date_range(end="2023-11-01", periods=20, freq="MS").strftime("%Y%m")
    assert forecast_times(swept, tmp_path, months) == [202312, 202401, 202402, 202403]


def test_a_code_for_gaps_in_the_history_is_refused_until_it_is_named(swept, tmp_path):
    words = [str(swept), f"input={tmp_path / 'in.csv'}", f"output={tmp_path / 'out.csv'}"]
    SERIES.assign(load=SERIES["load"].mask(SERIES.index % 6 == 1)).to_csv(tmp_path / "in.csv", index=False)
    main(words)
    from_empty_cells = (tmp_path / "out.csv").read_text()
    pd.read_csv(tmp_path / "in.csv", dtype=str).fillna("-200").to_csv(tmp_path / "in.csv", index=False)
    with pytest.raises(SettingError, match=r"set gaps=\[-200\]"):
        main(words)
    main([*words, "gaps=[-200]"])
    assert (tmp_path / "out.csv").read_text() == from_empty_cells
