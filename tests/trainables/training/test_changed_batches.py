"""Tasks and models that change the rows and batches that they are given."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.trainables.small import Small, assert_same, last_weights, rows
from trainables import Rows, Task, fit


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(6, 6)

    def forward(self, batch):
        batch["x"] = self.inner(batch["x"]).tanh()
        return batch


class Passing(nn.Module):
    """Keeps its hidden state in the batch, as many graph networks do."""

    def __init__(self):
        super().__init__()
        self.stem = Step()
        self.blocks = nn.ModuleList([Step(), Step()])
        self.head = nn.Linear(6, 3)

    def forward(self, batch):
        for block in (self.stem, *self.blocks):
            block(batch)
        return self.head(batch["x"])


@dataclass(frozen=True)
class Passed(Task):
    def data(self):
        return Rows([{"x": x, "y": y} for x, y in zip(*rows(40), strict=True)])

    def model(self, state):
        return Passing()

    def loss(self, model, batch):
        return F.cross_entropy(model(batch), batch["y"])

    def score(self, predictions, targets):
        return {"entropy": F.cross_entropy(predictions, targets)}


def test_the_score_is_of_the_batch_as_it_was_before_the_loss():
    metrics = fit(Passed(), {"epochs": 1}).metrics
    assert metrics["val/entropy"] == pytest.approx(metrics["val/loss"])


@pytest.mark.parametrize("setting", [{"recompute": "blocks"}, {"accumulation": 2}])
def test_a_second_run_gets_the_batch_that_the_first_got(tmp_path, setting):
    settings = {"epochs": 2, "batch_size": 8, "optimizer": "sgd", "lr": 0.1}
    plain = last_weights(Passed(), settings, tmp_path / "plain")[0]
    assert_same(last_weights(Passed(), settings | setting, tmp_path / "other")[0], plain, 1e-6)


def test_a_transform_in_place_leaves_the_arrays_of_an_object_as_they_are():
    x, y = rows(40)
    samples = [SimpleNamespace(x=one, labels=[label.numpy()]) for one, label in zip(x, y, strict=True)]

    def transform(sample):
        sample.x += 1
        sample.labels[0] *= 0
        return sample

    def collate(samples):
        return torch.stack([one.x for one in samples]), torch.tensor([int(one.labels[0]) for one in samples])

    class Objects(Small):
        def data(self):
            return Rows(samples, transform=transform, collate=collate)

    fit(Objects(), {"epochs": 1})
    assert_same((x, y), rows(40))
