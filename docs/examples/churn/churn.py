from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from trainables import Rows, Task, read_table


class Net(nn.Module):
    def __init__(self, mean, std, width):
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)
        self.layers = nn.Sequential(nn.Linear(len(mean), width), nn.ReLU(), nn.Linear(width, 2))

    def forward(self, x):
        return self.layers((x - self.mean) / self.std)


@dataclass(frozen=True)
class Churn(Task):
    path: Path  # fields are settings: task.path, task.width
    width: int = 64

    data_fields = ("path",)  # trials that agree on these share the loaded data

    def data(self):
        table = read_table(self.path)
        x = torch.tensor(table.drop(columns="left").to_numpy("float32"))
        y = torch.tensor(table["left"].to_numpy("int64"))
        return Rows(TensorDataset(x, y), labels=y, test=0.2)

    def prepare(self, train):  # sees the training rows alone
        return {"mean": train.tensors[0].mean(0), "std": train.tensors[0].std(0)}

    def model(self, state):
        return Net(state["mean"], state["std"], self.width)

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def score(self, predictions, targets):
        return {"accuracy": (predictions.argmax(1) == targets).float().mean()}
