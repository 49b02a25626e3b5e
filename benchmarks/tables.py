"""Big tables: `read_table` beside pandas, `sweeps.predict` on a wide file, and the memory of the tabular report.

python benchmarks/tables.py [read] [predict] [report] [--scale 10]

Each measurement has a fresh process. Memory is that process's peak, less what it held after its imports.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parent.parent))


def customers(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(rows, 4)).round(4)).add_prefix("x")
    table["x0"] = table["x0"].mask(random.random(rows) < 0.05)
    table["visits"] = random.poisson(5, rows)
    table["region"] = random.choice(["north", "south", "east", "west"], rows)
    table["joined"] = pd.Timestamp("2015-01-01") + pd.to_timedelta(random.integers(3000, size=rows), unit="D")
    return table.assign(left=random.choice(["yes", "no"], rows))


def measurements(rows: int, columns: int) -> pd.DataFrame:
    return pd.DataFrame(np.random.default_rng(0).normal(size=(rows, columns)).round(4)).add_prefix("x")


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def measure(work: str, path: str) -> dict[str, float]:
    """Runs in the fresh process."""
    from trainables import read_table

    calls = {
        "ours": lambda: read_table(path),
        "pandas": lambda: pd.read_csv(path),
        "pandas_german": lambda: pd.read_csv(path, sep=";", decimal=","),
    }
    call = prepared_report(path) if work == "report" else calls[work]
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before, start = megabytes("VmRSS"), time.process_time()
    call()
    return {"seconds": time.process_time() - start, "megabytes": megabytes("VmHWM") - before}


def prepared_report(path: str):
    import torch

    from trainables import fit
    from trainables.tasks.tabular import Tabular

    task = Tabular(Path(path), "left")
    run = fit(task, {"steps": 1})
    return torch.no_grad()(lambda: task.report(run.model, run.data))


def in_fresh_process(work: str, path: Path) -> dict[str, float]:
    return json.loads(subprocess.check_output([sys.executable, __file__, "--measure", work, str(path)]))


def read(folder: Path, scale: float) -> None:
    rows, path = int(1_000_000 * scale), folder / "table.csv"
    german = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y"}
    files = [
        ("customers", lambda: customers(rows), {}),
        ("the same, saved in German", lambda: customers(rows), german),
        ("wide", lambda: measurements(1000, int(2000 * scale)), {}),
    ]
    print("| Table | Rows x columns | CPU s | pandas | Ratio | MB | pandas | Ratio |\n" + "|---" * 8 + "|")
    for name, make, options in files:
        (table := make()).to_csv(path, index=False, **options)
        shape = "{:,} x {:,}".format(*table.shape)
        del table
        ours, peer = in_fresh_process("ours", path), in_fresh_process("pandas_german" if options else "pandas", path)
        figures = (f"{ours[key]:.1f} | {peer[key]:.1f} | {ours[key] / peer[key]:.1f}x" for key in ours)
        print(f"| {name} | {shape} | {' | '.join(figures)} |", flush=True)


def predict(folder: Path, scale: float) -> None:
    from tests.support import sweep_inline

    table = measurements(1000, int(2000 * scale))
    table.to_parquet(folder / "new.parquet")
    table[:100].assign(label=np.resize(["a", "b"], 100)).to_parquet(folder / "train.parquet")
    words = [f"task.path={folder / 'train.parquet'}", "task.target=label", "trials=1", "finalists=0", "train.epochs=1"]
    sweep = sweep_inline("tabular", *words, results=folder)
    for output in ("out.parquet", "out.csv"):
        command = [sys.executable, "-m", "sweeps.predict", str(sweep), f"input={folder / 'new.parquet'}"]
        start, before = time.perf_counter(), os.times()
        subprocess.run([*command, f"output={folder / output}"], check=True, stdout=subprocess.DEVNULL)
        cpu = sum(os.times()[2:4]) - sum(before[2:4])
        print(f"predict, {table.shape} to {output}: {time.perf_counter() - start:.1f} s ({cpu:.1f} CPU s)", flush=True)


def report(folder: Path, scale: float) -> None:
    for rows in (80_000, int(150_000 * scale)):  # the first just fills the sample of training rows
        random = np.random.default_rng(0)
        text = {f"code{index}": np.char.add("c", random.integers(100, size=rows).astype(str)) for index in range(10)}
        customers(rows).assign(**text).to_parquet(folder / "text.parquet")
        found = in_fresh_process("report", folder / "text.parquet")
        print(f"report, {rows:,} rows: {found['megabytes']:.0f} MB more, {found['seconds']:.1f} CPU s", flush=True)


def main() -> None:
    parts = {"read": read, "predict": predict, "report": report}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    if args.measure:
        print(json.dumps(measure(*args.measure)))
        return
    with tempfile.TemporaryDirectory() as folder:
        for name in args.parts:
            parts[name](Path(folder), args.scale)


if __name__ == "__main__":
    main()
