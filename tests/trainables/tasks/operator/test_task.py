from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import trainables
from trainables import SettingError
from trainables.tasks.operator import Operator
from trainables.tasks.operator.fields import synthetic_pairs

SMALL = {"fourier_width": 8, "modes": 2, "width": 16, "queries": 16}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    x, y = synthetic_pairs(128, size=16)
    torch.save({"x": x[8:, ::2, ::2, 0], "y": y[8:, ::2, ::2, 0]}, folder / "coarse.pt")
    np.savez(folder / "fine.npz", x=x[:8], y=y[:8])
    return {"path": folder / "coarse.pt", "other_path": folder / "fine.npz"}


def test_the_task_keeps_the_contract_without_data():
    trainables.check_task(Operator(**SMALL))


def test_errors_are_taken_per_example_and_channel_before_averaging():
    targets = torch.tensor([[[3.0, 100.0], [4.0, 0.0]], [[1.0, 0.0], [0.0, 0.0]]])[:, None]
    errors = torch.tensor([[[0.0, 10.0], [1.0, 0.0]], [[3.0, 1.0], [0.0, 0.0]]])[:, None]
    # The second example's second channel is zero everywhere, and has no relative error.
    assert Operator().score(targets + errors, targets) == pytest.approx(
        {"rel_l2": (1 / 5 + 0.1 + 3) / 3, "rel_l1": (1 / 7 + 0.1 + 3) / 3, "rmse": (111 / 8) ** 0.5}
    )


def test_a_nan_prediction_is_not_averaged_away():
    predictions = torch.ones(2, 4, 4, 1)
    predictions[0, 0, 0] = torch.nan
    assert Operator().score(predictions, torch.ones(2, 4, 4, 1))["rel_l2"] == float("inf")


def test_each_update_draws_new_points_and_evaluation_takes_them_all():
    torch.manual_seed(0)
    task, batch = Operator(**SMALL), (torch.randn(2, 8, 8, 1), torch.randn(2, 8, 8, 1))
    model, asked = task.model(task.prepare(SimpleNamespace(tensors=batch))), []
    model.register_forward_pre_hook(lambda _, inputs: asked.append({tuple(point) for point in inputs[1].tolist()}))
    task.loss(model, batch)
    task.loss(model, batch)
    task.after_update(model, trainables.Progress(1, 2, 0.5))
    task.loss(model, batch)
    task.loss(model.eval(), batch)
    assert [len(points) for points in asked] == [16, 16, 16, 64]
    assert asked[0] == asked[1] != asked[2]


def test_accumulation_changes_only_rounding(files):
    train = {"steps": 4, "batch_size": 12, "precision": "fp64", "optimizer": "sgd", "lr": 0.01}
    whole, pieces = (
        trainables.fit(Operator(**files, **SMALL), {**train, "accumulation": count}).model for count in (1, 3)
    )
    torch.testing.assert_close(pieces.state_dict(), whole.state_dict(), rtol=0, atol=1e-9)


def test_training_beats_the_mean_field_on_both_grids_and_the_report_shows_it(files):
    task = Operator(**files, **SMALL)
    train = {"epochs": 15, "batch_size": 8, "lr": 1e-2, "schedule": "cosine", "rollback": 3}
    result = trainables.fit(task, train, objective={"metric": "val/rel_l2"})
    with torch.no_grad():
        report = task.report(result.model.eval(), result.data)
    errors = report["errors"].set_index(["set", "grid", "method"])["rel_l2"]
    assert errors["val", "8x8", "model"] == pytest.approx(result.score, rel=1e-5)
    assert errors["test", "8x8", "model"] < 0.7 * errors["test", "8x8", "mean field"]
    assert errors["other", "16x16", "model"] < 0.8 * errors["other", "16x16", "mean field"]
    assert {"fields_val", "fields_test", "fields_other"} < set(report)


def test_a_blow_up_is_rolled_back_and_training_goes_on(files):
    class Sabotaged(Operator):
        def after_update(self, model, progress):
            super().after_update(model, progress)
            if progress.step == 13:
                model.head.bias.fill_(torch.nan)

    train = {"steps": 40, "val_steps": 5, "batch_size": 8, "lr": 1e-2, "rollback": 3}
    result = trainables.fit(Sabotaged(**files, **SMALL), train)
    assert result.metrics["train/rollbacks"] == 1


def test_bf16_gives_nearly_the_same_score(files):
    task = Operator(**files, **SMALL)
    full, half = (trainables.fit(task, {"steps": 3, "precision": name}).score for name in ("fp32", "bf16"))
    assert half == pytest.approx(full, rel=0.05)  # bf16 keeps two or three digits


def test_files_must_agree_on_channels(files, tmp_path):
    np.savez(tmp_path / "test.npz", x=np.ones((3, 8, 8, 2)), y=np.ones((3, 8, 8)))
    with pytest.raises(SettingError, match=r"'x' has 2 channels in task\.test_path"):
        Operator(**files, test_path=tmp_path / "test.npz").data()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 30, "heads": 4}, "multiple of task.heads"),
        ({"queries": 0}, "task.queries=0"),
        ({"test_path": Path("test.pt")}, "Set task.path"),
        ({"placement": "ends"}, "Set task.path"),
        ({"path": Path("a.pt"), "test_path": Path("a.pt")}, "is the training file"),
        ({"path": Path("a.pt"), "y_key": "x"}, "two different arrays"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        Operator(**settings)
