"""The in-context forecaster: zero-shot errors on real series, and muP's coordinate check.

python benchmarks/pfn.py zero-shot ETTh1.csv [--day-ahead] [--seeds 3]
python benchmarks/pfn.py mup
"""

import argparse
import time
from pathlib import Path

import pandas as pd
import torch

from trainables import fit
from trainables.tasks.pfn import Pfn

TRAIN = {
    "epochs": 9,
    "batch_size": 8,
    "val_batch_size": 32,
    "lr": 3e-3,
    "beta2": 0.99,
    "clip": 1.0,
    "schedule": "restarts",
    "restart_epochs": 9,
    "min_lr": 1e-5,
    "warmup_steps": 20,
    "weight_decay": 1.77e-4,
    "weight_decay_end": 4.9e-2,
    "loss_weights": {"latent": 3.77e-3, "identification": 1e-7},
    "smoothing": 0.8,
}
"""Trial 0 of `space=pfn`."""

DAY_AHEAD = {"history": 72, "horizon": 24, "infill": 6, "conv_layers": 6, "steps_per_epoch": 400}
WIDTHS = (64, 128, 256)
WATCHED = ("embedder.convs", "embedder.block", "pooling", "encoder.0", "decoder.0", "head")


def zero_shot(path: Path, day_ahead: bool, seeds: int) -> None:
    """Checkpoints are chosen on the prior. The real series is only read afterwards."""
    sizes = DAY_AHEAD if day_ahead else {}
    rows = []
    for seed in range(seeds):
        started = time.process_time()
        result = fit(Pfn(**sizes), TRAIN, objective={"metric": "val/mse"}, seed=seed)
        seconds = time.process_time() - started
        task = Pfn(**sizes, series=path, series_windows=500)
        windows = task.real_windows()
        with torch.no_grad():
            pairs = [task.predict(result.model, batch) for batch in torch.utils.data.DataLoader(windows, 64)]
        targets = {key: torch.cat([target[key] for _, target in pairs]) for key in pairs[0][1]}
        real = task.score(torch.cat([forecast for forecast, _ in pairs]), targets)
        prior = {key.removeprefix("test/"): value for key, value in result.test().items()}
        prior = {key: prior[key] for key in real}
        rows += [{"data": "prior", "seed": seed, **prior}, {"data": path.name, "seed": seed, **real}]
        print(f"seed {seed}: trained in {seconds:.0f} CPU-seconds", flush=True)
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
    real.add_argument("path", type=Path)
    real.add_argument("--day-ahead", action="store_true", help="72 points to 24, with five times the updates")
    for command in (real, commands.add_parser("mup")):
        command.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.command == "mup":
        mup(arguments.seeds)
    else:
        zero_shot(arguments.path, arguments.day_ahead, arguments.seeds)


if __name__ == "__main__":
    main()
