"""The operator on Darcy flow: trained at 16x16, tested at 16x16 and 32x32, beside a mean field and ridge regression.

    python benchmarks/operator_darcy.py FOLDER

FOLDER holds darcy_train_16.pt, darcy_test_16.pt and darcy_test_32.pt from neuraloperator/neuraloperator (MIT).
A tenth of the training file picks each seed's checkpoint. The test files are scored once, after training.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
import torch
from torch.utils.data import DataLoader

import trainables
from trainables.tasks.operator import Operator

TARGET = 0.13
TRAIN = {
    "batch_size": 16,
    "lr": 5e-3,
    "weight_decay": 1e-2,
    "clip": 1.0,
    "warmup_steps": 50,
    "schedule": "cosine",
    "rollback": 3,
}


def finer_test_set(task: Operator, folder: Path) -> Any:
    """Kept out of the run itself, which would score it at every validation."""
    pairs = replace(task, test_path=folder / "darcy_test_32.pt").data().test
    return SimpleNamespace(batches=lambda size: DataLoader(pairs, size))


def measure(folder: Path, epochs: int, seed: int) -> pd.DataFrame:
    task = Operator(path=folder / "darcy_train_16.pt", test_path=folder / "darcy_test_16.pt")
    started = time.process_time()
    result = trainables.fit(
        task, {**TRAIN, "epochs": epochs}, objective={"metric": "val/rel_l2"}, folds={"val_fraction": 0.1}, seed=seed
    )
    print(f"seed {seed}: val/rel_l2 {result.score:.4f} after {time.process_time() - started:.0f} CPU-seconds")
    with torch.no_grad():
        return task.report(result.model.eval(), {**result.data, "test_32": finer_test_set(task, folder)})["errors"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    errors = pd.concat(measure(arguments.folder, arguments.epochs, seed) for seed in range(arguments.seeds))
    table = errors[errors["set"] != "val"].groupby(["grid", "method"])["rel_l2"].agg(["mean", "min", "max"])
    print(f"\nTest relative L2 over {arguments.seeds} seeds\n{table.to_string(float_format='%.4f')}")
    met = table.loc[("16x16", "model"), "mean"] < TARGET
    print(f"Target, under {TARGET} at 16x16: {'met' if met else 'missed'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
