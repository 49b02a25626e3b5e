"""How often the verdict is right, in simulation, and the CPU time of a suggestion and a decision in a long sweep.

python benchmarks/decisions.py [--repeats 2000] [--trials 2000]
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from search_spaces import Space
from sweeps.config.settings import StoppingSettings
from sweeps.search.confirmation import Rounds
from sweeps.search.curves import TrialSummary
from sweeps.search.samplers.sampler import Sampler
from sweeps.search.stopping import stopping_rule
from trainables.intervals import bare

EPOCHS, REPEATS = 27, 10
ROUNDS = Rounds(baseline=0, most_seeds=8)
CASES = {
    "all equal": ((0, 0, 0), (1, 1, 1)),
    "all equal, a finalist ten times as noisy": ((0, 0, 0), (1, 1, 10)),
    "all equal, the baseline ten times as noisy": ((0, 0, 0), (10, 1, 1)),
    "one finalist better by 1": ((1, 0, 1), (1, 1, 1)),
    "one finalist better by 3": ((3, 0, 3), (1, 1, 1)),
    "both finalists better by 3": ((3, 0, 0), (1, 1, 1)),
    "one finalist better by 10": ((10, 0, 10), (1, 1, 1)),
}
"""The true costs of the baseline and two finalists, and their standard deviations over seeds."""


def simulate_verdicts(means: tuple[int, ...], deviations: tuple[int, ...], repeats: int) -> dict[str, float]:
    """Each seed moves all trials alike, and also each trial on its own."""
    chance, rows = np.random.default_rng(1), []
    for _ in range(repeats):
        own_noise = np.c_[list(deviations)] * chance.normal(size=(len(means), ROUNDS.most_seeds))
        costs = 20 + np.c_[list(means)] + chance.normal(size=ROUNDS.most_seeds) + own_noise
        standing = ROUNDS.standing({trial: list(map(bare, each)) for trial, each in enumerate(costs.tolist())})
        found = standing.comparison
        assert found is not None
        rows.append(
            {
                "better": found.outcome == "better",
                "any difference claimed": found.outcome == "better" or any(one.behind for one in standing.estimates),
                "interval holds the truth": found.at_least <= means[0] - means[found.challenger] <= found.at_most,
                "ends within 3 seeds": standing.seeds <= 3,
                "seeds each": np.mean([len(one.costs) for one in standing.estimates]),
            }
        )
    return dict(pd.DataFrame(rows).mean())


def paused_trials(count: int) -> list[TrialSummary]:
    chance, trials = random.Random(0), []
    for number in range(count):
        values, epochs = {"x": chance.random(), "y": chance.random()}, chance.choice([1] * 6 + [3, 3, 9])
        curve = [(epoch / EPOCHS, values["x"] + 1 / epoch) for epoch in range(1, epochs + 1)]
        trials.append(TrialSummary(number, values, "paused", epochs / EPOCHS, curve))
    return trials


def milliseconds(call: Callable[[int], object]) -> float:
    for repeat in range(REPEATS):  # imports and caches
        call(repeat)
    start = time.process_time()
    for repeat in range(REPEATS):
        call(repeat)
    return 1000 * (time.process_time() - start) / REPEATS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=2000, help="simulated confirmations of each case")
    arguments = parser.parse_args()
    verdicts = {name: simulate_verdicts(*case, arguments.repeats) for name, case in CASES.items()}
    print(pd.DataFrame(verdicts).T.round(3).to_string(), end="\n\n")
    trials = paused_trials(arguments.trials)
    space = Space({key: {"low": 0.0, "high": 1.0} for key in "xy"}, [], lambda key: "float", lambda key, of: of[key])
    sampler = Sampler(space, "tpe", 0, bool)
    print(f"sampler=tpe: {milliseconds(lambda repeat: sampler.suggest(len(trials) + repeat, trials)):.1f} ms")
    marks = [epoch / EPOCHS for epoch in range(1, EPOCHS)]
    make = partial(stopping_rule, marks=marks, earliest=0.0, trial_limit=None, must_complete=2, slots=1)
    for name in ("halving", "asha", "median", "none"):
        rule = make(StoppingSettings(rule=name))
        print(
            f"stopping={name}: {milliseconds(lambda _, rule=rule: rule.choose(trials, len(trials) / 5, True)):.1f} ms"
        )


if __name__ == "__main__":
    main()
