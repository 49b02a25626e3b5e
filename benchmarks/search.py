"""How good a configuration each search method finds for a given amount of training, replayed on recorded curves.

    python benchmarks/search.py TABLE.npz... [--json] [--seeds 50] [--first-seed 0] [--budgets 5 10 20]
        [--half tuning|held-out] [--methods default asha_cqr ...] [--cache FOLDER]

A table holds `names`, `configs` (rows x settings, scaled to 0-1) and `loss` (rows x epochs). A suggestion takes the
nearest row not yet tried, and a trial's score is its best loss so far. The result is the percentile, among all rows,
of the best fully trained trial, averaged over tables and seeds. Lower is better. Budgets are in full trainings.
The part of a file's name before the first `_` is its family, and each family gets a table of its own.

In the order of their names, the tables go in turn to the `tuning` half, on which constants may be chosen, and to the
`held-out` half. `asha_cqr` is Syne Tune's ASHACQR (pip install syne-tune). It takes most of a second for a suggestion,
so it only runs if `--methods` names it. `--cache` keeps the peers' results, which no change to this project alters.
"""

import argparse
import json
import logging
import sys
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import numpy as np
import optuna

from search_spaces import Space
from sweeps.config.settings import StoppingSettings
from sweeps.search.curves import TrialSummary
from sweeps.search.samplers.sampler import Sampler
from sweeps.search.stopping import stopping_rule

FACTOR = 3  # of all peers
HALVES = {"tuning": slice(0, None, 2), "held-out": slice(1, None, 2)}


class Table:
    def __init__(self, path: Path) -> None:
        with np.load(path) as file:
            self.names = [f"x{index}" for index in range(len(file["names"]))]
            self.configs, loss = file["configs"].astype(float), file["loss"].astype(float)
        # A diverged epoch improves nothing, and costs every method as much as any other epoch.
        finite = np.isfinite(loss)
        self.best = np.minimum.accumulate(np.where(finite, loss, loss[finite].max() + 1), axis=1)  # (row, epoch)
        self.rows, self.epochs = loss.shape
        self.checksum = zlib.crc32(path.read_bytes())

    def take(self, point: Sequence[float], tried: list[int]) -> int:
        """The nearest row that is not in `tried`, which it joins."""
        distances = np.square(self.configs - point).sum(axis=1)
        distances[tried] = np.inf
        tried.append(int(distances.argmin()))
        return tried[-1]

    def percentile(self, finished: Sequence[int]) -> float:
        """The share of all rows that end better than the best of these."""
        final = self.best[:, -1]
        return 100 * float(np.mean(final < final[list(finished)].min())) if len(finished) else 100.0


def default(table: Table, budget: int, seed: int) -> float:
    """The product's own sampler and rule, on one slot, with no baseline and no finalists."""
    search = {name: {"low": 0.0, "high": 1.0} for name in table.names}
    sampler = Sampler(Space(search, [], lambda key: "float", lambda key, values: values[key]), "tpe", seed, bool)
    marks = [epoch / table.epochs for epoch in range(1, table.epochs)]
    rule = stopping_rule(StoppingSettings(), marks=marks, earliest=0.0, trial_limit=None, must_complete=1, slots=1)
    trials: list[TrialSummary] = []
    rows: list[int] = []
    while (choice := rule.choose(trials, budget, len(rows) < table.rows)) is not None:
        if choice == "new":
            choice = len(trials)
            values = sampler.suggest(choice, trials) or {}
            trials.append(TrialSummary(choice, values))
            table.take([values[name] for name in table.names], rows)
        trial = trials[choice]
        trial.state = "running"
        pauses = rule.pauses(trial, trials, budget)
        while trial.state == "running":
            epoch = len(trial.curve)
            trial.progress = (epoch + 1) / table.epochs
            trial.curve.append((trial.progress, float(table.best[rows[choice], epoch])))
            if epoch + 1 == table.epochs:
                trial.state, trial.costs = "complete", (trial.curve[-1][1],)
            elif trial.progress in pauses and not rule.goes_on(trial, trials, budget):
                trial.state = "paused"
    if sum(len(trial.curve) for trial in trials) > budget * table.epochs:
        raise RuntimeError(f"the default spent more than its budget of {budget}")
    return table.percentile([row for row, trial in zip(rows, trials, strict=True) if trial.state == "complete"])


def random_rows(table: Table, count: int, seed: int) -> list[int]:
    rows: list[int] = []
    for point in np.random.default_rng(seed).random((min(count, table.rows), len(table.names))):
        table.take(point, rows)
    return rows


def random_search(table: Table, budget: int, seed: int) -> float:
    return table.percentile(random_rows(table, budget, seed))


def planned_halving(table: Table, budget: int, seed: int) -> float:
    """One bracket of random trials, judged after 1, 3, 9... epochs, and as wide as the budget allows."""
    rungs = [FACTOR**power for power in range(table.epochs) if FACTOR**power < table.epochs] + [table.epochs]

    def sizes(width: int) -> list[int]:
        return [max(1, width // FACTOR**index) for index in range(len(rungs))]

    lengths = np.diff([0, *rungs])
    width = max(n for n in range(1, table.rows + 1) if lengths @ sizes(n) <= budget * table.epochs)
    rows = random_rows(table, width, seed)
    for rung, size in zip(rungs, sizes(width)[1:], strict=False):
        rows = sorted(rows, key=lambda row: table.best[row, rung - 1])[:size]
    return table.percentile(rows)


def optuna_tpe(table: Table, budgets: Sequence[int], seed: int, hyperband: bool) -> list[float]:
    """Optuna takes no account of a budget, so one run gives the result at each of them."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    pruner = (
        optuna.pruners.HyperbandPruner(min_resource=1, max_resource=table.epochs, reduction_factor=FACTOR)
        if hyperband
        else optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=FACTOR)
    )
    # Hyperband deals trials into brackets by a hash of the study's name.
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner, study_name=str(seed))
    rows: list[int] = []
    finished_at: dict[int, int] = {}
    spent = 0
    while spent + table.epochs <= max(budgets) * table.epochs and len(rows) < table.rows:
        trial = study.ask()
        row = table.take([trial.suggest_float(name, 0, 1) for name in table.names], rows)
        for epoch in range(1, table.epochs + 1):
            spent += 1
            trial.report(table.best[row, epoch - 1], epoch)
            if epoch == table.epochs:
                study.tell(trial, table.best[row, -1])
                finished_at[row] = spent
            elif trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
    return percentiles_by(budgets, table, finished_at)


def asha_cqr(table: Table, budgets: Sequence[int], seed: int) -> list[float]:
    """Syne Tune's ASHA with conformal quantile regression, at its defaults. It takes no account of a budget either."""
    logging.getLogger("syne_tune").setLevel(logging.ERROR)
    trial_class = import_module("syne_tune.backend.trial_status").Trial
    space = dict.fromkeys(table.names, import_module("syne_tune.config_space").uniform(0, 1))
    np.random.seed(seed)
    scheduler = import_module("syne_tune.optimizer.baselines").ASHACQR(
        space, metric="loss", time_attr="epoch", max_t=table.epochs, reduction_factor=FACTOR, random_seed=seed
    )
    rows: list[int] = []
    finished_at: dict[int, int] = {}
    spent = 0
    while spent + table.epochs <= max(budgets) * table.epochs and len(rows) < table.rows:
        trial = trial_class(len(rows), scheduler.suggest().config, datetime.now())
        scheduler.on_trial_add(trial)
        row = table.take([trial.config[name] for name in table.names], rows)
        for epoch in range(1, table.epochs + 1):
            spent += 1
            if scheduler.on_trial_result(trial, {"loss": table.best[row, epoch - 1], "epoch": epoch}) == "STOP":
                break
        if epoch == table.epochs:
            finished_at[row] = spent
    return percentiles_by(budgets, table, finished_at)


def percentiles_by(budgets: Sequence[int], table: Table, finished_at: dict[int, int]) -> list[float]:
    """The result at each budget, given how many epochs had been spent in all when each row finished."""
    return [
        table.percentile([row for row, spent in finished_at.items() if spent <= budget * table.epochs])
        for budget in budgets
    ]


Method = Callable[[Table, Sequence[int], int], list[float]]


def at_each_budget(method: Callable[[Table, int, int], float]) -> Method:
    return lambda table, budgets, seed: [method(table, budget, seed) for budget in budgets]


METHODS: dict[str, Method] = {
    "random": at_each_budget(random_search),
    "tpe_hyperband": partial(optuna_tpe, hyperband=True),
    "tpe_asha": partial(optuna_tpe, hyperband=False),
    "asha_cqr": asha_cqr,
    "planned_halving": at_each_budget(planned_halving),
    "default": at_each_budget(default),
}

load = cache(Table)


def replay(method: str, paths: Sequence[Path], budgets: Sequence[int], kept: Path | None, seed: int) -> np.ndarray:
    """One seed's percentiles (table, budget). Each table gets its own random stream, whichever others run."""
    runs = []
    for table in map(load, paths):
        name = "-".join(map(str, [method, table.checksum, seed, *budgets]))
        file = kept / f"{name}.json" if kept else None
        if file and file.exists():
            runs.append(json.loads(file.read_text()))
            continue
        runs.append(METHODS[method](table, budgets, (table.checksum + seed) % 2**31))
        if file:
            file.write_text(json.dumps(runs[-1]))
    return np.array(runs)


def with_error(values: np.ndarray) -> list[str]:
    """(seed, budget) -> the mean and its standard error at each budget."""
    errors = values.std(axis=0, ddof=1) / np.sqrt(len(values))
    return [f"{mean:.2f} ± {error:.2f}" for mean, error in zip(values.mean(axis=0), errors, strict=True)]


def markdown(title: str, runs: dict[str, np.ndarray], budgets: Sequence[int]) -> str:
    """`runs` holds each method's percentiles (seed, table, budget)."""
    results = {name: values.mean(axis=1) for name, values in runs.items()}
    rows = [[f"{title}, at a budget of", *map(str, budgets)], ["---"] * (1 + len(budgets))]
    rows += [[name, *with_error(values)] for name, values in results.items()]
    for peer in ("planned_halving", "tpe_asha", "asha_cqr"):
        if peer in results and "default" in results:
            rows.append([f"lead over {peer}, paired by seed", *with_error(results[peer] - results["default"])])
    if "default" in runs:
        shares = (runs["default"] < 5).mean(axis=(0, 1))
        rows.append(["runs in which default is in the best 5%", *(f"{share:.0%}" for share in shares)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def report(runs: dict[str, np.ndarray], paths: Sequence[Path], budgets: Sequence[int], by_table: bool) -> str:
    groups = np.array([path.stem if by_table else path.stem.partition("_")[0] for path in paths])
    parts = [markdown("All tables", runs, budgets)]
    for group in dict.fromkeys(groups) if len(set(groups)) > 1 else ():
        parts.append(markdown(group, {name: values[:, groups == group] for name, values in runs.items()}, budgets))
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--json", action="store_true", help="print {method: {budget: percentile}}")
    parser.add_argument("--by-table", action="store_true", help="report each table, instead of each family")
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--budgets", nargs="+", type=int, default=[5, 10, 20])
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=[name for name in METHODS if name != "asha_cqr"]
    )
    parser.add_argument("--half", choices=HALVES, help="default: all tables")
    parser.add_argument("--cache", type=Path, help="a folder for the peers' results")
    parser.add_argument("--processes", type=int, help="default: one per core")
    args = parser.parse_args()
    if args.seeds < 2 or min(args.budgets) < 1:
        parser.error("a standard error needs 2 seeds or more, and a budget is 1 or more")
    if missing := [path for path in args.tables if not path.is_file()]:
        parser.error(f"{missing[0]} is not a file")
    if args.half:
        args.tables = sorted(args.tables, key=lambda path: path.name)[HALVES[args.half]]
    if args.cache:
        args.cache.mkdir(parents=True, exist_ok=True)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    results = {}
    with ProcessPoolExecutor(args.processes) as pool:
        for method in args.methods:
            run = partial(replay, method, args.tables, args.budgets, None if method == "default" else args.cache)
            results[method] = np.array(list(pool.map(run, seeds)))
            print(f"{method}: {', '.join(with_error(results[method].mean(axis=1)))}", file=sys.stderr)
    means = {name: dict(zip(args.budgets, runs.mean((0, 1)).tolist(), strict=True)) for name, runs in results.items()}
    print(json.dumps(means) if args.json else report(results, args.tables, args.budgets, args.by_table))


if __name__ == "__main__":
    main()
