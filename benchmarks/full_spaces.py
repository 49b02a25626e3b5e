"""A few updates of each `_full` space's baseline, with the model at its real size, on the built-in data.

    python benchmarks/full_spaces.py [NAME ...] [--updates 20] [--rows 1]

It uses the GPU if there is one. `--rows` cuts the batches, to fit a small machine.
"""

import argparse
import math
import warnings
from importlib.resources import files

from sweeps.config.load import load_config
from sweeps.config.overrides import parse_overrides
from sweeps.config.tasks import build_task
from trainables import fit


def measure(name: str, updates: int, rows: int | None) -> str:
    config = load_config(parse_overrides([f"space={name}"]))
    recipe = config.recipe(config.baseline)
    task = build_task(config.template.task_class, recipe.task)
    train = recipe.train | {"steps": updates, "val_steps": math.ceil(updates / 2)}
    if rows:
        train |= {"batch_size": rows, "accumulation": 1}
    best = fit(task, train)
    parameters = sum(weight.numel() for weight in best.model.parameters() if weight.requires_grad)
    first, last = best.history[0]["metrics"], best.history[-1]["metrics"]
    speed = ", ".join(f"{key} {value:.4g}" for key, value in last.items() if key.startswith("speed/"))
    losses = f"val/loss {first['val/loss']:.4g}, then {last['val/loss']:.4g}"
    return f"{name}: {parameters:,} parameters, batches of {train['batch_size']}, {speed}, {losses}"


def main() -> None:
    spaces = [file.name.removesuffix(".yaml") for file in files("search_spaces").iterdir() if "_full." in file.name]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=sorted(spaces))
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--rows", type=int)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "train.schedule")  # so short a run ends within its warm-up
    for name in arguments.names:
        print(measure(name, arguments.updates, arguments.rows), flush=True)


if __name__ == "__main__":
    main()
