"""Pruning LeNet on Fashion-MNIST in a script's own loop, against a task with the same recipe.

python benchmarks/own_loop_pruning.py FOLDER [--parts parity cost] [--epochs 4] [--seeds 3] [--rows 55000]

parity   pruning=imp to 90%: the first masks from the same dense weights, and each side's last level from its own
cost     processor time of an update with masks, over that of the script alone, in turns

The script is lenet_script.py. Its `main` is swept as a function, which spares each level the start of a Python.
"""

import argparse
import contextlib
import io
import re
import runpy
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import load_file
from torch import nn

sys.path.insert(0, str(Path(__file__).parent.parent))

import trainables
from benchmarks import lenet_script
from tests.support import InlinePool, read_json, sweep_inline

ANY_LOSS = {"tolerance": 1}
ACCURACY = {"metric": "val/accuracy", "mode": "max"}


@dataclass(frozen=True)
class SameRecipe(trainables.Task):
    folder: str
    rows: int

    def data(self) -> trainables.Rows:
        train, val = lenet_script.split(self.folder, self.rows)
        return trainables.Rows(train, val=val)

    def model(self, state: Any) -> nn.Module:
        return lenet_script.lenet()

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def score(self, predictions: Any, targets: Any) -> dict[str, float]:
        return {"accuracy": (predictions.argmax(1) == targets).double().mean().item()}


def sweep_script(home: Path, args: dict[str, Any], pruning: dict[str, Any], pool: InlinePool | None = None) -> Path:
    shutil.copy(lenet_script.__file__, home / "own_lenet.py")
    space = {"function": "own_lenet.main", "args": args, "objective": "val_acc", "trials": 1, "finalists": 0}
    (home / "own.yaml").write_text(yaml.safe_dump(space | {"pruning": pruning | ANY_LOSS}))
    with contextlib.redirect_stdout(io.StringIO()):
        return sweep_inline(home / "own.yaml", pool=pool)


def first_masks(levels: Path) -> dict[str, torch.Tensor]:
    [file] = levels.glob("01-*/best-*.safetensors")
    return {name: tensor for name, tensor in load_file(file).items() if name.startswith("mask:")}


def parity(options: argparse.Namespace) -> None:
    task = SameRecipe(options.folder, options.rows)
    train = {"epochs": options.epochs, "lr": 2e-3, "weight_decay": 0.01, "batch_size": 128, "schedule": "onecycle"}
    train["val_batch_size"] = lenet_script.VALIDATION_ROWS
    test = lenet_script.read(options.folder, "t10k")
    scores: dict[str, list[float]] = {}
    for seed in range(1, options.seeds + 1):
        with tempfile.TemporaryDirectory() as temporary:
            home = Path(temporary)
            args = {"data": options.folder, "rows": options.rows, "epochs": options.epochs, "seed": seed}
            folder = sweep_script(home, args, {"preset": "imp"})
            loaded = runpy.run_path(str(folder / "pruned" / "load.py"))["load"](lenet_script.lenet())
            chosen = read_json(folder / "summary.json")["pruning"]

            one_cut = {"sparsity": 0.3, "after": "none"}
            dense = folder / "best" / "model.safetensors"
            trainables.prune(task, one_cut, train, checkpoint=dense, objective=ACCURACY, folder=home / "task")
            ours = first_masks(folder / "pruning" / "levels")
            theirs = first_masks(home / "task")
        differing = sum(int((ours[name] != mask).sum()) for name, mask in theirs.items())
        pruned = trainables.prune(task, ANY_LOSS, train, objective=ACCURACY, seed=seed)
        assert chosen["sparsity"] == pruned.sparsity == 0.9
        size = sum(map(torch.numel, theirs.values()))
        print(f"seed {seed}: the first masks differ in {differing} of {size:,} weights", flush=True)
        found = {
            "script, validation": chosen["score"],
            "task, validation": pruned.score,
            "script, test": lenet_script.accuracy(loaded, test),
            "task, test": lenet_script.accuracy(pruned.model, test),
        }
        print("; ".join(f"{name} {score:.2%}" for name, score in found.items()), flush=True)
        for name, score in found.items():
            scores.setdefault(name, []).append(100 * score)
    for name, values in scores.items():
        each = ", ".join(f"{value:.2f}" for value in values)
        print(f"{name} at 90%: {statistics.fmean(values):.2f}% ({each})")


def cost(options: argparse.Namespace) -> None:
    for loader, name in enumerate(("batches by indexing", "batches from a DataLoader")):
        args = {"data": options.folder, "rows": options.rows, "epochs": options.epochs, "loader": loader}
        ratios = _ratios(args, options.turns)
        print(f"{name}: {statistics.median(ratios):.3f}x the script's update ({min(ratios):.3f} to {max(ratios):.3f})")


def _ratios(args: dict[str, Any], turns: int) -> list[float]:
    """Each level is followed by a run of the script alone, and their quickest epochs are compared."""
    attached: list[float] = []
    ratios = []

    def take_turn(job: Any, event: Any) -> None:
        if not re.match(r"level [1-9]", job.label):
            return
        if event.kind == "reports":
            attached.extend(report["metrics"]["update_ms"] for report in event.content)
        elif event.kind == "end":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                lenet_script.main(**args)
            ratios.append(min(attached) / min(map(float, re.findall(r"update_ms=(\S+)", printed.getvalue()))))
            attached.clear()

    with tempfile.TemporaryDirectory() as temporary:
        pruning = {"preset": "imp", "schedule": "linear", "rate": 0.9 / turns}
        sweep_script(Path(temporary), args, pruning, InlinePool(on_event=take_turn))
    return ratios


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--parts", nargs="+", default=["parity", "cost"])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=55000)
    parser.add_argument("--turns", type=int, default=9)
    given = parser.parse_args()
    torch.set_num_threads(1)
    for part in given.parts:
        {"parity": parity, "cost": cost}[part](given)
