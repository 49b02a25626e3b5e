"""The cost of a trial, beside hand-written glue: python benchmarks/overhead.py [NAME ...] [--rounds 5] [--trials 60]

60 trials of a small MLP on two cores. Start-up is the time from the command to its first report. The steady rate is
taken from the end of the first third of the trials until the last has ended and, where MLflow is on, has been closed
there. The arrangements take turns for five rounds, and medians are shown. The slowest runs once, with six trials.

Run it without a network: the peers start a stock Ray.
"""

import argparse
import collections
import compileall
import contextlib
import functools
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent.resolve()
SLOWEST = "trainer_per_trial"
ARRANGEMENTS = {
    "bare": "two bare processes (the limit)",
    "ours": "this project, with MLflow, report and registry",
    "optuna_mlflow": "two Optuna + MLflow processes",
    "tune_mlflow": "Tune with reuse_actors and Ray's MLflow callback",
    "tune_alone": "Tune with reuse_actors, no MLflow",
    "trainer_per_trial": "a TorchTrainer in every Tune trial, as documented",
}
SPACE = {
    "code": str(HERE),
    "task": {"_target_": "mlp.Mlp"},
    "train": {"epochs": 10, "batch_size": 32, "val_batch_size": 512},
    "search": {"train.lr": {"low": 1e-4, "high": 1e-2, "log": True}},
    "stopping": "none",
    "finalists": 0,
    "results": ".",
    "name": "sweep",
}


@functools.cache
def _connection(folder: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"file:{folder}/mlflow.db?mode=ro", uri=True)


def closed_in_mlflow(folder: Path) -> int:
    query = "SELECT count(*) FROM runs WHERE status = 'FINISHED' AND name != 'sweep'"
    with contextlib.suppress(sqlite3.Error):
        return _connection(folder).execute(query).fetchall()[0][0]
    return 0


def times(name: str, folder: Path) -> tuple[list[float], list[float]]:
    """When each trial first reported, and when it ended."""
    if name != "ours":
        first, last = ([float(line) for line in (folder / file).read_text().split()] for file in ("reports", "ends"))
        return first, last
    trials = [json.loads(path.read_text()) for path in folder.glob("sweep/trials/*/trial.json")]
    return [trial["runs"][0]["history"][0]["time"] for trial in trials], [trial["ended"] for trial in trials]


def measure(name: str, trials: int, folder: Path) -> tuple[float, float, float]:
    (folder / "space.yaml").write_text(json.dumps(SPACE | {"trials": trials}))
    words = (
        ["-m", "sweeps.run", "space=space.yaml"]
        if name == "ours"
        else [HERE / "overhead_peers.py", name, folder, trials]
    )
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (HERE, HERE.parent)))
    started, mirrored = time.time(), None
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(
            [sys.executable, *map(str, words)], cwd=folder, env=environment, stdout=log, stderr=log
        )
        while process.poll() is None:
            time.sleep(0.1)
            mirrored = mirrored or (time.time() if closed_in_mlflow(folder) == trials else None)
    total = time.time() - started
    if process.returncode:
        raise SystemExit((folder / "log").read_text()[-3000:])
    reports, ends = times(name, folder)
    if len(ends) != trials or ((folder / "mlflow.db").exists() and mirrored is None):
        raise SystemExit(f"{name} finished {len(ends)} of {trials} trials, or did not close them all in MLflow.")
    skipped = trials // 3
    steady = (max(*ends, mirrored or 0) - sorted(ends)[skipped - 1]) / (trials - skipped)
    return min(reports) - started, steady, total


def ratio(own: list[float], other: list[float]) -> str:
    """The median and the range of the ratios within each round."""
    ratios = [mine / theirs for mine, theirs in zip(own, other, strict=False)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(ARRANGEMENTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=60, help="an even number")
    options = parser.parse_args()
    for package in ("sweeps", "trainables", "search_spaces"):
        compileall.compile_dir(HERE.parent / package, quiet=1)  # as pip does, and has done for the peers
    counts = {name: min(6, options.trials) if name == SLOWEST else options.trials for name in options.names}
    first, steady, whole = (collections.defaultdict(list) for _ in range(3))
    for turn in range(options.rounds):
        for name in (name for name in options.names if not (turn and name == SLOWEST)):
            with tempfile.TemporaryDirectory() as folder:
                figures = measure(name, counts[name], Path(folder))
            for series, figure in zip((first, steady, whole), figures, strict=True):
                series[name].append(figure)
            print(name, *(f"{figure:.3f}" for figure in figures), file=sys.stderr)
    print(
        "| Arrangement | Trials | First report, s | Steady, s per trial | Against the limit | Whole command, s "
        "| Against Optuna + MLflow |\n|---|---|---|---|---|---|---|"
    )
    for name in options.names:
        print(
            f"| {ARRANGEMENTS[name]} | {counts[name]} | {statistics.median(first[name]):.1f} "
            f"| {statistics.median(steady[name]):.3f} | {ratio(steady[name], steady['bare'])} "
            f"| {statistics.median(whole[name]):.0f} | {ratio(whole[name], whole['optuna_mlflow'])} |"
        )


if __name__ == "__main__":
    main()
