"""A training script without a model: its score nears a peak in `lr`. It notes each start and epoch in `--diary`."""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import trainables


def score(lr, epoch, seed):
    return round((1 - abs(lr - 0.3)) * epoch / (epoch + 1) + random.Random(seed).random() / 1000, 6)


def main(lr, diary, epochs=9, seed=0, how="print", out=None, fault=None):
    def note(event):
        with open(diary, "a") as file:
            print(json.dumps({"event": event, "lr": lr, "seed": seed, "pid": os.getpid()}), file=file)

    saved = Path(out or trainables.trial_folder(), "epoch.json")
    note("start")
    if fault == "child":
        child = [sys.executable, "-S", "-c", "import time; time.sleep(300)"]
        Path(f"{diary}.child").write_text(str(subprocess.Popen(child, start_new_session=True).pid))
    for epoch in range(int(saved.read_text()) + 1 if saved.exists() else 1, epochs + 1):
        time.sleep(float(os.environ.get("BOWL_EPOCH_SECONDS", 0)))
        if epoch == 3 and (fault == "crash" or (fault == "crash_high" and lr > 0.5)):
            raise ValueError("the widths do not match")
        if epoch == 3 and fault == "child":
            time.sleep(300)
        value = float("nan") if fault == "nan" and lr > 0.5 else score(lr, epoch, seed)
        note(epoch)
        saved.with_suffix(".new").write_text(str(epoch))
        saved.with_suffix(".new").replace(saved)
        print(f"\r 50%|#####     | 5/10 [00:01<00:01, 4.2it/s, val_acc=0.999{epoch}]", end="", file=sys.stderr)
        print(f"epoch {epoch}/{epochs}  loss: {1 - value:.6f}  val_acc={value:.{2 if how == 'log' else 6}f}")
        if how == "log":
            trainables.log(val_acc=value, epoch=epoch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--epochs", type=int, default=9)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--how", default="print")
    parser.add_argument("--diary")
    parser.add_argument("--out")
    parser.add_argument("--fault")
    main(**vars(parser.parse_args()))
