"""The training loop against a bare one, at updates of about a millisecond: python benchmarks/loop.py

Both validate and write a checkpoint every epoch. They run in turns, and the median of the ratios is reported.
A third loop is ours without its direct call of torch's fused Adam kernel, to show what that private call is worth.

On a GPU: --device cuda --bf16 [--compile] --width 4096 --batch-size 1024. That has never been run on one.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from mlp import Mlp, by_hand

from trainables import fit
from trainables.training.optimizers import QuickStep

EPOCHS, UPDATES_PER_EPOCH = 4, 256


def timed(action: object) -> tuple[float, float]:
    started = time.perf_counter(), time.process_time()
    action()  # type: ignore[operator]
    return time.perf_counter() - started[0], time.process_time() - started[1]


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--width", type=int, default=192)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=15)
    return parser.parse_args()


def main() -> None:
    torch.set_num_threads(1)
    options = read_options()
    task = Mlp(rows=UPDATES_PER_EPOCH * options.batch_size, hidden=(options.width,) * 2)
    steps = EPOCHS * UPDATES_PER_EPOCH
    settings = {"epochs": EPOCHS, "batch_size": options.batch_size, "val_batch_size": task.rows}
    settings |= {"precision": "bf16" if options.bf16 else "fp32", "compile": options.compile}

    def bare() -> None:
        how = options.device, options.bf16, options.compile
        list(by_hand(task, task.data(), 1e-3, EPOCHS, options.batch_size, Path(folder), *how))

    def ours() -> None:
        fit(task, settings, device=options.device)

    def with_public_step() -> None:
        with mock.patch.object(QuickStep, "__call__", lambda self, _: self.optimizer.step()):
            ours()

    loops = {"bare": bare, "ours": ours, "ours with optimizer.step()": with_public_step}
    with tempfile.TemporaryDirectory() as folder:
        rounds = [{name: timed(loop) for name, loop in loops.items()} for _ in range(options.rounds + 1)][1:]
    for index, clock in enumerate(("wall", "processor")):
        for name in loops:
            ms = 1000 * statistics.median(one[name][index] for one in rounds) / steps
            low, middle, high = statistics.quantiles([one[name][index] / one["bare"][index] for one in rounds], n=4)
            print(f"{clock:>9} per update, {name}: {ms:.3f} ms, {middle:.3f}x ({low:.3f} to {high:.3f})")


if __name__ == "__main__":
    main()
