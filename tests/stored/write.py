"""Write a release's archives, with that release's own code. README.md says how to run it."""

import contextlib
import importlib.util
import json
import linecache
import os
import shutil
import sys
import tarfile
import types
from pathlib import Path

import numpy as np
import pandas as pd
import torch

HOME = Path("/tmp/user")
IS_LATER = Path(importlib.util.find_spec("sweeps").origin).with_name("stages").exists()
"""Whether the release is c02f0c3, and not the first."""
OWN_TASK = """
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import TensorDataset

from trainables import Rows, Task


@dataclass(frozen=True)
class Own(Task):
    width: int = 8
    repeats: int = 1
    half: bool = False

    def data(self):
        x = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0)).repeat(self.repeats, 1) / 4
        return Rows(TensorDataset(x, x[:, :1] - x[:, 1:]), test=0.2)

    def model(self, state):
        body = nn.Sequential(nn.Linear(2, self.width), nn.Dropout(0.2), nn.Tanh())
        return nn.Sequential(body, nn.Linear(self.width, 1)).to(torch.bfloat16 if self.half else torch.float32)

    def predict(self, model, batch):
        return model(batch[0].to(torch.bfloat16 if self.half else torch.float32)).float()

    def loss(self, model, batch):
        return nn.functional.mse_loss(self.predict(model, batch), batch[1])
"""
OWN_SPACE = """
task: {_target_: own.Own}
train: {epochs: 3, lr: 0.03, batch_size: 16}
search: {train.lr: {low: 1e-3, high: 0.1, log: true}}
"""
FORECAST_SPACE = """
task: {_target_: trainables.tasks.forecast.Forecast, path: series.csv}
train: {epochs: 1}
objective: val/mse_last
search: {train.lr: {low: 1e-4, high: 0.01, log: true}}
"""
PFN_SPACE = """
task: {_target_: trainables.tasks.pfn.Pfn}
train: {epochs: 1, batch_size: 2}
objective: val/mse
search: {train.lr: {low: 1e-4, high: 0.01, log: true}}
"""
SCRIPT = """
import argparse

import trainables

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
for epoch in (1, 2):
    (trainables.trial_folder() / "model.txt").write_text(f"{args.lr} {epoch}")
    trainables.log(val_acc=(1 - abs(args.lr - 0.3)) * epoch / 2, epoch=epoch)
"""
SCRIPT_SPACE = """
script: train.py
args: {lr: 0.1}
objective: {metric: val_acc, mode: max}
search: {args.lr: {low: 0.0, high: 1.0}}
"""
CELL = """
import trainables

PEAK = 0.3

def train(lr):
    for epoch in (1, 2):
        trainables.log(acc=(1 - abs(lr - PEAK)) * epoch / 2)

space = {"function": train, "args": {"lr": 0.1}, "search": {"args.lr": {"low": 0.0, "high": 1.0}}, "objective": "acc"}
"""

ONE = "trials=1 finalists=0"
FORECAST = "task.context=16 task.horizon=4 task.patch=4 task.width=8 task.heads=2 task.devices=2 task.steps_per_epoch=3"
FORECAST += " task.val_windows=16"
PFN = "task.width=8 task.steps_per_epoch=2 task.val_examples=4"
SHORT_PFN = f"{PFN} task.history=24 task.horizon=8 task.infill=2 train.epochs=1 train.batch_size=2"
OWN = {"own.py": OWN_TASK, "space.yaml": OWN_SPACE}
SMALL_VIT = "task.width=8 task.heads=2 task.devices=2 train.epochs=2 train.batch_size=512"
SMALL_OPERATOR = "task.fourier_width=4 task.modes=2 task.width=8 train.steps=2 train.warmup_steps=1"
SMALL_VARIANTS = "task.width=8 task.depth=1 task.heads=1 task.window=3 train.epochs=1 train.batch_size=512"
CASES = {
    "lenet": ({}, f"space=lenet {ONE} task.size=2 train.epochs=1"),
    "vit": ({}, f"space=vit name=s {ONE} {SMALL_VIT}"),
    "tabular": ({}, f"space=tabular name=s {ONE} task.path=table.csv task.target=y train.epochs=2"),
    "forecast": ({}, f"space=forecast name=s {ONE} {FORECAST} task.path=series.csv train.epochs=2"),
    "forecast_full": ({}, f"space=forecast_full name=s {ONE} {FORECAST} task.path=series.csv train.epochs=2"),
    "forecast_defaults": ({"space.yaml": FORECAST_SPACE}, f"space=space.yaml {ONE} {FORECAST}"),
    "pfn": ({}, f"space=pfn name=s {ONE} {PFN} train.epochs=1 train.batch_size=2 train.warmup_steps=1"),
    "pfn_full": ({}, f"space=pfn_full name=s {ONE} {SHORT_PFN} task.conv_layers=2 task.layers=1"),
    "pfn_defaults": ({"space.yaml": PFN_SPACE}, f"space=space.yaml {ONE} {PFN}"),
    "operator": ({}, f"space=operator name=s {ONE} {SMALL_OPERATOR}"),
    "reconstruct": ({}, f"space=reconstruct name=s {ONE} task.width=8 train.epochs=1"),
    "variants": ({}, f"space=variants name=s {ONE} {SMALL_VARIANTS}"),
    "pruned": (OWN, f"space=space.yaml {ONE} pruning=imp pruning.sparsity=0.36"),
}
LATER_CASES = {
    "deployed": (OWN, f"space=space.yaml {ONE} deploy=smallest pruning=none"),
    "paused": (OWN, "space=space.yaml trials=4 finalists=0 train.epochs=9 keep.stopped=10"),
    "copies": (OWN, f"space=space.yaml {ONE} task.repeats=3 folds.count=2"),
    "frozen": (OWN, f"space=space.yaml {ONE} train.freeze=['0']"),
    "half": (OWN, f"space=space.yaml {ONE} task.half=true"),
    "script": ({"train.py": SCRIPT, "space.yaml": SCRIPT_SPACE}, "space=space.yaml trials=2 finalists=0"),
    "function": ({"cell.py": CELL}, "trials=2 finalists=0"),
}
"""These need what the first release lacked."""


def tables():
    """Generated tables, by file name."""
    random = np.random.default_rng(0)
    hours = np.arange(700)
    series = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=len(hours), freq="h")})
    series["load"] = (10 + hours / 100 + np.sin(hours * np.pi / 12) + random.normal(0, 0.1, len(hours))).round(3)
    table = pd.DataFrame({"x": random.normal(size=80).round(3), "colour": random.choice(["red", "blue"], 80)})
    table["y"] = np.where(table["x"] + (table["colour"] == "red") > 0.5, "yes", "no")
    return {"series.csv": series, "table.csv": table}


def new_rows(case):
    """A table to predict on, or None if the task takes none."""
    if case in ("lenet", "vit"):
        pixels = 4 if case == "lenet" else 64
        return pd.DataFrame(np.random.default_rng(1).random((3, pixels)).round(2)).add_prefix("pixel_")
    if case == "tabular":
        return pd.DataFrame({"x": [-1.5, 0.2, 0.9], "colour": ["red", "blue", "red"]})
    if case == "variants":
        from trainables.tasks.variants.synthetic import synthetic_scans

        return synthetic_scans()[0][["protein", "variant"]][::500]
    if case.startswith(("forecast", "pfn")) and IS_LATER:
        return tables()["series.csv"]
    return None


def interrupt(job, event):
    if job.kind == "train":
        raise KeyboardInterrupt


def run(case, words, on_event=None):
    """Run a command in this process, and return the sweep's folder."""
    import sweeps
    from sweeps import api
    from sweeps.driver import run_sweep
    from tests.support import InlinePool

    pool = InlinePool(on_event=on_event)
    api.run_sweep = lambda config: run_sweep(config, pool.open if IS_LATER else lambda *_: contextlib.nullcontext(pool))
    if case != "function":
        return Path(sweeps.sweep(words[0].removeprefix("space="), *words[1:]).folder)
    script = sys.modules["__main__"]
    sys.modules["__main__"] = cell = types.ModuleType("__main__")
    linecache.cache["<cell>"] = (0, None, CELL.splitlines(keepends=True), "<cell>")
    exec(compile(CELL, "<cell>", "exec"), vars(cell))
    try:
        return Path(sweeps.sweep(cell.space, *words).folder)
    finally:
        sys.modules["__main__"] = script


def record_predictions(case, folder, part):
    """Save the MLflow model of `best/` or `pruned/`, and what each way of predicting gives."""
    from mlflow import pyfunc

    import sweeps
    from sweeps.api import exported_task
    from trainables.data import parts
    from trainables.storage import Location

    packages = importlib.import_module(f"sweeps.{'tracking' if IS_LATER else 'record'}.model_package")
    settings = importlib.import_module("trainables.data.settings") if IS_LATER else parts
    source = Location(str(folder / part))
    exported = (source / "export.json").read_json()
    task = exported_task(source)
    result = sweeps.load(folder)
    batch = parts.load_data(task, settings.FoldSettings()).fold(0).sets["val"].batch(0, 2)
    if case in ("lenet", "vit"):
        batch = [torch.rand(batch[0].shape), batch[1]]  # no public image is kept
    with torch.no_grad():
        found = {
            "batch": batch,
            "predict": task.predict(result.model if part == "best" else result.pruned_model, batch),
        }

    if (rows := new_rows(case)) is not None:
        rows.to_csv("new.csv", index=False)
        importlib.import_module("sweeps.predict").main([str(folder), "input=new.csv", "output=predicted.csv"])

    package = Path("mlflow", part).absolute()
    package.mkdir(parents=True)
    packages.save_package(source, part, exported, str(package), "m-0", "0")
    served = pyfunc.load_model(str(package))
    (package / "data" / "platform.zip").unlink()
    if exported["interface"]["kind"] == "table":
        served.predict(pd.read_csv("new.csv")).to_csv("served.csv", index=False)
    else:
        leaves = {}
        layouts = importlib.import_module(f"sweeps.{'serving' if IS_LATER else 'record'}.batch_layout")
        layouts.flatten(batch, leaves)
        arrays = {spec["name"]: leaves[spec["name"]].numpy() for spec in exported["interface"]["inputs"]}
        outputs = served.predict(arrays if len(arrays) > 1 else next(iter(arrays.values())))
        found["arrays"] = {name: torch.tensor(array) for name, array in arrays.items()}
        found["served"] = {name: torch.tensor(array) for name, array in as_named(outputs).items()}
    torch.save(found, f"{part}.pt")


def as_named(outputs):
    return outputs if isinstance(outputs, dict) else {"output": outputs}


def record_deployed(folder):
    from mlflow import pyfunc

    from sweeps.tracking.model_package import save_deployed
    from trainables.storage import Location

    package = Path("mlflow", "deployed").absolute()
    save_deployed(Location(str(folder / "deploy" / "model.onnx")), str(package), "m-1", "0")
    rows = np.random.default_rng(3).random((2, 2)).astype("float32")
    (outputs,) = pyfunc.load_model(str(package)).predict(rows).values()
    np.savez("deployed.npz", rows=rows, outputs=outputs)


def extension(case):
    """Words that make the sweep train more."""
    if case == "pruned":
        return ["pruning.sparsity=0.488"]
    if case == "paused":
        return ["stopping=none"]
    return ["stopping=none", f"trials={3 if case in ('script', 'function') else 2}"]


def write_case(case, files, command, target):
    home = HOME / case
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    os.chdir(home)
    for name, text in files.items():
        Path(name).write_text(text.lstrip())
    for name, table in tables().items():
        if name in command + "".join(files.values()):
            table.to_csv(name, index=False)
    words = [*command.split(), "tracking.uri=none"]
    folder = run(case, words)
    if case == "paused":
        with contextlib.suppress(KeyboardInterrupt):
            run(case, [*words, "stopping=none"], on_event=interrupt)
    for part in ("best", "pruned"):
        if (folder / part / "model.safetensors").exists():
            record_predictions(case, folder, part)
    if case == "deployed":
        record_deployed(folder)

    # The release extends the sweep itself, and the folder is then put back as it was.
    kept = shutil.copytree(folder, HOME / "kept")
    more = extension(case)
    assert run(case, [*words, *more]) == folder
    for name in ("trials.csv", "pruning.csv"):
        if (folder / name).exists():
            shutil.copy(folder / name, f"extended_{name}")
    added = [trial for trial in sorted(folder.glob("trials/*")) if not (kept / "trials" / trial.name).exists()]
    values = [json.loads((trial / "trial.json").read_text())["values"] for trial in added]
    shutil.rmtree(folder)
    kept.rename(folder)
    Path("case.json").write_text(json.dumps({"words": words, "more": more, "added": values, "folder": folder.name}))

    def neutral(member):
        if Path(member.name).name in ("__pycache__", "report.html"):
            return None
        member.uname = member.gname = ""
        return member

    with tarfile.open(target / f"{case}.tar.xz", "w:xz", dereference=True) as archive:
        archive.add(home, ".", filter=neutral)
    sys.modules.pop("own", None)


if __name__ == "__main__":
    archives = Path(sys.argv[1]).absolute()
    archives.mkdir(exist_ok=True)
    cases = CASES | (LATER_CASES if IS_LATER else {})
    for chosen in sys.argv[2:] or cases:
        write_case(chosen, *cases[chosen], archives)
