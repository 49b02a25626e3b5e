"""Default tabular sweeps: scikit-learn's breast-cancer table as CSV, and two generated tables with non-linear rules.

python benchmarks/tabular.py
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from omegaconf import OmegaConf
from sklearn.datasets import load_breast_cancer

from trainables import fit, load_model, read_table
from trainables.tasks.tabular import Tabular

TABLES = ("breast_cancer", "smooth", "wavy")


def write_generated_table(path: Path, rule: str, seed: int, rows: int = 2000) -> None:
    """Synthetic customers with an ID, text columns, a date and gaps. `churn` depends on products of the columns."""
    random = np.random.default_rng(seed)
    usage, age = random.normal(size=(2, rows))
    plan = random.choice(["basic", "plus", "pro"], rows)
    region = random.choice(["north", "south", "east", "west"], rows)
    sign = np.where(plan == "basic", -1, 1)
    risk = {
        "smooth": 2.5 * usage * sign + 1.5 * (age**2 - 1) + 2 * np.sin(2 * age) * (region == "north"),
        "wavy": 2.5 * np.sin(3 * usage) * sign + 2 * np.cos(4 * age) * np.where(region == "north", -1, 1),
    }[rule]
    table = pd.DataFrame(
        {
            "customer_id": [f"C{number:05d}" for number in range(rows)],
            "usage_gb": (40 + 10 * usage).round(1),
            "age": (45 + 9 * age).round(),
            "plan": plan,
            "region": region,
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(1500, size=rows), unit="D"),
            "churn": np.where(risk + 0.5 * random.logistic(size=rows) > 0, "yes", "no"),
        }
    )
    for name in ("usage_gb", "age", "region"):
        table[name] = table[name].mask(random.random(rows) < 0.05)
    table.to_csv(path, index=False)


def write_breast_cancer(path: Path) -> None:
    load_breast_cancer(as_frame=True).frame.to_csv(path, index=False)


def compare(path: Path, target: str, fresh: Path | None = None) -> None:
    """Run the default sweep, and print its winner beside trial 0's settings and the report's baselines."""
    folder, started = path.with_suffix(""), time.perf_counter()
    settings = [f"task.path={path}", f"task.target={target}", f"results={folder.parent}", f"name={folder.name}"]
    subprocess.run([sys.executable, "-m", "sweeps.run", "space=tabular", *settings], check=True)
    best = json.loads((folder / "summary.json").read_text())["best"]
    print(f"\n{path.name}: trial {best['trial']} wins, in {time.perf_counter() - started:.0f} s")

    task = Tabular(path=path, target=target)
    chosen = {
        name: best["settings"][f"task.{name}"] for name in ("width", "depth", "dropout", "scaling", "frequencies")
    }
    winner = load_model(replace(task, **chosen), folder)
    # A sweep scores only its winner on the test rows, so trial 0 is trained again here, on the same split.
    first = fit(task, dict(OmegaConf.load(str(files("search_spaces") / "tabular.yaml")).train))
    parts = {name: first.data[name] for name in ("val", "test")}
    if fresh:
        table = read_table(fresh)
        batch = (
            *task.inputs(table, first.state),
            torch.tensor(table[target].map(first.state["classes"].index).to_list()),
        )
        parts["fresh"] = SimpleNamespace(batches=lambda size: [batch])
    for name, part in parts.items():
        with torch.no_grad():
            ours, theirs = (
                task.report(model, {"train": first.data["train"], "test": part})["baselines"]
                for model in (winner, first.model)
            )
        rows = pd.concat([ours.replace({"network": "winner"}), theirs[:1].assign(model="trial 0")]).assign(set=name)
        print(rows.sort_values("auroc", ascending=False).round(4).to_string(index=False), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    with tempfile.TemporaryDirectory() as temporary:
        for name in parser.parse_args().only:
            path, fresh = Path(temporary, f"{name}.csv"), Path(temporary, "fresh.csv")
            if name == "breast_cancer":
                write_breast_cancer(path)
                compare(path, "target")
            else:
                write_generated_table(path, name, seed=0)
                # The table's own 400 test rows are too few to tell two good networks apart.
                write_generated_table(fresh, name, seed=1, rows=50_000)
                compare(path, "churn", fresh)


if __name__ == "__main__":
    main()
