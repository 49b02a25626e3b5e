"""Pruning LeNet on Fashion-MNIST: python -m benchmarks.lenet_pruning FOLDER [PART...]

ours       LeNet-300-100 under pruning=lenet, 3 seeds
distilled  the same in 100 epochs, taught by a more regularised dense model
peer       torch.nn.utils.prune: global, 30% a level, 10 epochs a level, AdamW 1.2e-3, the cosine rate rewound
channels   the small CNN with channels removed: accuracy and measured latency
masks      what keeping masks adds to an update

Checkpoints and levels are chosen on the 5,000 validation images. The test images are scored once per model.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

from sweeps.config.overrides import parse_overrides
from sweeps.config.tasks import build_task
from sweeps.loading import load_config
from tests.levels import TrainedLevel, each_level
from trainables import fit
from trainables.data.parts import load_data
from trainables.data.settings import FoldSettings
from trainables.pruning.measure import example_batch, latencies_ms

SEEDS = (1, 2, 3)  # the search that found the preset used seed 0
ACCURACY = {"metric": "val/accuracy"}
DISTILLED = """
    train.epochs=20 train.batch_size=256 train.lr=2e-3 train.weight_decay=0.2
    pruning.distill=1 pruning.distill_temperature=3 pruning.gradual_end=0.7 pruning.floor=0.015
    pruning.train.epochs=80 pruning.train.lr=5e-3 pruning.train.weight_decay=0.2
"""


def recipe(folder: str, *words: str) -> tuple:
    config = load_config(parse_overrides(["space=lenet", f"task.path={folder}", "train.epochs=10", *words]))
    found = config.recipe(config.baseline)
    assert config.program.task_class is not None
    return build_task(config.program.task_class, found.program), found.train, found.pruning


def percent(values: list[float]) -> str:
    return f"{100 * statistics.fmean(values):.2f}% ({', '.join(f'{100 * value:.2f}' for value in values)})"


def tested(level: TrainedLevel) -> float:
    return level.fitted.test()["test/accuracy"]


def ours(folder: str, *words: str) -> None:
    runs = [list(each_level(*recipe(folder, "pruning=lenet", *words), objective=ACCURACY, seed=seed)) for seed in SEEDS]
    epochs = sum(len(level.fitted.history) for level in runs[0])
    print(f"ours, dense: {percent([tested(levels[0]) for levels in runs])}")
    left = 1 - runs[0][-1].figures["sparsity"]
    print(f"ours, {left:.1%} left after {epochs} epochs in all: {percent([tested(levels[-1]) for levels in runs])}")


def distilled(folder: str) -> None:
    ours(folder, *DISTILLED.split())


def peer(folder: str) -> None:
    runs = [_peer_run(folder, seed) for seed in SEEDS]
    for level in (0, 7, 9, 11):
        accuracy = percent([run[level] for run in runs])
        print(f"peer, {0.7**level:.1%} left after {10 * (level + 1)} epochs in all: {accuracy}")


def _peer_run(folder: str, seed: int) -> list[float]:
    task = recipe(folder)[0]
    fold = load_data(task, FoldSettings()).fold(0)
    torch.manual_seed(seed)
    model = task.model(task.prepare(fold.for_prepare()))
    weights = [(module, "weight") for module in model.modules() if isinstance(module, nn.Linear)]
    (x, y), test = fold.train.dataset[fold.train.indices], fold.sets["test"].dataset[fold.sets["test"].indices]
    accuracies = []
    for level in range(12):
        if level:
            torch_prune.global_unstructured(weights, torch_prune.L1Unstructured, amount=0.3)
        optimizer = torch.optim.AdamW(model.parameters(), 1.2e-3, fused=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10 * -(-len(x) // 128))
        for chosen in (chosen for _ in range(10) for chosen in torch.randperm(len(x)).split(128)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[chosen]), y[chosen]).backward()
            optimizer.step()
            scheduler.step()
        with torch.no_grad():
            accuracies.append((model(test[0]).argmax(1) == test[1]).float().mean().item())
    return accuracies


def channels(folder: str) -> None:
    words = ["task.architecture=cnn", "train.epochs=4", "train.lr=3e-3", "pruning=channels"]
    words += ["pruning.schedule=oneshot", "pruning.sparsity=0.6", "pruning.train.epochs=6"]
    dense, pruned = each_level(*recipe(folder, *words), objective=ACCURACY, seed=SEEDS[0])
    evaluator = pruned.fitted._evaluator
    batch = example_batch(evaluator, pruned.fitted._fold)
    slow, fast = latencies_ms(evaluator, [dense.fitted.model, pruned.fitted.model], batch, seconds=5)
    for name, level, latency in (("dense", dense, slow), ("60% of channels removed", pruned, fast)):
        size = level.figures["nonzeros"]
        speed = f"{latency:.2f} ms for 128 images, {slow / latency:.1f}x"
        print(f"CNN, {name}: test {tested(level):.2%}, {size:,} parameters, {speed}")


def masks(folder: str) -> None:
    """Runs of two epochs in turns, on the same starting weights, with masks and without."""
    task, train, pruning = recipe(folder, "pruning=lenet", "pruning.train.epochs=1", "train.epochs=1")
    *_, level = each_level(task, train, pruning, objective=ACCURACY)
    with tempfile.TemporaryDirectory() as temporary:
        files = [Path(temporary, "plain.pt"), Path(temporary, "masked.safetensors")]
        torch.save(level.fitted.model.state_dict(), files[0])
        level.fitted.save(files[1])

        def seconds(file: Path) -> float:
            return fit(task, train | {"epochs": 2, "init_from": str(file)}).history[-1]["seconds"]

        ratios = [seconds(files[1]) / seconds(files[0]) for _ in range(7)]
    print(f"masks: {statistics.median(ratios):.3f}x the training time ({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[2:] or ("ours", "distilled", "peer", "channels", "masks"):
        globals()[part](sys.argv[1])
