"""The split forecaster on ETTh1's OT column, 512 points to 96: link pruning, the narrower control and message loss.

    python -m benchmarks.forecast ETTh1.csv [--seeds 3] [--after fresh] [--rows 14400] [--only dense|pruned]

The file is from zhouhaoyi/ETDataset (CC BY-ND 4.0). Validation windows pick every checkpoint. All errors are the last
token's, over every test window.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from tests.levels import each_level
from trainables import fit
from trainables.tasks.forecast import Forecast
from trainables.tasks.forecast.report import forecast_baselines, mean_score

TRAIN = {
    "epochs": 8,
    "batch_size": 32,
    "val_batch_size": 128,
    "lr": 1e-3,
    "weight_decay": 1e-3,
    "clip": 1.0,
    "warmup_epochs": 1,
    "schedule": "cosine",
    "score_before": True,
}
"""Trial 0 of `space=forecast`."""

OBJECTIVE = {"metric": "val/mse_last"}
SPARSITY, MESSAGE_LOSS = 0.9, 0.1


@torch.no_grad()
def figures(task: Forecast, result: Any) -> dict[str, float]:
    def error(message_loss: float) -> float:
        model = result.model.eval()
        return mean_score(lambda batch, p: task.token_errors(model, batch, p)[:, -1], result.data["test"], message_loss)

    clean, lossy = error(0), error(MESSAGE_LOSS)
    traffic = result.metrics["val/traffic"]
    return {"traffic": traffic, "val": result.score, "test": clean, "test, p=0.1": lossy, "ratio": lossy / clean}


def measure(task: Forecast, after: str, seed: int, only: str | None) -> dict[str, dict[str, float]]:
    pruning = {"structure": "groups", "schedule": "linear", "rate": 0.1, "sparsity": SPARSITY, "after": after}
    levels = each_level(task, TRAIN, pruning, objective=OBJECTIVE, seed=seed)
    dense = next(levels)
    found = {"dense": figures(task, dense.fitted)}
    if only != "dense":
        found["90% of links pruned"] = figures(task, list(levels)[-1].fitted)
    if only is None:
        for name, changed in (
            ("narrower control", replace(task, control_sparsity=SPARSITY)),
            ("trained at p=0.1", replace(task, message_loss=MESSAGE_LOSS)),
        ):
            found[name] = figures(changed, fit(changed, TRAIN, objective=OBJECTIVE, seed=seed))
    if seed == 0:
        for name, score in forecast_baselines(task).items():
            found[name] = {part: mean_score(score, dense.fitted.data[part], 0) for part in ("val", "test")}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--after", choices=["rewind_lr", "fresh", "finetune"], default="fresh")
    parser.add_argument("--rows", type=int, default=14_400, help="the span that papers usually take")
    parser.add_argument("--only", choices=["dense", "pruned"], help="stop after this model")
    arguments = parser.parse_args()
    task, tables = Forecast(path=arguments.path, columns=("OT",), rows=arguments.rows, statistics="causal"), []
    for seed in range(arguments.seeds):
        started = time.process_time()
        tables.append(pd.DataFrame(measure(task, arguments.after, seed, arguments.only)).T)
        print(f"seed {seed}, {time.process_time() - started:.0f} CPU-seconds\n{tables[-1].round(4)}\n", flush=True)
    mean = pd.concat(tables).groupby(level=0, sort=False).mean()
    print(f"mean over seeds\n{mean.round(4)}\n")
    if arguments.only != "dense":
        print(f"pruned / dense: {mean['test']['90% of links pruned'] / mean['test']['dense']:.3f}")


if __name__ == "__main__":
    main()
