import numpy as np
import pandas as pd
import pytest
import torch

import sweeps
from sweeps.commands.predict import main
from sweeps.serving.series import next_times
from tests.support import read_json, sweep_inline
from trainables import SettingError

TINY = "context=16 horizon=4 patch=4 width=20 heads=2 devices=2 blocks=1 steps_per_epoch=2 curve_windows=32"
HOURS = pd.date_range("2024-02-27", periods=100, freq="h")
SERIES = pd.DataFrame({"date": HOURS, "load": 500 + 20 * np.sin(np.arange(100) / 3), "other": np.arange(100.0) % 7})


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    home = tmp_path_factory.mktemp("forecasting")
    SERIES.to_csv(home / "t.csv", index=False)
    words = [f"task.{word}" for word in (*TINY.split(), f"path={home / 't.csv'}", "columns=[load]")]
    pruning = ["pruning=links", "pruning.rate=0.4", "pruning.sparsity=0.8"]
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


@pytest.mark.parametrize(
    ("times", "following"),
    [
        (["2023-11-30", "2023-12-31", "2024-01-31"], ["2024-02-29", "2024-03-31"]),
        (pd.bdate_range(end="2024-03-01", periods=20), ["2024-03-04", "2024-03-05"]),
        (["2024-01-01", "2024-01-03", "2024-01-07", "2024-01-09"], ["2024-01-11", "2024-01-13"]),
    ],
)
def test_times_carry_on_by_the_calendar(times, following):
    assert list(next_times(pd.DatetimeIndex(times), 2)) == list(pd.DatetimeIndex(following))
    assert list(next_times(pd.Index([2001.0, 2003.0]), 2)) == [2005, 2007]
