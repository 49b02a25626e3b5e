"""`train.shard` on two CPU workers, beside bare loops: python benchmarks/sharding.py [MILLIONS] [UPDATES]

Each loop runs in two fresh processes. It trains with fused AdamW, and validates and saves halfway and at the end.
Memory is the larger of the workers' peaks. Time is that of an update, in the second half. Last, one process loads the
sharded run's weights into two models and scores both, as an export does.

Ours starts with the settings for glibc's allocator that a sweep gives its workers, and so does the `tuned` bare loop.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from mlp import Mlp
from torch import nn

from trainables.checks.files import FileChecks
from trainables.fitting import read_arguments
from trainables.models.weights import read_weights
from trainables.storage import Location
from trainables.training.adapting import rebuild
from trainables.training.evaluation import Evaluator
from trainables.training.loop import train
from trainables.training.parallel import Ranks
from trainables.training.settings import SHARDED_ON_CPU
from trainables.training.spec import Callbacks

WIDTH, BATCH_SIZE = 1024, 16


class Block(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class Deep(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.embed = nn.Linear(64, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embed(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


@dataclass(frozen=True)
class Large(Mlp):
    depth: int = 24

    def model(self, state: object) -> nn.Module:
        return Deep(self.depth)


def ours(task: Large, folder: Path) -> float:
    settings = {"epochs": 2, "batch_size": BATCH_SIZE, "lr": 1e-5, "shard": "layers"}
    spec, fold = read_arguments(task, settings, None, None, 0, 0)
    metrics = train(spec, fold, Location(str(folder)), Ranks.current("cpu"), Callbacks()).history[-1]["metrics"]
    return metrics["speed/step_ms"] + metrics["speed/data_ms"]


def bare(task: Large, folder: Path, is_sharded: bool) -> float:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    model = task.model({})
    if is_sharded:
        for module in (*model.layers, model):
            fully_shard(module)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0, fused=True)
    data = task.data()
    for _ in range(2):
        started = time.perf_counter()
        for rows in torch.arange(task.rows).split(BATCH_SIZE):
            optimizer.zero_grad()
            task.loss(model, data.dataset[rows.chunk(2)[dist.get_rank()]]).backward()
            optimizer.step()
        update_ms = 1000 * (time.perf_counter() - started) * BATCH_SIZE / task.rows
        with torch.no_grad():
            task.loss(model, data.val.tensors)
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    return update_ms


def worker(loop: str, rank: int, task: Large, folder: Path) -> tuple[float, float]:
    """Return the peak in megabytes, and the milliseconds of an update."""
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=(folder / f"{loop.split()[-1]}.store").as_uri(), rank=rank, world_size=2
    )
    update_ms = ours(task, folder / loop) if loop == "ours" else bare(task, folder / loop, "FSDP2" in loop)
    dist.destroy_process_group()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, update_ms


def copies_in_a_check(task: Large, folder: Path) -> float:
    """Return the most memory that no file backs, in whole models."""
    torch.set_num_threads(1)
    spec, fold = read_arguments(task, {}, None, None, 0, 0)
    file = next(folder.glob("best-*"))
    readings = []
    over = threading.Event()

    def watch() -> None:
        while not over.wait(0.005):
            memory = psutil.Process().memory_info()
            readings.append(memory.rss - memory.shared)

    watcher = threading.Thread(target=watch)
    watcher.start()
    time.sleep(0.1)
    evaluator = Evaluator(task, rebuild(task, read_weights(Location(str(file))), file), spec.train, Ranks())
    checks = FileChecks(evaluator, fold.sets["val"], {}, "val/loss", "best")
    checks.check_weights(Location(str(folder)), file.name)
    over.set()
    watcher.join()
    assert checks.findings[file.name].agrees
    return (max(readings) - readings[0]) / file.stat().st_size


def main(millions: float = 200, updates: float = 12) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    task = Large(rows=BATCH_SIZE * int(updates) // 2, depth=round(millions * 1e6 / (8 * WIDTH**2)))
    found = {}
    new_processes = partial(ProcessPoolExecutor, 2, multiprocessing.get_context("spawn"))
    loops = {"bare DDP": {}, "bare FSDP2": {}, "bare FSDP2, tuned": SHARDED_ON_CPU, "ours": SHARDED_ON_CPU}
    with tempfile.TemporaryDirectory() as temporary:
        for loop, variables in loops.items():
            with mock.patch.dict(os.environ, variables), new_processes() as pool:
                workers = [pool.submit(worker, loop, rank, task, Path(temporary)) for rank in range(2)]
                found[loop] = [max(figures) for figures in zip(*(one.result() for one in workers), strict=True)]
        with new_processes() as pool:
            copies = pool.submit(copies_in_a_check, task, Path(temporary, "ours")).result()
    for loop, (peak, ms) in found.items():
        memory, speed = (own / peer for own, peer in zip(found["ours"], (peak, ms), strict=True))
        print(f"{loop}: {peak:.0f} MB, {ms:.0f} ms an update; ours is {memory:.2f}x in memory and {speed:.2f}x in time")
    print(f"checking its weight file takes {copies:.2f} copies of the model")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
