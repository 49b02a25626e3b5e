import math

import numpy as np
import pytest
from scipy import stats

from sweeps.search.confirmation import LEVEL, Rounds
from tests.simulated import judge

REPEATS = 1500


def compare(costs):
    """As with `finalist_seeds`: every trial on the same seeds, and one test."""
    costs = {trial: list(each) for trial, each in costs.items()}
    return judge(Rounds(0, min(map(len, costs.values())), fixed=True), costs).estimates


def test_means_intervals_and_claims_match_a_hand_worked_case():
    costs = {7: [2.0, 4.1, 5.9], 3: [1.0, 3.0, 5.0], 9: [0.0, 5.0, 4.6]}
    winner, close, worse = compare(costs)
    assert [(one.trial, one.behind) for one in (winner, close, worse)] == [(3, False), (9, False), (7, True)]
    # t(0.975, 2) = 4.303 and the standard deviation is 2. Trial 7 is behind although the intervals overlap.
    assert (winner.low, winner.high) == pytest.approx((3 - 4.303 * 2 / 3**0.5, 3 + 4.303 * 2 / 3**0.5), abs=1e-3)
    assert stats.ttest_rel(costs[7], costs[3]).pvalue < 0.05 / 3 < stats.ttest_rel(costs[9], costs[3]).pvalue


def test_one_trial_or_identical_scores_claim_nothing():
    assert not any(one.behind for one in compare({0: [1.0, 2.0]}) + compare({0: [0.0, 0.0], 1: [0.0, 0.0]}))


@pytest.mark.parametrize(("finalists", "seeds", "least_share"), [(2, 2, 0.15), (4, 5, 0.5)])
def test_confirmation_picks_a_truly_better_configuration_than_the_raw_leader(finalists, seeds, least_share):
    chance, regrets = np.random.default_rng(0), []
    for _ in range(REPEATS):
        true = chance.normal(size=20)
        leaders = np.argsort(true + chance.normal(size=20))[:finalists]
        candidates, luck = dict.fromkeys([*leaders, 0]), chance.normal(size=seeds)  # trial 0 is the baseline
        winner = compare({trial: true[trial] + luck + chance.normal(size=seeds) for trial in candidates})[0].trial
        regrets.append(true[[leaders[0], winner]] - true.min())
    raw, confirmed = np.array(regrets).T
    print(f"regret {raw.mean():.2f} raw, {confirmed.mean():.2f} confirmed")
    assert stats.ttest_rel(raw, confirmed, alternative="greater").pvalue < 1e-6
    assert confirmed.mean() < (1 - least_share) * raw.mean()


@pytest.mark.parametrize(
    ("noise", "seeds", "step"),
    [
        ([1, 1], 2, None),
        ([1, 1, 1], 2, None),
        ([1, 1, 1], 10, None),
        ([1, 1, 10], 2, None),
        ([1, 1, 1, 1, 10], 3, None),
        ([1, 1], 2, 1.0),
        ([1, 1, 1], 2, 1.0),
        ([1, 1, 1], 3, 2.0),
    ],
)
def test_equal_configurations_are_called_different_at_no_more_than_the_stated_rate(noise, seeds, step):
    chance, claims = np.random.default_rng(0), 0
    for _ in range(REPEATS):
        table = chance.normal(size=seeds) + chance.normal(size=(len(noise), seeds)) * np.array(noise)[:, None]
        table = np.round(table / step) * step if step else table
        claims += any(one.behind for one in compare(dict(enumerate(table))))
    print(f"false claims {claims / REPEATS:.1%}")
    # A test that uses all of its rate exceeds it in half of all simulations, so two standard errors are allowed.
    assert claims / REPEATS <= 1 - LEVEL + 2 * math.sqrt(LEVEL * (1 - LEVEL) / REPEATS)


@pytest.mark.parametrize(("gap", "seeds", "least"), [(10, 2, 0.1), (10, 3, 0.85), (3, 5, 0.7)])
def test_a_real_gap_is_found(gap, seeds, least):
    chance = np.random.default_rng(0)
    tables = chance.normal(size=(500, 3, seeds)) + np.array([[0], [0], [gap]])
    found = np.mean([compare(dict(enumerate(table)))[-1].behind for table in tables])
    print(f"found {found:.0%}")
    assert found > least
