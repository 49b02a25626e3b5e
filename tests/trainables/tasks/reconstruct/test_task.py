from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, default_collate

import trainables
from trainables import SettingError
from trainables.tasks.reconstruct import Reconstruct
from trainables.tasks.reconstruct.frames import synthetic_frames

ARCHITECTURES = ["mlp_transformer", "cnn_transformer", "lstm"]
SMALL = {"width": 16, "depth": 1}


def saved(folder, x, y):
    np.savez(folder / "frames.npz", X=x, Y=y)
    return folder / "frames.npz"


def untrained(task):
    """A model prepared on all the rows, and those rows as one batch."""
    torch.manual_seed(0)
    windows = task.data().dataset
    model = task.model(task.prepare(Subset(windows, range(len(windows)))))
    return model.eval(), default_collate([windows[index] for index in range(len(windows))])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_task_keeps_the_contract_without_data(architecture):
    trainables.check_task(Reconstruct(architecture=architecture, y_scaler="power", **SMALL))


@pytest.mark.parametrize(
    ("architecture", "x", "y"),
    [
        ("mlp_transformer", (5, 2), (6, 7, 5)),
        ("mlp_transformer", (5, 2), (5, 1)),
        ("lstm", (5, 2), (1,)),
        ("cnn_transformer", (9, 3, 2), (11, 6, 1)),
        ("cnn_transformer", (3, 6, 5, 2), (4, 6, 9, 2)),
    ],
)
def test_each_kind_of_target_is_predicted_in_its_shape_and_drawn(tmp_path, architecture, x, y):
    random = np.random.default_rng(0)
    path = saved(tmp_path, random.random((20, *x), np.float32), random.random((20, *y), np.float32))
    task = Reconstruct(path=path, window=2, architecture=architecture, **SMALL)
    model, batch = untrained(task)
    part = SimpleNamespace(batches=lambda size: [batch])
    with torch.no_grad():
        assert model(batch[0]).shape == (7, 2, *y)
        assert task.report(model, {"train": part, "val": part})["output_val"].axes


def test_the_cnn_refuses_a_target_that_is_no_field(tmp_path):
    path = saved(tmp_path, np.ones((20, 5, 2)), np.ones(20))
    with pytest.raises(SettingError, match="Use mlp_transformer or lstm"):
        untrained(Reconstruct(path=path, window=2, architecture="cnn_transformer"))


def test_errors_are_in_the_datas_own_units(tmp_path):
    x, y = synthetic_frames(10)
    scores = []
    for factor in (1, 1024):
        task = Reconstruct(path=saved(tmp_path, x, factor * y), y_scaler="minmax", **SMALL)
        with torch.no_grad():
            scores.append(task.score(*task.predict(*untrained(task))))
    assert scores[1]["mse"] == pytest.approx(1024**2 * scores[0]["mse"])
    assert scores[1]["mae"] == pytest.approx(1024 * scores[0]["mae"])


@pytest.mark.parametrize(("window", "overlap"), [(16, 0), (5, 0), (6, 4)])
def test_a_fixed_guess_scores_the_same_under_any_windows(window, overlap):
    task, expected = Reconstruct(window=window, overlap=overlap), synthetic_frames()[1][240:].square().mean()
    windows = task.data().test
    batch = default_collate([windows[index] for index in range(len(windows))])
    assert task.score(*task.predict(lambda x: torch.zeros_like(batch[2]), batch))["mse"] == pytest.approx(expected)


def test_scalers_see_the_training_frames_alone(tmp_path):
    x = np.arange(10.0).repeat(4).reshape(10, 4, 1, 1)
    task = Reconstruct(path=saved(tmp_path, x, 2 * x.repeat(3, axis=2)), window=4, y_scaler="minmax")
    state = task.prepare(Subset(task.data().dataset, [1, 2, 6]))
    assert (state["x_scaler"]["shift"], state["y_scaler"]["shift"], state["y_scaler"]["scale"]) == (3, 2, 10)


def test_a_split_that_would_share_frames_is_refused():
    with pytest.raises(SettingError, match="frames into both training and held-out windows"):
        trainables.fit(Reconstruct(overlap=4, **SMALL), {"steps": 1}, folds={"split": "random"})


def test_the_fractions_are_shares_of_all_trajectories():
    data = trainables.fit(Reconstruct(window=16, **SMALL), {"steps": 1}).data
    assert [len(data[name]) for name in ("train", "val", "test")] == [195, 45, 60]


def test_whole_trajectories_leave_the_validation_share_to_the_folds():
    with pytest.raises(SettingError, match=r"Set folds\.val_fraction"):
        Reconstruct(val_fraction=0.3).data()


def test_training_beats_ridge_per_frame_and_the_report_shows_it():
    task = Reconstruct(architecture="lstm", width=32, depth=1)
    result = trainables.fit(task, {"epochs": 15, "lr": 1e-2}, objective={"metric": "val/mse"})
    with torch.no_grad():
        table = task.report(result.model.eval(), result.data)["errors"]
    errors = table.set_index(["set", "method"])["mse"]
    assert set(table["data"]) == {"synthetic"}
    assert errors["val", "model"] == pytest.approx(result.score, rel=1e-5)
    assert 2 * errors["test", "model"] < errors["test", "ridge per frame"] < errors["test", "mean frame"]


@pytest.mark.parametrize("precision", ["fp64", "bf16", "fp16"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_precision_gives_nearly_the_same_score(tmp_path, architecture, precision):
    task = Reconstruct(path=saved(tmp_path, *synthetic_frames(10)), architecture=architecture, **SMALL)
    full, other = (
        trainables.fit(task, {"steps": 2, "precision": name}, objective={"metric": "val/mse"}).score
        for name in ("fp32", precision)
    )
    assert other == pytest.approx(full, rel=0.05)  # bf16 keeps two or three digits


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window": 4, "overlap": 4}, "task.overlap=4 must be below task.window=4"),
        ({"val_fraction": 0.5, "test_fraction": 0.5}, "task.test_fraction=0.5"),
        ({"width": 30}, "multiple of task.heads"),
        ({"architecture": "lstm", "heads": 2}, "task.heads=2 would have no effect"),
        ({"channels": 8}, "needs task.architecture=cnn_transformer"),
        ({"trajectories": True}, "needs task.path"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        Reconstruct(**settings)
