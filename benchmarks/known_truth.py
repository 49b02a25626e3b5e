"""Small generated data sets on which a configuration's true score is known, since more rows can always be drawn."""

import contextlib
import io
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import yaml
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from tests.support import read_json, sweep_inline
from trainables import Rows, Task

TRUE_ROWS = 10_000
GROUP_ROWS = 5


@dataclass(frozen=True)
class Generated(Task):
    """Two classes, from a noisy linear rule that `table` seeds.

    With `width` 0 the model is logistic regression from zero weights, which the seed hardly moves. A network with
    dropout has much seed noise. The rows of a group, and neighbours in time, share half of their variance.
    """

    table: int = 0
    rows: int = 500
    features: int = 30
    signal: float = 2.0
    split: Literal["random", "groups", "time", "own", "folds"] = "random"
    width: int = 0
    dropout: float = 0.0
    l2: float = 0.01

    data_fields = ("table", "rows", "features", "signal", "split")

    def draw(self, rows: int, seed: int) -> tuple[Tensor, Tensor]:
        rule = torch.randn(self.features, generator=torch.Generator().manual_seed(self.table))
        chance = torch.Generator().manual_seed(seed)
        values = torch.randn(rows, self.features + 1, generator=chance)
        if self.split in ("groups", "time"):
            shared = torch.randn(rows // GROUP_ROWS, self.features + 1, generator=chance)
            values = (values + shared.repeat_interleave(GROUP_ROWS, 0)) / 2**0.5
        x = values[:, 1:]
        return x, (self.signal * x @ rule / rule.norm() + 1.7 * values[:, 0] > 0).float()

    def data(self) -> Rows:
        x, y = self.draw(self.rows, 10**6 + self.table)
        if self.split == "own":
            held = self.rows // 5
            return Rows(TensorDataset(x[held:], y[held:]), val=TensorDataset(x[:held], y[:held]))
        sides = {"groups": {"groups": np.arange(self.rows) // GROUP_ROWS}, "time": {"times": np.arange(self.rows)}}
        return Rows(TensorDataset(x, y), **sides.get(self.split, {}))

    def model(self, state: Any) -> nn.Module:
        if self.width:
            layers = nn.Linear(self.features, self.width), nn.ReLU(), nn.Dropout(self.dropout), nn.Linear(self.width, 1)
            return nn.Sequential(*layers)
        line = nn.Linear(self.features, 1)
        nn.init.zeros_(line.weight)
        nn.init.zeros_(line.bias)
        return line

    def loss(self, model: Any, batch: Any) -> Tensor:
        loss = nn.functional.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1])
        if not model.training:
            return loss
        return loss + self.l2 / 2 * sum(weight.square().sum() for weight in model.parameters() if weight.ndim > 1)


@lru_cache(maxsize=1)
def _rows_of(data: Generated) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """A table's own rows, and many more from the same source."""
    return data.data().dataset.tensors, data.draw(TRUE_ROWS, 2 * 10**6 + data.table)


def row_losses(task: Generated, train: dict[str, Any], rows: np.ndarray, seeds: int) -> np.ndarray:
    """The loss on each of many new rows of a configuration that trains on these `rows`, averaged over seeds.

    Their mean is the truth. This is plain SGD, with none of the loop that it is to judge.
    """
    (x, y), (new_x, new_y) = _rows_of(Generated(**{name: getattr(task, name) for name in task.data_fields}))
    losses = []
    for seed in range(seeds):
        torch.manual_seed(10**6 + seed)
        model = task.model({})
        for _ in range(train["epochs"]):
            for batch in torch.from_numpy(rows)[torch.randperm(len(rows))].split(train["batch_size"]):
                gradients = torch.autograd.grad(task.loss(model, (x[batch], y[batch])), list(model.parameters()))
                for weight, gradient in zip(model.parameters(), gradients, strict=True):
                    weight.data -= train["lr"] * gradient
        logits = model.eval()(new_x)[:, 0].detach()
        losses.append(nn.functional.binary_cross_entropy_with_logits(logits, new_y, reduction="none").numpy())
    return np.mean(losses, axis=0)


def sweep_quietly(folder: Path, space: dict[str, Any]) -> Path:
    """Run a space's real stages in this process, without Ray or MLflow. Returns the sweep's folder."""
    (folder / "generated.yaml").write_text(yaml.safe_dump(space))
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return sweep_inline(folder / "generated.yaml")


def trial_of(sweep: Path, number: int) -> dict[str, Any]:
    return read_json(sweep / "trials" / f"{number:04d}" / "trial.json")
