"""The disk that a pruned sweep takes, in whole models: python benchmarks/disk.py [--width 1024] [--limit 30]

Twenty trials and `pruning=imp` run twice, with MLflow on: with the default bound, and with one of `--limit` models.
The results folder is measured twenty times a second, and a file with two hard links counts once.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mlp import Mlp


def disk_bytes(folder):
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                found = os.lstat(os.path.join(parent, name))
                sizes[found.st_ino] = found.st_size
    return sum(sizes.values())


def watched_sweep(home, hidden, words):
    """Returns the peak of the results folder, and the estimate that the sweep printed."""
    space = {
        "code": str(Path(__file__).resolve().parent),
        "task": {"_target_": "mlp.Mlp", "rows": 256, "hidden": hidden},
        "train": {"epochs": 3, "batch_size": 128, "lr": 1e-3},
        "search": {"train.lr": {"low": 1e-5, "high": 1e-2, "log": True}},
        "trials": 20,
        "name": "disk",
        "results": str(home / "results"),
    }
    (home / "space.yaml").write_text(json.dumps(space))
    command, peak = [sys.executable, "-m", "sweeps.run", f"space={home / 'space.yaml'}", "pruning=imp", *words], 0
    with open(home / "log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as sweep:
        while sweep.poll() is None:
            peak = max(peak, disk_bytes(home / "results"))
            time.sleep(0.05)
    printed = (home / "log").read_text()
    if sweep.returncode:
        sys.exit(printed)
    number, unit = re.search(r"Disk: up to about ([\d.,]+) (\w+)", printed).groups()
    return peak, float(number.replace(",", "")) * {"kB": 1e3, "MB": 1e6, "GB": 1e9}[unit]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--limit", type=float, default=30)
    options = parser.parse_args()
    hidden = (options.width, options.width)
    model = 4 * sum(weight.numel() for weight in Mlp(hidden=hidden).model({}).parameters())
    print(f"The model takes {model / 1e6:.1f} MB.")
    for words in ([], [f"keep.gigabytes={options.limit * model / 1e9}"]):
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "results")
            peak, estimate = watched_sweep(Path(folder), hidden, words)
            at_end, own = disk_bytes(results), disk_bytes(results / "disk")
            clean = [sys.executable, "-m", "sweeps.clean", results / "disk", "delete=true"]
            subprocess.run(clean, check=True, capture_output=True)
            sizes = {"estimate": estimate, "peak": peak, "at the end": at_end, "of that MLflow's": at_end - own}
            sizes["cleaned"] = disk_bytes(results)
        print(words or "default", ", ".join(f"{name} {size / model:.1f}x" for name, size in sizes.items()), flush=True)


if __name__ == "__main__":
    main()
