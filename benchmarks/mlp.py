"""The workload of the speed benchmarks, as a task and as a loop written by hand: the same optimiser and data path."""

import contextlib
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


def by_hand(
    task: Mlp,
    data: Rows,
    lr: float,
    epochs: int,
    batch_size: int,
    folder: Path,
    device: str = "cpu",
    bf16: bool = False,
    compiled: bool = False,
) -> Iterator[float]:
    """Yields each epoch's validation loss, after writing its checkpoint. As in ours, the rows lie on the CPU."""
    (x, y), model = data.dataset.tensors, task.model({}).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0, fused=True)
    training_loss = torch.compile(task.loss) if compiled else task.loss
    autocast = torch.autocast(torch.device(device).type, torch.bfloat16) if bf16 else contextlib.nullcontext()
    folder.mkdir(parents=True, exist_ok=True)
    for _ in range(epochs):
        for chosen in torch.randperm(len(x)).split(batch_size):
            batch = [x.index_select(0, chosen), y.index_select(0, chosen)]
            if device != "cpu":
                batch = [one.to(device, non_blocking=True) for one in batch]
            optimizer.zero_grad()
            with autocast:
                loss = training_loss(model, batch)
            loss.backward()
            optimizer.step()
        with torch.no_grad(), autocast:
            score = task.loss(model, [one.to(device) for one in data.val.tensors]).item()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "checkpoint.pt")
        yield score
    if compiled:
        torch.compiler.reset()  # as after each of our runs, so that both compile once a run
