"""The in-context forecaster: zero-shot errors on real series, and muP's coordinate check.

python benchmarks/pfn.py series FOLDER                  # needs: pip install statsmodels pmdarima vega_datasets
python benchmarks/pfn.py zero-shot ETTh1.csv... --sweep results/NAME
python benchmarks/pfn.py zero-shot ETTh1.csv... [--seeds 3] [--set train.lr=0.01 ...]
python benchmarks/pfn.py mup
"""

import argparse
import dataclasses
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch.utils.data import DataLoader

import sweeps
from sweeps.api import exported_task
from sweeps.config.overrides import parse_overrides
from sweeps.config.tasks import build_task
from sweeps.loading import load_config
from trainables import fit
from trainables.storage import Location
from trainables.tasks.pfn import Pfn

WIDTHS = (64, 128, 256)
WATCHED = ("embedder.convs", "embedder.block", "pooling", "encoder.0", "decoder.0", "head")


def write_series(folder: Path) -> None:
    """Real series that Python packages ship, long enough for the context. Gaps in the CO2 record are interpolated."""
    statsmodels, vega = import_module("statsmodels.datasets"), import_module("vega_datasets").local_data
    tables = {
        "co2_weekly": statsmodels.co2.load_pandas().data.interpolate(),
        "sea_temperature_monthly": {"celsius": statsmodels.elnino.load_pandas().data.iloc[:, 1:].to_numpy().ravel()},
        "weather_daily": vega.seattle_weather()[["temp_max", "temp_min", "wind"]],
        "temperature_hourly": vega.seattle_temps()[["temp"]],
        "electricity_half_hourly": {"megawatts": import_module("pmdarima.datasets").load_taylor()},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        pd.DataFrame(table).to_csv(folder / f"{name}.csv", index=False)


@torch.no_grad()
def errors(task: Pfn, model: Any, paths: list[Path]) -> pd.DataFrame:
    """On 500 windows of each column. The model was chosen on the prior, before these files were read."""
    rows = []
    for path in paths:
        windows = dataclasses.replace(task, series=path, series_windows=500).real_sets()["series"]
        forecasts, parts = zip(*(task.predict(model, batch) for batch in DataLoader(windows, 64)), strict=True)
        targets = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        rows.append({"data": path.name, "period": windows.period, **task.score(torch.cat(forecasts), targets)})
    return pd.DataFrame(rows).round(3)


def zero_shot(paths: list[Path], words: list[str], seeds: int) -> None:
    """Train trial 0 of `space=pfn` with these overrides."""
    config = load_config(parse_overrides(["space=pfn", *words]))
    recipe = config.recipe(config.baseline)
    task = build_task(Pfn, recipe.program)
    for seed in range(seeds):
        started = time.process_time()
        result = fit(task, recipe.train, objective={"metric": "val/mse"}, seed=seed)
        print(f"seed {seed}: val/mse {result.score:.4f}, in {time.process_time() - started:.0f} CPU-seconds")
        print(errors(task, result.model.eval(), paths).to_string(index=False), flush=True)


def activation_sizes(task: Pfn, seed: int) -> dict[str, float]:
    """The root mean square of each watched module's output, after a few large updates."""
    result = fit(task, {"steps": 5, "batch_size": 8, "lr": 1e-2}, seed=seed)
    sizes = {}
    for name in WATCHED:
        result.model.get_submodule(name).register_forward_hook(
            lambda _module, _inputs, output, name=name: sizes.update({name: float(output.square().mean().sqrt())})
        )
    with torch.no_grad():
        task.predict(result.model, next(result.data["val"].batches(16)))
    return sizes


def mup(seeds: int) -> None:
    for title, base_width in (("with muP", WIDTHS[0]), ("without", None)):
        table = pd.DataFrame()
        for width in WIDTHS:
            task = Pfn(width=width, mup_base_width=base_width, val_examples=16, prior="calendar", context_channel=False)
            table[width] = pd.DataFrame([activation_sizes(task, seed) for seed in range(seeds)]).mean()
        table["widest / narrowest"] = table[WIDTHS[-1]] / table[WIDTHS[0]]
        print(f"{title}\n{table.round(2)}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("series").add_argument("folder", type=Path)
    real = commands.add_parser("zero-shot")
    real.add_argument("paths", nargs="+", type=Path)
    source = real.add_mutually_exclusive_group()
    source.add_argument("--sweep", help="score this sweep's winner, instead of training")
    source.add_argument("--set", nargs="+", default=[], help="overrides of trial 0")
    for command in (real, commands.add_parser("mup")):
        command.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.command == "mup":
        mup(arguments.seeds)
    elif arguments.command == "series":
        write_series(arguments.folder)
    elif arguments.sweep:
        task = exported_task(Location(arguments.sweep) / "best")
        assert isinstance(task, Pfn)
        print(errors(task, sweeps.load(arguments.sweep).model, arguments.paths).to_string(index=False))
    else:
        zero_shot(arguments.paths, arguments.set, arguments.seeds)


if __name__ == "__main__":
    main()
