"""How often two equal arms are called different, and how often a worse arm is found, on generated data sets.

python -m benchmarks.compare [--tables 200] [--first 0] [--trials 12]    the sampler and the judging, on NumPy models
python -m benchmarks.compare --whole [--tables 200]                      the whole product, in this process

Every model really trains. The first form leaves out the folders and early stopping, so that it can afford more cases.
"Winners alone" is the plain way to compare: each sweep's best trial, its own values included, over rows and seeds.
"""

import argparse
import contextlib
import dataclasses
import functools
import io
import itertools
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from benchmarks.known_truth import Generated
from sweeps.arms import Arm
from sweeps.comparing.judging import Judging
from sweeps.comparing.searches import Search, middle_of
from sweeps.comparing.sessions import Results
from sweeps.config.checked import Config
from sweeps.config.compose import GivenSpace
from sweeps.config.overrides import Override
from sweeps.loading import load_config
from sweeps.results.records import Rerun
from sweeps.results.trial import Run, Trial
from sweeps.search.curves import TrialSummary
from sweeps.search.differences import difference
from sweeps.search.samplers.sampler import Sampler
from tests.compared import compare_folders, compare_inline
from tests.support import ROOT, read_json, sweep_inline
from trainables.intervals import PARTS, jackknife

RATES = {"low": 1e-3, "high": 3.0, "log": True}
PENALTIES = {"low": 1e-4, "high": 1.0, "log": True}
POOR = (1e-3, 1.0)
EPOCHS = 5
BATCH_ROWS = 50
SETS = 5
"""The rows are cut into this many sets. The search validates on the last, and fresh seeds take turns on the rest."""
MODELS = {"little seed noise": 0, "much seed noise": 16}
"""The width of each model's hidden layer. Without one, it is logistic regression from zero weights."""


def named(lr: float = 0.1, l2: float = 0.01) -> None:
    """Stands for an arm's program, whose settings it declares."""


def renamed(penalty: float = 0.01, rate: float = 0.1) -> None:
    """The same under other names, so that neither arm can take the other's values."""


@functools.cache
def config_of(function: str) -> Config:
    search = {"named": {"lr": RATES, "l2": PENALTIES}, "renamed": {"rate": RATES, "penalty": PENALTIES}}[function]
    space = {"function": f"benchmarks.compare.{function}", "code": str(ROOT), "search": {"args": search}}
    return load_config([Override("space", GivenSpace(function, space | {"objective": "val/loss"}))])


def row_losses(x: Any, y: Any, width: int, lr: float, l2: float, seed: int, scored: tuple[Any, Any]) -> Any:
    """Train by SGD, with half of a hidden layer dropped, and return the loss of each of the `scored` rows."""
    chance = np.random.default_rng(seed)
    first = chance.normal(size=(x.shape[1], width)) / x.shape[1] ** 0.5
    last = chance.normal(size=width) / width**0.5 if width else np.zeros(x.shape[1])
    for _ in range(EPOCHS):
        for batch in chance.permutation(len(y)).reshape(-1, BATCH_ROWS):
            hidden = x[batch]
            if width:
                inputs = hidden @ first
                gates = 2.0 * (inputs > 0) * (chance.random(inputs.shape) < 0.5)
                hidden = inputs * gates
            errors = (0.5 + 0.5 * np.tanh(hidden @ last / 2) - y[batch]) / BATCH_ROWS
            if width:
                first -= lr * (x[batch].T @ (np.outer(errors, last) * gates) + l2 * first)
            last -= lr * (errors @ hidden + l2 * last)
    logits = (np.maximum(scored[0] @ first, 0) if width else scored[0]) @ last
    return np.minimum(np.logaddexp(0, logits) - scored[1] * logits, 1e6)


@dataclasses.dataclass(frozen=True)
class Model:
    """One kind of model on one table, of which it sees the first `features`."""

    table: int
    width: int
    features: int = 30

    @functools.cached_property
    def rows(self) -> tuple[Any, Any]:
        x, y = Generated(table=self.table).data().dataset.tensors
        return x.numpy()[:, : self.features], y.numpy()

    def losses(self, values: Sequence[float], held: int, seed: int, scored: Any = None) -> Any:
        x, y = self.rows
        is_held = np.arange(len(y)) * SETS // len(y) == held
        return row_losses(x[~is_held], y[~is_held], self.width, *values, seed, scored or (x[is_held], y[is_held]))

    def tuned(self) -> tuple[float, float]:
        """The values that are truly best on a grid, as if someone had tuned them for long on more data."""
        scored = tuple(part.numpy() for part in Generated(table=self.table).draw(2000, 3 * 10**6 + self.table))
        grid = itertools.product((0.1, 0.2, 0.4, 0.8), (0.003, 0.02, 0.06))
        return min(grid, key=lambda values: self.losses(values, SETS - 1, 7, scored).mean())

    def search(self, function: str, own: tuple[float, float] | None, seed: int, count: int) -> Search:
        """Search with the product's sampler, from these own values or else from the middle of the ranges."""
        config = config_of(function)
        keys = list(config.program.composed.search)
        start = dict(zip(keys, own, strict=True)) if own else middle_of(config)
        sampler = Sampler(config.space, "tpe", seed, lambda values: True)
        summaries: list[TrialSummary] = []
        trials = []
        for number in range(count):
            values = sampler.suggest(number, summaries) if number else start
            score = float(self.losses([values[key] for key in keys], SETS - 1, seed).mean())
            summaries.append(
                TrialSummary(number, values, "complete", 1.0, [(1.0, score)], costs=(score,), protected=not number)
            )
            trials.append(Trial(number, values, "complete", runs=[Run([], {"state": "complete", "score": score})]))
        arm = Arm(function, config.program.composed, given=[start] if own else [])
        return Search(arm, config, None, {"model": self}, trials)

    @functools.lru_cache(maxsize=512)  # noqa: B019
    def rerun(self, values: tuple[float, ...], seed: int) -> Rerun:
        held = seed % (SETS - 1)
        losses = self.losses(values, held, seed)
        left_out = (losses.sum() - losses.reshape(PARTS, -1).sum(axis=1)) / (len(losses) * (1 - 1 / PARTS))
        reading = jackknife(float(losses.mean()), left_out.tolist(), str(held), len(losses)) | {"turns": SETS - 1}
        return Rerun(new={"val/loss": reading}, searched={}, learnt=None)


def train(search: Search, points: Sequence[dict[str, float]], seeds: Sequence[int]) -> list[Results]:
    keys = search.config.program.composed.search
    model = search.manifest["model"]
    return [{seed: model.rerun(tuple(values[key] for key in keys), seed) for seed in seeds} for values in points]


def judged(control: Search, arm: Search) -> dict[str, str]:
    """The product's outcome, and that of the two best trials alone."""
    settings = control.config.settings
    (found,) = Judging([control, arm], settings, train).outcomes()
    best = [min(search.trials, key=lambda trial: trial.score).values for search in (arm, control)]
    reruns = [list(train(*pair, range(1001, 1007))[0].values()) for pair in ((arm, best[:1]), (control, best[1:]))]
    return {"product": found["outcome"], "winners alone": difference(*reruns, settings.objective[0]).outcome}


def quick_cases(table: int, width: int, trials: int) -> dict[str, dict[str, str]]:
    model = Model(table, width)
    tuned = model.tuned()
    middle = model.search("named", None, table, trials)
    from_tuned = model.search("named", tuned, table, trials)
    unrelated = model.search("renamed", None, 10**6 + table, trials)

    def with_own(values: tuple[float, float]) -> Search:
        """Under `compare:`, own values take no part in the search."""
        own = dict(zip(middle.config.program.composed.search, values, strict=True))
        return dataclasses.replace(middle, arm=dataclasses.replace(middle.arm, given=[own]))

    pairs = {
        "equal, one tuned, compare:": (with_own(tuned), with_own(POOR)),
        "equal, one tuned, finished sweeps": (from_tuned, model.search("named", POOR, table, trials)),
        "equal, unrelated searches": (middle, unrelated),
        "equal, one tuned, unrelated searches": (from_tuned, unrelated),
        "worse: half of the features": (middle, Model(table, width, 15).search("named", None, table, trials)),
    }
    return {case: judged(*pair) for case, pair in pairs.items()}


def whole_cases(table: int, width: int, trials: int, cases: Sequence[str]) -> dict[str, dict[str, str]]:
    """Run the product's own stages. Own values are those that are best for the NumPy model, which is much the same."""
    task = {"_target_": "benchmarks.known_truth.Generated", "table": table, "width": width, "dropout": 0.5}
    ranges = {"train.lr": RATES, "task.l2": PENALTIES}
    space = {"task": task, "code": str(ROOT), "search": ranges, "trials": trials, "seed": table, "finalists": 3}
    space["train"] = {"optimizer": "sgd", "momentum": 0, "epochs": EPOCHS, "batch_size": BATCH_ROWS}
    values = {"tuned": Model(table, width).tuned(), "poor": POOR}
    own = {name: dict(zip(ranges, one, strict=True)) for name, one in values.items()}
    found = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        file = Path(folder, "space.yaml")
        if "compare" in cases:
            arms = {name: one | {"search": ranges} for name, one in own.items()}
            file.write_text(yaml.safe_dump(space | {"compare": arms}, sort_keys=False))
            found["equal, one tuned, compare:"] = compare_inline(file)
        if "finished" in cases:
            sweeps = []
            for name, one in own.items():
                file.write_text(yaml.safe_dump(space | one | {"finalists": 0, "stopping": "none"}, sort_keys=False))
                sweeps.append(sweep_inline(file, f"name={name}"))
            found["equal, one tuned, finished sweeps"] = compare_folders(*sweeps)
        summaries = {case: read_json(place / "summary.json") for case, place in found.items()}
    return {case: {"product": summary["comparison"][0]["outcome"]} for case, summary in summaries.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", type=int, default=200, help="data sets for each model")
    parser.add_argument("--first", type=int, default=0, help="the number of the first data set")
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--whole", nargs="*", choices=("compare", "finished"), help="these cases; both if none")
    arguments = parser.parse_args()
    counts: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for index, (model, width) in enumerate(MODELS.items()):
        first = arguments.first + index * arguments.tables
        for table in range(first, first + arguments.tables):
            if arguments.whole is None:
                with np.errstate(all="ignore"):
                    cases = quick_cases(table, width, arguments.trials)
            else:
                cases = whole_cases(table, width, arguments.trials, arguments.whole or ("compare", "finished"))
            for case, outcomes in cases.items():
                for way, outcome in outcomes.items():
                    counts[case, model, way][outcome] += 1
    table = pd.DataFrame(counts.values(), pd.MultiIndex.from_tuples(counts), ["better", "worse", "same", "undecided"])
    print((100 * table.fillna(0) / arguments.tables).round(1).sort_index().to_string())


if __name__ == "__main__":
    main()
