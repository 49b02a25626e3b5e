"""A fine-tuning recipe with everything in it, as a task and as a loop written by hand."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.data import IterableDataset, TensorDataset

from tests.trainables.small import Net, Small, last_weights, rows, run
from trainables import Rows
from trainables.seeds import Purpose, derive

X, Y = rows(37)
WEIGHTS = 1 / torch.bincount(Y)[Y].double() * (torch.arange(37) % 5 > 0)
EPOCHS, BATCH_SIZE, STEPS = 3, 8, 15
SETTINGS = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "lr": 0.02, "weight_decay": 0.1, "eps": 1e-4, "clip": 0.5}
SETTINGS |= {"ema": 0.8, "log_every": 2}
SCHEDULES = {
    "sampled": ("onecycle", lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, STEPS)),
    "iterable": ("linear", lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)),
}


def jitter(row):
    return row[0].add_(0.1 * torch.randn(6)), row[1]


class Shuffled(IterableDataset):
    """It has no length, and another order in each pass."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ((X[row], Y[row]) for row in np.random.default_rng(self.epoch).permutation(len(X)))


@dataclass(frozen=True)
class Recipe(Small):
    kind: str = "sampled"

    def data(self):
        val = TensorDataset(*rows(21, seed=1))
        if self.kind == "iterable":
            return Rows(Shuffled(), val=val, transform=jitter)
        return Rows(TensorDataset(X, Y), val=val, transform=jitter, weights=WEIGHTS)


def by_hand(kind):
    """Return the averaged weights, and each update's loss, rows and rate. Only the seeds come from the product."""
    torch.manual_seed(derive(0, Purpose.MODEL))
    model = Net()
    average = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-4, weight_decay=0.1)
    scheduler = SCHEDULES[kind][1](optimizer)
    updates = []
    for epoch in range(EPOCHS):
        order = np.random.default_rng(epoch).permutation(len(X))
        if kind == "sampled":
            order = np.random.default_rng(derive(0, Purpose.ORDER, epoch)).choice(37, 37, p=WEIGHTS / WEIGHTS.sum())
        for chosen in torch.from_numpy(order).split(BATCH_SIZE):
            x = X[chosen]
            for place, row in enumerate(x):
                torch.manual_seed(derive(0, Purpose.FETCH, len(updates)) + place)
                row += 0.1 * torch.randn(6)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), Y[chosen])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            updates.append((loss.item(), len(x), optimizer.param_groups[0]["lr"]))
            optimizer.step()
            scheduler.step()
            for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
                kept.data = 0.8 * kept.data + 0.2 * weight.data
    return average.state_dict(), updates


def through_the_loop(kind, folder, pause=None, **more):
    """Return the last saved weights, the run's result and its training curve. It may pause after so many rows."""
    settings = SETTINGS | {"schedule": SCHEDULES[kind][0]} | more
    curve = []
    if pause:
        assert run(Recipe(kind=kind), settings, folder, pauses=[pause], go_on=bool, log=curve.append).state == "paused"
    return *last_weights(Recipe(kind=kind), settings, folder, log=curve.append), curve
