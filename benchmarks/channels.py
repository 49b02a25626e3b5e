"""Channel cuts against Torch-Pruning, on a residual network with batch norm and Fashion-MNIST.

    pip install torch-pruning
    python benchmarks/channels.py FOLDER FASHION_MNIST [--seeds 1 2 3] [--epochs 3] [--steps 200] [--methods ...]

Every method starts from the same dense weights, which are kept in FOLDER. It makes one cut, to the target's number of
parameters, and is then fine-tuned by the same loop on the same batches. The peer's recipes run with a
uniform and with a global ratio, and its better one on the validation rows is what counts.
"""

import argparse
import copy
import json
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables import Rows, Task, fit, load_model
from trainables.data.parts import Fold, load_data
from trainables.data.settings import FoldSettings
from trainables.models.weights import read_weights
from trainables.pruning.levels import Level, plan_chains
from trainables.pruning.pruner import LevelPruner, level_spec
from trainables.pruning.settings import PruningSettings
from trainables.settings import Objective
from trainables.storage import Location
from trainables.tasks.images import load_images
from trainables.training.parallel import Ranks

BATCH = 128
CALIBRATION_ROWS = PruningSettings().calibration_rows
OURS: dict[str, dict[str, Any]] = {
    "ours, global": {"allocation": "global"},
    "ours, parameters": {"allocation": "parameters"},
    "ours, parameters, taylor": {"allocation": "parameters", "criterion": "taylor"},
}
PEERS = {f"{recipe}, {ratio}": (recipe, ratio) for recipe in ("magnitude", "taylor") for ratio in ("uniform", "global")}


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3, 1)
        self.skip = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


@dataclass(frozen=True)
class Fashion(Task):
    path: Path

    def data(self) -> Rows:
        return load_images(self.path, None)

    def model(self, state: Any) -> nn.Module:
        blocks = [Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
        return nn.Sequential(convolution(1, 16, 3, 2), nn.ReLU(), *blocks, *head)

    def loss(self, model: Any, batch: Any) -> Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])


def size(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def our_cut(task: Task, fold: Fold, file: Path, pruning: dict[str, Any], sparsity: float) -> nn.Module:
    """Return the model with which a level of `pruning=channels` starts to train."""
    settings = PruningSettings(structure="channels", schedule=("oneshot",), sparsity=sparsity, **pruning)
    level = plan_chains(Level("", 0, {"batch_size": BATCH}, source=str(file)), settings)[0].levels[1]
    pruner = LevelPruner(level_spec(task, Objective(), level), level, fold, Location(""), Ranks())
    pruner.weights_of = lambda _: read_weights(Location(str(file)))  # type: ignore[method-assign,assignment]
    return pruner.start({})[0]


def peer_cut(dense: nn.Sequential, rows: tuple[Tensor, Tensor], recipe: str, ratio: str, sparsity: float) -> nn.Module:
    import torch_pruning as tp

    model = copy.deepcopy(dense).eval()
    importance = tp.importance.GroupMagnitudeImportance(p=2)
    if recipe == "taylor":
        importance = tp.importance.GroupTaylorImportance()
    pruner = tp.pruner.BasePruner(
        model, rows[0][:1], importance, ratio == "global", pruning_ratio=sparsity, ignored_layers=[model[-1]]
    )
    if recipe == "taylor":
        F.cross_entropy(model(rows[0]), rows[1]).backward()
    pruner.step()
    return model


def nearest_cut(cut: Callable[[float], nn.Module], parameters: float, is_peer: bool) -> nn.Module:
    """Find by bisection the cut that leaves the nearest number of parameters. Only a peer may exceed it."""
    low = 0.1
    high = 0.7
    models = []
    for _ in range(7):
        models.append(cut(middle := (low + high) / 2))
        if size(models[-1]) <= parameters:
            high = middle
        else:
            low = middle
    allowed = [model for model in models if is_peer or size(model) <= parameters]
    return min(allowed, key=lambda model: abs(size(model) - parameters))


def fine_tune(model: nn.Module, rows: tuple[Tensor, Tensor], steps: int, seed: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.1)
    order = torch.randperm(len(rows[0]), generator=torch.Generator().manual_seed(seed))
    model.train()
    for batch in order.repeat(1 + steps * BATCH // len(order)).split(BATCH)[:steps]:
        optimizer.zero_grad()
        F.cross_entropy(model(rows[0][batch]), rows[1][batch]).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def accuracy(model: nn.Module, rows: tuple[Tensor, Tensor]) -> float:
    guesses = torch.cat([model.eval()(images).argmax(1) for images in rows[0].split(256)])
    return 100 * (guesses == rows[1]).double().mean().item()


def measure(arguments: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Return each run's figures by "share|method|seed". Those that FOLDER holds are not measured again."""
    task = Fashion(arguments.data)
    fold = load_data(task, FoldSettings()).fold(0)
    parts = {"train": fold.sample(0), **fold.sets}
    rows = {name: tuple(part.batch(0, len(part))) for name, part in parts.items()}
    record = arguments.folder / f"figures-{arguments.epochs}-{arguments.steps}.json"
    figures = json.loads(record.read_text()) if record.exists() else {}
    for seed in arguments.seeds:
        file = arguments.folder / f"dense-{arguments.epochs}-{seed}.safetensors"
        if not file.exists():
            fit(task, {"epochs": arguments.epochs, "batch_size": BATCH, "lr": 5e-3}, seed=seed).save(file)
        dense = load_model(task, file)
        dense_figures = {name: accuracy(dense, rows[name]) for name in ("val", "test")}
        figures[f"1.0|dense|{seed}"] = {"parameters": size(dense), "cut": dense_figures["val"]} | dense_figures
        calibration = tuple(column[:CALIBRATION_ROWS] for column in rows["train"])
        cuts = {name: partial(our_cut, task, fold, file, pruning) for name, pruning in OURS.items()}
        cuts |= {name: partial(peer_cut, dense, calibration, *recipe) for name, recipe in PEERS.items()}
        for share in (0.5, 0.25):
            for method in arguments.methods:
                if (key := f"{share}|{method}|{seed}") in figures:
                    continue
                model = nearest_cut(cuts[method], share * size(dense), method in PEERS).to(
                    memory_format=torch.channels_last
                )
                found = {"parameters": size(model), "cut": accuracy(model, rows["val"])}
                fine_tune(model, rows["train"], arguments.steps, seed)
                figures[key] = found | {name: accuracy(model, rows[name]) for name in ("val", "test")}
                record.write_text(json.dumps(figures))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--epochs", type=int, default=3, help="of the dense model")
    parser.add_argument("--steps", type=int, default=200, help="of fine-tuning")
    parser.add_argument("--methods", nargs="*", default=[*OURS, *PEERS])
    parser.add_argument("--no-test", action="store_true", help="show only validation figures, for making choices")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    figures = measure(arguments)
    for name in ["1.0|dense", *(f"{share}|{method}" for share in (0.5, 0.25) for method in arguments.methods)]:
        runs = [figures[f"{name}|{seed}"] for seed in arguments.seeds]
        mean = {key: statistics.fmean(run[key] for run in runs) for key in runs[0]}
        line = (
            f"{name:28} {mean['parameters']:7.0f} parameters, val {mean['cut']:.2f} as cut and {mean['val']:.2f} tuned"
        )
        tests = ", ".join(f"{run['test']:.2f}" for run in runs)
        print(line if arguments.no_test else f"{line}, test {mean['test']:.2f} ({tests})")


if __name__ == "__main__":
    main()
