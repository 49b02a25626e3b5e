"""Transforms, sampling weights, schedules and a weight average, against a loop written by hand."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from tests.levels import each_level
from tests.support import read_json, sweep_inline, write_space
from tests.tracking import mirror_inline, new_store, runs_of, series
from tests.trainables.export.quick import short_timings  # noqa: F401
from tests.trainables.small import Disturbed, Net, Small, assert_same, last_weights, rows, run
from tests.trainables.training import recipes
from trainables import Rows, SettingError, check_task, fit
from trainables.data.parts import load_data
from trainables.data.settings import FoldSettings
from trainables.training.feed import Feed
from trainables.training.settings import TrainSettings


@pytest.mark.parametrize("options", [{}, {"pause": 60}, {"accumulation": 2, "loader_workers": 1}])
@pytest.mark.parametrize("kind", recipes.SCHEDULES)
def test_a_recipe_gives_the_weights_and_the_curve_of_a_loop_written_by_hand(tmp_path, kind, options):
    expected, updates = recipes.by_hand(kind)
    weights, result, curve = recipes.through_the_loop(kind, tmp_path, **options)
    assert_same(weights, expected, tolerance=1e-6)
    model = Net()
    model.load_state_dict(expected)
    score = Small().loss(model, rows(21, seed=1)).item()
    assert result.history[-1]["metrics"]["val/loss"] == pytest.approx(score, abs=1e-6)
    assert [point["step"] for point in curve] == list(range(2, 15, 2))
    for point in curve:
        losses, sizes, rates = zip(*updates[point["step"] - 2 : point["step"]], strict=True)
        assert (point["loss"], point["lr"]) == pytest.approx((np.average(losses, weights=sizes), rates[-1]), rel=1e-5)


def test_a_recipe_passes_the_checks():
    for kind in recipes.SCHEDULES:
        check_task(recipes.Recipe(kind=kind), {"ema": 0.9, "schedule": "onecycle"})


@dataclass(frozen=True)
class Weighted(Small):
    weights: tuple = tuple(row % 3 for row in range(600))

    def data(self):
        return Rows(TensorDataset(torch.arange(600.0)), weights=self.weights, test=0.1)


@pytest.mark.parametrize("fold", [0, 2, None])
def test_each_fold_and_the_refit_draw_only_their_own_rows_by_those_rows_weights(fold):
    data = load_data(Weighted(), FoldSettings(count=3)).fold(fold)
    feed = Feed(data, TrainSettings(batch_size=600), 0, 0, 1, 1)
    drawn = torch.cat([feed[step].batches[0][0] for step in range(20)]).long()
    assert set(drawn.tolist()) == {row for row in data.train.indices if row % 3}
    ones, twos = ((drawn % 3 == kind).sum() / (data.train.indices % 3 == kind).sum() for kind in (1, 2))
    assert twos / ones == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("weights", [(1,) * 5, (0,) * 600, (-1,) + (1,) * 599, (float("nan"),) * 600, ("a",) * 600])
def test_weights_that_no_draw_can_follow_are_refused(weights):
    with pytest.raises(SettingError, match="Rows.weights"):
        load_data(Weighted(weights=weights), FoldSettings())


@pytest.mark.parametrize("pruning", [{"schedule": "gradual"}, {"schedule": "oneshot", "structure": "channels"}])
def test_the_average_follows_masks_and_cuts(pruning):
    *_, level = each_level(Small(), {"epochs": 4, "batch_size": 8, "ema": 0.9, "lr": 0.02}, {"sparsity": 0.5} | pruning)
    model = level.fitted.model
    assert sum(int(layer.weight.count_nonzero()) for layer in (model.body[0], model.head)) == (72 + 36) / 2
    assert Small().loss(model, rows(21, seed=1)).item() == pytest.approx(level.fitted.score, rel=1e-6)


def test_a_rollback_takes_the_average_back_too(tmp_path):
    class Exploding(Disturbed):
        def disturb(self, loss):
            return 1e6 * loss

    settings = {"epochs": 2, "batch_size": 64, "optimizer": "sgd", "lr": 0.1, "ema": 0.5}
    after = last_weights(Exploding(step=1), settings | {"rollback": 3}, tmp_path / "a")[0]
    assert_same(after, last_weights(Small(), settings | {"epochs": 1}, tmp_path / "b")[0])


def test_only_a_long_epoch_is_logged_unasked(tmp_path):
    for size, steps in ((100, [50, 100]), (99, [])):
        curve = []
        run(Small(size=size), {"epochs": 1, "batch_size": 1}, tmp_path / str(size), log=curve.append)
        assert [point["step"] for point in curve] == steps


def test_a_warm_up_is_refused_beside_onecycle_which_has_its_own():
    with pytest.raises(SettingError, match="train.warmup_steps would have no effect"):
        fit(Small(), {"schedule": "onecycle", "warmup_steps": 2})


def test_a_sweep_searches_a_schedulers_argument_and_mlflow_shows_the_curve_within_an_epoch(tmp_path):
    schedule = {"_target_": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.5}
    train = {"steps": 6, "lr": 0.01, "log_every": 2, "schedule": schedule}
    space = {"train": train, "search": {"train.schedule.gamma": [0.5, 0.9]}}
    folder = sweep_inline(write_space(tmp_path, **space), "trials=2", "finalists=0", "folds.count=2")
    uri = new_store(tmp_path)
    assert mirror_inline(folder, uri) == 0
    for number, gamma in enumerate((0.5, 0.9)):
        trial = runs_of(uri, folder)[f"trials/{number}"]
        logged = read_json(folder / "trials" / f"{number:04d}" / "trial.json")["runs"][0]["updates"]
        assert series(uri, trial, "fold-0/train/loss_step") == [(point["step"], point["loss"]) for point in logged]
        rates = [(step, pytest.approx(0.01 * gamma ** (step - 1))) for step in (2, 4, 6)]
        assert series(uri, trial, "fold-0/train/lr_step") == rates
