import numpy as np
import pytest

from sweeps.search.confirmation import FORMAT_1_RULES, Rounds
from tests.simulated import judge
from tests.support import read_json, sweep_inline
from trainables.intervals import Reading

ROUNDS = Rounds(baseline=0, most_seeds=8)


def simulate(means, noise=(1, 1, 1), repeats=500, step=None):
    """Trial 0 is the baseline. Each seed moves all trials alike, and each trial on its own."""
    chance, found = np.random.default_rng(0), []
    for _ in range(repeats):
        table = 20 + np.c_[list(means)] + chance.normal(size=8) + np.c_[list(noise)] * chance.normal(size=(3, 8))
        table = np.round(table / step) * step if step else table
        found.append(judge(ROUNDS, dict(enumerate(table.tolist()))))
    return found


@pytest.mark.parametrize(("noise", "step"), [((1, 1, 1), None), ((1, 1, 10), None), ((10, 1, 1), None), ((1, 1, 1), 4)])
def test_equal_trials_are_called_different_in_at_most_one_sweep_of_twenty(noise, step):
    found = simulate((0, 0, 0), noise, step=step)
    rate = np.mean([one.comparison.outcome == "better" or any(e.behind for e in one.estimates) for one in found])
    covered = np.mean([one.comparison.at_least <= 0 <= one.comparison.at_most for one in found])
    print(f"false claims {rate:.1%}, covered {covered:.1%}, seeds {np.mean([one.seeds for one in found]):.1f}")
    assert rate <= 0.05 and covered >= 0.95


@pytest.mark.parametrize(
    ("means", "least"), [((3, 0, 0), 0.85), ((3, 0, 3), 0.85), ((10, 0, 0), 0.99), ((10, 0, 10), 0.99)]
)
def test_a_real_gap_is_found_and_a_clear_one_with_three_seeds(means, least):
    found = simulate(means)
    rate, seeds = np.mean([one.comparison.outcome == "better" for one in found]), [one.seeds for one in found]
    print(f"found {rate:.1%}, seeds {np.mean(seeds):.2f}, three in {seeds.count(3) / len(seeds):.1%}")
    assert rate >= least
    assert means[0] < 10 or seeds.count(3) >= 0.95 * len(seeds)


def on_new_rows(chance, gain, row_noise, seed_noise, turns=4):
    """Readings of a baseline and two finalists, whose seeds take turns on sets of rows with eight parts each."""
    parts = chance.normal(size=(3, turns, 8)) * row_noise / 8**0.5
    effects = (parts - parts.mean(2, keepdims=True)) * (8 / 7) ** 0.5
    scores = np.tile(parts.sum(2), 8 // turns) + seed_noise * chance.normal(size=(3, 8)) + np.c_[[20 + gain, 20, 20]]
    return {
        trial: [
            Reading(
                score=score, rows=str(seed % turns), effects=list(effects[trial, seed % turns]), step=0, turns=turns
            )
            for seed, score in enumerate(scores[trial].tolist())
        ]
        for trial in range(3)
    }


@pytest.mark.parametrize(("row_noise", "seed_noise"), [(1, 0), (0.6, 0.8)])
def test_the_luck_of_new_rows_is_not_taken_for_a_gain_and_a_real_one_is_found(row_noise, seed_noise):
    chance = np.random.default_rng(0)

    def share_better(gain, repeats):
        found = [ROUNDS.standing(on_new_rows(chance, gain, row_noise, seed_noise)) for _ in range(repeats)]
        return np.mean([one.comparison.outcome == "better" for one in found])

    assert share_better(0, 300) <= 0.05
    assert share_better(3, 40) >= 0.8


def test_no_round_is_spent_on_a_gain_that_is_lost_in_the_noise():
    found = judge(ROUNDS, {0: [20.0, 21.0, 19.2], 1: [20.9, 20.1, 19.0], 2: [21.0, 20.2]})
    assert (found.pending, found.seeds, found.comparison.outcome) == ((), 3, "undecided")
    assert found.comparison.at_most == pytest.approx(
        0.2 / 3 + 4.849 * np.std([-0.9, 0.9, 0.2], ddof=1) / 3**0.5, abs=1e-3
    )
    assert judge(Rounds(0, 8, rules=FORMAT_1_RULES), {0: [20.0, 21.0, 19.2], 1: [20.9, 20.1, 19.0]}).seeds_wanted == 4


def test_rounds_are_asked_for_one_by_one_and_a_finalist_far_behind_is_dropped():
    costs = {0: [5.0, 6.1, 4.0], 1: [4.0, 5.0, 3.05], 2: [30.0, 31.1]}
    start = judge(ROUNDS, {0: [], 1: [], 2: []})
    assert (start.pending, start.seeds_wanted, start.estimates) == ((0, 1, 2), 2, [])
    later = judge(ROUNDS, {trial: each[:2] for trial, each in costs.items()})
    assert (later.pending, later.seeds_wanted) == ((0, 1), 3)
    end = judge(ROUNDS, costs)
    assert (end.pending, end.comparison.outcome, [one.trial for one in end.estimates]) == ((), "better", [1, 0, 2])
    assert end.comparison.gain == pytest.approx(3.05 / 3)


def test_a_dropped_finalist_comes_back_if_the_leader_breaks():
    found = judge(ROUNDS, {0: [50.0, 51.0, 52.0], 1: [4.0, 5.0, None], 2: [30.0, 31.1]})
    assert (found.broken, found.pending, found.estimates[0].trial) == ((1,), (0, 2), 2)


def test_a_gain_that_is_surely_within_the_margin_is_the_same():
    costs = {0: [1.0, 1.1, 0.9], 1: [1.0004, 1.0993, 0.8999]}
    assert judge(ROUNDS, costs).comparison.outcome == "same"
    assert judge(Rounds(0, 3, margin=1e-5), costs).comparison.outcome == "undecided"


def test_the_seeds_that_an_undecided_verdict_asks_for_usually_settle_it():
    wobble = np.array([1, -1, 1, -1]) * 0.866  # a standard deviation of 1
    found = judge(Rounds(0, 4, fixed=True), {0: (np.arange(4) / 99 + 21 + wobble).tolist(), 1: [20, 20.01, 20.02, 20]})
    assert found.comparison.outcome == "undecided"
    assert found.comparison.seeds_needed == 10  # a paired t-test's textbook size for a gap of one deviation


def test_a_task_that_ignores_its_seed_is_settled_with_three():
    found = judge(ROUNDS, {0: [-0.834] * 3, 1: [-0.894] * 3})
    assert (found.comparison.outcome, found.pending) == ("better", ())


def test_the_interval_of_an_accuracy_ends_at_one():
    assert judge(Rounds(0, 8, limits=(-1, 0)), {0: [-0.9, -0.99]}).estimates[0].low == -1


@pytest.mark.parametrize(
    ("metric", "sign", "ends"),
    [("val/accuracy", 1, {0, 1}), ("val_acc_top1", 1, {0, 1}), ("val/r2", 1, {1}), ("val/nll", -1, set())],
)
def test_an_interval_ends_only_where_its_metric_does(tmp_path, metric, sign, ends):
    code = f"import trainables\ndef main(seed=0):\n    trainables.log({{{metric!r}: {sign} * (0.1 + seed % 2 / 2)}})\n"
    (tmp_path / "own.py").write_text(code)
    (space := tmp_path / "own.yaml").write_text(f"function: own.main\nobjective: {metric}\nfinalist_seeds: 2\n")
    (winner,) = read_json(sweep_inline(space) / "summary.json")["confirmation"]["finalists"]
    assert {winner["low"], winner["high"]} & {-1, 0, 1} == ends
