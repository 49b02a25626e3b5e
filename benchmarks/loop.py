"""The training loop against a bare one, at updates of about a millisecond: python benchmarks/loop.py

Both validate and write a checkpoint every epoch. They run in turns, and the median of the ratios is reported.
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from mlp import Mlp, by_hand

from trainables import fit

TASK, EPOCHS, BATCH_SIZE, ROUNDS = Mlp(rows=16384, hidden=(192, 192)), 4, 64, 15


def timed(action: object) -> tuple[float, float]:
    started = time.perf_counter(), time.process_time()
    action()  # type: ignore[operator]
    return time.perf_counter() - started[0], time.process_time() - started[1]


def main() -> None:
    torch.set_num_threads(1)
    steps = EPOCHS * TASK.rows // BATCH_SIZE
    settings = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "val_batch_size": TASK.rows}
    with tempfile.TemporaryDirectory() as folder:
        pairs = [
            (
                timed(lambda: list(by_hand(TASK, TASK.data(), 1e-3, EPOCHS, BATCH_SIZE, Path(folder)))),
                timed(lambda: fit(TASK, settings, device="cpu")),
            )
            for _ in range(ROUNDS + 1)
        ][1:]
    for index, clock in enumerate(("wall", "processor")):
        bare, ours = (1000 * statistics.median(pair[side][index] for pair in pairs) / steps for side in (0, 1))
        low, middle, high = statistics.quantiles([pair[1][index] / pair[0][index] for pair in pairs], n=4)
        print(f"{clock:>9} per update: bare {bare:.3f} ms, ours {ours:.3f} ms, {middle:.3f}x ({low:.3f} to {high:.3f})")


if __name__ == "__main__":
    main()
