"""The CPU time of one suggestion, and of one decision of each stopping rule, in a long sweep.

python benchmarks/decisions.py [--trials 2000]
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial

from search_spaces import Space
from sweeps.config.stopping import StoppingSettings
from sweeps.search.samplers.sampler import Sampler
from sweeps.search.stopping.rule import StoppingRule
from sweeps.search.summary import TrialSummary

EPOCHS, REPEATS = 27, 10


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
    trials = paused_trials(parser.parse_args().trials)
    space = Space({key: {"low": 0.0, "high": 1.0} for key in "xy"}, [], lambda key: "float", lambda key, of: of[key])
    sampler = Sampler(space, "tpe", 0, bool)
    print(f"sampler=tpe: {milliseconds(lambda repeat: sampler.suggest(len(trials) + repeat, trials)):.1f} ms")
    marks = [epoch / EPOCHS for epoch in range(1, EPOCHS)]
    make = partial(StoppingRule, marks=marks, earliest=0.0, trial_limit=None, must_complete=2, slots=1)
    for name in ("halving", "asha", "median", "none"):
        rule = make(StoppingSettings(rule=name))
        print(f"stopping={name}: {milliseconds(lambda _, rule=rule: rule.next(trials, len(trials) / 5, True)):.1f} ms")


if __name__ == "__main__":
    main()
