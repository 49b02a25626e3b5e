"""An image classifier's log: a first parser for the config file, and meters that print `batch (mean)`."""

import argparse
import random

config_parser = argparse.ArgumentParser(add_help=False)
config_parser.add_argument("-c", "--config", default="")
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--lr-decay", type=float, default=0.9)
parser.add_argument("--seed", type=int, default=42)
args = parser.parse_args(config_parser.parse_known_args()[1])

random.seed(args.seed)
for epoch in range(3):
    for batch in range(3):
        print(f"Train: {epoch} [{batch:>4d}/2]  Loss: {random.random():.3f} ({random.random():.3f})")
    scores = []
    for batch in range(4):
        scores.append(min(100, random.choice((0, 25, 100)) + 100 * args.lr * epoch))
        mean = sum(scores) / len(scores)
        print(f"Test: [{batch:>4d}/3]  Acc@1: {scores[-1]:>7.3f} ({mean:>7.3f})  Acc@5: 100.000 (100.000)")
    with open("truth.txt", "a") as truth:
        print(round(mean, 3), file=truth)
