from hypothesis import given, settings
from hypothesis import strategies as st

from sweeps.results.retention import LevelUse, Policy, fold_path, plan_retention
from sweeps.results.standings import Standings
from sweeps.results.trial import Run, Trial
from trainables.settings import Objective

LOSS = (Objective(metric="val/loss"),)
STATES = ["running", "paused", "complete", "stopped", "diverged", "failed"]


def trial(number, state, score=1.0, epochs=9):
    result = {"state": state, "score": score, "metrics": {}} if state == "complete" else None
    run = Run([{"step": epochs, "epoch": epochs, "score": score}], result)
    return Trial(number, {"x": number}, state, final=state in ("complete", "diverged", "failed"), runs=[run])


def standings(*trials):
    return Standings({one.number: one for one in trials}, LOSS, {"x": 0})


def numbers(runs):
    return [int(run.split("/")[1]) for run in runs if run.startswith("trials")]


def test_the_worst_go_first_and_the_contenders_and_the_baseline_never():
    complete = [trial(number, "complete", score) for number, score in enumerate([9, 1, 2, 3, 4])]
    others = [trial(5, "stopped", epochs=3), trial(6, "stopped", epochs=1), trial(7, "failed", epochs=2)]
    policy = Policy(complete=3, stopped=1, contenders=2, with_baseline=True)
    plan = plan_retention(standings(*complete, *others, trial(8, "running")), policy, hopeless=[6, 5])
    assert numbers(plan.surplus) == [4, 6, 7]
    assert numbers(plan.spare) == [6, 7, 5, 4, 3]


def test_a_level_stays_while_any_kept_trial_or_any_unfinished_work_reads_it():
    chains = {0: {"dense", "a"}, 1: {"dense", "b"}, 2: {"dense", "c"}, 3: {"other", "d"}}
    use = LevelUse(frozenset({"d"}), {number: frozenset(keys) for number, keys in chains.items()})
    ranked = standings(*(trial(number, "complete", number) for number in chains))
    plan = plan_retention(ranked, Policy(complete=2, contenders=1), levels=["a", "b", "c", "d", "dense"], use=use)
    assert [run.rpartition("/")[2] for run in plan.surplus if "levels" in run] == ["c", "other"]
    assert [run.rpartition("/")[2] for run in plan.spare if "levels" in run] == ["b", "c"]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(STATES), st.integers(0, 5)), min_size=1, max_size=12),
    st.builds(Policy, st.integers(0, 4), st.integers(0, 4), st.integers(1, 4), with_baseline=st.booleans()),
)
def test_no_plan_frees_the_leader_or_a_running_trial_and_the_estimates_counts_hold(drawn, policy):
    ranked = standings(*(trial(number, *one) for number, one in enumerate(drawn)))
    halted = [one.number for one in ranked.trials.values() if one.state in ("paused", "stopped")]
    plan = plan_retention(ranked, policy, halted)
    safe = [*ranked.ranking()[:1], *(one for one in ranked.trials.values() if one.state == "running")]
    assert set(plan.surplus) <= set(plan.spare)
    assert not {fold_path(one.number, 0) for one in safe} & set(plan.spare)
    complete = {one.number for one in ranked.ranking()}
    assert len(complete - set(numbers(plan.spare))) <= policy.most_needed(len(drawn))
    assert len(complete - set(numbers(plan.surplus))) <= max(
        policy.most_complete(len(drawn)), policy.most_needed(len(drawn))
    )
