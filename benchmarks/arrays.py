"""`operator` and `reconstruct` on a folder of shards, under a memory cap that is smaller than the data.

python benchmarks/arrays.py [--gigabytes 2]
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from trainables import fit
from trainables.tasks.operator import Operator
from trainables.tasks.reconstruct import Reconstruct

SHARD_SHAPE = (128, 32, 32, 64)  # 32 MiB: examples of 32 x 32 x 64, or trajectories of 32 frames
CAP_BYTES = 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2)
    gigabytes = parser.parse_args().gigabytes
    with tempfile.TemporaryDirectory() as name:
        folder, x = Path(name), np.random.default_rng(0).standard_normal(SHARD_SHAPE, "float32")
        for number in range(round(gigabytes * 2**30 / x.nbytes)):
            np.save(folder / f"x_{number}.npy", x + number)
            np.save(folder / f"y_{number}.npy", x[..., :1] + number)
        before = psutil.Process().memory_info()
        resource.setrlimit(resource.RLIMIT_AS, (before.vms + CAP_BYTES, resource.RLIM_INFINITY))
        for task in (Operator(folder), Reconstruct(folder, "x", "y", trajectories=True)):
            start = time.process_time()
            run = fit(task, {"steps": 10, "batch_size": 8}, folds={"val_fraction": 0.01})
            with torch.no_grad():
                task.report(run.model, run.data)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - before.rss / 2**20
            print(
                f"{type(task).__name__}: {gigabytes:g} GiB of data under a cap of {CAP_BYTES / 2**30:g} GiB more than "
                f"the imports; peak so far {peak:.0f} MiB more, {time.process_time() - start:.0f} CPU s",
                flush=True,
            )


if __name__ == "__main__":
    main()
