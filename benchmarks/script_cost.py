"""What a trial of a script costs beyond running that script: python benchmarks/script_cost.py [TRIALS]

One slot runs a script that only prints nine reports, with Ray and MLflow on. A trial's cost is the median time from one
start of the script to the next. The peer starts the same script in a plain loop.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import sweeps

SCRIPT = """
import sys, time
with open(sys.argv[2], "a") as file:
    print(time.time(), file=file)
for epoch in range(9):
    print(f"epoch {epoch} val_acc={float(sys.argv[4]) * epoch}")
"""
SPACE = """
script: train.py
args: {save_starts: swept.log, lr: 0.1}
objective: val_acc
search: {args.lr: {low: 0.01, high: 1.0}}
"""


def seconds_between(starts: Path) -> float:
    return statistics.median(b - a for a, b in itertools.pairwise(map(float, starts.read_text().split())))


def main(trials: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "train.py").write_text(SCRIPT)
        (folder / "space.yaml").write_text(SPACE)
        sweeps.sweep(folder / "space.yaml", trials=trials, slots=1, finalists=0, results=folder / "results")
        for _ in range(trials):
            command = [sys.executable, "train.py", "--save_starts", "alone.log", "--lr", "0.1"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
        swept, alone = seconds_between(folder / "swept.log"), seconds_between(folder / "alone.log")
    print(f"\nA trial takes {swept:.3f} s and the script alone {alone:.3f} s: {swept - alone:.3f} s more.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 40)
