"""Is the winner better than the baseline? Seeds are added one round at a time, until that is settled or cannot be.

Costs are readings whose sign makes lower better. Every answer follows from the costs so far, by going through their
rounds again, so a confirmation can always resume.
"""

import dataclasses
import itertools
import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, cast

from sweeps.search.curves import room_to_improve
from trainables.intervals import Gap, Reading, gap, mean_of

LEVEL = 0.95
"""Of the intervals. Equal configurations are called different in at most 5% of sweeps, over all pairs together."""
TAIL = (1 - LEVEL) / 2
FIRST_LOOK = 3
"""Seeds before the first test. With two, a gap would have to be hundreds of standard errors wide."""
BETTER_ALPHA = 0.045
OTHER_ALPHA = 0.005
"""The error rate of 5% is split between "better than the baseline" and all claims about other pairs."""
UPPER_ALPHA = 0.02
"""For the most that a gain can be. It is below `TAIL`, since the rounds end sooner when a gain seems small."""
ROW_SHARE = 0.8
"""Of `BETTER_ALPHA`, for the luck of new rows. The rest covers the rounds that weigh the same rows anew."""
DROP_ALPHA = 0.025
"""A finalist that is behind the leader at this level gets no more seeds. That saves time, and is no claim."""
MOST_SEEDS = 10**6

Costs = Mapping[int, Sequence[Reading]]
Outcome = Literal["better", "same", "undecided", "baseline"]


@dataclass(frozen=True)
class Rules:
    """How the rounds spend their error rate and their seeds.

    The first test gets `first_share` of the error rate, and the later ones divide `later_share`. The two may add up to
    more than 1, since tests of mostly the same seeds and rows mostly err together. Another round is made if the last
    one would settle the matter with a gain that is `hope` standard errors kinder than it seems, and always while
    it is undecided on fewer than `patience` seeds. Each round keeps the `kept_share` of the challengers. With
    `is_symmetric`, the upper end of an interval is as cautious as the lower, although picking only flatters a gain.
    """

    first_share: float = 0.5
    later_share: float = 1.0
    hope: float = 0.5
    patience: int = FIRST_LOOK
    kept_share: float = 0.5
    is_symmetric: bool = False


FORMAT_1_RULES = Rules(0.6, 0.4, hope=1.0, patience=FIRST_LOOK + 1, kept_share=1.0, is_symmetric=True)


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
class Comparison:
    """The best finalist that is not the baseline, against the baseline. `gain` is positive if it costs less.

    The true gain is from `at_least` to `at_most`. `seeds_needed` would probably settle a comparison that is undecided.
    It is None if no number would, since the rows are too few.
    """

    challenger: int
    outcome: Outcome
    gain: float
    at_least: float
    at_most: float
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
    """How a confirmation goes. If `fixed`, all finalists run `most_seeds` seeds, and are tested once.

    If the costs come from the rows that picked the finalists, `picked_from` is the number of trials that those ranked.
    With `keeps_all`, no finalist is dropped before the first test. `limits` are the least and the most that a cost
    can be.
    """

    baseline: int | None
    most_seeds: int
    fixed: bool = False
    margin: float | None = None
    picked_from: int | None = None
    keeps_all: bool = False
    rules: Rules = Rules()
    limits: tuple[float, float] = (-math.inf, math.inf)

    def standing(self, results: Mapping[int, Sequence[Reading | None]]) -> Standing:
        """Work out where the confirmation stands, and which trials need another seed.

        `results` has every finalist's costs so far, seed by seed. One that has a None broke, and is out.
        """
        broken = tuple(trial for trial, each in results.items() if None in each)
        costs = {trial: cast(Sequence[Reading], each) for trial, each in results.items() if trial not in broken}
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
        counted: dict[int, Sequence[Reading]] = {}
        for seeds in range(2, self.most_seeds + 1):
            if any(len(costs[trial]) < seeds for trial in active):
                return dataclasses.replace(found, pending=tuple(active), seeds_wanted=seeds)
            counted |= {trial: costs[trial][:seeds] for trial in active}
            found = self._look(counted, active, finalists)
            if seeds >= FIRST_LOOK and self._settled(found.comparison, counted, finalists):
                break
            if seeds >= FIRST_LOOK or not self.keeps_all:
                active = self._still_in(counted, active)
        return found

    def _look(self, costs: Costs, active: list[int], finalists: int) -> Standing:
        """Rank the trials after one round, and compare the best challenger with the baseline.

        The trials that were dropped have fewer costs than the `active` ones, and come last.
        """
        order = sorted(costs, key=lambda trial: (trial not in active, _mean(costs[trial]), trial != self.baseline))
        seeds = len(costs[order[0]])
        challengers = [trial for trial in order if trial != self.baseline]
        estimates = []
        for trial in order:
            lag = _gap(costs, trial, order[0])
            behind = lag.mean > self._reach(lag, self._alphas(lag.seeds, finalists)[1])
            estimates.append(self._estimate(trial, costs[trial], behind))
        if self.baseline not in costs or not challengers:
            return Standing(estimates, seeds=seeds)
        comparison = self._compare(costs, challengers[0], finalists)
        is_better = comparison.outcome == "better"
        estimates = [
            dataclasses.replace(one, behind=is_better) if one.trial == self.baseline else one for one in estimates
        ]
        return Standing(estimates, comparison, seeds=seeds)

    def _estimate(self, trial: int, readings: Sequence[Reading], behind: bool) -> Estimate:
        """A trial's mean over seeds, with its interval. That stays within the `limits`, if its costs do."""
        found = mean_of(readings)
        costs = tuple(reading["score"] for reading in readings)
        low = found.mean - found.reach(TAIL)
        high = found.mean + self._reach(found, TAIL)
        least, most = self.limits
        if all(least <= cost <= most for cost in costs):
            low = max(low, least)
            high = min(high, most)
        return Estimate(trial, found.mean, low, high, behind, costs)

    def _alphas(self, seeds: int, finalists: int) -> tuple[float, float]:
        """The levels of this round's tests: of a finalist against the baseline, and of any other pair."""
        if self.fixed:
            return pair_alpha(finalists), pair_alpha(finalists)
        if seeds < FIRST_LOOK:  # no decision rests on this, unless the time is up
            share = 0.1
        elif self.most_seeds == FIRST_LOOK:
            share = 1.0
        elif seeds == FIRST_LOOK:
            share = self.rules.first_share
        else:
            share = min(self.rules.later_share / (self.most_seeds - FIRST_LOOK), 1 - self.rules.first_share)
        challengers = max(finalists - 1, 1)
        return share * BETTER_ALPHA / challengers, share * OTHER_ALPHA / challengers**2

    def _reach(self, found: Gap, alpha: float, seeds: int | None = None, row_alpha: float = 0.0) -> float:
        """How much luck may have flattered a leader. Rows that picked it had every trial to be lucky with."""
        row_alpha = min(alpha, BETTER_ALPHA / self.picked_from) if self.picked_from else max(alpha, row_alpha)
        return found.reach(alpha, seeds, row_alpha)

    def _row_alpha(self, costs: Costs, challenger: int, finalists: int) -> float:
        """The level for the luck of new rows in the test against the baseline, which has fewer chances than a seed's.

        A round that repeats rows gives it no new one. Nor does another challenger, as far as the same rows favour both:
        by Efron's length formula, each adds the angle between the two gains, and at most 1.
        """
        assert self.baseline is not None
        turns = min(costs[challenger][0]["turns"], self.most_seeds)
        if self.fixed or turns == 1:
            return 0.0
        chances = 1.0 + finalists - len(costs)
        for other in costs.keys() - {self.baseline, challenger}:
            shared = {trial: costs[trial][: len(costs[other])] for trial in (self.baseline, challenger, other)}
            ours, theirs, apart = (gap(*pair).row_error for pair in itertools.combinations(shared.values(), 2))
            cosine = (ours**2 + theirs**2 - apart**2) / (2 * ours * theirs) if ours and theirs else 0.0
            chances += min(1.0, math.acos(max(-1.0, min(1.0, cosine))))
        looks = max(1, turns - FIRST_LOOK + 1)
        return ROW_SHARE * BETTER_ALPHA / math.sqrt(looks) / chances

    def _upper_reach(self, gain: Gap, alpha: float, seeds: int | None = None) -> float:
        """How much larger than it seems a gain may be."""
        return gain.reach(alpha if self.rules.is_symmetric else UPPER_ALPHA, seeds)

    def _compare(self, costs: Costs, challenger: int, finalists: int) -> Comparison:
        """Test one finalist against the baseline, at this round's level."""
        assert self.baseline is not None
        gain = _gap(costs, self.baseline, challenger)
        alpha = self._alphas(gain.seeds, finalists)[0]
        at_least = gain.mean - self._reach(gain, alpha, row_alpha=self._row_alpha(costs, challenger, finalists))
        at_most = gain.mean + self._upper_reach(gain, alpha)
        margin = default_margin(_mean(costs[self.baseline])) if self.margin is None else self.margin
        outcome: Outcome
        if _mean(costs[self.baseline]) <= _mean(costs[challenger]):
            outcome = "baseline"
        elif at_least > 0:
            outcome = "better"
        elif at_most <= margin:
            outcome = "same"
        else:
            outcome = "undecided"
        needed = self._seeds_needed(gain, margin, pair_alpha(finalists)) if outcome == "undecided" else None
        return Comparison(challenger, outcome, gain.mean, at_least, at_most, margin, gain.seeds, needed)

    def _settled(self, comparison: Comparison | None, costs: Costs, finalists: int) -> bool:
        """Whether more seeds would add nothing: there is an answer, or `most_seeds` are unlikely to give one."""
        if comparison is None or comparison.outcome in ("better", "same"):
            return True
        assert self.baseline is not None
        gain = _gap(costs, self.baseline, comparison.challenger)
        alpha = self._alphas(self.most_seeds, finalists)[0]
        row_alpha = self._row_alpha(costs, comparison.challenger, finalists)
        luck = self.rules.hope * gain.error
        may_be_better = gain.mean + luck > self._reach(gain, alpha, self.most_seeds, row_alpha)
        if comparison.outcome == "baseline":
            return not may_be_better
        may_be_same = max(gain.mean - luck, 0) + self._upper_reach(gain, alpha, self.most_seeds) <= comparison.margin
        return comparison.seeds >= self.rules.patience and not (may_be_better or may_be_same)

    def _still_in(self, costs: Costs, active: list[int]) -> list[int]:
        """Keep the leading challengers, unless they are clearly behind. The baseline and the best always stay."""
        order = sorted(active, key=lambda trial: _mean(costs[trial]))
        challengers = [trial for trial in order if trial != self.baseline]
        kept = {self.baseline, *challengers[:1]}
        for trial in challengers[1 : math.ceil(self.rules.kept_share * len(challengers))]:
            lag = _gap(costs, trial, order[0])
            if lag.mean <= lag.reach(DROP_ALPHA):
                kept.add(trial)
        return [trial for trial in active if trial in kept]

    def _seeds_needed(self, gain: Gap, margin: float, alpha: float) -> int | None:
        """The `finalist_seeds` that would settle it in four cases of five, if the gain and noise are as they seem."""
        distance = max(gain.mean, margin - gain.mean)
        counts = range(gain.seeds + 1, MOST_SEEDS)

        def settles(count: int) -> bool:
            return self._reach(gain, alpha, count) + gain.reach(0.2, count) < distance

        needed = counts.start + bisect_left(counts, True, key=settles)
        return None if needed == MOST_SEEDS and gain.row_error else needed


def _mean(readings: Sequence[Reading]) -> float:
    return fmean(reading["score"] for reading in readings)


def _gap(costs: Costs, trial: int, other: int) -> Gap:
    return gap(costs[trial], costs[other], costs.values())


def pair_alpha(trials: int) -> float:
    """The error rate, shared among all ordered pairs (Bonferroni): any could have come out as winner and loser."""
    return (1 - LEVEL) / max(2, trials * (trials - 1))


def default_margin(baseline_cost: float) -> float:
    """1% of the baseline's score, or a tenth of its distance from a ceiling if that is less."""
    return min(0.01 * abs(baseline_cost), 0.1 * room_to_improve(baseline_cost))
