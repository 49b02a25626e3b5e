"""The script that `soak.py --program script` sweeps: a noisy descent, which needs its checkpoint to go on exactly."""

import argparse
import json
import os
import random
import time
from pathlib import Path

EPOCHS = 9


def train_epoch(position, lr, seed, epoch):
    return position - lr * (2 * position + random.Random(f"{seed} {epoch}").gauss(0, 0.3))


def losses(lr, seed):
    """The curve of a run that nothing disturbs."""
    position, found = 1.0, []
    for epoch in range(1, EPOCHS + 1):
        position = train_epoch(position, lr, seed, epoch)
        found.append(position**2)
    return found


def main(lr, seed, out):
    checkpoint = Path(out, "checkpoint.json")
    try:
        done, position = json.loads(checkpoint.read_text())
    except (FileNotFoundError, ValueError):
        done, position = 0, 1.0
    for epoch in range(done + 1, EPOCHS + 1):
        time.sleep(0.1)
        position = train_epoch(position, lr, seed, epoch)
        Path(out, "checkpoint.new").write_text(json.dumps([epoch, position]))
        os.replace(Path(out, "checkpoint.new"), checkpoint)
        print(f"epoch={epoch} val_loss={position**2!r}")
    Path("model.txt").write_text(repr(position**2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default=".")
    main(**vars(parser.parse_args()))
