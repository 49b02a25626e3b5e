"""How much of the Pareto front early stopping finds, for how many epochs, in real sweeps with two objectives.

    python -m benchmarks.front [--problems size two_tasks] [--seeds 5] [--trials 30] [--set stopping=asha ...]

A default sweep is compared with two that train every trial fully: itself, extended with `stopping=none`, so that the
trials are the same; and a separate one with `stopping=none`, whose sampler sees whole curves. Each objective is scaled
to run from 0 to 1 along the full sweep's front, and the hypervolume is taken up to 1.1. Sizes count as logarithms.
"""

import argparse
import contextlib
import io
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import yaml
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from tests.support import sweep_inline
from trainables import Rows, Task

REFERENCE = 1.1


@dataclass(frozen=True)
class Digits(Task):
    """An MLP that classifies scikit-learn's 8x8 digits."""

    width: int = 32
    dropout: float = 0.1

    data_fields = ()

    def data(self) -> Rows:
        images, labels = map(torch.tensor, load_digits(return_X_y=True))
        return Rows(TensorDataset(images.float() / 16, labels), labels=labels)

    def model(self, state: Any) -> nn.Module:
        return nn.Sequential(nn.Linear(64, self.width), nn.ReLU(), nn.Dropout(self.dropout), nn.Linear(self.width, 10))

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


@dataclass(frozen=True)
class TwoTasks(Task):
    """Two regressions compete for a few hidden units. `balance` weighs their losses."""

    balance: float = 0.5
    dropout: float = 0.0

    data_fields = ()

    def data(self) -> Rows:
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randn(1500, 12, generator=generator)
        hidden = torch.randn(2, 12, 4, generator=generator)
        targets = (inputs @ hidden).tanh().mean(dim=-1).T + 0.1 * torch.randn(1500, 2, generator=generator)
        return Rows(TensorDataset(inputs, targets))

    def model(self, state: Any) -> nn.Module:
        return nn.Sequential(nn.Linear(12, 4), nn.Tanh(), nn.Dropout(self.dropout), nn.Linear(4, 2))

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        first, second = (model(batch[0]) - batch[1]).square().mean(dim=0)
        return self.balance * first + (1 - self.balance) * second

    def score(self, predictions: Tensor, targets: Tensor) -> dict[str, float]:
        first, second = (predictions - targets).square().mean(dim=0).tolist()
        return {"first_mse": first, "second_mse": second}


SHARED = {
    "train.lr": {"low": 1e-3, "high": 0.3, "log": True},
    "train.weight_decay": {"low": 1e-4, "high": 1.0, "log": True},
    "task.dropout": {"low": 0.0, "high": 0.3},
}
PROBLEMS: dict[str, tuple[str, list[str], dict[str, Any]]] = {
    "size": ("Digits", ["val/loss", "parameters"], {"task.width": {"low": 4, "high": 128, "log": True}}),
    "two_tasks": ("TwoTasks", ["val/first_mse", "val/second_mse"], {"task.balance": {"low": 0.02, "high": 0.98}}),
}


def hypervolume(points: np.ndarray) -> float:
    """The area that these (point, 2) costs dominate, below the reference."""
    area = 0.0
    lowest = REFERENCE
    for first, second in sorted(points.tolist()):
        if first < REFERENCE and second < lowest:
            area += (REFERENCE - first) * (lowest - second)
            lowest = second
    return area


def hypervolume_ratio(found: np.ndarray, full: np.ndarray) -> float:
    """The hypervolume of the points `found` over that of the `full` sweep's."""
    ends = np.array([min(full.tolist()), min(full[:, ::-1].tolist())[::-1]])
    best = ends.min(axis=0)
    span = np.where(np.ptp(ends, axis=0) > 0, np.ptp(ends, axis=0), np.ptp(full, axis=0))  # a front may be one point
    return hypervolume((found - best) / span) / hypervolume((full - best) / span)


def sweep(space: Path, objectives: list[str], *words: str) -> tuple[np.ndarray, float]:
    """Run or extend a sweep. Returns the costs of its complete trials, and the epochs of all."""
    with contextlib.redirect_stdout(io.StringIO()):
        table = pd.read_csv(sweep_inline(space, *words) / "trials.csv")
    complete = table[table["state"] == "complete"]
    columns = ["score", *objectives[1:]]
    costs = [np.log(complete[name]) if name == "parameters" else complete[name] for name in columns]
    return np.column_stack(costs), float(table["epochs"].sum())


def compare(problem: str, seed: int, trials: int, words: list[str]) -> dict[str, float]:
    task, objectives, own_ranges = PROBLEMS[problem]
    described = {
        "task": {"_target_": f"benchmarks.front.{task}"},
        "train": {"epochs": 20, "batch_size": 256, "lr": 0.01},
        "objective": [{"metric": name, "mode": "min"} for name in objectives],
        "search": SHARED | own_ranges,
        "trials": trials,
        "finalists": 0,
        "seed": seed,
    }
    with tempfile.TemporaryDirectory() as folder:
        space = Path(folder) / "front.yaml"
        space.write_text(yaml.safe_dump(described))
        found, epochs = sweep(space, objectives, "name=stopped", *words)
        same, _ = sweep(space, objectives, "name=stopped", "stopping=none")
        separate, full_epochs = sweep(space, objectives, "name=full", "stopping=none")
    return {
        "share of the epochs": epochs / full_epochs,
        "hypervolume, of the same trials'": hypervolume_ratio(found, same),
        "of a separate sweep's": hypervolume_ratio(found, separate),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--set", nargs="+", default=[], help="overrides of the sweep that stops trials")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for problem in args.problems:
        table = pd.DataFrame([compare(problem, seed, args.trials, args.set) for seed in range(args.seeds)])
        print(f"{problem}, by seed\n{pd.concat([table, table.agg(['mean'])]).round(3).to_string()}\n", flush=True)


if __name__ == "__main__":
    main()
