"""The training loop against a bare one, at updates of about a millisecond: python benchmarks/loop.py

Both validate and write a checkpoint every epoch. They run in turns, and the median of the ratios is reported.
A third loop is ours without its direct call of torch's fused Adam kernel, to show what that private call is worth.
"""

import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from mlp import Mlp, by_hand

from trainables import fit
from trainables.training.optimizers import QuickStep

TASK, EPOCHS, BATCH_SIZE, ROUNDS = Mlp(rows=16384, hidden=(192, 192)), 4, 64, 15


def timed(action: object) -> tuple[float, float]:
    started = time.perf_counter(), time.process_time()
    action()  # type: ignore[operator]
    return time.perf_counter() - started[0], time.process_time() - started[1]


def main() -> None:
    torch.set_num_threads(1)
    steps = EPOCHS * TASK.rows // BATCH_SIZE
    settings = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "val_batch_size": TASK.rows}

    def with_public_step() -> None:
        with mock.patch.object(QuickStep, "__call__", lambda self, _: self.optimizer.step()):
            fit(TASK, settings, device="cpu")

    with tempfile.TemporaryDirectory() as folder:
        loops = {
            "bare": lambda: list(by_hand(TASK, TASK.data(), 1e-3, EPOCHS, BATCH_SIZE, Path(folder))),
            "ours": lambda: fit(TASK, settings, device="cpu"),
            "ours with optimizer.step()": with_public_step,
        }
        rounds = [{name: timed(loop) for name, loop in loops.items()} for _ in range(ROUNDS + 1)][1:]
    for index, clock in enumerate(("wall", "processor")):
        for name in loops:
            ms = 1000 * statistics.median(one[name][index] for one in rounds) / steps
            low, middle, high = statistics.quantiles([one[name][index] / one["bare"][index] for one in rounds], n=4)
            print(f"{clock:>9} per update, {name}: {ms:.3f} ms, {middle:.3f}x ({low:.3f} to {high:.3f})")


if __name__ == "__main__":
    main()
