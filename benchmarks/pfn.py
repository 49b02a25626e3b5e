"""The in-context forecaster: zero-shot errors on real series, and muP's coordinate check.

python benchmarks/pfn.py zero-shot ETTh1.csv... [--seeds 3] [--set train.lr=0.01 ...]
python benchmarks/pfn.py mup
"""

import argparse
import dataclasses
import time
from pathlib import Path

import pandas as pd
import torch
from torch.utils.data import DataLoader

from sweeps.config.load import load_config
from sweeps.config.overrides import parse_overrides
from sweeps.config.tasks import build_task
from trainables import fit
from trainables.tasks.pfn import Pfn

WIDTHS = (64, 128, 256)
WATCHED = ("embedder.convs", "embedder.block", "pooling", "encoder.0", "decoder.0", "head")


def zero_shot(paths: list[Path], words: list[str], seeds: int) -> None:
    """Trial 0 of `space=pfn` with these overrides. Checkpoints are chosen on the prior, before real series are read."""
    config = load_config(parse_overrides(["space=pfn", *words]))
    recipe = config.recipe(config.baseline)
    task, rows = build_task(Pfn, recipe.task), []
    for seed in range(seeds):
        started = time.process_time()
        result = fit(task, recipe.train, objective={"metric": "val/mse"}, seed=seed)
        print(f"seed {seed}: trained in {time.process_time() - started:.0f} CPU-seconds", flush=True)
        sets = {"prior": result.data["test"].batches(64)}
        for path in paths:
            sets[path.name] = DataLoader(dataclasses.replace(task, series=path, series_windows=500).real_windows(), 64)
        for name, batches in sets.items():
            with torch.no_grad():
                pairs = [task.predict(result.model, batch) for batch in batches]
            targets = {key: torch.cat([target[key] for _, target in pairs]) for key in pairs[0][1]}
            rows.append({"data": name, "seed": seed, **task.score(torch.cat([one for one, _ in pairs]), targets)})
    print(pd.DataFrame(rows).sort_values(["data", "seed"]).round(3).to_string(index=False))


def activation_sizes(task: Pfn, seed: int) -> dict[str, float]:
    """The root mean square of each watched module's output, after a few large updates."""
    result = fit(task, {"steps": 5, "batch_size": 8, "lr": 1e-2}, seed=seed)
    sizes = {}
    for name in WATCHED:
        result.model.get_submodule(name).register_forward_hook(
            lambda _module, _inputs, output, name=name: sizes.update({name: float(output.square().mean().sqrt())})
        )
    with torch.no_grad():
        task.predict(result.model, next(result.data["val"].batches(16)))
    return sizes


def mup(seeds: int) -> None:
    for title, base_width in (("with muP", WIDTHS[0]), ("without", None)):
        table = pd.DataFrame()
        for width in WIDTHS:
            task = Pfn(width=width, mup_base_width=base_width, val_examples=16)
            table[width] = pd.DataFrame([activation_sizes(task, seed) for seed in range(seeds)]).mean()
        table["widest / narrowest"] = table[WIDTHS[-1]] / table[WIDTHS[0]]
        print(f"{title}\n{table.round(2)}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    real = commands.add_parser("zero-shot")
    real.add_argument("paths", nargs="+", type=Path)
    real.add_argument("--set", nargs="+", default=[], help="overrides, such as a sweep's winning values")
    for command in (real, commands.add_parser("mup")):
        command.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.command == "mup":
        mup(arguments.seeds)
    else:
        zero_shot(arguments.paths, arguments.set, arguments.seeds)


if __name__ == "__main__":
    main()
