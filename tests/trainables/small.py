"""Small tasks for the tests of the loop, and ways to run them."""

from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from trainables import Mean, Metric, Rows, Stream, Task, update_ema
from trainables.fitting import read_arguments
from trainables.models.weights import read_weights
from trainables.storage import Location
from trainables.training.loop import train
from trainables.training.parallel import Ranks
from trainables.training.spec import Callbacks


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 6, generator=generator, dtype=torch.float32)
    return x, (x[:, 0] + x[:, 1] > 0.3).long() + (x[:, 2] > 1).long()


class Net(nn.Module):
    def __init__(self, dropout=0.0, norm=False):
        super().__init__()
        norm = nn.BatchNorm1d(12) if norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(6, 12), norm, nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.body(x))


@dataclass(frozen=True)
class Small(Task):
    size: int = 37
    val_size: int = 21
    kind: str = "plain"  # or weighted, masked, stream, submodules, unused, split
    dropout: float = 0.0
    norm: bool = False

    def data(self):
        if self.kind == "stream":
            return Stream(self.sample, steps_per_epoch=3, val=self.val_size)
        if self.kind == "split":
            return Rows(TensorDataset(*rows(self.size)), labels=rows(self.size)[1])
        return Rows(TensorDataset(*rows(self.size)), val=TensorDataset(*rows(self.val_size, seed=1)))

    def sample(self, count, generator):
        return rows(count, int(torch.randint(2**31, (), generator=generator)))

    def model(self, state):
        model = Net(self.dropout, self.norm)
        if self.kind == "unused":
            model.spare = nn.Linear(2, 2)
        return model

    def loss(self, model, batch):
        x, y = batch
        logits = model.head(model.body(x)) if self.kind == "submodules" else model(x)
        each = F.cross_entropy(logits, y, reduction="none")
        if self.kind == "weighted":
            weights = torch.tensor([1.0, 3.0, 10.0], device=y.device)[y]
            return Mean((each * weights).sum(), weights.sum())
        if self.kind == "masked":
            rare = y == 2  # some batches have none
            return {"all": each.mean(), "rare": Mean(each[rare].sum(), rare.sum()), "first": Metric(x[:, 0].mean())}
        return each.mean()

    def score(self, predictions, targets):
        return {"accuracy": (predictions.argmax(1) == targets).double().mean(), "rows": len(targets)}


@dataclass(frozen=True)
class Disturbed(Small):
    """The loss of one update goes through `disturb`. An instance counts its updates, and so serves one run."""

    step: int = 0
    calls: list = field(default_factory=list, repr=False)

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if model.training:
            if len(self.calls) == self.step:
                loss = self.disturb(loss)
            self.calls.append(None)
        return loss


@dataclass(frozen=True)
class Trailed(Small):
    """With an EMA copy of the body."""

    def model(self, state):
        model = super().model(state)
        model.target = Net(self.dropout, self.norm).body
        model.target.load_state_dict(model.body.state_dict())
        return model

    def copies(self, model):
        return {"target": "body"}

    def after_update(self, model, progress):
        update_ema(model.target, model.body, 0.5)


class Centring(nn.Module):
    """Keeps its running mean in a plain attribute, or in a buffer that is not saved."""

    def __init__(self, buffer):
        super().__init__()
        if buffer:
            self.register_buffer("mean", torch.zeros(6), persistent=False)
        else:
            self.mean = torch.zeros(6)

    def forward(self, x):
        if self.training:
            self.mean = self.mean + x.abs().mean(0)
        return x - self.mean


@dataclass(frozen=True)
class Centred(Small):
    buffer: bool = False

    def model(self, state):
        return nn.Sequential(OrderedDict(centre=Centring(self.buffer), net=Net()))


class Crash(Exception):
    pass


def run(task, settings, folder, *, objective=None, folds=None, fold=0, seed=0, **callbacks):
    spec, data = read_arguments(task, settings, objective, folds, fold, seed)
    return train(spec, data, Location(str(folder)), Ranks.current("cpu"), Callbacks(**callbacks))


def last_weights(task, settings, folder, **options):
    """The weights after the last update, whether or not they were the best, and the run's result."""
    result = run(task, {**settings, "keep_every": 1}, folder, **options)
    return read_weights(Location(str(Path(folder) / f"step-{result.history[-1]['step']}.safetensors"))).tensors, result


def series(result, metric):
    return [report["metrics"][metric] for report in result.history]


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
