from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

from trainables import SettingError, check_task, fit
from trainables.tasks.operator import Operator
from trainables.tasks.reconstruct import Reconstruct


class Pooled(nn.Module):
    def __init__(self, x_channels, y_channels):
        super().__init__()
        self.field, self.place = nn.Linear(x_channels, y_channels), nn.Linear(2, y_channels)

    def forward(self, x, points):
        return self.field(x.mean((1, 2)))[:, None] + self.place(points)


@dataclass(frozen=True)
class PooledOperator(Operator):
    surplus: int = 0

    def network(self, x_channels, y_channels):
        return Pooled(x_channels, y_channels + self.surplus)


@dataclass(frozen=True)
class LinearReconstruct(Reconstruct):
    def network(self, x_shape, y_shape):
        return nn.Sequential(nn.Flatten(2), nn.Linear(x_shape[0], y_shape[0]), nn.Unflatten(2, y_shape))


@pytest.fixture
def fields(tmp_path):
    x = 3 + torch.randn(40, 4, 4, generator=torch.Generator().manual_seed(0))
    torch.save({"x": x, "y": 100 * x.mean((1, 2), keepdim=True).expand_as(x)}, tmp_path / "f.pt")
    return tmp_path / "f.pt"


def rows(part):
    return next(part.batches(len(part)))[0]


def test_an_operator_of_ones_own_learns_in_the_datas_units(fields):
    task = PooledOperator(path=fields, chunk=5)
    assert fit(task, {"steps": 80, "lr": 0.2, "schedule": "cosine"}).metrics["val/rel_l2"] < 0.01
    with pytest.raises(SettingError, match="The network gave shape"):
        fit(replace(task, surplus=1), {"steps": 1})


def test_a_reconstructor_of_ones_own_keeps_the_contract():
    check_task(LinearReconstruct(train_examples=8), {"val_batch_size": 256})


def test_limits_share_their_held_out_examples_and_nest(fields):
    for task, windows in ((PooledOperator(path=fields), 1), (LinearReconstruct(), 2)):
        small, large = (fit(replace(task, train_examples=count), {"steps": 1}).data for count in (4, 12))
        assert (len(small["train"]), len(large["train"])) == (4 * windows, 12 * windows)
        assert torch.equal(rows(small["train"]), rows(large["train"])[: 4 * windows])
        assert all(torch.equal(rows(small[name]), rows(large[name])) for name in ("val", "test"))
        together = torch.cat([rows(part) for part in large.values()])
        assert len(together.unique(dim=0)) == len(together)
        with pytest.raises(SettingError, match="task.train_examples=999"):
            replace(task, train_examples=999).data()


def test_a_limit_in_time_keeps_the_latest_training_frames():
    task = Reconstruct(split="time", window=2)
    assert torch.equal(replace(task, train_examples=3).data().dataset.x, task.data().dataset.x[:, -3:])


def test_without_scalers_the_network_sees_the_data_as_it_is(fields):
    run = fit(LinearReconstruct(x_scaler="none", y_scaler="none", train_examples=4), {"steps": 1})
    assert torch.equal(run.model(x := rows(run.data["val"])), run.model.network(x))
    run, points = fit(PooledOperator(path=fields, standardise=False), {"steps": 1}), torch.eye(2)
    assert torch.equal(run.model(x := rows(run.data["val"]), points), run.model.network(x, points))
