"""Record learning curves of built-in tasks, as tables for benchmarks/search.py.

    python benchmarks/record_curves.py FOLDER [--rows 250] [--tasks tabular lenet]

Every run has a warm-up and a cosine schedule, under which early ranks say less about final ones.
"""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from search_spaces import Space
from trainables import Task, fit
from trainables.tasks.lenet import LeNet
from trainables.tasks.tabular import Tabular

TRAIN = {"epochs": 25, "warmup_epochs": 2, "schedule": "cosine", "batch_size": 256, "val_batch_size": 4096}
SHARED = {
    "train.lr": {"low": 1e-4, "high": 0.1, "log": True},
    "train.weight_decay": {"low": 1e-4, "high": 1.0, "log": True},
    "train.beta1": {"low": 0.5, "high": 0.95},
    "task.dropout": {"low": 0.0, "high": 0.5},
}
WIDTHS = {"low": 16, "high": 128, "log": True}
TASKS: dict[str, tuple[type[Task], dict[str, Any]]] = {
    "tabular": (Tabular, {**SHARED, "task.width": WIDTHS, "task.depth": {"low": 1, "high": 3}}),
    "lenet": (LeNet, {**SHARED, "task.hidden1": WIDTHS, "task.hidden2": WIDTHS}),
}


def curve(kind: type[Task], values: dict[str, Any]) -> list[float]:
    """The validation loss after each epoch, and NaN once the run has diverged."""
    task, train = (
        {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        for prefix in ("task.", "train.")
    )
    losses: list[float] = []
    with contextlib.suppress(FloatingPointError):
        fit(kind(**task), TRAIN | train, on_report=lambda report: losses.append(report["metrics"]["val/loss"]))
    return losses + [np.nan] * (TRAIN["epochs"] - len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=250)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.tasks:
        kind, search = TASKS[name]
        space = Space(search, [], lambda key: None, lambda key, values: values[key])
        configs = np.random.default_rng(0).random((args.rows, len(space.keys)))
        loss = np.array([curve(kind, space.point(position) or {}) for position in configs.tolist()])
        np.savez(args.folder / f"{name}.npz", names=np.array(space.keys), configs=configs, loss=loss)
        print(f"{args.folder / name}.npz: {len(loss)} curves")


if __name__ == "__main__":
    main()
