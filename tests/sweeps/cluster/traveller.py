"""A user's task that reads a file, says where it trains, and waits at one update for as long as a gate is shut."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset
from toy import Toy

from trainables import Rows


@dataclass(frozen=True)
class Traveller(Toy):
    path: Path = Path()

    data_fields = ("path",)

    def data(self):
        x = torch.from_numpy(np.load(self.path))
        y = (x[:, 0] * x[:, 1] + x[:, 2] > 0).long()
        return Rows(TensorDataset(x, y), labels=y, test=0.2)

    def after_update(self, model, progress):
        if progress.step == 10 and (shared := os.environ.get("SHARED")):
            with open(Path(shared, "places"), "a") as file:
                file.write(f"{os.environ['MACHINE']} {os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES') or '-'}\n")
            while Path(shared, "gate").exists():
                time.sleep(0.1)
