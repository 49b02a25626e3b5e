"""How good a configuration each search method finds for a given amount of training, replayed on recorded curves.

    python benchmarks/search.py TABLE.npz... [--json] [--seeds 50] [--first-seed 0] [--budgets 5 10 20]

A table holds `names`, `configs` (rows x settings, scaled to 0-1) and `loss` (rows x epochs). A suggestion takes the
nearest row not yet tried, and a trial's score is its best loss so far. The result is the percentile, among all rows,
of the best fully trained trial, averaged over tables and seeds. Lower is better. Budgets are in full trainings.
The part of a file's name before the first `_` is its family, and each family gets a table of its own.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import optuna

from search_spaces import Space
from sweeps.config.settings import StoppingSettings
from sweeps.search.curves import TrialSummary
from sweeps.search.samplers.sampler import Sampler
from sweeps.search.stopping.rule import StoppingRule

FACTOR = 3  # of all peers


class Table:
    def __init__(self, path: Path) -> None:
        with np.load(path) as file:
            self.names = [f"x{index}" for index in range(len(file["names"]))]
            self.configs, loss = file["configs"].astype(float), file["loss"].astype(float)
        # A diverged epoch improves nothing, and costs every method as much as any other epoch.
        finite = np.isfinite(loss)
        self.best = np.minimum.accumulate(np.where(finite, loss, loss[finite].max() + 1), axis=1)  # (row, epoch)
        self.rows, self.epochs = loss.shape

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
    rule = StoppingRule(StoppingSettings(), marks=marks, earliest=0.0, trial_limit=None, must_complete=1, slots=1)
    trials: list[TrialSummary] = []
    rows: list[int] = []
    while (choice := rule.next(trials, budget, len(rows) < table.rows)) is not None:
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
    return [table.percentile([r for r, at in finished_at.items() if at <= b * table.epochs]) for b in budgets]


Method = Callable[[Table, Sequence[int], int], list[float]]


def at_each_budget(method: Callable[[Table, int, int], float]) -> Method:
    return lambda table, budgets, seed: [method(table, budget, seed) for budget in budgets]


METHODS: dict[str, Method] = {
    "random": at_each_budget(random_search),
    "tpe_hyperband": partial(optuna_tpe, hyperband=True),
    "tpe_asha": partial(optuna_tpe, hyperband=False),
    "planned_halving": at_each_budget(planned_halving),
    "default": at_each_budget(default),
}

load = cache(Table)


def replay(method: str, paths: Sequence[Path], budgets: Sequence[int], seed: int) -> np.ndarray:
    """One seed's percentiles (table, budget). Each table gets its own random stream."""
    runs = [METHODS[method](load(path), budgets, seed * len(paths) + index) for index, path in enumerate(paths)]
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
    for peer in ("planned_halving", "tpe_asha"):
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
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--processes", type=int, help="default: one per core")
    args = parser.parse_args()
    if args.seeds < 2 or min(args.budgets) < 1:
        parser.error("a standard error needs 2 seeds or more, and a budget is 1 or more")
    if missing := [path for path in args.tables if not path.is_file()]:
        parser.error(f"{missing[0]} is not a file")
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    results = {}
    with ProcessPoolExecutor(args.processes) as pool:
        for method in args.methods:
            results[method] = np.array(list(pool.map(partial(replay, method, args.tables, args.budgets), seeds)))
            print(f"{method}: {', '.join(with_error(results[method].mean(axis=1)))}", file=sys.stderr)
    means = {name: dict(zip(args.budgets, runs.mean((0, 1)).tolist(), strict=True)) for name, runs in results.items()}
    print(json.dumps(means) if args.json else report(results, args.tables, args.budgets, args.by_table))


if __name__ == "__main__":
    main()
