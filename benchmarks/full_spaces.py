"""Three updates of each `_full` space's baseline, with the model at its real size, on the built-in data.

    python benchmarks/full_spaces.py [NAME ...] [--rows 1]

Batches are cut to `--rows`, to fit a small machine. The peak memory is that of all the spaces so far.
"""

import argparse
import resource
import time
from importlib.resources import files

import torch

from sweeps.config.overrides import parse_overrides
from sweeps.config.tasks import build_task
from sweeps.loading import load_config
from trainables import Mean, Metric
from trainables.data.parts import load_data

UPDATES = 3


def measure(name: str, rows: int) -> str:
    config = load_config(parse_overrides([f"space={name}"]))
    recipe = config.recipe(config.baseline)
    task = build_task(config.program.task_class, recipe.program)
    fold = load_data(task, config.settings.folds).fold(0)
    batch = next(iter(fold.sample(rows).batches(rows)))
    torch.manual_seed(0)
    model = task.model(task.prepare(fold.for_prepare())).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=recipe.train["lr"] / 100)
    started, losses = time.process_time(), []
    for _ in range(UPDATES):
        found = task.loss(model, batch)
        terms = [
            term for term in (found.values() if isinstance(found, dict) else [found]) if not isinstance(term, Metric)
        ]
        loss = sum(term.total / term.weight if isinstance(term, Mean) else term for term in terms)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(f"{loss.item():.4g}")
    seconds = (time.process_time() - started) / UPDATES
    parameters = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return (
        f"{name}: {parameters:,} parameters, {seconds:.2f} CPU-seconds an update, {gigabytes:.1f} GB, losses {losses}"
    )


def main() -> None:
    spaces = [file.name.removesuffix(".yaml") for file in files("search_spaces").iterdir() if "_full." in file.name]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=sorted(spaces))
    parser.add_argument("--rows", type=int, default=1)
    arguments = parser.parse_args()
    for name in arguments.names:
        print(measure(name, arguments.rows), flush=True)


if __name__ == "__main__":
    main()
