"""The workload of the speed benchmarks, as a task and as a loop written by hand: the same optimiser and data path."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from trainables import Rows, Task


def rows(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(count, 64, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :10].argmax(dim=1)


@dataclass(frozen=True)
class Mlp(Task):
    rows: int = 4096
    hidden: tuple[int, ...] = (128,)

    data_fields = ("rows",)

    def data(self) -> Rows:
        return Rows(TensorDataset(*rows(self.rows, 0)), val=TensorDataset(*rows(max(1, self.rows // 8), 1)))

    def model(self, state: object) -> nn.Module:
        pairs = itertools.pairwise((64, *self.hidden))
        layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers, nn.Linear(self.hidden[-1], 10))

    def loss(self, model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return cross_entropy(model(batch[0]), batch[1])


def by_hand(task: Mlp, data: Rows, lr: float, epochs: int, batch_size: int, folder: Path) -> Iterator[float]:
    """Yields each epoch's validation loss, after writing its checkpoint."""
    (x, y), model = data.dataset.tensors, task.model({})
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0, fused=True)
    folder.mkdir(parents=True, exist_ok=True)
    for _ in range(epochs):
        for chosen in torch.randperm(len(x)).split(batch_size):
            optimizer.zero_grad()
            cross_entropy(model(x.index_select(0, chosen)), y.index_select(0, chosen)).backward()
            optimizer.step()
        with torch.no_grad():
            loss = task.loss(model, data.val.tensors).item()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "checkpoint.pt")
        yield loss
