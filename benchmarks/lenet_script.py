"""LeNet-300-100 on Fashion-MNIST as a plain script with one added line, for own_loop_pruning.py."""

import argparse
import functools
import gzip
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainables

VALIDATION_ROWS = 5000


@functools.cache
def read(folder: str, part: str) -> TensorDataset:
    def numbers(name: str, header: int) -> torch.Tensor:
        content = gzip.decompress(Path(folder, f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content[header:]), dtype=torch.uint8)

    return TensorDataset(numbers("images-idx3", 16).view(-1, 784) / 255, numbers("labels-idx1", 8).long())


def split(folder: str, rows: int) -> tuple[TensorDataset, TensorDataset]:
    whole = read(folder, "train")
    return TensorDataset(*whole[:rows]), TensorDataset(*whole[-VALIDATION_ROWS:])


def lenet() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10))


@torch.no_grad()
def accuracy(model: nn.Module, rows: TensorDataset) -> float:
    images, labels = rows.tensors
    return (model.eval()(images).argmax(1) == labels).double().mean().item()


def main(data: str, rows: int = 55000, epochs: int = 4, lr: float = 2e-3, loader: int = 0, seed: int = 0) -> None:
    """With `loader`, batches come from a DataLoader, and otherwise by indexing, which leaves only the update."""
    torch.manual_seed(seed)
    train, val = split(data, rows)
    model = trainables.attach(lenet())
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.01)
    steps = -(-len(train) // 128)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, epochs * steps)
    for epoch in range(1, epochs + 1):
        model.train()
        started = time.thread_time()
        indexed = (train[chosen] for chosen in torch.randperm(len(train)).split(128))
        for images, labels in DataLoader(train, 128, shuffle=True) if loader else indexed:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
        update_ms = 1000 * (time.thread_time() - started) / steps
        print(f"epoch {epoch} val_acc={accuracy(model, val):.4f} update_ms={update_ms:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", required=True)
    parser.add_argument("--rows", type=int, default=55000)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--loader", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
