"""What each process of a real gloo group runs: python -m ... RANK SIZE FOLDER. It saves what it saw."""

import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset, default_collate

from tests.levels import each_level
from tests.trainables.small import Centred, Small, Trailed, last_weights, run, series
from trainables import Rows, SettingError
from trainables.checks.preflight import preflight
from trainables.fitting import read_arguments
from trainables.training.parallel import Ranks

EXACT = {"epochs": 2, "batch_size": 16, "precision": "fp64", "clip": 0.3, "lr": 0.05, "weight_decay": 0.1}
KINDS = ("plain", "weighted", "masked", "stream", "submodules", "unused")
PLATEAU = {"epochs": 12, "schedule": "plateau", "plateau_patience": 2, "val_batch_size": 1, "lr": 0.1}
PLATEAU |= {"plateau_metric": "val/gain", "plateau_mode": "max"}


@dataclass(frozen=True)
class Counting(Small):
    """Notes the rows that it trains on."""

    seen = []  # noqa: RUF012

    def data(self):
        return Rows(
            TensorDataset(torch.arange(self.size).float()[:, None].expand(-1, 6), torch.zeros(self.size).long()), val=0
        )

    def loss(self, model, batch):
        if torch.is_grad_enabled():
            self.seen.append(batch[0][:, 0].long().tolist())
        return super().loss(model, batch)


@dataclass(frozen=True)
class Lopsided(Small):
    """Two validation rows, so one for each rank: the first gains for four epochs, and the second never."""

    def data(self):
        return Rows(super().data().dataset, val=TensorDataset(torch.eye(2, 6), torch.tensor([0, 1])))

    def model(self, state):
        model = super().model(state)
        model.register_buffer("epoch", torch.zeros(()))
        return model

    def after_update(self, model, progress):
        model.epoch.fill_(progress.epoch)

    def predict(self, model, batch):
        return (model.epoch.clamp(max=4) * batch[0][:, 0]).reshape(-1)

    def score(self, predictions, targets):
        return {"gain": predictions.mean()}


@dataclass(frozen=True)
class Watched(Trailed):
    """Notes, after every update, where its weights and their EMA copy are zero."""

    zeros = []  # noqa: RUF012

    def loss(self, model, batch):
        if torch.is_grad_enabled():
            self.zeros.append(torch.stack([model.body[0].weight == 0, model.target[0].weight == 0]))
        return super().loss(model, batch)


@dataclass(frozen=True)
class Recomputed(Small):
    """Its body runs twice under reentrant activation checkpointing. It also has a spare layer and a sparse buffer."""

    def model(self, state):
        model = Small(kind="unused").model(state)
        model.register_buffer("links", torch.eye(6).to_sparse())
        return model

    def loss(self, model, batch):
        x = (model.links @ batch[0].T).T.requires_grad_()
        hidden = sum(checkpoint(model.body, part, use_reentrant=True) for part in (x, 2 * x))
        return torch.nn.functional.cross_entropy(model.head(hidden), batch[1])


class Drawing(Small):
    """Each process has a generator of its own for the training rows, with this seed."""

    def __init__(self, seed):
        super().__init__()
        object.__setattr__(self, "generator", torch.Generator().manual_seed(seed))

    def data(self):
        def collate(items):
            x, y = default_collate(items)
            return x + torch.rand(6, generator=self.generator), y

        return Rows(super().data().dataset, collate=collate, val=0)


def checked(task):
    """What the check before a search says on this rank."""
    try:
        with warnings.catch_warnings(record=True) as notes:
            preflight(*read_arguments(task, {"lr": 0.05}, None, None, 0, 0), Ranks.current("cpu"))
    except SettingError as error:
        return [str(error)]
    return [str(note.message) for note in notes]


def observe(folder, accumulation=2):
    seen = {}
    for kind in KINDS:
        weights, result = last_weights(Small(kind=kind), EXACT | {"accumulation": accumulation}, folder / kind)
        seen[kind] = weights, series(result, "train/loss"), series(result, "val/loss")
    seen["weighted whole"] = last_weights(Small(kind="weighted"), EXACT, folder / "whole")[0]
    seen["recomputed"] = last_weights(Recomputed(size=33), EXACT | {"accumulation": accumulation}, folder / "again")[0]
    seen["checks"] = [checked(task) for task in (Small(dropout=0.3, norm=True), Centred())]
    seen["draws"] = [checked(Drawing(seed)) for seed in (0, Ranks.current("cpu").rank)]
    for size in (21, 1):
        settings = {"epochs": 1, "score_before": True, "val_batch_size": 4}
        seen[f"val {size}"] = run(Small(val_size=size), settings, folder / f"val{size}").history[0]["metrics"]

    Counting.seen.clear()
    run(Counting(size=33), {"epochs": 2, "batch_size": 16}, folder / "counting")
    seen["rows"] = list(Counting.seen)

    run(Lopsided(), PLATEAU, folder / "plateau", pauses=[37 * 6], go_on=lambda: False)
    seen["rates"] = series(run(Lopsided(), PLATEAU, folder / "plateau"), "train/lr")

    if Ranks.current("cpu").size != 2:  # the rest is asserted of two ranks alone
        return seen
    noisy, settings = Small(dropout=0.3, norm=True), {"epochs": 3, "batch_size": 12}
    run(noisy, settings | {"keep_every": 1}, folder / "resumed", pauses=[50], go_on=lambda: False)
    seen["resume"] = [last_weights(noisy, settings, folder / name)[0] for name in ("resumed", "straight")]

    training = {"epochs": 2, "batch_size": 16, "optimizer": "sgd", "lr": 0.1, "weight_decay": 0.1}
    for level in each_level(Watched(), training, {"schedule": "oneshot", "sparsity": 0.6}, folder=folder / "pruned"):
        seen["zeros"] = list(Watched.zeros) if level.level.number else Watched.zeros.clear()
    return seen


if __name__ == "__main__":
    rank, size, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=size)
    torch.save(observe(folder), folder / f"seen-{rank}.pt")
    dist.destroy_process_group()
