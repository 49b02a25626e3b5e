"""Burgers trajectories rebuilt from every fourth point, by each architecture and by ridge regression per frame.

    python benchmarks/reconstruct.py FOLDER

FOLDER holds burgers_sparse.npz, derived from the Burgers data of neuraloperator/neuraloperator (MIT): Y is 800
trajectories of 17 frames and 16 points, and X is Y[:, :, ::4]. The last 20% of the trajectories are the test set.
Validation trajectories pick the checkpoints and the architecture.
"""

import argparse
import sys
import time
from pathlib import Path

import pandas as pd
import torch

import trainables
from trainables.tasks.reconstruct import Reconstruct

TARGET = 0.0010
ARCHITECTURES = ("mlp_transformer", "cnn_transformer", "lstm")
TRAIN = {"batch_size": 32, "optimizer": "adam", "lr": 3e-3, "clip": 1.0, "schedule": "plateau", "plateau_patience": 3}


def measure(task: Reconstruct, epochs: int, seed: int) -> pd.DataFrame:
    started = time.process_time()
    result = trainables.fit(task, {**TRAIN, "epochs": epochs}, objective={"metric": "val/mse"}, seed=seed)
    seconds = time.process_time() - started
    print(f"{task.architecture}, seed {seed}: val/mse {result.score:.6f} after {seconds:.0f} CPU-seconds")
    with torch.no_grad():
        return task.report(result.model.eval(), result.data)["errors"].replace({"model": task.architecture})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    path = arguments.folder / "burgers_sparse.npz"
    errors = pd.concat(
        measure(Reconstruct(path=path, window=17, architecture=architecture), arguments.epochs, seed)
        for architecture in ARCHITECTURES
        for seed in range(arguments.seeds)
    )
    table = errors.groupby(["set", "method"])["mse"].agg(["mean", "min", "max"])
    print(f"\nMSE over {arguments.seeds} seeds\n{table.to_string(float_format='%.6f')}")
    chosen = table.loc["val"].loc[list(ARCHITECTURES), "mean"].idxmin()
    met = table.loc[("test", chosen), "mean"] < TARGET
    print(f"Chosen on validation: {chosen}. Target, test MSE under {TARGET}: {'met' if met else 'missed'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
