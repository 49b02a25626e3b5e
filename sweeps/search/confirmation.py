"""Is the winner better than the baseline? Seeds are added one round at a time, until that is settled or cannot be.

Costs are scores whose sign makes lower better. Every answer follows from the costs so far, by going through their
rounds again, so a confirmation can always resume.
"""

import dataclasses
import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from statistics import fmean
from typing import Literal, cast

from sweeps.search.curves import room_to_improve

LEVEL = 0.95
"""Of the intervals. Equal configurations are called different in at most 5% of sweeps, over all pairs together."""


@dataclass(frozen=True)
class Estimate:
    """A trial's mean cost over seeds, with its interval. `behind`: it is worse than the winner beyond chance."""

    trial: int
    mean: float
    low: float
    high: float
    behind: bool
    costs: tuple[float, ...]


@dataclass(frozen=True)
class Gap:
    """How much more one trial costs than another: the mean and standard deviation over the seeds that both ran."""

    mean: float
    deviation: float
    seeds: int

    @property
    def error(self) -> float:
        return self.deviation / math.sqrt(self.seeds)

    def reach(self, alpha: float, seeds: int | None = None) -> float:
        """How far above the true gap the mean lies with chance `alpha`, now or with that many `seeds`."""
        count = seeds or self.seeds
        return critical_t(alpha, count) * self.deviation / math.sqrt(count)

    def is_clear(self, alpha: float) -> bool:
        """Whether the gap is above zero by a paired, one-sided t-test."""
        return self.mean > self.reach(alpha)


@lru_cache
def critical_t(alpha: float, seeds: int) -> float:
    """Return the value that Student's t exceeds with chance `alpha`, for a mean over that many seeds."""
    from scipy.special import stdtrit

    return float(stdtrit(seeds - 1, 1 - alpha))


def pair_alpha(trials: int) -> float:
    """The error rate, shared among all ordered pairs (Bonferroni): any could have come out as winner and loser."""
    return (1 - LEVEL) / max(2, trials * (trials - 1))


def gap(costs: Mapping[int, Sequence[float]], trial: int, other: int) -> Gap:
    """Measure the cost of `trial` less that of `other`. Pairing by seed cancels whatever a seed does to both.

    Pooling the noise of all trials, as Tukey's test does, would be sharper, but claims up to four times too often when
    one trial is much the noisiest.
    """
    gaps = sorted(one - two for one, two in zip(costs[trial], costs[other], strict=False))
    mean, variance = _mean_and_variance(gaps)
    rounding = 1e-6 * max(map(abs, costs[trial]))  # of float32
    # A score that moves in steps, like an accuracy, often repeats a gap exactly, which hides the noise of its steps.
    if any(later - earlier <= rounding for earlier, later in pairwise(gaps)):
        variance += _step(costs, rounding) ** 2 / 6
    return Gap(mean, math.sqrt(variance), len(gaps))


def estimate(trial: int, costs: Sequence[float], behind: bool) -> Estimate:
    """A trial's mean over seeds, with its interval. That of a share, such as an accuracy, stays between 0 and 1."""
    mean, variance = _mean_and_variance(costs)
    reach = Gap(mean, math.sqrt(variance), len(costs)).reach((1 - LEVEL) / 2)
    low = mean - reach
    high = mean + reach
    if all(-1 <= cost <= 0 for cost in costs):
        low = max(low, -1.0)
        high = min(high, 0.0)
    return Estimate(trial, mean, low, high, behind, tuple(costs))


def _mean_and_variance(values: Sequence[float]) -> tuple[float, float]:
    mean = fmean(values)
    return mean, sum((value - mean) ** 2 for value in values) / (len(values) - 1)


def _step(costs: Mapping[int, Sequence[float]], rounding: float) -> float:
    """The smallest difference between two costs that is more than `rounding`.

    If three seeds have changed no trial's cost, the task ignores its seed, and only that rounding is left.
    """
    if max(map(len, costs.values())) >= 3 and all(max(each) - min(each) <= rounding for each in costs.values()):
        return rounding
    steps = (later - earlier for earlier, later in pairwise(sorted(chain(*costs.values()))))
    return min((step for step in steps if step > rounding), default=rounding)


Costs = Mapping[int, Sequence[float]]
Outcome = Literal["better", "same", "undecided", "baseline"]

FIRST_LOOK = 3
"""Seeds before the first test. With two, a gap would have to be hundreds of standard errors wide."""
BETTER_ALPHA = 0.045
OTHER_ALPHA = 0.005
"""The error rate of 5% is split between "better than the baseline" and all claims about other pairs."""
FIRST_LOOK_SHARE = 0.6
"""The first test gets this share of an error rate, so that a clear gap is cheap. The later ones share the rest."""
DROP_ALPHA = 0.025
"""A finalist that is behind the leader at this level gets no more seeds. That saves time, and is no claim."""


@dataclass(frozen=True)
class Comparison:
    """The best finalist that is not the baseline, against the baseline. `gain` is positive if it costs less.

    The true gain is within `reach` of that. `seeds_needed` would probably settle a comparison that is undecided.
    """

    challenger: int
    outcome: Outcome
    gain: float
    reach: float
    margin: float
    seeds: int
    seeds_needed: int | None = None


@dataclass(frozen=True)
class Standing:
    """Where a confirmation stands.

    `estimates` has the winner first, and is empty before two rounds. `pending` trials need `seeds_wanted` seeds.
    """

    estimates: list[Estimate] = dataclasses.field(default_factory=list)
    comparison: Comparison | None = None
    broken: tuple[int, ...] = ()
    seeds: int = 0
    pending: tuple[int, ...] = ()
    seeds_wanted: int = 0


@dataclass(frozen=True)
class Rounds:
    """How a confirmation goes. If `fixed`, all finalists run `most_seeds` seeds, and are tested once."""

    baseline: int | None
    most_seeds: int
    fixed: bool = False
    margin: float | None = None

    def standing(self, results: Mapping[int, Sequence[float | None]]) -> Standing:
        """Work out where the confirmation stands, and which trials need another seed.

        `results` has every finalist's costs so far, seed by seed. One that has a None broke, and is out.
        """
        broken = tuple(trial for trial, each in results.items() if None in each)
        costs = {trial: cast(Sequence[float], each) for trial, each in results.items() if trial not in broken}
        if not costs:
            return Standing(broken=broken)
        found = self._at_once(costs, len(results)) if self.fixed else self._in_rounds(costs, len(results))
        return dataclasses.replace(found, broken=broken)

    def _at_once(self, costs: Costs, finalists: int) -> Standing:
        """Judge the finalists once, on a fixed number of seeds."""
        seeds = min(self.most_seeds, *map(len, costs.values()))
        shared = {trial: each[:seeds] for trial, each in costs.items()}
        found = self._look(shared, list(costs), finalists) if seeds >= 2 else Standing()
        if seeds == self.most_seeds:
            return found
        return dataclasses.replace(found, pending=tuple(costs), seeds_wanted=self.most_seeds)

    def _in_rounds(self, costs: Costs, finalists: int) -> Standing:
        """Replay the rounds, one seed at a time, until one settles the matter or lacks a result."""
        found = Standing()
        active = list(costs)
        counted: dict[int, Sequence[float]] = {}
        for seeds in range(2, self.most_seeds + 1):
            if any(len(costs[trial]) < seeds for trial in active):
                return dataclasses.replace(found, pending=tuple(active), seeds_wanted=seeds)
            counted |= {trial: costs[trial][:seeds] for trial in active}
            found = self._look(counted, active, finalists)
            if seeds >= FIRST_LOOK and self._settled(found.comparison, counted, finalists):
                break
            active = self._still_in(counted, active)
        return found

    def _look(self, costs: Costs, active: list[int], finalists: int) -> Standing:
        """Rank the trials after one round, and compare the best challenger with the baseline.

        The trials that were dropped have fewer costs than the `active` ones, and come last.
        """
        order = sorted(costs, key=lambda trial: (trial not in active, fmean(costs[trial]), trial != self.baseline))
        seeds = len(costs[order[0]])
        challengers = [trial for trial in order if trial != self.baseline]
        estimates = []
        for trial in order:
            lag = gap(costs, trial, order[0])
            better_alpha, other_alpha = self._alphas(lag.seeds, finalists)
            behind = lag.is_clear(better_alpha if trial == self.baseline else other_alpha)
            estimates.append(estimate(trial, costs[trial], behind))
        if self.baseline not in costs or not challengers:
            return Standing(estimates, seeds=seeds)
        return Standing(estimates, self._compare(costs, challengers[0], finalists), seeds=seeds)

    def _alphas(self, seeds: int, finalists: int) -> tuple[float, float]:
        """The levels of this round's tests: of a finalist against the baseline, and of any other pair."""
        if self.fixed:
            return pair_alpha(finalists), pair_alpha(finalists)
        if seeds < FIRST_LOOK:  # no decision rests on this, unless the time is up
            share = 0.1
        elif self.most_seeds == FIRST_LOOK:
            share = 1.0
        elif seeds == FIRST_LOOK:
            share = FIRST_LOOK_SHARE
        else:
            share = (1 - FIRST_LOOK_SHARE) / (self.most_seeds - FIRST_LOOK)
        challengers = max(finalists - 1, 1)
        return share * BETTER_ALPHA / challengers, share * OTHER_ALPHA / challengers**2

    def _compare(self, costs: Costs, challenger: int, finalists: int) -> Comparison:
        """Test one finalist against the baseline, at this round's level."""
        assert self.baseline is not None
        gain = gap(costs, self.baseline, challenger)
        alpha = self._alphas(gain.seeds, finalists)[0]
        margin = default_margin(fmean(costs[self.baseline])) if self.margin is None else self.margin
        outcome: Outcome
        if fmean(costs[self.baseline]) <= fmean(costs[challenger]):
            outcome = "baseline"
        elif gain.is_clear(alpha):
            outcome = "better"
        elif gain.mean + gain.reach(alpha) <= margin:
            outcome = "same"
        else:
            outcome = "undecided"
        needed = _seeds_needed(gain, margin, pair_alpha(finalists)) if outcome == "undecided" else None
        return Comparison(challenger, outcome, gain.mean, gain.reach(alpha), margin, gain.seeds, needed)

    def _settled(self, comparison: Comparison | None, costs: Costs, finalists: int) -> bool:
        """Whether more seeds would add nothing: there is an answer, or even a lucky one is beyond `most_seeds`."""
        if comparison is None or comparison.outcome in ("better", "same"):
            return True
        assert self.baseline is not None
        gain = gap(costs, self.baseline, comparison.challenger)
        last_reach = gain.reach(self._alphas(self.most_seeds, finalists)[0], self.most_seeds)
        may_be_better = gain.mean + gain.error > last_reach
        if comparison.outcome == "baseline":
            return not may_be_better
        may_be_same = max(gain.mean - gain.error, 0) + last_reach <= comparison.margin
        return comparison.seeds > FIRST_LOOK and not (may_be_better or may_be_same)

    def _still_in(self, costs: Costs, active: list[int]) -> list[int]:
        """Drop the finalists that are clearly behind. The baseline and its best challenger always stay."""
        order = sorted(active, key=lambda trial: fmean(costs[trial]))
        kept = {self.baseline, next((trial for trial in order if trial != self.baseline), None)}
        return [trial for trial in active if trial in kept or not gap(costs, trial, order[0]).is_clear(DROP_ALPHA)]


def default_margin(baseline_cost: float) -> float:
    """1% of the baseline's score, or a tenth of its distance from a ceiling if that is less."""
    return min(0.01 * abs(baseline_cost), 0.1 * room_to_improve(baseline_cost))


def _seeds_needed(gain: Gap, margin: float, alpha: float) -> int:
    """The `finalist_seeds` that would settle it in four cases of five, if the gain and noise are as they seem."""
    distance = max(gain.mean, margin - gain.mean)
    counts = range(gain.seeds + 1, 10**6)

    def settles(count: int) -> bool:
        return gain.reach(alpha, count) + gain.reach(0.2, count) < distance

    return counts.start + bisect_left(counts, True, key=settles)
