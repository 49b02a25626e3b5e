"""What a trial of a script costs beyond running that script: python benchmarks/script_cost.py [TRIALS]

One slot runs a script that reads a little data, prints nine reports and saves a file, with Ray and MLflow on. A trial's
cost is the time from one start of the script to the next. The peer starts the same script in a plain loop. This is
measured in a bare folder, and in one with 5,000 source files and 5 GB of data in sparse files.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import sweeps

SCRIPT = """
import argparse, time
parser = argparse.ArgumentParser()
parser.add_argument("--save_starts")
parser.add_argument("--lr", type=float)
args = parser.parse_args()
with open(args.save_starts, "a") as file:
    print(time.time(), file=file)
with open("data/shard-0.bin", "rb") as file:
    file.read(1000)
for epoch in range(9):
    print(f"epoch {epoch} val_acc={args.lr * epoch}")
with open("model.txt", "w") as file:
    print(args.lr, file=file)
"""
SPACE = """
script: train.py
args: {save_starts: STARTS, lr: 0.1}
objective: val_acc
search: {args.lr: {low: 0.01, high: 1.0}}
"""
PROJECTS = {"a bare folder": (0, 1), "5,000 files and 5 GB": (5000, 50)}
"""The number of source files, and of shards of 100 MB."""


def write_project(folder: Path, sources: int, shards: int) -> None:
    (folder / "data").mkdir(parents=True)
    for number in range(shards):
        with open(folder / "data" / f"shard-{number}.bin", "wb") as file:
            file.truncate(10**8)
    for number in range(sources):
        module = folder / "src" / f"package_{number // 20}" / f"module_{number}.py"
        module.parent.mkdir(parents=True, exist_ok=True)
        module.write_text(f"VALUE = {number}\n" * 200)
    (folder / "train.py").write_text(SCRIPT)


def seconds_between(starts: Path) -> list[float]:
    return [b - a for a, b in itertools.pairwise(map(float, starts.read_text().split()))]


def measure(home: Path, trials: int) -> str:
    code = home / "code"
    (code / "space.yaml").write_text(SPACE.replace("STARTS", str(home / "swept.log")))
    sweeps.sweep(code / "space.yaml", trials=trials, slots=1, finalists=0, results=code / "results")
    for _ in range(trials):
        command = [sys.executable, "train.py", "--save_starts", home / "alone.log", "--lr", "0.1"]
        subprocess.run(command, cwd=code, check=True, capture_output=True)
    swept = seconds_between(home / "swept.log")[-(trials - 1) :]
    alone = statistics.median(seconds_between(home / "alone.log"))
    median = statistics.median(swept)
    return (
        f"a trial takes {median:.3f} s (mean {statistics.fmean(swept):.3f} s) and the script alone {alone:.3f} s: "
        f"{median - alone:.3f} s more"
    )


def main(trials: int) -> None:
    lines = []
    for name, size in PROJECTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_project(Path(scratch, "code"), *size)
            lines.append(f"Beside {name}, {measure(Path(scratch), trials)}.")
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 40)
