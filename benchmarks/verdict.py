"""How often the verdict is right, in real sweeps on generated tables whose truth is known.

python -m benchmarks.verdict [--tables 100] [--cases NAME...] [--csv FILE]

Every sweep has a table of its own, with 500 rows of which 100 validate, and 20 trials. A `tuned` baseline is the truly
best point of a grid; a `drawn` one is a random point of the ranges. The peer is a paired t-test on 100 further rows.
"""

import argparse
import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.known_truth import Generated, row_losses, sweep_quietly, trial_of
from tests.support import read_json
from trainables.data.parts import load_data
from trainables.data.settings import FoldSettings

PLAIN_SGD = {"optimizer": "sgd", "momentum": 0.0, "weight_decay": 0.0, "val_batch_size": 500}
LARGE_GAIN = 0.03
PEER_ROWS = 100


@dataclass(frozen=True)
class Model:
    """`grid` has the points of each range that a tuned baseline is chosen from. The truth averages over `seeds`."""

    task: dict[str, Any]
    train: dict[str, Any]
    ranges: dict[str, tuple[float, float]]
    grid: int
    seeds: int


LOGISTIC = Model({}, {"epochs": 16, "val_steps": 16, "batch_size": 500, "lr": 1.4}, {"task.l2": (1e-3, 1.0)}, 10, 1)
NETWORK = Model(
    {"width": 16, "dropout": 0.3},
    {"epochs": 2, "batch_size": 40},
    {"task.l2": (1e-3, 0.1), "train.lr": (0.1, 2.0)},
    grid=3,
    seeds=10,
)
CASES = {
    "logistic, tuned": (LOGISTIC, "random", 1.0),
    "logistic, drawn": (LOGISTIC, "random", 1.0),
    "network, tuned": (NETWORK, "random", 0.4),
    "network, drawn": (NETWORK, "random", 0.4),
    "groups": (LOGISTIC, "groups", 0.24),
    "time": (LOGISTIC, "time", 0.24),
    "own validation set": (LOGISTIC, "own", 0.24),
    "folds": (LOGISTIC, "folds", 0.16),
}
"""The model, the split, and the share of `--tables`. Where the name does not say, every other baseline is tuned."""


def judge(model: Model, split: str, table: int, is_tuned: bool) -> dict[str, Any]:
    """Run one sweep, and set its verdict beside the truth. A gain is the baseline's loss less the challenger's."""
    fixed = model.task | {"table": table, "split": split}
    folds = {"count": 3} if split == "folds" else {}
    rows = load_data(Generated(**fixed), FoldSettings(**folds)).fold(0).train.indices

    def sections(values: dict[str, float]) -> dict[str, dict[str, Any]]:
        found = {"task": dict(fixed), "train": dict(model.train)}
        for key, value in values.items():
            section, name = key.split(".")
            found[section][name] = float(value)
        return found

    def losses(values: dict[str, float], seeds: int, **train: int) -> np.ndarray:
        found = sections(values)
        return row_losses(Generated(**found["task"]), found["train"] | train, rows, seeds)

    if is_tuned:
        axes = [np.geomspace(*ends, model.grid) for ends in model.ranges.values()]
        points = [dict(zip(model.ranges, point, strict=True)) for point in itertools.product(*axes)]
        baseline = min(points, key=lambda point: losses(point, min(model.seeds, 3)).mean())
    else:
        chance = np.random.default_rng(table)
        baseline = {key: np.exp(chance.uniform(*np.log(ends))) for key, ends in model.ranges.items()}
    space = sections(baseline) | {"trials": 20, "sampler": "random", "stopping": "none", "seed": table, "folds": folds}
    space["task"]["_target_"] = "benchmarks.known_truth.Generated"
    space["train"] |= PLAIN_SGD
    space["search"] = {key: {"low": low, "high": high, "log": True} for key, (low, high) in model.ranges.items()}

    with tempfile.TemporaryDirectory() as folder:
        sweep = sweep_quietly(Path(folder), space)
        summary = read_json(sweep / "summary.json")
        against = summary["against_baseline"]
        claim = against.get("runner_up") or against | {"trial": summary["best"]["trial"]}
        pair = [trial_of(sweep, number) for number in (summary["baseline"]["trial"], claim["trial"])]
    theirs, ours = (
        losses(trial["values"], model.seeds, epochs=round(trial["runs"][0]["result"]["best_epoch"])) for trial in pair
    )
    gains = theirs - ours
    return {
        "table": table,
        "outcome": against["outcome"],
        "rows": summary["confirmation"]["rows"],
        "gain": gains.mean(),
        "share": gains.mean() / theirs.mean(),
        "at_least": -claim["high"],
        "at_most": -claim["low"],
        "reruns": sum(len(one["scores"]) for one in summary["confirmation"]["finalists"]),
        "peer": stats.ttest_1samp(gains[:PEER_ROWS], 0, alternative="greater").pvalue < 0.025,
    }


def rates(sweeps: pd.DataFrame) -> dict[str, float]:
    is_better = sweeps.outcome == "better"
    is_large = sweeps.share > LARGE_GAIN
    is_middling = is_large & (sweeps.share <= 0.1)
    return {
        "sweeps": len(sweeps),
        "falsely better": (is_better & (sweeps.gain <= 0)).mean(),
        "interval holds": sweeps.gain.between(sweeps.at_least, sweeps.at_most).mean(),
        "gains over 3%": is_large.sum(),
        "found": is_better[is_large].mean(),
        "found by the peer": sweeps.peer[is_large].mean(),
        "gains of 3 to 10%": is_middling.sum(),
        "of those found": is_better[is_middling].mean(),
        "and by the peer": sweeps.peer[is_middling].mean(),
        "on new rows": (sweeps.rows == "new").mean(),
        "reruns": sweeps.reruns.mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", type=int, default=100, help="of each of the first two cases; the others get fewer")
    parser.add_argument("--first", type=int, default=0, help="the first table's seed")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--csv", help="a file for every sweep's verdict and truth")
    arguments = parser.parse_args()
    found = []
    for name in arguments.cases:
        model, split, share = CASES[name]
        first = arguments.first + 10_000 * list(CASES).index(name)
        for table in range(first, first + max(1, round(share * arguments.tables))):
            is_tuned = "tuned" in name or ("drawn" not in name and table % 2 == 0)
            found.append({"case": name} | judge(model, split, table, is_tuned))
            if arguments.csv:
                pd.DataFrame(found).to_csv(arguments.csv, index=False)
    sweeps = pd.DataFrame(found)
    by_case = {name: rates(rows) for name, rows in sweeps.groupby("case", sort=False)} | {"all": rates(sweeps)}
    print(pd.DataFrame(by_case).T.round(3).to_string())


if __name__ == "__main__":
    main()
