"""An ordinary training script, with a scheduler and a sampler of its own. It knows nothing of sweeps."""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--epochs", type=int, default=9)
parser.add_argument("--nesterov", action="store_true")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path())
args = parser.parse_args()

torch.manual_seed(args.seed)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
train, val = TensorDataset(images[:1400], labels[:1400]), (images[1400:], labels[1400:])
balanced = WeightedRandomSampler(1 / labels[:1400].bincount()[labels[:1400]], len(train))
loader = DataLoader(train, args.batch_size, sampler=balanced)

model = nn.Sequential(nn.Linear(64, args.width), nn.ReLU(), nn.Linear(args.width, 10))
optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, nesterov=args.nesterov)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)

best = 0.0
for epoch in range(1, args.epochs + 1):
    for inputs, targets in loader:
        loss = nn.functional.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    scheduler.step()
    with torch.no_grad():
        accuracy = (model(val[0]).argmax(1) == val[1]).float().mean().item()
    if accuracy > best:
        best = accuracy
        torch.save(model.state_dict(), args.out / "best.pt")
    print(f"epoch {epoch}/{args.epochs}  loss={loss.item():.4f}  val_acc={accuracy:.4f}")
