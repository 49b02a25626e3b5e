from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import TensorDataset

from trainables import Rows, Task


class Net(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.hidden, self.head = scale, nn.Linear(2, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.hidden(x / self.scale).tanh())


@dataclass(frozen=True)
class Tiny(Task):
    def data(self):
        x = torch.cartesian_prod(torch.arange(6.0), torch.arange(6.0))  # the same on every machine
        return Rows(TensorDataset(x, (x[:, :1] - x[:, 1:]) / 4), test=0.2)

    def prepare(self, train):
        return {"scale": train.tensors[0].max()}

    def model(self, state):
        return Net(state["scale"])

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])
