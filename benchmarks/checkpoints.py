"""What a large model and a long run cost, beside a bare loop: python benchmarks/checkpoints.py [MILLIONS] [VALIDATIONS]

Memory is the peak of a fresh process. Ours does what a slot does: the check before a search, a run that pauses, and its
resume. The bare loop trains with the same optimiser and calls `torch.save`.
"""

import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from mlp import Mlp, by_hand

from trainables.checks.preflight import preflight
from trainables.fitting import read_arguments
from trainables.storage import Location
from trainables.training.checkpoints import Checkpoints
from trainables.training.loop import train
from trainables.training.parallel import Ranks
from trainables.training.spec import Callbacks

WIDTH, ROWS, BATCH_SIZE, ROUNDS = 2048, 16, 8, 5


def large(millions: float) -> Mlp:
    return Mlp(rows=ROWS, hidden=(WIDTH,) * (round(millions * 1e6 / WIDTH**2) + 1))


def peak_mb(ours: bool, millions: float) -> float:
    task = large(millions)
    with tempfile.TemporaryDirectory() as folder:
        if ours:
            spec, fold = read_arguments(task, {"epochs": 2, "batch_size": BATCH_SIZE}, None, None, 0, 0)
            preflight(spec, fold, Ranks())
            for callbacks in (Callbacks(pauses=[ROWS], go_on=lambda: False), Callbacks()):
                train(spec, fold, Location(folder), Ranks(), callbacks)
        else:
            list(by_hand(task, task.data(), 1e-3, 2, BATCH_SIZE, Path(folder)))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def seconds(action: Callable[[], object]) -> tuple[float, float]:
    """By the clock, and of the processor."""
    started = time.perf_counter(), time.process_time()
    action()
    return time.perf_counter() - started[0], time.process_time() - started[1]


def checkpoint_rounds(millions: float) -> list[list[tuple[float, float]]]:
    """Time, in turns, a `torch.save` over its last file that then waits for the disk, and our checkpoint."""
    state = large(millions).model({}).state_dict()
    latest = {part: {name: tensor.clone() for name, tensor in state.items()} for part in ("model", "means", "squares")}
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Location(folder))

        def bare() -> None:
            torch.save(latest, path := Path(folder, "bare.pt"))
            with open(path, "r+b") as file:
                os.fsync(file.fileno())

        saves = (bare, lambda: checkpoints.write_latest(latest, None))
        return [[seconds(save) for save in saves] for _ in range(ROUNDS + 1)][1:]


def validation_ms(count: int) -> tuple[float, float]:
    """Processor time from one validation to the next, in the first twelfth of a run and in the last."""
    spec, fold = read_arguments(Mlp(rows=64), {"steps": count, "val_steps": 1}, None, None, 0, 0)
    times: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        train(spec, fold, Location(folder), Ranks(), Callbacks(lambda _: times.append(time.process_time())))
    part = count // 12
    return 1000 * (times[part] - times[0]) / part, 1000 * (times[-2] - times[-2 - part]) / part


def main(millions: float = 50, validations: float = 1200) -> None:
    torch.set_num_threads(1)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        bare, ours = pool.map(peak_mb, (False, True), (millions, millions))
    print(f"peak memory, {millions:g}M parameters: bare {bare:.0f} MB, ours {ours:.0f} MB, {ours / bare:.2f}x")
    rounds = checkpoint_rounds(millions)
    for index, clock in enumerate(("wall", "processor")):
        bare, ours = (statistics.median(one[side][index] for one in rounds) for side in (0, 1))
        print(f"a checkpoint, {clock} time: torch.save and fsync {bare:.2f} s, ours {ours:.2f} s, {ours / bare:.2f}x")
    first, last = validation_ms(int(validations))
    print(f"{validations:g} validations: {first:.2f} ms each at the start, {last:.2f} ms at the end")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
