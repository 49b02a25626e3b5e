"""A user's task: a small classifier, with switches for the ways in which trials go wrong."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from trainables import Rows, Task


class Net(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.hidden, self.drop, self.head = nn.Linear(8, width), nn.Dropout(dropout), nn.Linear(width, 2)

    def forward(self, x):
        return self.head(self.drop(self.hidden(x).relu()))


def device_side_assert(*arguments):
    raise torch.AcceleratorError("CUDA error: device-side assert triggered")


@dataclass(frozen=True)
class Toy(Task):
    rows: int = 200
    width: int = 16
    heads: int = 1
    dropout: float = 0.0
    label: str = ""
    step_seconds: float = 0.0
    fault: str = "none"  # a case of `after_update`, from `fault_step` on, for widths from `fault_width`
    fault_step: int = 2
    fault_width: int = 0
    fault_rank: int = 0
    fault_slot: int = -1  # if given, the fault happens in that slot alone
    poison: str = ""  # a file; the process whose id it holds gets a CUDA error that sticks
    once: str = ""  # a file; with it, the fault happens only until that exists
    trace: str = ""  # a file that gets a line for each load of the data and each first update
    loads: int = 0  # the second update waits until the trace shows this many loads, so that a slow slot takes part

    data_fields = ("rows", "trace")

    def note(self, what):
        if self.trace:
            ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
            with open(self.trace, "a") as file:
                file.write(f"{what} {os.getpid()} {ranks}\n")

    def data(self):
        self.note("data")
        x = torch.randn(self.rows, 8)
        y = (x[:, 0] * x[:, 1] + x[:, 2] > 0).long()
        return Rows(TensorDataset(x, y), labels=y, test=0.2)

    def model(self, state):
        return Net(self.width, self.dropout)

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def score(self, predictions, targets):
        return {"accuracy": (predictions.argmax(1) == targets).float().mean()}

    def after_update(self, model, progress):
        time.sleep(self.step_seconds)
        if progress.step == 1:
            self.note("train")
        while self.loads and progress.step == 2 and Path(self.trace).read_text().count("data") < self.loads:
            time.sleep(0.1)
        if self.poison and os.path.exists(self.poison) and Path(self.poison).read_text() == str(os.getpid()):
            device_side_assert()
        if self.fault == "none" or progress.step < self.fault_step or self.width < self.fault_width:
            return
        if torch.distributed.is_initialized() and torch.distributed.get_rank() != self.fault_rank:
            return
        if self.fault_slot >= 0:
            import ray.train

            if not ray.train.get_context().get_experiment_name().startswith(f"slot-{self.fault_slot}-"):
                return
        if self.once:
            if os.path.exists(self.once):
                return
            open(self.once, "w").close()
        match self.fault:
            case "nan":
                model.head.weight.fill_(float("nan"))
            case "worsen":
                model.head.bias[0] += 1
            case "bug":
                raise IndexError("the user's own bug")
            case "memory":
                torch.empty(2**60)
            case "assert":  # like CUDA's, it sticks: every later model of this process fails too
                Net.forward = device_side_assert
                device_side_assert()
            case "collective":  # like NCCL's, destroying the group now waits for the other ranks
                torch.distributed.destroy_process_group = lambda: time.sleep(3600)
                raise IndexError("the user's own bug")
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(3600)
